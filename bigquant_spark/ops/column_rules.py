"""Translates narrow nodes to a `ColumnProgram`, in the order of operations of their own kernels.

A value is viewed as [vector_count, width] for each item, and each vector is a row of the program. Its columns
are an array of shape [1, *get_column_shape(...)], so the NumPy definition of data movement applies to them.
An integer column is rounded to float32, so a rule that reads one may only compare it with small constants.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from bigquant_spark.graph import Node, TensorType
from bigquant_spark.graph.analysis import is_pointwise_convolution
from bigquant_spark.native import kernel_set
from bigquant_spark.native.gemm_lowering import Activation
from bigquant_spark.ops.base import evaluate_node, get_operator
from bigquant_spark.ops.column_program import ColumnProgram, build_activation_params

MAX_WIDTH = 128  # of a value, in columns
_MAX_WEIGHTS = 1536  # of a linear layer; the GEMM is always faster for a larger one
_MAX_LOOKUP_KEYS = 8
_MAX_EXACT_INTEGER = 2**24 - 1
_REDUCTION_LANES = 16  # see ext/simd/reductions.pxi
_EXACT_DTYPES = ("float32", "bool")

# The costs of the nodes' own steps, in the unit of `ColumnProgram.estimate_cost`, for one vector.
_GEMM_EPILOGUE_COST = 24
_REDUCTION_COST = 60
_SOFTMAX_COST = 30  # on top of a reduction
_BROADCAST_COST = 50
_NUMPY_COST = 15
_COPY_COST = 4


class ColumnNode(NamedTuple):
    """A node, with the types and the columns of its inputs."""

    node: Node
    input_types: Sequence[TensorType]
    output_type: TensorType
    inputs: Sequence[np.ndarray]

    @property
    def has_whole_items(self) -> bool:
        """Whether the columns hold entire items, so that the node may work along any axis."""
        return self.inputs[0].size == self.input_types[0].item_size

    @property
    def has_last_axis(self) -> bool:
        """Whether the columns of each input hold its entire last axis."""
        pairs = zip(self.inputs, self.input_types, strict=True)
        return all(columns.shape[1:][-1:] == x.item_shape[-1:] for columns, x in pairs)


class Translation(NamedTuple):
    """A node's output columns, and the cost of a row of the program if the node runs its own steps instead."""

    columns: np.ndarray
    unfused_cost: float


type _Rule = Callable[[ColumnProgram, ColumnNode], Translation | None]
_RULES: dict[str, _Rule] = {}


def _register_rule(*ops: str) -> Callable[[_Rule], _Rule]:
    def add_to_registry(rule: _Rule) -> _Rule:
        _RULES.update(dict.fromkeys(ops, rule))
        return rule

    return add_to_registry


def get_column_shape(tensor_type: TensorType, vector_count: int) -> tuple[int, ...] | None:
    """The shape of one of an item's `vector_count` vectors, or None if it is not narrow or splits an axis."""
    shape = tensor_type.item_shape
    width, remainder = divmod(tensor_type.item_size, vector_count)
    if remainder or not 0 < width <= MAX_WIDTH or tensor_type.dtype not in kernel_set().module.COLUMN_DTYPES:
        return None
    if vector_count == 1:
        return shape
    return (1,) * (len(shape) - 1) + (width,) if width in (1, shape[-1]) else None


def translate_node(program: ColumnProgram, source: ColumnNode, shape: tuple[int, ...]) -> Translation | None:
    """Appends `source` to `program`, or returns None if no rule gives its output the column shape `shape`."""
    node = source.node
    if node.op not in _RULES or node.precision != "float32":
        return None
    if not get_operator(node).optional_attrs.isdisjoint(node.attrs):
        return None  # the rules implement none of them
    if not all(x.is_ragged == source.output_type.is_ragged for x in source.input_types):
        return None
    has_equal_inputs = len({x.shape for x in source.input_types}) == 1
    if not (has_equal_inputs or source.has_whole_items or source.has_last_axis):
        return None  # the vectors of one input would not correspond to those of another
    translation = _RULES[node.op](program, source)
    if translation is None or translation.columns.size != math.prod(shape):
        return None
    return translation._replace(columns=translation.columns.reshape(1, *shape))


def _count_vectors(x: np.ndarray) -> int:
    return x.size // x.shape[-1]


def _estimate_elementwise_cost(x: np.ndarray, activation: Activation | None = None) -> float:
    has_function = build_activation_params(activation).function != 0
    return x.size * (18 if has_function else 3) / kernel_set().module.VECTOR_LANES


def _split_activation(activation: Activation | None) -> tuple[Activation | None, Activation | None]:
    """Returns `activation` as either a clamp or a function."""
    return (None, activation) if build_activation_params(activation).function else (activation, None)


