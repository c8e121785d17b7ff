"""Finds the batch axis where no axis is named as such, by testing along which axis the model is independent."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from bigquant_spark.errors import InputError, ModelError
from bigquant_spark.graph import Graph
from bigquant_spark.importers.common.tensor_spec import TensorSpec
from bigquant_spark.importers.onnx.inputs import find_named_batch_axis, resolve_input_shape, select_batch_axis
from bigquant_spark.passes import remove_fake_quantization
from bigquant_spark.runtime import Batch, evaluate

# Converts the model with these inputs. The second argument is the static batch size of their shapes, or None
# to treat each whole tensor as one row.
type TrialConverter = Callable[[Sequence[TensorSpec], int | None], Graph]

_TRIAL_BATCH_SIZE = 3
_TRIAL_AXIS_SIZE = 5  # of any other dynamic axis
_BATCH_AXIS_NAME = "batch"


def is_batch_axis_ambiguous(inputs: Sequence[TensorSpec], has_convolution: bool) -> bool:
    """Whether an input could be a time-major sequence."""
    return any(_can_be_time_major(spec, has_convolution) for spec in inputs)


def _can_be_time_major(spec: TensorSpec, has_convolution: bool) -> bool:
    axes = spec.axes or ()
    if len(axes) < 2 or axes[0] == 1 or find_named_batch_axis(spec) is not None:
        return False
    if has_convolution and len(axes) == 4:  # probably images, for which the trial is slow
        return isinstance(axes[0], int) and isinstance(axes[1], str)
    if any(isinstance(size, str) for size in axes[1:]):
        return True
    return len(axes) == 3 or (len(axes) > 3 and isinstance(axes[0], int))


def resolve_batch_axis(
    inputs: list[TensorSpec], row_shapes: Mapping[str, Sequence[int]], convert_trial: TrialConverter
) -> list[TensorSpec]:
    """Returns `inputs` with the batch axis named, or unchanged if it is the first axis.

    Args:
        inputs: The model's inputs, for which `is_batch_axis_ambiguous` is true.
        row_shapes: The `input_shapes` option.
        convert_trial: Converts the model with other input shapes.

    Raises:
        InputError: The model mixes the entries of axis 0, and no single other axis is independent.
    """
    reference = next(spec for spec in inputs if _can_be_time_major(spec, has_convolution=False))
    axes = reference.axes or ()

    def is_independent(axis: int) -> bool | None:
        batch_size = axes[axis]
        return _run_trial(
            [_name_batch_axis(spec, reference, axis) for spec in inputs],
            batch_size if isinstance(batch_size, int) else None,
            row_shapes,
            convert_trial,
        )

    is_first_axis_independent = is_independent(0)
    if is_first_axis_independent:
        return inputs
    dynamic_axes = [axis for axis in range(1, len(axes)) if isinstance(axes[axis], str)]
    independent_axes = [axis for axis in dynamic_axes if is_independent(axis)]
    if len(independent_axes) == 1:
        return [_name_batch_axis(spec, reference, independent_axes[0]) for spec in inputs]
    if is_first_axis_independent is None and not independent_axes:
        return inputs  # the real conversion reports the error
    is_only_first_axis_dynamic = isinstance(axes[0], str) and not dynamic_axes
    if is_only_first_axis_dynamic and axes[1] != 1 and not is_independent(1):
        return inputs  # a graph that normalizes over its whole batch
    raise InputError(
        f"The batch axis of input {reference.name!r} {list(axes)} is ambiguous: the model mixes the entries of "
        "axis 0, as it would time steps. Pass batch_axis=1 if the axes are (time, batch, ...), or batch_axis=0 "
        "to score each entry of axis 0 alone. input_shapes then gives the shape without that axis."
    )


def _name_batch_axis(spec: TensorSpec, reference: TensorSpec, axis: int) -> TensorSpec:
    """Names the axis of `spec` that corresponds to `axis` of `reference`, if there is one."""
    axes = list(spec.axes or ())
    if not axes or find_named_batch_axis(spec) is not None:
        return spec
    size = (reference.axes or ())[axis]
    if spec is not reference and isinstance(size, str) and size and size in axes:
        axis = axes.index(size)
    elif axis >= len(axes) or (isinstance(axes[axis], int) and axes[axis] != size):
        return spec
    axes[axis] = _BATCH_AXIS_NAME
    return dataclasses.replace(spec, axes=tuple(axes))


def _run_trial(
    inputs: Sequence[TensorSpec],
    static_batch_size: int | None,
    row_shapes: Mapping[str, Sequence[int]],
    convert_trial: TrialConverter,
) -> bool | None:
    """Whether the model is independent along the named batch axis. None if the trial cannot be converted."""
    batch_axes = {spec.name: select_batch_axis(spec, "auto", 1) for spec in inputs}

    def make_trial_inputs(batch_size: int | str) -> list[TensorSpec]:
        return [
            _bind_trial_shape(spec, batch_axes[spec.name], batch_size, row_shapes.get(spec.name))
            for spec in inputs
        ]

    try:
        whole_batch = convert_trial(make_trial_inputs(static_batch_size or _TRIAL_BATCH_SIZE), None)
    except InputError, ModelError:
        return None
    try:
        per_row = convert_trial(make_trial_inputs(_BATCH_AXIS_NAME), static_batch_size or 1)
    except ModelError:
        return None
    return has_independent_rows(whole_batch, per_row, batch_axes)


def _bind_trial_shape(
    spec: TensorSpec, batch_axis: int | None, batch_size: int | str, row_shape: Sequence[int] | None
) -> TensorSpec:
    if row_shape is None and spec.axes is not None:
        sizes = (size for axis, size in enumerate(spec.axes) if axis != batch_axis)
        row_shape = [size if isinstance(size, int) else _TRIAL_AXIS_SIZE for size in sizes]
    shape = resolve_input_shape(spec, batch_axis, row_shape, allow_tokens=False)
    axes = tuple(batch_size if axis == batch_axis else size for axis, size in enumerate(shape))
    return dataclasses.replace(spec, axes=axes)


def has_independent_rows(
    whole_batch: Graph, per_row: Graph, batch_axes: Mapping[str, int | None] | None = None
) -> bool:
    """Whether a seeded random batch gives the same results as one tensor and row by row.

    Args:
        whole_batch: The model, converted so that one row is a whole batch.
        per_row: The model, converted for a batch of one.
        batch_axes: The batch axis of each input. Defaults to the first axis of every input except scalars.
    """
    rng = np.random.default_rng(0)
    batch = {
        name: rng.normal(size=spec.shape) if "float" in spec.dtype else rng.integers(2, size=spec.shape)
        for name, spec in whole_batch.inputs.items()
    }
    batch_axes = batch_axes or {name: 0 if np.ndim(array) else None for name, array in batch.items()}
    single_row = {name: np.asarray(array)[None] for name, array in batch.items()}
    rows = {}
    for name, array in batch.items():
        axis = batch_axes[name]
        rows[name] = single_row[name] if axis is None else np.moveaxis(array, axis, 0)
    row_count = max(map(len, rows.values()))
    rows = {
        name: np.broadcast_to(array, (row_count, *per_row.inputs[name].shape)) for name, array in rows.items()
    }
    # Fake quantization would amplify a difference in the last bit to a whole step.
    expected = evaluate(remove_fake_quantization(whole_batch), Batch(single_row))
    actual = evaluate(remove_fake_quantization(per_row), Batch(rows))
    return all(_is_close_along_any_axis(actual[name].squeeze(), expected[name].squeeze()) for name in actual)


def _is_close_along_any_axis(actual: np.ndarray, expected: np.ndarray) -> bool:
    """Whether `actual` is `expected` with some axis moved to the front."""
    finite = np.nan_to_num(expected.astype(float))
    # Mainly relative to the range, so that a large constant offset does not hide a difference.
    tolerance = 1e-3 * np.ptp(finite) + 2e-5 * np.abs(finite).max()
    candidates = [np.moveaxis(expected, axis, 0) for axis in range(expected.ndim)] or [expected]
    return any(
        candidate.shape == actual.shape
        and np.allclose(actual, candidate, rtol=0, atol=tolerance, equal_nan=True)
        for candidate in candidates
    )
