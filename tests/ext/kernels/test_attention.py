import functools

import numpy as np
import pytest
from support.attention_arithmetic import compute_int8_attention, compute_position_term, rotate_channels
from support.graphs import build_single_node_graph, compute_relative_error, run_graph, sample_normal
from support.guard_pages import copy_to_page_end
from support.native_runs import run_and_get_paths

from bigquant_spark.runtime import Batch, Session, evaluate

pytestmark = pytest.mark.usefixtures("kernel_set_name")

# name: (sequence lengths, head size, the shape of each weight, attributes)
CASES = {
    "plain": ([131, 1, 0, 64, 2, 45], 32, {}, {"heads": 2}),
    "odd_head_size": ([77, 19], 37, {}, {"heads": 2}),
    "narrow_head": ([70], 3, {}, {"heads": 3}),
    "causal_grouped": ([150, 7], 16, {}, {"heads": 4, "key_value_heads": 2, "keys_after": 0}),
    "sliding_window": ([203], 24, {"rotary": (203, 2, 12)}, {"heads": 1, "keys_before": 21, "keys_after": 9}),
    "own_key_only": ([133], 8, {}, {"heads": 1, "keys_before": 0, "keys_after": 0}),
    "partial_rotary": ([66, 30], 64, {"rotary": (70, 2, 17)}, {"heads": 2}),
    "relative_bias": ([98, 33], 20, {"relative_bias": (2, 41)}, {"heads": 2}),
    "positions": (
        [197, 0, 1, 65, 17],
        12,
        {"position_keys": (2, 150, 12), "position_queries": (2, 150, 12)},
        {"heads": 2},
    ),
    "position_keys": ([83, 16], 7, {"position_keys": (1, 150, 7)}, {"heads": 1, "keys_before": 37}),
    "position_queries": ([70], 19, {"position_queries": (2, 150, 19)}, {"heads": 2, "key_value_heads": 1}),
}


def compute_expected_sequence(x, weights, attrs, biases=None):
    head_count = attrs["heads"]
    key_value_heads = attrs.get("key_value_heads", head_count)
    columns = np.split(x, head_count + 2 * key_value_heads, axis=1)
    distances = np.arange(len(x)) - np.arange(len(x))[:, None]
    is_attended = (-attrs.get("keys_before", len(x)) <= distances) & (
        distances <= attrs.get("keys_after", len(x))
    )
    if "relative_bias" in weights:
        radius = weights["relative_bias"].shape[1] // 2
        biases = weights["relative_bias"][:, distances.clip(-radius, radius) + radius]
    outputs = []
    for head in range(head_count):
        key_index = head_count + head * key_value_heads // head_count
        queries, keys, values = columns[head], columns[key_index], columns[key_index + key_value_heads]
        if "rotary" in weights:
            queries, keys = (rotate_channels(part, weights["rotary"]) for part in (queries, keys))
        addends = []
        for key, tokens in (("position_keys", queries[:, None]), ("position_queries", keys)):
            if key in weights:
                radius = len(weights["position_indices"]) // 2
                entries = weights["position_indices"][distances.clip(-radius, radius) + radius]
                addends.append(compute_position_term(tokens, weights[key][head][entries]))
        if biases is not None:
            addends.append(biases[head])
        outputs.append(compute_int8_attention(queries, keys, values, addends, is_attended))
    return np.hstack(outputs)


@functools.cache
def build_case(name):
    lengths, head_size, weight_shapes, attrs = CASES[name]
    rng = np.random.default_rng(0)
    width = head_size * (attrs["heads"] + 2 * attrs.get("key_value_heads", attrs["heads"]))
    x = sample_normal(rng, sum(lengths), width) + sample_normal(rng, width)
    weights = {key: sample_normal(rng, *shape) / 2 for key, shape in weight_shapes.items()}
    if name.startswith("position"):  # entries in any order, some of which cover several distances
        weights["position_indices"] = np.repeat(rng.permutation(150), [1, 1, 3] * 50)[:-1].astype(np.int32)
        weights["position_indices"][0] = 149
    offsets = np.cumsum([0, *lengths])
    graph, batch = build_single_node_graph(
        "attention", x, weights=weights, token_offsets=offsets, min_int8_tokens=1, **attrs
    )
    rows = [row for row in np.split(x, offsets[1:-1]) if len(row)]
    return graph, batch, np.vstack([compute_expected_sequence(row, weights, attrs) for row in rows])


