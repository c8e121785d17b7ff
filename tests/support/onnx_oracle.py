"""ONNX Runtime as the oracle for imported models, and small ONNX files written in the textual syntax."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime

_NUMPY_DTYPES = {"float": "float32", "double": "float64", "string": "object"}


def write_onnx_model(directory, text, opset=17, **weights):
    """Writes the graph in `text` to model.onnx, with `weights` as initializers, and returns the path."""
    header = f'<ir_version: 8, opset_import: ["": {opset}, "ai.onnx.ml": 2, "com.microsoft": 1, "own": 1]>'
    model = onnx.parser.parse_model(f"{header}\n{text}")
    for name, weight in weights.items():
        array = np.asarray(weight)
        if array.dtype.kind == "f":
            array = array.astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    path = directory / "model.onnx"
    onnx.save(model, path)
    return path


def write_onnx_nodes(directory, inputs, nodes, opset=17, **weights):
    """Like `write_onnx_model`, for `nodes` that are separated by semicolons and compute a float output `y`."""
    body = nodes.replace(";", "\n")
    return write_onnx_model(directory, f"g ({inputs}) => (float[] y) {{ {body} }}", opset, **weights)


def create_session(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    # Or int8 accumulators saturate on AVX2.
    options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(path, options)


def run_row_by_row(path, rows, **constants):
    """Runs ONNX Runtime on each row as a batch of one. Returns a list of the results for each output."""
    session = create_session(path)
    dtypes = {}
    for value in session.get_inputs():
        element_type = value.type.removeprefix("tensor(").removesuffix(")")
        dtypes[value.name] = _NUMPY_DTYPES.get(element_type, element_type)
    constant_feeds = {name: np.array(value, dtypes[name]) for name, value in constants.items()}
    outputs = {output.name: [] for output in session.get_outputs()}
    for row in zip(*rows.values(), strict=True):
        feeds = {name: np.array([value], dtypes[name]) for name, value in zip(rows, row, strict=True)}
        for name, batch in zip(outputs, session.run(None, constant_feeds | feeds), strict=True):
            outputs[name].append(batch[0])
    return outputs


def make_random_rows(model, row_count, rng, integer_limit=5):
    """Returns normal floats, or integers from 0 to below `integer_limit`, for each of the model's inputs."""
    rows = {}
    for name, input_type in model.graph.inputs.items():
        shape = (row_count, *input_type.shape)
        if "float" in input_type.dtype:
            rows[name] = rng.normal(size=shape).astype(np.float32)
        else:
            rows[name] = rng.integers(integer_limit, size=shape)
    return rows


def predict_outputs(model, rows):
    """Like `model.predict`, but returns a dict even for a single output."""
    result = model.predict(rows)
    return result if isinstance(result, dict) else {next(iter(model.graph.outputs)): result}


def assert_close(actual, expected):
    """The tolerance is 1e-4 of the largest expected magnitude."""
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * np.abs(expected).max())


def assert_matches_onnx_runtime(model, path, rows, **constants):
    actual = predict_outputs(model, rows)
    expected = run_row_by_row(path, rows, **constants)
    assert actual.keys() == expected.keys()
    for name in actual:
        assert_close(np.concatenate(actual[name], axis=None), np.concatenate(expected[name], axis=None))
        assert list(map(np.shape, actual[name])) == list(map(np.shape, expected[name]))


def list_ops(model):
    """Returns the model's operators in order, without the reshapes, which do no work."""
    return [node.op for node in model.graph.nodes if node.op != "reshape"]
