"""Native descriptors: the GEMM's weights, packed for this CPU, and its padded input."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Self, cast, overload

import numpy as np

from bigquant_spark.errors import ModelError, ReleasedError
from bigquant_spark.native.isa import KernelSet, kernel_set
from bigquant_spark.native.memory import MemoryOwner, NativeMemory
from bigquant_spark.native.params import (
    INT16_MAX,
    MAX_DEPTH,
    UINT8_MAX,
    WEIGHT_QMAX,
    DataParams,
    Precision,
    WeightParams,
)

# Takes the size of the packed weights and a function that packs them, and returns the packed weights.
type CacheLookup = Callable[[int, Callable[[], NativeMemory]], NativeMemory]


class StoredWeights(NamedTuple):
    """int8 or int16 weights, with the maximum, minimum and sum of each row of the original floats."""

    data: np.ndarray
    max_of_row: np.ndarray
    min_of_row: np.ndarray
    sum_of_row: np.ndarray

    def compute_row_scales(self, int8_qmax: int = WEIGHT_QMAX) -> np.ndarray:
        """Returns each row's scale. `int8_qmax` is the int8 value that stands for the row's largest magnitude."""
        qmax = INT16_MAX if self.data.dtype == np.int16 else int8_qmax
        return np.maximum(np.abs(self.max_of_row), np.abs(self.min_of_row)) / np.float32(qmax)


class PackedWeights(NamedTuple):
    """Weights in the layout that the GEMM of `kernels` reads."""

    kernels: KernelSet
    panels: NativeMemory
    run_words: int
    row_sums: NativeMemory | None = None  # int8 only
    max_accumulator: int = 0  # the largest magnitude that any u8 input can produce; int8 only


class _Descriptor:
    """Reference-counted native memory."""

    def __init__(self) -> None:
        self._owner = MemoryOwner()
        self._references = [None]  # a list, since append and pop are atomic

    @property
    def is_released(self) -> bool:
        return self._owner.is_released

    def add_reference(self) -> Self:
        """Keeps the descriptor alive until one more call of `release`."""
        self._references.append(None)
        if self.is_released:
            raise ReleasedError("This descriptor has been released.")
        return self

    def release(self) -> None:
        """Drops one reference, and frees the memory if it was the last."""
        if self._references:
            self._references.pop()
        if not self._references:
            self._owner.release()


class WeightDescriptor(_Descriptor):
    """A layer's weights. They are packed at the first call of `pack_weights`, which then drops the unpacked copy.

    Args:
        params: The layer's geometry.
        weights: Quantized weights, a float32 array for a float layer, or None for int8 zeros.

    Raises:
        ModelError: The shape differs from `params.shape`, or an int32 accumulator could overflow.
    """

    def __init__(self, params: WeightParams, weights: StoredWeights | np.ndarray | None) -> None:
        super().__init__()
        self.params = params
        self.conv = conv = params.as_convolution()
        if weights is None:
            statistics = np.zeros((3, conv.out_channels), np.float32)
            weights = StoredWeights(np.zeros(params.shape, np.int8), *statistics)
        values = weights.data if isinstance(weights, StoredWeights) else weights
        if values.shape != params.shape:
            raise ModelError(f"The weights have shape {values.shape}, but {params} needs {params.shape}.")
        self.precision = cast(Precision, values.dtype.name)
        if isinstance(weights, StoredWeights):
            depth = math.prod(params.shape[1:])
            if depth > MAX_DEPTH:
                raise ModelError(
                    f"A dot product of {depth} elements is deeper than the limit of {MAX_DEPTH}."
                )
            self.scale = weights.compute_row_scales(conv.quant.weight_threshold)
            self.sum_of_row = weights.sum_of_row
        else:
            self.scale = np.ones(conv.out_channels, np.float32)
            self.sum_of_row = np.zeros(conv.out_channels, np.float32)
        run_count, run_length = conv.runs
        # The weights as the packing kernels see them: [groups, channels per group, runs, bytes per run].
        self._byte_shape = (
            conv.groups,
            conv.out_channels // conv.groups,
            run_count,
            run_length * values.itemsize,
        )
        self._read_values: Callable[[], np.ndarray] = lambda: values
        self._packed: PackedWeights | None = None

    @property
    def is_packed(self) -> bool:
        return self._packed is not None

    def read_values(self) -> np.ndarray:
        """Returns the weights in their original layout, even after a release."""
        return self._read_values()

    def pack_weights(self, look_up_cache: CacheLookup | None = None) -> PackedWeights:
        """Returns the weights packed for this process's kernel set. Only the first call packs.

        Args:
            look_up_cache: Supplies the packed bytes, in place of a private copy.

        Raises:
            ReleasedError: The descriptor was released before it was packed.
        """
        if self._packed is None:
            self._packed = packed = self._create_packed_weights(look_up_cache)
            is_lossless = self.conv.quant.weight_threshold == WEIGHT_QMAX and self.conv.layout == "NHWC"
            if is_lossless:
                # The view outlives a release. A bound method would make a reference cycle.
                self._read_values = partial(
                    _unpack_weights,
                    packed.kernels,
                    packed.panels.get_view(),
                    self._byte_shape,
                    self.params.shape,
                    self.precision,
                )
        return self._packed

    def _create_packed_weights(self, look_up_cache: CacheLookup | None) -> PackedWeights:
        kernels = kernel_set()
        group_count, group_channels, run_count, run_bytes = self._byte_shape
        run_words = kernels.module.get_run_words(run_bytes)
        panel_bytes = kernels.module.get_packed_bytes(group_count, group_channels, run_count * run_words)
        is_int8 = self.precision == "int8"
        # The int32 row sums and their bound follow the panels, so a cache hit never reads the unpacked weights.
        nbytes = panel_bytes + 4 * (self.conv.out_channels + 1) if is_int8 else panel_bytes

        def pack_values() -> NativeMemory:
            values = self._prepare_values()
            memory = NativeMemory(nbytes)
            source = values.ctypes.data
            target = memory.get_view().ctypes.data
            kernels.module.pack_weights(source, target, *self._byte_shape, is_int8)
            if is_int8:
                kernels.module.sum_weight_rows(
                    source, target + panel_bytes, len(values), run_count * run_bytes
                )
            return memory

        panels = self._owner.own(look_up_cache(nbytes, pack_values) if look_up_cache else pack_values())
        if not is_int8:
            return PackedWeights(kernels, panels, run_words)
        sums = panels.get_view()[panel_bytes:].view(np.int32)
        return PackedWeights(
            kernels, panels, run_words, self._owner.copy_array(sums), UINT8_MAX * int(sums[-1])
        )

    def _prepare_values(self) -> np.ndarray:
        """Returns the weights contiguous, channels-last, and requantized to `weight_threshold`."""
        values = self.read_values()
        qmax = self.conv.quant.weight_threshold
        if self.precision == "int8" and qmax != WEIGHT_QMAX:
            values = np.trunc(values * (qmax / WEIGHT_QMAX) + np.copysign(0.5, values)).astype(np.int8)
        if self.conv.layout == "NCHW":
            values = values.transpose(0, 2, 3, 1)
        return np.ascontiguousarray(values)


def _unpack_weights(
    kernels: KernelSet, panels: np.ndarray, byte_shape: tuple[int, ...], shape: tuple[int, ...], dtype: str
) -> np.ndarray:
    values = np.empty(shape, dtype)
    kernels.module.unpack_weights(panels.ctypes.data, values.ctypes.data, *byte_shape)
    return values


class DataBuffers(NamedTuple):
    """The memory of a data descriptor: the padded input, and its dynamic quantization parameters for each item."""

    data: NativeMemory
    dynamic_qparams: NativeMemory | None


class DataDescriptor(_Descriptor):
    """A layer's input, padded and channels-last, with the offset of each patch in it.

    Args:
        params: The layer's geometry and its maximum batch size.
        precision: The precision of the layer's weights. The input is u8 for int8, and otherwise the same.
        external_buffers: Buffers that a plan reuses between layers. By default the descriptor allocates its own.
    """

    def __init__(
        self, params: DataParams, precision: Precision, external_buffers: DataBuffers | None
    ) -> None:
        super().__init__()
        self.params = params
        self.precision = precision
        self.conv = conv = params.as_convolution()
        self.pixel_bytes = conv.channels * np.dtype(precision).itemsize
        self.item_bytes = math.prod(conv.padded_size) * self.pixel_bytes
        self.buffers = external_buffers or allocate_data_buffers(params, precision, self._owner.allocate)
        self.patch_offsets = self._build_offsets(conv.output_size, conv.stride)

    def build_run_offsets(self, run_count: int) -> NativeMemory:
        """Returns the byte offsets of the `run_count` contiguous runs of a patch, from the patch's start."""
        kernel_height = self.conv.kernel[0]
        return self._build_offsets((kernel_height, run_count // kernel_height), self.conv.dilation)

    def _build_offsets(self, grid_size: tuple[int, int], stride: tuple[int, int]) -> NativeMemory:
        y = np.arange(grid_size[0], dtype=np.int64) * stride[0]
        x = np.arange(grid_size[1], dtype=np.int64) * stride[1]
        return self._owner.copy_array((y[:, None] * self.conv.padded_size[1] + x) * self.pixel_bytes)


def allocate_data_buffers(
    params: DataParams, precision: Precision, allocate: Callable[[int], NativeMemory]
) -> DataBuffers:
    """Returns the buffers of a `DataDescriptor(params, precision)`. `allocate` takes a size in bytes."""
    conv = params.as_convolution()
    element_count = conv.batch_size * math.prod(conv.padded_size) * conv.channels
    data = allocate(element_count * np.dtype(precision).itemsize)
    if precision == "float32":
        return DataBuffers(data, None)
    return DataBuffers(data, allocate(conv.batch_size * kernel_set().module.DYNAMIC_PARAMS_BYTES))


class Desc:
    """The factory of native descriptors."""

    @overload
    @staticmethod
    def get(params: WeightParams, weights: StoredWeights | np.ndarray | None = None) -> WeightDescriptor: ...

    @overload
    @staticmethod
    def get(
        params: DataParams, *, precision: Precision = "int8", external_buffers: DataBuffers | None = None
    ) -> DataDescriptor: ...

    @overload
    @staticmethod
    def get(
        params: WeightParams | DataParams, weights: StoredWeights | None
    ) -> WeightDescriptor | DataDescriptor: ...

    @staticmethod
    def get(
        params: WeightParams | DataParams,
        weights: StoredWeights | np.ndarray | None = None,
        *,
        precision: Precision = "int8",
        external_buffers: DataBuffers | None = None,
    ) -> WeightDescriptor | DataDescriptor:
        """Creates the descriptor for `params`.

        Args:
            params: Weight params, for a `WeightDescriptor`, or data params, for a `DataDescriptor`.
            weights: The weights of a `WeightDescriptor`.
            precision: The precision of a `DataDescriptor`.
            external_buffers: The buffers of a `DataDescriptor`, if it is not to allocate its own.

        Raises:
            ModelError: `weights` does not match `params`.
        """
        if isinstance(params, WeightParams):
            return WeightDescriptor(params, weights)
        if weights is not None:
            raise ModelError(f"weights must be None for {params}, which describes a layer's input.")
        return DataDescriptor(params, precision, external_buffers)