@pytest.mark.parametrize("name", CASES)
def test_int8_attention_matches_the_specified_bits_and_approximates_float(name):
    graph, batch, expected = build_case(name)
    for threads in (1, 3):
        actual, _ = run_and_get_paths(graph, batch, threads)
        np.testing.assert_array_equal(actual, expected)
    assert compute_relative_error(actual, evaluate(graph, batch)["y"]) < 0.015


@pytest.mark.usefixtures("guarded_buffers")
@pytest.mark.parametrize("first_only", [False, True])
@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("position")])
def test_float_attention_adds_the_position_terms(name, first_only):
    int8_graph, batch, _ = build_case(name)
    graph, _ = build_single_node_graph(
        "attention",
        batch.arrays["x0"],
        weights={key: copy_to_page_end(weight) for key, weight in int8_graph.nodes[0].weights.items()},
        token_offsets=batch.token_offsets,
        first_only=first_only,
        **CASES[name][-1],
    )
    assert compute_relative_error(run_graph(graph, batch), evaluate(graph, batch)["y"]) < 1e-6


def test_int8_attention_adds_the_bias_of_each_image_window(rng):
    x = sample_normal(rng, 2, 3, 49, 3 * 2 * 16)
    bias = sample_normal(rng, 3, 2, 49, 49)
    bias[1, :, :20, 20:] = -1e9
    weights = {"score_bias": bias.reshape(6, 49, 49)}
    graph, batch = build_single_node_graph("attention", x, weights=weights, heads=2, min_int8_tokens=1)
    expected = [
        [compute_expected_sequence(image[index], {}, {"heads": 2}, bias[index]) for index in range(3)]
        for image in x
    ]
    np.testing.assert_array_equal(run_graph(graph, batch), expected)


def test_int8_attention_is_exact_where_byte_products_are_largest(rng):
    signs = np.tile(np.float32([[1], [1], [-1], [-1]]), (20, 3 * 32))
    x = signs * rng.uniform(0.99, 1, signs.shape).astype(np.float32)
    x[:, :32] *= 1e-3  # uniform attention: every probability is near 255
    graph, batch = build_single_node_graph("attention", x[None], heads=1, min_int8_tokens=1)
    np.testing.assert_array_equal(run_graph(graph, batch)[0], compute_expected_sequence(x, {}, {"heads": 1}))


@pytest.mark.parametrize("distribution", ["outlier_channels", "attention_sink", "constant_channels"])
def test_int8_attention_stays_accurate(distribution, rng):
    queries, keys, values = sample_normal(rng, 3, 300, 32)
    if distribution == "outlier_channels":
        queries[:, :2] *= [100, 0.01]
        keys[:, :2] *= [0.01, 100]
        queries[:, 2] += 30
        keys[:, 3] += 300
        values[:, 4] *= 100
    elif distribution == "attention_sink":  # each other key has about 1 / 1000 of the first one's weight
        queries[:, 0] = 6
        keys[:, 0] = 0
        keys[0] = np.eye(32)[0] * 7
        values += np.linspace(-3, 3, 300, dtype=np.float32)[:, None]
    else:
        queries[:, :8] = 0.3
        keys[:, 4:12] = 0
        values[:, :8] = 1
    x = np.hstack([queries, keys, values])[None]
    graph, batch = build_single_node_graph("attention", x, heads=1, min_int8_tokens=1)
    assert compute_relative_error(run_graph(graph, batch), evaluate(graph, batch)["y"]) < 0.04


def test_attention_precision_depends_on_the_length_of_each_row(rng):
    x = sample_normal(rng, 39, 3 * 16)
    offsets = [0, 19, 39]
    float_graph, batch = build_single_node_graph("attention", x, token_offsets=offsets, heads=1)
    graph, _ = build_single_node_graph("attention", x, token_offsets=offsets, heads=1, min_int8_tokens=20)
    with Session(graph) as session:
        actual = session.run(batch, 1)["y"]
        assert [step.precision for step in session.describe_plan().steps] == ["int8"]
    np.testing.assert_array_equal(actual[:19], run_graph(float_graph, batch)[:19])
    np.testing.assert_array_equal(actual[19:], compute_expected_sequence(x[19:], {}, {"heads": 1}))


@pytest.mark.parametrize("column", [1, 21, 41], ids=["query", "key", "value"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_int8_attention_propagates_a_non_finite_input_to_its_row_only(column, value, rng):
    x = sample_normal(rng, 2, 70, 3 * 20)
    graph, batch = build_single_node_graph("attention", x.copy(), heads=1, min_int8_tokens=1)
    x[1, 0, column] = value
    actual = run_graph(graph, Batch({"x0": x}))
    np.testing.assert_array_equal(actual[0], run_graph(graph, batch)[0])
    assert not np.isfinite(actual[1]).all(axis=1).any()
