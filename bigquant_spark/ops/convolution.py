"""Two-dimensional convolution and transposed convolution."""

from typing import Any, ClassVar, cast

import numpy as np

from bigquant_spark.graph import Node, TensorType
from bigquant_spark.graph.analysis import is_depthwise, is_grouped_convolution, is_pointwise_convolution
from bigquant_spark.native import ConvDataParams, ConvWeightParams, QuantizedTensor, QuantParams, kernel_set
from bigquant_spark.native.gemm_lowering import (
    apply_winograd,
    build_epilogue_params,
    build_gemm_step,
    build_input_params,
    has_winograd_geometry,
)
from bigquant_spark.native.plan_options import FastPath, PlanOptions
from bigquant_spark.native.steps import DepthwiseStep, Extent
from bigquant_spark.ops import space_to_depth
from bigquant_spark.ops.activations import apply_activation, require_activation
from bigquant_spark.ops.base import BlockRole, NumpyOperator, register_operator
from bigquant_spark.ops.dense import DenseOperator
from bigquant_spark.ops.lowering import Lowering
from bigquant_spark.ops.validation import (
    require_choice,
    require_condition,
    require_image,
    require_integer,
    require_quantizable_weight,
    require_weight,
)
from bigquant_spark.ops.windows import build_window_params, count_padded_elements, view_windows


