import numpy as np
import pytest
from support.graphs import compute_relative_error, quantize_weights_to_int8, sample_normal

from bigquant_spark.ops import GraphBuilder
from bigquant_spark.runtime import Batch, Session, evaluate


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-6), ("int8", 0.02)])
@pytest.mark.parametrize(
    "lengths", [None, [3, 6, 0, 1, 5, 6, 2, 4, 3], [2] * 9], ids=["full", "mixed", "short"]
)
@pytest.mark.parametrize(("hidden_size", "has_initial_state"), [(5, False), (43, True)])
@pytest.mark.parametrize(
    ("cell", "gate_count", "attrs"),
    [
        ("rnn", 1, {}),
        ("rnn", 1, {"cell_activation": "relu", "reverse": True}),
        ("lstm", 4, {"reverse": True}),
        ("gru", 3, {}),
        ("gru", 3, {"linear_before_reset": True}),
    ],
)
def test_recurrent_kernel_matches_the_definition(
    kernel_set_name,
    rng,
    cell,
    gate_count,
    attrs,
    hidden_size,
    has_initial_state,
    lengths,
    precision,
    tolerance,
):
    state_count = 2 if cell == "lstm" else 1
    gates_size = gate_count * hidden_size
    arrays = {"projected": sample_normal(rng, 9, 6, gates_size)}
    if has_initial_state:
        arrays |= {f"state{index}": sample_normal(rng, 9, hidden_size) / 2 for index in range(state_count)}
    if lengths:
        arrays["lengths"] = np.int32(lengths)
        arrays["projected"][np.arange(6) >= arrays["lengths"][:, None]] = 1e6
        attrs = attrs | {"has_lengths": True}
    builder = GraphBuilder()
    inputs = tuple(builder.add_input(name, x.dtype.name, x.shape[1:]) for name, x in arrays.items())
    weights = {
        "weight": sample_normal(rng, gates_size, hidden_size) / hidden_size**0.5,
        "bias": sample_normal(rng, gates_size),
    }
    outputs = builder.add_multi_output_node(
        "recurrent", inputs, 1 + state_count, weights=weights, attrs={"cell": cell, **attrs}
    )
    graph = builder.build_graph({name: name for name in outputs})
    batch = Batch(arrays)
    expected = evaluate(graph, batch)
    if precision == "int8":
        quantize_weights_to_int8(graph)
    with Session(graph) as session:
        actual = session.run(batch)
        steps = session.describe_plan().steps
    assert [step.precision for step in steps if step.kernel == "recurrent"] == [precision]
    for name in outputs:
        assert compute_relative_error(actual[name], expected[name]) < tolerance
