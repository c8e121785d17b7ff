import numpy as np
import pytest
from support.graphs import build_single_node_graph, run_graph

from bigquant_spark.errors import InputError
from bigquant_spark.runtime import Batch


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (Batch({"other": np.zeros((4, 3))}, np.array([0, 4])), "inputs are"),
        (Batch({"x0": np.zeros((4, 3))}), "token_offsets is None"),
        (Batch({"x0": np.zeros((5, 3))}, np.array([0, 5])), r"increase by 0 to 4 .* not \[0 5\]"),
        (Batch({"x0": np.zeros((2, 3))}, np.array([0, 3, 2])), r"increase by 0 to 4 .* not \[0 3 2\]"),
        (Batch({"x0": np.zeros((4, 3))}, np.array([1, 4])), "must start at 0"),
        (Batch({"x0": np.zeros((4, 2))}, np.array([0, 4])), "has shape"),
    ],
)
def test_session_validates_sizes_before_native_code_reads_them(batch, message):
    graph, _ = build_single_node_graph("softmax", np.zeros((4, 3), np.float32), token_offsets=[0, 4])
    with pytest.raises(InputError, match=message):
        run_graph(graph, batch)


def test_validate_rejects_token_offsets_without_a_token_axis():
    graph, batch = build_single_node_graph("softmax", np.zeros((4, 3), np.float32))
    with pytest.raises(InputError, match="token_offsets must be None"):
        Batch(batch.arrays, np.arange(5)).validate(graph)