@register_operator("conv")
class Convolution(DenseOperator):
    """Maps [height, width, in] to [height, width, out]. The weight is [out, height, width, in / groups].

    Pairs are (height, width), and `padding` is (top, left, bottom, right). With `input_layout` NCHW the input is
    [in, height, width]. The optional weight `border` is each channel's padding value, in place of zero.
    """

    attrs: ClassVar[dict[str, Any]] = {
        "stride": (1, 1),
        "padding": (0, 0, 0, 0),
        "dilation": (1, 1),
        "groups": 1,
        "input_layout": "NHWC",
        "activation": None,
    }
    weight_rank = 4

    def get_weight_params(self, node: Node, quant: QuantParams) -> ConvWeightParams:
        output_channels, height, width, group_channels = node.weights["weight"].shape
        groups = node.attrs["groups"]
        return ConvWeightParams(
            output_channels,
            group_channels * groups,
            (height, width),
            groups,
            node.attrs["dilation"],
            quant=quant,
        )

    def infer_output_shape(self, node: Node, x: TensorType) -> tuple[int, ...]:
        require_image(node, x)
        require_integer(node, "groups", 1, x.item_size)
        require_choice(node, "input_layout", ("NHWC", "NCHW"))
        weight_params = self.get_weight_params(node, QuantParams())
        geometry = _get_geometry(node, x.shape)
        require_condition(
            geometry.channels == weight_params.in_channels,
            node,
            f"the {geometry.layout} input must have {weight_params.in_channels} channels, not {x}",
        )
        require_weight(node, "border", (geometry.channels,), optional=True)
        return (*geometry.output_size, weight_params.out_channels)

    def compute_product(self, node: Node, x: np.ndarray) -> np.ndarray:
        geometry = _get_geometry(node, x.shape[1:])
        height, width = geometry.size
        top, left, _, _ = geometry.padding
        padded = np.empty((len(x), *geometry.padded_size, geometry.channels), x.dtype)
        padded[:] = node.weights.get("border", 0)
        channels_last = x.transpose(0, 2, 3, 1) if geometry.layout == "NCHW" else x
        padded[:, top : top + height, left : left + width] = channels_last
        weight = node.get_array("weight")
        groups = geometry.groups
        patch_size = weight[0].size
        windows = view_windows(padded, geometry.kernel, geometry.stride, geometry.dilation)
        grouped_windows = windows.reshape(*windows.shape[:-1], groups, -1)
        patches = np.moveaxis(grouped_windows, -2, 0).reshape(groups, -1, patch_size)
        y = patches @ weight.reshape(groups, -1, patch_size).transpose(0, 2, 1)
        return y.transpose(1, 0, 2).reshape(len(x), *geometry.output_size, -1)

    def estimate_workspace(self, node: Node, input_type: TensorType) -> int:
        return count_padded_elements(_get_geometry(node, input_type.shape))

    def quantizes_per_image(self, node: Node) -> bool:
        return node.precision == "int8"

    def get_block_role(self, node: Node, input_type: TensorType, options: PlanOptions) -> BlockRole | None:
        if _uses_depthwise_kernel(node):
            return "window"
        if is_grouped_convolution(node):
            return None
        geometry = _get_geometry(node, input_type.shape)
        if node.precision == "int8":  # a fused block runs only the direct GEMM
            may_use_winograd = options.winograd is not FastPath.DISABLED and has_winograd_geometry(geometry)
            if may_use_winograd or space_to_depth.is_enabled(geometry, options.space_to_depth):
                return None
        return "pointwise" if is_pointwise_convolution(node) and geometry.layout == "NHWC" else "gemm"

    def lower(self, node: Node, plan: Lowering) -> None:
        source = node.inputs[0]
        geometry = _get_geometry(
            node, plan.get_type(source).shape, plan.get_capacity(source), plan.quant_params
        )
        if _uses_depthwise_kernel(node):
            self._lower_depthwise(node, plan, geometry)
        else:
            self._lower_gemm(node, plan, geometry)

    def _lower_gemm(self, node: Node, plan: Lowering, geometry: ConvDataParams) -> None:
        pad_value = node.get_array("border") if "border" in node.weights else None
        data, qparams = plan.load_gemm_input(node.inputs[0], geometry, node.precision, pad_value)
        if node.precision == "int8" and space_to_depth.is_enabled(geometry, plan.options.space_to_depth):
            plan.record_fast_path("space_to_depth")
            stem_weight = cast(QuantizedTensor, node.weights["weight"])
            weight = plan.get_shared_constant(
                node, lambda: space_to_depth.transform_weight(stem_weight), "space_to_depth_weight"
            )
            data = space_to_depth.transform_input(plan, node.inputs[0], data)
        else:
            weight = self.get_packed_weight(node, plan)
        stage = self.build_output_stage(node, plan, in_place=True, tracks_min_max=True)
        gemm = build_gemm_step(data, qparams, weight, stage, Extent(), plan.add_constant)
        plan.emit_step(apply_winograd(gemm, data, weight, plan.options.winograd))

    def _lower_depthwise(self, node: Node, plan: Lowering, geometry: ConvDataParams) -> None:
        source = plan.read_value(node.inputs[0])
        output_channels = node.weights["weight"].shape[0]
        scale = np.ones(output_channels)
        # With a channel multiplier, the kernel scales a u8 input before it multiplies.
        if source.qparams and output_channels == geometry.channels:
            scale *= source.qparams.scale
        stage = self.build_output_stage(node, plan, in_place=False)
        plan.emit_step(
            DepthwiseStep(
                extent=Extent(geometry.output_size[0]),
                input=build_input_params(source, geometry.channels),
                window=build_window_params(geometry),
                dilation=geometry.dilation,
                weights=plan.add_constant(_pack_depthwise_weight(node.get_array("weight"))),
                epilogue=build_epilogue_params(stage, scale, 0, geometry.quant.threshold, plan.add_constant),
            )
        )


def _get_geometry(
    node: Node, shape: tuple[int, ...], batch_size: int = 1, quant: QuantParams | None = None
) -> ConvDataParams:
    attrs = node.attrs
    if attrs["input_layout"] == "NCHW":
        channels, height, width = shape
    else:
        height, width, channels = shape
    _, kernel_height, kernel_width, _ = node.weights["weight"].shape
    return ConvDataParams(
        batch_size,
        channels,
        size=(height, width),
        kernel=(kernel_height, kernel_width),
        stride=attrs["stride"],
        padding=attrs["padding"],
        dilation=attrs["dilation"],
        groups=attrs["groups"],
        layout=attrs["input_layout"],
        quant=quant or QuantParams(),
    )


