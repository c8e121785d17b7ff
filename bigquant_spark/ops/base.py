"""The operator interface, its traits, and the registry of operators."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from enum import Flag, auto
from typing import Any, ClassVar, Literal

import numpy as np

from bigquant_spark.graph import Node, TensorType
from bigquant_spark.native import QuantParams
from bigquant_spark.native.params import WeightParams
from bigquant_spark.native.plan_options import PlanOptions
from bigquant_spark.ops.lowering import Lowering

# In `Operator.attrs`, marks an attribute that has no default.
REQUIRED: Any = object()

# A node's possible position in a fused block. A "gemm" or "pointwise" node produces the input of a "window" node,
# and a "pointwise" node, which reads one unpadded pixel at a time, consumes its output. The last step that the
# node emits must compute it: a `GemmStep`, or for "window" a `DepthwiseStep` or a `PoolStep`.
type BlockRole = Literal["gemm", "pointwise", "window"]


class DataMovement(Flag):
    """How an operator that does no arithmetic derives its output from its inputs."""

    NONE = 0
    PERMUTE = auto()  # every element appears exactly once
    SLICE = auto()  # a strided subset
    GATHER = auto()  # a subset by constant indices, which may repeat
    JOIN = auto()  # the elements of several inputs
    PAD = auto()  # every element, and a fill value
    CAST = auto()  # every element, in another dtype
    MASK = auto()  # the first input, with a sentinel in its invalid rows
    COPY = PERMUTE | SLICE | GATHER | JOIN  # each output element is an unchanged input element


class Operator(ABC):
    """An operator's shape rule, NumPy definition, lowering and traits. `OPERATORS` holds one instance of each.

    Other packages query the traits for what applies across operators. Each trait's default is the conservative
    one. Changing a trait of an existing operator changes how models are imported and quantized.

    Attributes:
        attrs: The attributes that every node has, each with its default or `REQUIRED`.
        optional_attrs: More attributes, which a node omits unless it needs them. Adding one to an operator
            therefore changes no existing model's content hash. List a new one in model/versions.py.
        min_inputs: The minimum number of inputs.
        max_inputs: The maximum number of inputs.
        min_rows: The micro-batch size that its kernel needs to be efficient.
        has_kernel: False if it always runs in NumPy. A kernel may still leave some dtypes or ranks to NumPy.
        is_quantizable: Its weight "weight" can be int8 or int16.
        uses_gemm: It multiplies by that weight, so it has MACs and packed weights.
        is_dense: It is one GEMM over its input's channels, with a bias and a residual in the epilogue.
        is_pooling: It reduces pixels or tokens channel by channel, and reads u8 directly.
        is_elementwise_math: It is arithmetic on single elements, into which exporters decompose operators.
        ends_in_affine: It applies its weights "scale" and "shift" last, so an affine folds into them.
        outputs_features: Its output is a hidden representation, not the result of a prediction head.
        data_movement: How it moves data, if that is all it does.
        aliases_input: Its output shares its input's buffer, so it has no step.
    """

    attrs: ClassVar[dict[str, Any]] = {}
    optional_attrs: ClassVar[frozenset[str]] = frozenset()
    min_inputs: ClassVar[int] = 1
    max_inputs: ClassVar[float] = 1
    min_rows: ClassVar[int] = 1

    has_kernel: ClassVar[bool] = True
    is_quantizable: ClassVar[bool] = False
    uses_gemm: ClassVar[bool] = False
    is_dense: ClassVar[bool] = False
    is_pooling: ClassVar[bool] = False
    is_elementwise_math: ClassVar[bool] = False
    ends_in_affine: ClassVar[bool] = False
    outputs_features: ClassVar[bool] = False
    data_movement: ClassVar[DataMovement] = DataMovement.NONE
    aliases_input: ClassVar[bool] = False

    @abstractmethod
    def infer_output_types(self, node: Node, *inputs: TensorType) -> TensorType | tuple[TensorType, ...]:
        """The shape rule. It validates every size that the kernel relies on.

        Args:
            node: A node of this operator, with all of `attrs` and a valid number of inputs.
            *inputs: The types of the node's inputs.

        Raises:
            ModelError: If the inputs, attributes and weights are invalid or inconsistent.
        """

    @abstractmethod
    def evaluate(
        self, node: Node, *inputs: np.ndarray, token_offsets: np.ndarray
    ) -> np.ndarray | tuple[np.ndarray, ...]:
        """The NumPy definition: the reference for the kernel, and the implementation where there is none.

        Args:
            node: A node of this operator.
            *inputs: The node's inputs, as [items, ...] arrays.
            token_offsets: For ragged inputs, the index of each row's first token, then the token count.
        """

    @abstractmethod
    def lower(self, node: Node, plan: Lowering) -> None:
        """Allocates the outputs of `node` in `plan`, and emits the steps that compute them."""

    @property
    def default_attrs(self) -> dict[str, Any]:
        """The attributes that have a default."""
        return {key: value for key, value in self.attrs.items() if value is not REQUIRED}

    @property
    def can_fuse_activation(self) -> bool:
        """Whether it has an optional attribute `activation`, which it applies last."""
        return self.attrs.get("activation", REQUIRED) is None

    def preserves_quantization(self, node: Node) -> bool:
        """Whether `node` turns u8 inputs into a u8 output with the same scale and zero point."""
        return bool(self.data_movement & (DataMovement.PERMUTE | DataMovement.SLICE | DataMovement.JOIN))

    def is_tokenwise(self, node: Node) -> bool:
        """Whether `node` computes each token of a [tokens, width] output from that token alone."""
        return False

    def scatters_elements(self, node: Node, input_type: TensorType) -> bool:
        """Whether `node` is a copy that separates neighboring elements so far that it is not fused with others."""
        return False

    def may_fail(self, node: Node) -> bool:
        """Whether the kernel of `node` can turn finite inputs into NaN or infinity, which fails the row."""
        return False

    def quantizes_per_image(self, node: Node) -> bool:
        """Whether dynamic quantization of the input of `node` needs each image's minimum and maximum."""
        return False

    def get_block_role(self, node: Node, input_type: TensorType, options: PlanOptions) -> BlockRole | None:
        """The role in a fused block of `node`, whose first input has `input_type`, in a plan with `options`."""
        return None

    def get_weight_params(self, node: Node, quant: QuantParams) -> WeightParams | None:
        """The parameters for packing the weight of `node` under `quant`, or None if it is not packed."""
        return None

    def estimate_workspace(self, node: Node, input_type: TensorType) -> int:
        """The temporary elements that `node` needs for each row, given the type of its first input."""
        return 0


