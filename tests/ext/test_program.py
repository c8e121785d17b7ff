"""Binding, step statistics and row status flags, through the kernel module's own interface."""

import numpy as np
import pytest

from bigquant_spark.native import kernel_set

pytestmark = pytest.mark.usefixtures("kernel_set_name")

FINITE_CHECK_FIELDS = {"source": 0, "item_size": 1, "status": {"row_flags": 0, "flag": 1}}


def bind_program(kernel, fields, items_per_row=1, per_token=False):
    return kernel_set().module.Program([(kernel, items_per_row, per_token, fields)])


def run_program(program, row_count, token_offsets=None, partition_count=1):
    """Runs all partitions on this thread. The kernels in these tests need no scratch memory."""
    program.begin_run(row_count, 0 if token_offsets is None else token_offsets.ctypes.data, partition_count)
    program.run_tasks(0)


def make_status(row_flags, flag):
    return {"row_flags": row_flags.ctypes.data, "flag": flag}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (FINITE_CHECK_FIELDS | {"width": 1}, "Unknown kernel argument finite_check.width"),
        (
            {"source": 0, "status": FINITE_CHECK_FIELDS["status"]},
            "Missing kernel argument finite_check.item_size",
        ),
        (
            FINITE_CHECK_FIELDS | {"status": {"flag": 1}},
            "Missing kernel argument finite_check.status.row_flags",
        ),
        (
            FINITE_CHECK_FIELDS | {"status": {"row_flags": 0, "flag": 1, "mask": 1}},
            "Unknown kernel argument finite_check.status.mask",
        ),
    ],
)
def test_binding_rejects_unknown_and_missing_fields(fields, message):
    with pytest.raises(TypeError, match=message):
        bind_program("finite_check", fields)


def test_binding_rejects_unknown_kernel():
    with pytest.raises(ValueError, match=r"Unknown kernel 'gem'.* gemm,"):
        bind_program("gem", {})


def test_fused_block_requires_a_windowed_layer():
    sizes = dict.fromkeys(["tile_height", "window_height", "input_row_bytes", "output_row_bytes"], 1)
    with pytest.raises(TypeError, match="Exactly one"):
        bind_program("fused_block", sizes | dict.fromkeys(["producer", "depthwise", "pool", "consumer"]))


def test_step_time_accumulates_only_while_timed():
    x = np.zeros(100_000, np.float32)
    program = bind_program("finite_check", FINITE_CHECK_FIELDS | {"source": x.ctypes.data})
    run_program(program, len(x))
    assert program.get_step_statistics() == [(0, frozenset())]
    program.is_timed = True
    run_program(program, len(x))
    ((elapsed_ns, _),) = program.get_step_statistics()
    assert elapsed_ns > 0


@pytest.mark.parametrize("partition_count", [1, 3])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_finite_check_flags_the_rows_of_non_finite_tokens(value, partition_count):
    token_offsets = np.int32([0, 0, 2, 2, 5, 6, 9, 9])
    x = np.full((9, 3), np.finfo(np.float32).max)
    x[[0, 4, 8], [0, 2, 2]] = value
    row_flags = np.ones(7, np.uint8)
    fields = {"source": x.ctypes.data, "item_size": 3, "status": make_status(row_flags, 4)}
    run_program(bind_program("finite_check", fields, per_token=True), 7, token_offsets, partition_count)
    assert row_flags.tolist() == [1, 5, 1, 5, 1, 5, 1]


def test_saturation_check_flags_rows_outside_the_valid_range():
    q = np.uint8([[1, 254], [0, 100], [100, 255], [100, 100]])
    row_flags = np.zeros(4, np.uint8)
    fields = {"source": q.ctypes.data, "row_size": 2, "min_valid": 1, "max_valid": 254}
    run_program(bind_program("saturation_check", fields | {"status": make_status(row_flags, 1)}), 4)
    assert row_flags.tolist() == [0, 1, 1, 0]


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_id_check_records_the_first_unknown_id_of_each_row(dtype):
    ids = np.array([[0, 9], [10, -1], [3, -2], [11, 12]], dtype)
    row_flags = np.uint8([0, 0, 1, 2])  # an earlier check has flagged the last row
    unknown_ids = np.zeros((4, 2), np.int64)
    fields = {
        "ids": ids.ctypes.data,
        "ids_are_int64": dtype == np.int64,
        "is_ragged": False,
        "ids_per_item": 2,
        "entry_count": 10,
        "check_index": 7,
        "status": make_status(row_flags, 2),
        "unknown_ids": unknown_ids.ctypes.data,
    }
    run_program(bind_program("id_check", fields), 4)
    assert row_flags.tolist() == [0, 2, 3, 2]
    assert unknown_ids.tolist() == [[0, 0], [7, 10], [7, -2], [0, 0]]