def _uses_depthwise_kernel(node: Node) -> bool:
    return (
        is_depthwise(node)
        and node.precision == "float32"
        and node.attrs["input_layout"] == "NHWC"
        and "border" not in node.weights
    )


def _pack_depthwise_weight(weight: np.ndarray) -> np.ndarray:
    """Rearranges [channels, height, width, 1] as [channel vectors, taps, lanes], padded with zeros."""
    lanes = kernel_set().module.VECTOR_LANES
    taps = np.pad(weight.reshape(len(weight), -1), ((0, -len(weight) % lanes), (0, 0)))
    return taps.reshape(-1, lanes, taps.shape[1]).transpose(0, 2, 1)


@register_operator("conv_transpose")
class TransposedConvolution(NumpyOperator):
    """Each input pixel adds its multiple of the kernel to the output. The weight is laid out as for `conv`.

    `padding` (top, left, bottom, right) is cropped from the result. It needs no kernel, because
    `passes.subpixel` rewrites it as an ordinary convolution.
    """

    attrs: ClassVar[dict[str, Any]] = {
        "stride": (1, 1),
        "padding": (0, 0, 0, 0),
        "output_padding": (0, 0),
        "dilation": (1, 1),
        "groups": 1,
        "activation": None,
    }

    def infer_output_types(self, node: Node, *inputs: TensorType) -> TensorType:
        (x,) = inputs
        require_image(node, x)
        require_activation(node)
        output_channels, _, _, group_channels = require_quantizable_weight(node, rank=4)
        require_weight(node, "bias", (output_channels,), optional=True)
        for key, minimum in {"stride": 1, "dilation": 1, "padding": 0, "output_padding": 0}.items():
            sizes = node.attrs[key]
            require_condition(min(sizes) >= minimum, node, f"{key} must be at least {minimum}, not {sizes}")
        groups = node.attrs["groups"]
        require_condition(
            x.shape[2] == group_channels * groups,
            node,
            f"with groups={groups}, the input must have {group_channels * groups} channels, not {x}",
        )
        require_condition(
            output_channels % groups == 0,
            node,
            f"groups must divide the {output_channels} output channels, but is {groups}",
        )
        height, width = _get_uncropped_size(node, x.shape[:2])
        top, left, bottom, right = node.attrs["padding"]
        return TensorType("float32", (height - top - bottom, width - left - right, output_channels))

    def evaluate(self, node: Node, *inputs: np.ndarray, token_offsets: np.ndarray) -> np.ndarray:
        (x,) = inputs
        row_count, height, width, _ = x.shape
        weight = node.get_array("weight")
        groups, stride, dilation = (node.attrs[key] for key in ("groups", "stride", "dilation"))
        y = np.zeros((row_count, *_get_uncropped_size(node, (height, width)), len(weight)), x.dtype)
        grouped = x.reshape(row_count, height, width, groups, -1)
        for tap_y, tap_x in np.ndindex(weight.shape[1:3]):
            tap_weight = weight[:, tap_y, tap_x].reshape(groups, -1, weight.shape[3])
            product = np.einsum("nhwgc,goc->nhwgo", grouped, tap_weight)
            targets = y[:, tap_y * dilation[0] :: stride[0], tap_x * dilation[1] :: stride[1]]
            targets[:, :height, :width] += product.reshape(row_count, height, width, -1)
        top, left, bottom, right = node.attrs["padding"]
        cropped = y[:, top : y.shape[1] - bottom, left : y.shape[2] - right]
        return apply_activation(cropped + node.weights.get("bias", 0), node.attrs["activation"])


def _get_uncropped_size(node: Node, input_size: tuple[int, ...]) -> list[int]:
    attrs = node.attrs
    kernel_size = node.weights["weight"].shape[1:3]
    return [
        (length - 1) * stride + (taps - 1) * dilation + 1 + output_padding
        for length, taps, stride, dilation, output_padding in zip(
            input_size, kernel_size, attrs["stride"], attrs["dilation"], attrs["output_padding"], strict=True
        )
    ]