class NumpyOperator(Operator):
    """An operator that has no kernel. A plan runs its NumPy definition between two native programs."""

    has_kernel = False

    def lower(self, node: Node, plan: Lowering) -> None:
        plan.emit_numpy_step(node)


OPERATORS: dict[str, Operator] = {}


def register_operator[T: type[Operator]](name: str) -> Callable[[T], T]:
    """A class decorator that registers an operator. `name` is its `Node.op`, which .bq files store."""

    def register_class(operator_class: T) -> T:
        OPERATORS[name] = operator_class()
        return operator_class

    return register_class


def get_operator(node: Node) -> Operator:
    """The operator that `node` applies."""
    return OPERATORS[node.op]


def evaluate_node(
    node: Node, inputs: Sequence[np.ndarray], token_offsets: np.ndarray | None = None
) -> tuple[np.ndarray, ...]:
    """Runs a node's NumPy definition, without floating-point warnings: a non-finite output is a row error.

    Args:
        node: The node to evaluate.
        inputs: Its inputs, as [items, ...] arrays.
        token_offsets: As for `Operator.evaluate`; None if no input is ragged.

    Returns:
        An array for each of its outputs.
    """
    if token_offsets is None:
        token_offsets = np.empty(0, int)
    with np.errstate(all="ignore"):
        outputs = get_operator(node).evaluate(node, *inputs, token_offsets=token_offsets)
    return outputs if isinstance(outputs, tuple) else (outputs,)


def split_sequences(x: np.ndarray, token_offsets: np.ndarray) -> list[np.ndarray]:
    """Splits `x` into rows: [tokens, width] at `token_offsets`, or [rows, ..., width] along its first axis."""
    return np.split(x, token_offsets[1:-1]) if x.ndim == 2 else list(x)
