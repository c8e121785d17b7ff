import numpy as np
from support.graphs import compute_relative_error, run_graph
from support.int8_graphs import ROW_COUNT, build_gru, build_mlp_with_saturation_checks, make_batch

from bigquant_spark.native import StaticQuantParams
from bigquant_spark.runtime import evaluate


def test_session_retries_only_saturated_rows_with_dynamic_quantization(rng):
    graph, rows = build_mlp_with_saturation_checks(rng)
    rows[2] = np.sign(graph.nodes[0].get_array("weight")[0]) * 2  # saturates the hidden layer, not the input
    batch = make_batch(graph, rows)
    values = {}
    evaluate(graph, batch, values.__setitem__)
    quantized_input = np.stack(rows) * 40 + 128
    is_saturated = (
        (quantized_input.min(axis=1) <= 0.5)
        | (quantized_input.max(axis=1) > 254.5)
        | (values["linear"].max(axis=1) > 254.5 / 80)
    )
    assert is_saturated[:3].all()
    assert not is_saturated.all()
    actual = run_graph(graph, batch)
    graph.static_qparams = {}
    dynamic_outputs = run_graph(graph, batch)
    np.testing.assert_array_equal((actual == dynamic_outputs).all(axis=1), is_saturated)


def test_session_retries_rows_whose_recurrent_state_saturates(rng):
    graph, rows = build_gru(rng)
    scales = np.resize([0.1, 9], ROW_COUNT)
    batch = make_batch(graph, [row * scale for row, scale in zip(rows, scales, strict=True)])
    dynamic_outputs = run_graph(graph, batch)
    values = {}
    expected = evaluate(graph, batch, values.__setitem__)["y"]
    is_saturated = np.abs(values["recurrent"]).max(axis=(1, 2)) > 0.95
    graph.static_qparams = {"recurrent": StaticQuantParams(0.95 / 128, 128, has_saturation_check=True)}
    actual = run_graph(graph, batch)
    np.testing.assert_array_equal((actual == dynamic_outputs).all(axis=1), is_saturated)
    assert 0 < compute_relative_error(actual, dynamic_outputs) < 0.02
    assert compute_relative_error(actual, expected) < 0.02
