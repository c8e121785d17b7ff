"""Typed kernel arguments: one immutable record for each struct in ext/, with the same field names.

These are the records that several operators or the planner use. Any other is defined beside its operator.
The structs document the fields.
"""

import functools
import inspect
from dataclasses import FrozenInstanceError
from typing import Any, ClassVar, NamedTuple, dataclass_transform, get_origin

import numpy as np

from bigquant_spark.native.isa import kernel_set
from bigquant_spark.native.memory import NativeMemory
from bigquant_spark.native.params import Precision

# Reaches the kernel as an address. None is NULL.
type Pointer = NativeMemory | np.ndarray | None


class Extent(NamedTuple):
    """The work items of a step: `items_per_row` for each row of a micro-batch, or for each token."""

    items_per_row: int = 1
    per_token: bool = False

    def multiply_by(self, factor: int) -> Extent:
        return Extent(self.items_per_row * factor, self.per_token)


@dataclass_transform(frozen_default=True, kw_only_default=True, eq_default=False)
class KernelParams:
    """The base of the records. A subclass declares its fields as a frozen, keyword-only dataclass does.

    `dataclasses.dataclass` compiles methods for each class, which for all the records adds 20 ms to start-up.
    """

    def __init__(self, **fields: Any) -> None:
        record_type: type = type(self)
        names = _list_field_names(record_type)
        unknown = [name for name in fields if name not in names]
        missing = [name for name in names if name not in fields and not hasattr(record_type, name)]
        if unknown or missing:
            raise TypeError(f"{record_type.__name__} has unknown fields {unknown} and lacks {missing}.")
        vars(self).update(fields)

    def __setattr__(self, name: str, value: object) -> None:
        raise FrozenInstanceError(f"Cannot assign to {type(self).__name__}.{name}.")

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({fields})"

    def bind_fields(self, referenced_arrays: list[np.ndarray]) -> dict[str, Any]:
        """Returns the struct as the dict that ext/ reads, with an address for each pointer.

        Args:
            referenced_arrays: Receives the arrays behind the addresses, which the caller must keep alive.
        """
        record_type: type = type(self)
        names = [name for name in _list_field_names(record_type) if name != "extent"]
        return {name: _bind_value(getattr(self, name), referenced_arrays) for name in names}


@functools.cache
def _list_field_names(record_type: type) -> list[str]:
    return [
        name
        for base in reversed(record_type.__mro__)
        for name, annotation in inspect.get_annotations(base).items()
        if get_origin(annotation) is not ClassVar
    ]


def _bind_value(value: Any, referenced_arrays: list[np.ndarray]) -> Any:
    if isinstance(value, KernelParams):
        return value.bind_fields(referenced_arrays)
    if isinstance(value, NativeMemory):
        value = value.get_view()
    if isinstance(value, np.ndarray):
        referenced_arrays.append(value)
        return value.ctypes.data
    return 0 if value is None else value


class Step(KernelParams):
    """One call of the kernel named `kernel`. `extent` is not part of the struct."""

    kernel: ClassVar[str]
    extent: Extent

    def get_precision(self) -> Precision | None:
        """Returns the precision of the step's matrix multiplication, if it has one."""
        return None


class IndirectStep(Step):
    """A step whose tables hold the addresses of `buffers`, which are not part of the struct."""

    buffers: list[NativeMemory]

    def bind_fields(self, referenced_arrays: list[np.ndarray]) -> dict[str, Any]:
        fields = super().bind_fields(referenced_arrays)
        referenced_arrays += [memory.get_view() for memory in fields.pop("buffers")]
        return fields


class InputParams(KernelParams):
    """A channels-last input that is either u8 or float32."""

    source: Pointer
    is_u8: bool
    scale: float
    zero_point: int
    channels: int


class WindowParams(KernelParams):
    """A sliding window. Each pair is (height, width)."""

    input_size: tuple[int, int]
    kernel_size: tuple[int, int]
    stride: tuple[int, int]
    leading_padding: tuple[int, int]
    output_size: tuple[int, int]


class ActivationParams(KernelParams):
    function: int
    alpha: float
    beta: float
    clamp_min: float
    clamp_max: float


class OutputParams(KernelParams):
    """Activation, requantization and store."""

    activation: ActivationParams
    inverse_scale: float
    zero_point: int
    target: Pointer
    is_u8: bool


class EpilogueParams(KernelParams):
    """Scale, bias and residual, which turn accumulators into the input of `output`."""

    scale: Pointer
    bias: Pointer
    float_weight_sums: Pointer
    residual: Pointer
    residual_is_u8: bool
    residual_scale: float
    output: OutputParams
    row_stride: int
    min_max: Pointer


class RowSplitParams(KernelParams):
    """Divides a layer's rows between two GEMMs: float32 for a dynamic scale above `max_scale`, else int16."""

    dynamic_params: Pointer = None
    max_scale: float = 0.0


class RowStatusParams(KernelParams):
    """The bit that a check sets in the status of each row that fails it."""

    row_flags: Pointer
    flag: int


class QuantizeInputStep(Step):
    kernel = "quantize_input"
    source: Pointer
    source_element_bytes: int
    is_channels_first: bool
    target: Pointer
    dynamic_params: Pointer
    min_max: Pointer
    mode: int
    scale: float
    zero_point: int
    qmax: int
    patch_size: int
    pad_values: Pointer
    height: int
    width: int
    channels: int
    pad_top: int
    pad_left: int
    pad_bottom: int
    pad_right: int


class GemmStep(Step):
    kernel = "gemm"
    precision: int
    source: Pointer
    item_bytes: int
    patches_per_item: int
    patch_offsets: Pointer
    run_count: int
    run_offsets: Pointer
    run_words: int
    group_count: int
    group_bytes: int
    zero_point: int
    dynamic_params: Pointer
    packed_weights: Pointer
    group_channels: int
    weight_sums: Pointer
    row_split: RowSplitParams
    epilogue: EpilogueParams

    def get_precision(self) -> Precision:
        return next(name for name, code in kernel_set().module.PRECISIONS.items() if code == self.precision)


class WinogradStep(Step):
    """Unless `is_forced`, each run chooses between Winograd's algorithm and the direct `gemm`."""

    kernel = "winograd"
    gemm: GemmStep
    output_width: int
    is_forced: bool

    def get_precision(self) -> Precision:
        return self.gemm.get_precision()


class DepthwiseStep(Step):
    kernel = "depthwise"
    input: InputParams
    window: WindowParams
    dilation: tuple[int, int]
    weights: Pointer
    epilogue: EpilogueParams


class PoolStep(Step):
    kernel = "pool"
    input: InputParams
    window: WindowParams
    divisors: Pointer
    target: Pointer