def _apply_activation(program: ColumnProgram, x: np.ndarray, activation: Activation | None) -> np.ndarray:
    return program.apply_opcode("activation", x, activation=activation) if activation else x


def _can_broadcast_weights(source: ColumnNode) -> bool:
    """Whether the weights are the same for each vector of an item."""
    weights = source.node.weights.values()
    if source.has_whole_items:
        return all(weight.size <= MAX_WIDTH for weight in weights)
    return all(
        weight.size == 1 or (source.has_last_axis and weight.size == weight.shape[-1] <= MAX_WIDTH)
        for weight in weights
    )


def _is_exact_in_float32(values: np.ndarray) -> bool:
    if values.dtype.kind in "iu":
        return bool(((values >= -_MAX_EXACT_INTEGER) & (values <= _MAX_EXACT_INTEGER)).all())
    return values.dtype.name in _EXACT_DTYPES


@_register_rule("linear", "conv")
def _translate_linear(program: ColumnProgram, source: ColumnNode) -> Translation | None:
    node = source.node
    if node.op == "conv" and not (is_pointwise_convolution(node) and node.attrs["input_layout"] == "NHWC"):
        return None
    if not source.has_last_axis or node.weights["weight"].size > _MAX_WEIGHTS:
        return None
    x, *residuals = source.inputs
    weight = node.get_array("weight").reshape(-1, x.shape[-1])
    bias = np.zeros(len(weight))
    if "bias" in node.weights:
        bias += node.get_array("bias")
    clamp, function = (
        (None, node.attrs["activation"]) if residuals else _split_activation(node.attrs["activation"])
    )
    y = program.apply_linear(x, weight, bias, clamp)
    for residual in residuals:
        y = program.apply_opcode("add", residual, y)
    lanes = kernel_set().module.VECTOR_LANES
    cost = _count_vectors(x) * (_GEMM_EPILOGUE_COST + x.shape[-1] * math.ceil(len(weight) / lanes))
    cost += _estimate_elementwise_cost(y, function) if function else 0
    return Translation(_apply_activation(program, y, function), cost)


@_register_rule("affine", "activation")
def _translate_affine(program: ColumnProgram, source: ColumnNode) -> Translation | None:
    if source.output_type.dtype != "float32" or not _can_broadcast_weights(source):
        return None
    node = source.node
    (x,) = source.inputs
    weights = {key: node.get_array(key) for key in node.weights}
    clamp, function = _split_activation(node.attrs["activation"])
    cost = _estimate_elementwise_cost(x, function)
    if "center" in weights:
        x = program.apply_opcode("affine", x, constant=-weights["center"])
        cost += _estimate_elementwise_cost(x)
    y = program.apply_opcode(
        "affine", x, scale=weights.get("scale", 1.0), constant=weights.get("shift", 0.0), activation=clamp
    )
    return Translation(_apply_activation(program, y, function), cost)


@_register_rule("binary")
def _translate_binary(program: ColumnProgram, source: ColumnNode) -> Translation:
    activation = source.node.attrs["activation"]
    left, right = source.inputs
    y = program.apply_opcode(source.node.attrs["kind"], left, right)
    cost = _estimate_elementwise_cost(y, activation)
    if left.shape != right.shape:
        cost += _BROADCAST_COST * _count_vectors(y)
    elif source.has_whole_items:
        cost += _BROADCAST_COST / 2  # the kernel's loop over the items
    return Translation(_apply_activation(program, y, activation), cost)


def _sum_in_lanes(program: ColumnProgram, x: np.ndarray, is_squared: bool = False) -> np.ndarray:
    """Sums the last axis, or its squares, in the order of the kernels' 16-lane sum. It remains with length 1."""
    lanes: list[np.ndarray] = []
    for index, term in enumerate(np.split(x, x.shape[-1], axis=-1)):
        lane = index % _REDUCTION_LANES
        if index == lane:
            lanes.append(program.apply_opcode("mul", term, term) if is_squared else term)
        elif is_squared:
            lanes[lane] = program.apply_opcode("fma", term, term, lanes[lane])
        else:
            lanes[lane] = program.apply_opcode("add", lanes[lane], term)
    for distance in 8, 4, 2, 1:
        for lane, term in enumerate(lanes[distance:]):
            lanes[lane] = program.apply_opcode("add", lanes[lane], term)
        del lanes[distance:]
    return lanes[0]


def _fold_columns(program: ColumnProgram, opcode: str, terms: Sequence[np.ndarray]) -> np.ndarray:
    return functools.reduce(functools.partial(program.apply_opcode, opcode), terms)


