"""Arrays that end at a guard page: a kernel that reads one byte past any of them crashes the process."""

import numpy as np
import pyarrow as pa
import pytest
from support import small_models
from support.graphs import build_single_node_graph, quantize_weights_to_int8, run_graph, sample_normal
from support.guard_pages import copy_to_page_end, use_guard_pages

from bigquant_spark.native import NativeMemory, QuantizedTensor
from bigquant_spark.native.image_resize import Resampler

pytestmark = pytest.mark.usefixtures("kernel_set_name", "guarded_buffers")


def move_weights_to_page_ends(graph):
    for node in graph.nodes:
        for key, weight in node.weights.items():
            if isinstance(weight, QuantizedTensor):
                node.weights[key] = QuantizedTensor.from_bytes(
                    *map(copy_to_page_end, weight.stored), weight.params
                )
            else:
                node.weights[key] = copy_to_page_end(weight)
    return graph


@pytest.mark.parametrize("is_int8", [False, True], ids=["float", "int8"])
@pytest.mark.parametrize("width", [1, 3, 17, 33])
@pytest.mark.parametrize("op", ["embedding", "linear", "conv"])
def test_kernels_do_not_read_past_weights(rng, op, width, is_int8):
    x, weight_shape = {
        "embedding": (np.arange(5, dtype=np.int32), (5, width)),
        "linear": (sample_normal(rng, 2, width), (19, width)),
        "conv": (sample_normal(rng, 2, 4, 4, width), (3, 2, 3, width)),
    }[op]
    graph, batch = build_single_node_graph(op, x, weights={"weight": sample_normal(rng, *weight_shape)})
    expected = run_graph(quantize_weights_to_int8(graph) if is_int8 else graph, batch)
    np.testing.assert_array_equal(run_graph(move_weights_to_page_ends(graph), batch), expected)


@pytest.mark.parametrize("width", [1, 15, 16, 17])
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(("pixel_bytes", "step"), [(4, 1), (3, -1)])
def test_image_resize_stays_within_its_arrays(width, is_transposed, pixel_bytes, step, rng):
    def copy_in_layout(array):
        return copy_to_page_end(array.T).T if is_transposed else copy_to_page_end(array)

    source = rng.integers(2**32, size=(38, width), dtype=np.uint32)
    target = copy_in_layout(np.zeros((19, width), f"V{pixel_bytes}"))
    resampler = Resampler(np.arange(0, 38, 2), np.full(19, 2), np.array([[0.0, 1.0]] * 19))
    resampler.run(copy_in_layout(source)[::step, ::step], target)
    expected = source[::step, ::step][1::2]
    np.testing.assert_array_equal(*(x[..., None].view(np.uint8)[..., :3] for x in (target, expected)))


def test_model_does_not_read_past_input_rows():
    model = small_models.build_tabular_model()
    rows = small_models.make_tabular_rows(7)
    expected = model.predict(rows)
    guarded_rows = copy_to_page_end(rows)
    np.testing.assert_array_equal(model.predict(guarded_rows), expected)
    column = pa.FixedSizeListArray.from_arrays(pa.array(guarded_rows.ravel()), rows.shape[1])
    assert model.score_arrow([column]).result.field("prediction").to_pylist() == expected.tolist()


def test_guard_pages_detect_a_store_past_a_buffer():
    with pytest.raises(AssertionError, match="stored outside"), use_guard_pages():
        np.lib.stride_tricks.as_strided(NativeMemory(10).get_view(), (11,))[10] = 0
