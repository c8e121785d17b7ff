"""Pooling over the windows of an image, and over all the pixels or tokens of a row."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from bigquant_spark.graph import Node, TensorType
from bigquant_spark.native import ConvDataParams, kernel_set
from bigquant_spark.native.gemm_lowering import build_input_params
from bigquant_spark.native.plan_options import PlanOptions
from bigquant_spark.native.steps import Extent, InputParams, Pointer, PoolStep, Step
from bigquant_spark.ops.base import REQUIRED, BlockRole, Operator, register_operator, split_sequences
from bigquant_spark.ops.lowering import Lowering
from bigquant_spark.ops.validation import require_choice, require_condition, require_floats, require_image
from bigquant_spark.ops.windows import build_window_params, count_padded_elements, view_windows

_NO_PADDING = (0, 0, 0, 0)


@register_operator("pool")
class Pool(Operator):
    """The maximum or the mean, by `kind`, of each window of a [height, width, channels] image.

    `padding` is (top, left, bottom, right), and a maximum ignores it. `counted_padding` is the part of it that
    a mean counts as zeros. Ceil mode is expressed as more trailing padding, which is not counted.
    """

    attrs: ClassVar[dict[str, Any]] = {
        "kind": REQUIRED,
        "kernel": REQUIRED,
        "stride": (1, 1),
        "padding": _NO_PADDING,
        "counted_padding": _NO_PADDING,
    }
    is_pooling = True
    outputs_features = True

    def infer_output_types(self, node: Node, *inputs: TensorType) -> TensorType:
        (x,) = inputs
        require_image(node, x)
        require_choice(node, "kind", ("max", "mean"))
        geometry = _get_geometry(node, x.shape)
        counted_padding = node.attrs["counted_padding"] if node.attrs["kind"] == "mean" else _NO_PADDING
        for axis, length in enumerate(geometry.output_size):
            require_condition(
                _count_taps(geometry, counted_padding, axis, np.array([0, length - 1])).all(),
                node,
                f"with kernel {geometry.kernel} and padding {geometry.padding}, "
                f"a window lies entirely outside the input {x}",
            )
        return TensorType("float32", (*geometry.output_size, geometry.channels))

    def evaluate(self, node: Node, *inputs: np.ndarray, token_offsets: np.ndarray) -> np.ndarray:
        (x,) = inputs
        is_max = node.attrs["kind"] == "max"
        geometry = _get_geometry(node, x.shape[1:])
        top, left, bottom, right = geometry.padding
        widths = ((0, 0), (top, bottom), (left, right), (0, 0))
        padded = np.pad(x, widths, constant_values=-np.inf if is_max else 0)
        windows = view_windows(padded, geometry.kernel, geometry.stride)
        if is_max:
            return windows.max(axis=(3, 4))
        return windows.sum(axis=(3, 4)) / _compute_divisors(node, geometry)[..., None]

    def preserves_quantization(self, node: Node) -> bool:
        return node.attrs["kind"] == "max"

    def get_block_role(self, node: Node, input_type: TensorType, options: PlanOptions) -> BlockRole:
        return "window"

    def estimate_workspace(self, node: Node, input_type: TensorType) -> int:
        return count_padded_elements(_get_geometry(node, input_type.shape))

    def lower(self, node: Node, plan: Lowering) -> None:
        source = plan.read_value(node.inputs[0])
        is_max = node.attrs["kind"] == "max"
        geometry = _get_geometry(node, plan.get_type(node.inputs[0]).shape)
        plan.emit_step(
            PoolStep(
                extent=Extent(geometry.output_size[0]),
                input=build_input_params(source, geometry.channels),
                window=build_window_params(geometry),
                divisors=None if is_max else plan.add_constant(_compute_divisors(node, geometry)),
                target=plan.allocate_buffer(node.output, source.qparams if is_max else None),
            )
        )


def _get_geometry(node: Node, shape: tuple[int, ...]) -> ConvDataParams:
    height, width, channels = shape
    attrs = node.attrs
    return ConvDataParams(1, channels, (height, width), attrs["kernel"], attrs["stride"], attrs["padding"])


def _count_taps(
    geometry: ConvDataParams, counted_padding: tuple[int, ...], axis: int, output_indices: np.ndarray
) -> np.ndarray:
    """For some windows along one axis, the number of taps within the image and `counted_padding`."""
    starts = output_indices * geometry.stride[axis] - geometry.padding[axis]
    stops = np.minimum(starts + geometry.kernel[axis], geometry.size[axis] + counted_padding[axis + 2])
    return np.maximum(stops - np.maximum(starts, -counted_padding[axis]), 0).astype(np.float32)


def _compute_divisors(node: Node, geometry: ConvDataParams) -> np.ndarray:
    """The divisor of each window's mean, as [output height, output width]."""
    vertical, horizontal = (
        _count_taps(geometry, node.attrs["counted_padding"], axis, np.arange(length))
        for axis, length in enumerate(geometry.output_size)
    )
    return np.outer(vertical, horizontal)


class GlobalPoolStep(Step):
    kernel = "global_pool"
    input: InputParams
    kind: int
    sequence_length: int
    target: Pointer


_GLOBAL_POOL_FUNCTIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "mean": lambda x: x.mean(axis=0),
    "sum": lambda x: x.sum(axis=0),
    "sum_over_sqrt": lambda x: x.sum(axis=0) / math.sqrt(len(x)),
    "max": lambda x: x.max(axis=0),
    "first": lambda x: x[0],
    "last": lambda x: x[-1],
}


@register_operator("global_pool")
class GlobalPool(Operator):
    """Pools [..., channels] to [channels], over pixels or tokens. A row with no tokens gives zeros."""

    attrs: ClassVar[dict[str, Any]] = {"kind": REQUIRED}
    is_pooling = True
    outputs_features = True

    def infer_output_types(self, node: Node, *inputs: TensorType) -> TensorType:
        (x,) = inputs
        require_floats(node, x)
        require_condition(
            len(x.shape) == 2 or (len(x.shape) > 2 and not x.is_ragged),
            node,
            f"the input must be [tokens, channels] or have at least 2 axes, all fixed, not {x}",
        )
        require_choice(node, "kind", _GLOBAL_POOL_FUNCTIONS)
        return TensorType("float32", x.shape[-1:])

    def evaluate(self, node: Node, *inputs: np.ndarray, token_offsets: np.ndarray) -> np.ndarray:
        (x,) = inputs
        function = _GLOBAL_POOL_FUNCTIONS[node.attrs["kind"]]
        channels = x.shape[-1]
        zeros = np.zeros(channels, x.dtype)
        rows = split_sequences(x, token_offsets)
        return np.stack([function(row.reshape(-1, channels)) if len(row) else zeros for row in rows])

    def lower(self, node: Node, plan: Lowering) -> None:
        x = plan.get_type(node.inputs[0])
        plan.emit_step(
            GlobalPoolStep(
                extent=Extent(),
                input=build_input_params(plan.read_value(node.inputs[0]), x.shape[-1]),
                kind=kernel_set().module.POOL_KINDS[node.attrs["kind"]],
                sequence_length=0 if x.is_ragged else x.item_size // x.shape[-1],
                target=plan.allocate_buffer(node.output),
            )
        )
