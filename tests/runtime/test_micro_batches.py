import numpy as np
import pytest

from bigquant_spark.runtime import Batch
from bigquant_spark.runtime.micro_batches import Capacity, split_batch


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("max_rows", [1, 7, 32, 48, 100])
@pytest.mark.parametrize("row_count", [1, 31, 48, 49, 256, 1001])
def test_split_batch_covers_the_rows_in_order_within_capacity(row_count, max_rows, threads):
    micro_batches = split_batch(Batch({"x": np.empty(row_count)}), Capacity(max_rows, 0, 0), threads)
    assert [row for rows in micro_batches for row in rows] == list(range(row_count))
    assert max(map(len, micro_batches)) <= max_rows


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("max_length", [1, 12, 100])
@pytest.mark.parametrize("row_count", [1, 3, 49, 1001])
def test_split_batch_covers_ragged_rows_in_order_within_capacity(row_count, max_length, threads):
    lengths = np.random.default_rng(row_count).integers(0, max_length + 1, row_count)
    token_offsets = np.append(0, lengths.cumsum())
    micro_batches = split_batch(Batch({}, token_offsets), Capacity(64, 100, 100), threads)
    assert [row for rows in micro_batches for row in rows] == list(range(row_count))
    for rows in micro_batches:
        assert 0 < len(rows) <= 64
        assert token_offsets[rows.stop] - token_offsets[rows.start] <= 100


@pytest.mark.parametrize("row_count", [4, 40, 80, 128])
def test_split_batch_balances_tokens_between_two_threads(row_count):
    batch = Batch({}, np.arange(row_count + 1) * 10)
    sizes = [len(rows) for rows in split_batch(batch, Capacity(256, 384, 384), 2)]
    assert len(sizes) % 2 == 0
    assert max(sizes) - min(sizes) <= 1


def test_only_a_single_long_row_exceeds_the_preferred_tokens():
    token_offsets = np.append(0, np.cumsum([100] * 12 + [5000] + [100] * 3))
    micro_batches = split_batch(Batch({}, token_offsets), Capacity(64, 8192, 512), 1)
    assert [row for rows in micro_batches for row in rows] == list(range(16))
    assert [rows for rows in micro_batches if np.ptp(token_offsets[[rows.start, rows.stop]]) > 512] == [
        range(12, 13)
    ]
