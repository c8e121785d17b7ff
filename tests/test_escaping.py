"""Control sequences in a model file's names do not reach the terminal."""

import pickle
import subprocess
import sys
import traceback

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from support import small_models
from support.bigdl_files import BigDLWriter
from support.checkpoints import write_bert, write_json
from support.file_mutation import rewrite_file

import bigquant_spark as bq
from bigquant_spark.cli import main
from bigquant_spark.errors import escape_unprintable

# Sets the window title, clears the screen with a C1 control, returns the cursor and reverses the text.
CONTROLS = "\x1b]0;title\x07\x9b2J\r\u202e"
ESCAPED = r"\x1b]0;title\x07\x9b2J\r\u202e"


def assert_escaped(text):
    assert ESCAPED in text
    assert text.replace("\n", "").isprintable()


def write_onnx(directory, op_type="Relu", external=False, **attributes):
    x, weight, product, y = (name + CONTROLS for name in ("x", "w", "product", "y"))
    nodes = [
        helper.make_node("MatMul", [x, weight], [product], name=f"first{CONTROLS}"),
        helper.make_node(op_type, [product], [y], name=f"second{CONTROLS}", **attributes),
    ]
    tensor = numpy_helper.from_array(np.eye(32, dtype=np.float32), weight)
    if external:
        onnx.external_data_helper.set_external_data(tensor, f"missing{CONTROLS}.bin")
        tensor.ClearField("raw_data")
    inputs, outputs = ([helper.make_tensor_value_info(n, TensorProto.FLOAT, ["N", 32])] for n in (x, y))
    graph = helper.make_graph(nodes, CONTROLS, inputs, outputs, [tensor])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])
    (path := directory / "model.onnx").write_bytes(model.SerializeToString())
    return path


def write_unknown_onnx_operator(directory):
    return write_onnx(directory, f"Op{CONTROLS}")


def write_unknown_onnx_domain(directory):
    return write_onnx(directory, domain=CONTROLS)


def write_missing_onnx_data(directory):
    return write_onnx(directory, external=True)


def write_unknown_bigdl_layer(directory):
    writer = BigDLWriter(directory)
    return writer.save(writer.encode_module(f"Layer{CONTROLS}", name=CONTROLS))


def write_unknown_sentence_module(directory):
    write_json(write_bert(directory) / "modules.json", [{"type": CONTROLS, "path": ""}])
    return directory


def write_invalid_tokenizer(directory):
    write_json(write_bert(directory) / "tokenizer_config.json", {"tokenizer_class": "TokenizersBackend"})
    write_json(directory / "tokenizer.json", {"version": CONTROLS})
    return directory


def write_unknown_format_version(directory):
    small_models.build_tabular_model().save(path := directory / "model.bq")
    rewrite_file(path, lambda header, _: header.update(format_version=CONTROLS))
    return path


@pytest.mark.parametrize(
    "write_model",
    [
        write_unknown_onnx_operator,
        write_unknown_onnx_domain,
        write_missing_onnx_data,
        write_unknown_bigdl_layer,
        write_unknown_sentence_module,
        write_invalid_tokenizer,
        write_unknown_format_version,
    ],
)
def test_errors_and_their_causes_are_escaped(write_model, tmp_path, capsys):
    path = write_model(tmp_path)
    with pytest.raises(bq.BigQuantError) as caught:
        (bq.load if path.suffix == ".bq" else bq.import_model)(path)
    assert_escaped("".join(traceback.format_exception(caught.value)))
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    assert main(["inspect", str(path)]) == 1
    assert_escaped(capsys.readouterr().err)


def test_the_interpreter_prints_an_escaped_traceback(tmp_path):
    script = "import sys, bigquant_spark as bq; bq.import_model(sys.argv[1])"
    command = [sys.executable, "-c", script, write_invalid_tokenizer(tmp_path)]
    stderr = subprocess.run(command, capture_output=True).stderr.decode()
    assert "direct cause" in stderr
    assert_escaped(stderr)


def test_commands_print_escaped_names(tmp_path, capfd, rng):
    source = str(write_onnx(tmp_path))
    saved = str(tmp_path / "model.bq")
    rows = str(tmp_path / "rows.npy")
    np.save(rows, rng.normal(size=(200, 32)).astype(np.float32))
    assert main(["quantize", source, "-o", saved, "--calibration", rows]) == 0
    for arguments in ["inspect", saved], ["profile", saved], ["compare", source, saved, "--input", rows]:
        assert main(arguments) == main([*arguments, "--json"]) == 0
        assert_escaped("".join(capfd.readouterr()))


def test_input_errors_are_escaped_and_names_are_unchanged(tmp_path):
    model = bq.import_model(write_onnx(tmp_path))
    assert_escaped(repr(model))
    assert list(model.graph.inputs) == [f"x{CONTROLS}"]
    with pytest.raises(bq.InputError) as caught:
        model.predict({"a": np.zeros((1, 16)), "b": np.zeros((1, 31))})
    assert_escaped(str(caught.value))


def test_escape_unprintable_keeps_printable_text_and_is_idempotent():
    text = 'it\'s "naïve" 中文 C:\\models'
    assert escape_unprintable(text + CONTROLS + "\n") == text + ESCAPED + r"\n"
    assert escape_unprintable(text + ESCAPED + "\n", keep="\n") == text + ESCAPED + "\n"
