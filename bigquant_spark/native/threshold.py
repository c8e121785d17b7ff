"""The Threshold layer's kernel, run in parallel on `Engine.model`."""

import functools

import numpy as np

from bigquant_spark.native.isa import kernel_set
from bigquant_spark.native.thread_pool import Engine, split_evenly

# A smaller partition takes less time than waking a thread.
_MIN_BYTES_PER_THREAD = 1 << 20


def floor_to_float32(threshold: float) -> float:
    """Returns the float32 `t` such that `x > t` equals `x > threshold` for every float32 `x`."""
    return kernel_set().module.round_down_to_float32(threshold)


def select_above(
    x: np.ndarray, source: np.ndarray, target: np.ndarray, threshold: float, value: float, keep_nan: bool
) -> None:
    """Computes `target = where(x > threshold, source, value)`.

    Args:
        x: The array to compare. All three arrays are C-contiguous, and all float32 or all float64.
        source: The elements to select where `x` is above `threshold`.
        target: The result, which may be `x` or `source`.
        threshold: The exclusive lower bound.
        value: The result elsewhere.
        keep_nan: Whether a NaN in `x` counts as above `threshold`.
    """
    kernel = kernel_set().module.apply_threshold
    scalar_arguments = (x.dtype == np.float64, threshold, value, keep_nan)
    if x.nbytes < 2 * _MIN_BYTES_PER_THREAD:
        kernel(x, source, target, *scalar_arguments)
        return
    thread_count = min(Engine.model.resolve_thread_count(), x.nbytes // _MIN_BYTES_PER_THREAD)
    tasks = []
    for partition in split_evenly(x.size, thread_count):
        arrays = [array.reshape(-1)[partition.start : partition.stop] for array in (x, source, target)]
        tasks.append(functools.partial(kernel, *arrays, *scalar_arguments))
    Engine.model.invoke_and_wait(tasks)