def _propagate_non_finite(program: ColumnProgram, y: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Returns `y`, or NaN if `x` is not finite."""
    return program.apply_opcode("add", y, program.apply_opcode("sub", x, x))


def _estimate_reduction_cost(x: np.ndarray) -> float:
    return _REDUCTION_COST * _count_vectors(x) + _estimate_elementwise_cost(x)


@_register_rule("softmax")
def _translate_softmax(program: ColumnProgram, source: ColumnNode) -> Translation | None:
    if not source.has_last_axis:
        return None
    (x,) = source.inputs
    shifted = program.apply_opcode("sub", x, _fold_columns(program, "max", np.split(x, x.shape[-1], axis=-1)))
    exponentials = program.apply_opcode("nonpositive_exp", shifted)
    total = _sum_in_lanes(program, exponentials)
    if source.node.attrs["log"]:
        y = program.apply_opcode("sub", shifted, program.apply_opcode("log", total))
    else:
        y = program.apply_opcode("div", exponentials, total)
    return Translation(y, _estimate_reduction_cost(x) + _SOFTMAX_COST * _count_vectors(x) + x.size)


@_register_rule("layer_norm")
def _translate_layer_norm(program: ColumnProgram, source: ColumnNode) -> Translation | None:
    if not source.has_last_axis:
        return None
    node = source.node
    (x,) = source.inputs
    width = program.add_constants(x.shape[-1])
    total = program.apply_opcode("affine", _sum_in_lanes(program, x))  # the kernel's sum starts at +0
    centered = program.apply_opcode("sub", x, program.apply_opcode("div", total, width))
    variance = program.apply_opcode("div", _sum_in_lanes(program, centered, is_squared=True), width)
    std = program.apply_opcode(
        "sqrt", program.apply_opcode("affine", variance, constant=node.attrs["epsilon"])
    )
    inverse_std = _propagate_non_finite(
        program, program.apply_opcode("div", program.add_constants(1), std), std
    )
    normalized = program.apply_opcode("mul", centered, inverse_std)
    y = program.apply_opcode(
        "affine", normalized, scale=node.get_array("scale"), constant=node.get_array("shift")
    )
    return Translation(y, _estimate_reduction_cost(x))


@_register_rule("unit_length")
def _translate_l2_normalize(program: ColumnProgram, source: ColumnNode) -> Translation | None:
    if not source.has_last_axis:
        return None
    (x,) = source.inputs
    norm = program.apply_opcode("sqrt", _sum_in_lanes(program, x, is_squared=True))
    divisor = program.apply_opcode("max", norm, program.add_constants(source.node.attrs["epsilon"]))
    y = program.apply_opcode("div", x, _propagate_non_finite(program, divisor, norm))
    return Translation(y, _estimate_reduction_cost(x))


@_register_rule("global_pool")
def _translate_global_pool(program: ColumnProgram, source: ColumnNode) -> Translation | None:
    kind = source.node.attrs["kind"]
    if not source.has_whole_items or kind not in ("sum", "mean", "max"):
        return None
    (x,) = source.inputs
    terms = list(x.reshape(-1, x.shape[-1]))
    if kind == "max":
        y = _fold_columns(program, "max", terms)
    else:
        y = _fold_columns(program, "add", [program.add_constants(0), *terms])
    if kind == "mean":
        y = program.apply_opcode(
            "mul", y, program.add_constants(float(np.float32(1) / np.float32(len(terms))))
        )
    return Translation(y, _REDUCTION_COST + _COPY_COST * len(terms))


def _find_extremum_index(program: ColumnProgram, terms: Sequence[np.ndarray], is_max: bool) -> np.ndarray:
    """As in NumPy, the index of the first extremum, or of the first NaN."""
    best = terms[0]
    best_index = np.broadcast_to(program.add_constants(0), best.shape)
    for index, term in enumerate(terms[1:], 1):
        smaller, larger = (term, best) if is_max else (best, term)
        candidate = program.apply_opcode(
            "select_le", smaller, larger, best_index, program.add_constants(index)
        )
        best_index = program.apply_opcode("select_le", best, best, candidate, best_index)
        best = program.apply_opcode("max" if is_max else "min", best, term)
    return best_index


@_register_rule("reduce")
def _translate_reduce(program: ColumnProgram, source: ColumnNode) -> Translation | None:
    kind = source.node.attrs["kind"]
    dtype = source.input_types[0].dtype
    if not source.has_last_axis or dtype not in _EXACT_DTYPES:
        return None
    (x,) = source.inputs
    terms = np.split(x, x.shape[-1], axis=-1)
    if kind in ("argmax", "argmin"):
        y = _find_extremum_index(program, terms, kind == "argmax")
    elif dtype == "bool" and kind in ("max", "min"):
        y = _fold_columns(program, kind, terms)
    else:
        return None
    return Translation(y, _REDUCTION_COST * _count_vectors(x) + x.size)


_ARITHMETIC_OPCODES = {
    "abs": "abs",
    "sqrt": "sqrt",
    "add": "add",
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
}
_LOGICAL_OPCODES = {"logical_and": "min", "logical_or": "max"}
# The opcode of each comparison, and whether it swaps the operands.
_COMPARISONS = {
    "less": ("select_lt", False),
    "less_equal": ("select_le", False),
    "greater": ("select_lt", True),
    "greater_equal": ("select_le", True),
}


@_register_rule("formula")
def _translate_math_function(program: ColumnProgram, source: ColumnNode) -> Translation | None:
    node = source.node
    function = node.attrs["function"]
    constants = {int(key): node.get_array(key) for key in node.weights}
    if not _can_broadcast_weights(source) or not all(map(_is_exact_in_float32, constants.values())):
        return None
    dtypes = {x.dtype for x in source.input_types}
    is_comparison = function == "equal" or function in _COMPARISONS
    compares_integer = is_comparison and dtypes <= {"int32", "int64"} and len(constants) == 1
    if compares_integer and all(constant.dtype.kind in "iu" for constant in constants.values()):
        dtypes = set()
    if not dtypes | {source.output_type.dtype} <= set(_EXACT_DTYPES):
        return None
    if function == "equal" and constants:
        (constant,) = constants.values()
        y = program.apply_opcode("equal", source.inputs[0], constant=constant)
        return Translation(y, _NUMPY_COST + _COPY_COST * y.size)

    inputs = list(source.inputs)
    positions = range(len(inputs) + len(constants))
    operands = [program.add_constants(constants[i]) if i in constants else inputs.pop(0) for i in positions]
    if function in _ARITHMETIC_OPCODES and dtypes == {"float32"}:
        y = program.apply_opcode(_ARITHMETIC_OPCODES[function], *operands)
        return Translation(y, _estimate_elementwise_cost(y))
    zero = program.add_constants(0)
    one = program.add_constants(1)
    if function in _COMPARISONS:
        opcode, is_swapped = _COMPARISONS[function]
        y = program.apply_opcode(opcode, *(reversed(operands) if is_swapped else operands), one, zero)
    elif function in _LOGICAL_OPCODES and dtypes == {"bool"} and not constants:
        y = program.apply_opcode(_LOGICAL_OPCODES[function], *operands)
    elif function == "logical_not":
        y = program.apply_opcode("equal", *operands)
    elif function == "isnan":
        y = program.apply_opcode("select_le", *operands, *operands, zero, one)
    elif function == "where":
        condition, if_true, if_false = operands
        y = program.apply_opcode("select_le", program.apply_opcode("abs", condition), zero, if_false, if_true)
    else:
        return None
    return Translation(y, _NUMPY_COST + _COPY_COST * y.size)


@_register_rule("translate")
def _translate_lookup_table(program: ColumnProgram, source: ColumnNode) -> Translation | None:
    keys = source.node.get_array("keys")
    values = source.node.get_array("values")
    has_integer_keys = keys.dtype.kind == "i" and source.input_types[0].dtype in ("int32", "int64")
    if not has_integer_keys or len(keys) > _MAX_LOOKUP_KEYS or values.ndim > 1:
        return None
    if not (_is_exact_in_float32(keys) and _is_exact_in_float32(values)):
        return None
    (x,) = source.inputs
    y = program.add_constants(values[-1])
    for key, value in zip(keys, values[:-1], strict=True):
        is_key = program.apply_opcode("equal", x, constant=key)
        y = program.apply_opcode(
            "select_le", is_key, program.add_constants(0), y, program.add_constants(value)
        )
    return Translation(y, _COPY_COST * y.size)


@_register_rule("cast")
def _translate_cast(program: ColumnProgram, source: ColumnNode) -> Translation | None:
    """Loading a column converts it to float32, and storing it converts it to the value's dtype."""
    if source.output_type.dtype != "float32" and source.input_types[0].dtype != "bool":
        return None
    return Translation(source.inputs[0], _NUMPY_COST + source.inputs[0].size)


@_register_rule("reshape")
def _translate_reshape(program: ColumnProgram, source: ColumnNode) -> Translation:
    return Translation(source.inputs[0], 0)


@_register_rule("concat", "expand", "slice", "take", "transpose")
def _translate_copy(program: ColumnProgram, source: ColumnNode) -> Translation | None:
    """A copy only renames columns, so it needs no instruction."""
    node = source.node
    if source.output_type.dtype not in _EXACT_DTYPES:
        return None
    moves_last_axis = node.attrs.get("axis") == -1 or (
        node.op == "slice" and not any(node.attrs["ranges"][:-1])
    )
    if not (source.has_whole_items or (moves_last_axis and source.has_last_axis)):
        return None
    (y,) = evaluate_node(node, source.inputs)
    return Translation(y, _COPY_COST * len(source.inputs) * _count_vectors(y) + _estimate_elementwise_cost(y))
