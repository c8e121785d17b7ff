"""RNN, GRU and LSTM with a length for each sequence."""

import numpy as np
import pytest
from support.onnx_oracle import assert_matches_onnx_runtime, list_ops, write_onnx_model

import bigquant_spark as bq

STEP_COUNT = 6
HIDDEN_SIZE = 32
GATE_COUNTS = {"RNN": 1, "GRU": 3, "LSTM": 4}


def write_recurrent_model(directory, rng, op, direction, has_initial_state=False, attrs="", **constants):
    direction_count = 2 if direction == "bidirectional" else 1
    gates_size = GATE_COUNTS[op] * HIDDEN_SIZE
    weights = {
        "w": rng.normal(size=(direction_count, gates_size, 4)) / 2,
        "r": rng.normal(size=(direction_count, gates_size, HIDDEN_SIZE)) / 8,
        "b": rng.normal(size=(direction_count, 2 * gates_size)) / 2,
    }
    states = ["h", "c"] if op == "LSTM" else ["h"]
    initial_states = [f"initial_{state}" for state in states] if has_initial_state else []
    weights |= {name: rng.normal(size=(direction_count, 1, HIDDEN_SIZE)) for name in initial_states}
    inputs = f"float[N, {STEP_COUNT}, 4] x" + ("" if constants else ", int32[N] lengths")
    outputs = ", ".join(f"float[] final_{state}" for state in states)
    transposes = "\n".join(f"final_{state} = Transpose <perm = [1, 0, 2]> ({state})" for state in states)
    text = f"""g ({inputs}) => (float[] y, {outputs}) {{
        time_major = Transpose <perm = [1, 0, 2]> (x)
        sequence, {", ".join(states)} = {op} <hidden_size = {HIDDEN_SIZE}, direction = "{direction}" {attrs}> (
            {", ".join(["time_major", "w", "r", "b", "lengths", *initial_states])})
        y = Transpose <perm = [2, 0, 1, 3]> (sequence)
        {transposes}
    }}"""
    return write_onnx_model(directory, text, **weights, **constants)


def make_rows(rng, lengths):
    x = rng.normal(size=(len(lengths), STEP_COUNT, 4)).astype(np.float32)
    return {"x": x, "lengths": np.int32(lengths)}


@pytest.mark.parametrize("has_initial_state", [False, True])
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("op", "attrs"), [("RNN", ""), ("GRU", ""), ("GRU", ", linear_before_reset = 1"), ("LSTM", "")]
)
def test_sequence_lengths_match_onnx_runtime(op, attrs, direction, has_initial_state, tmp_path, rng):
    path = write_recurrent_model(tmp_path, rng, op, direction, has_initial_state, attrs)
    model = bq.import_model(path)
    assert list_ops(model).count("recurrent") == (2 if direction == "bidirectional" else 1)
    assert_matches_onnx_runtime(model, path, make_rows(rng, [3, 6, 1, 0, 5, 2]))


def test_constant_sequence_length_matches_onnx_runtime(tmp_path, rng):
    path = write_recurrent_model(tmp_path, rng, "GRU", "bidirectional", True, lengths=np.int32([4]))
    assert_matches_onnx_runtime(bq.import_model(path), path, {"x": make_rows(rng, [4, 4])["x"]})


@pytest.mark.parametrize("length", [-1, STEP_COUNT + 1])
def test_sequence_length_out_of_range_is_a_row_error(length, tmp_path, rng):
    model = bq.import_model(write_recurrent_model(tmp_path, rng, "LSTM", "forward"))
    with pytest.raises(bq.InputError, match="lengths"):
        model.predict(make_rows(rng, [3, length]))


def test_quantized_row_depends_on_neither_its_padding_nor_its_batch(tmp_path, rng):
    path = write_recurrent_model(tmp_path, rng, "LSTM", "bidirectional")
    rows = make_rows(rng, rng.integers(1, STEP_COUNT + 1, 200))
    bq.quantize(path, calibration=rows).save(tmp_path / "model.bq")
    model = bq.load(tmp_path / "model.bq")
    assert "float32" not in [node.precision for node in model.graph.nodes if node.op == "recurrent"]
    expected = model.predict(rows)["y"]
    index = int(rows["lengths"].argmin())
    rows["x"][index, 1:] = 0
    actual = model.predict({name: column[index : index + 1] for name, column in rows.items()})["y"]
    np.testing.assert_array_equal(actual[0], expected[index])
