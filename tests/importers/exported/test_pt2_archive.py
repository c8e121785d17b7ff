"""A `.pt2` file imports only if it has nothing but tensors and operators."""

import io
import json
import zipfile

import numpy as np
import pytest
from support.onnx_oracle import assert_close

import bigquant_spark as bq

pytestmark = pytest.mark.slow
torch = pytest.importorskip("torch")

PROGRAM = "models/model.json"


class Network(torch.nn.Module):
    """Its program has a subgraph, a string argument, a keyword argument, a constant and shape arithmetic."""

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleDict({"first layer": torch.nn.Linear(4, 4)})
        self.shift = torch.arange(4.0)

    def forward(self, x, *, gate):
        with torch.no_grad():
            doubled = 2 * x
        y = torch.nn.functional.gelu(self.layers["first layer"](doubled), approximate="tanh") + self.shift
        return {"scores": y.reshape(x.shape[0] * 3, 4).reshape(x.shape[0], -1) * gate}


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    return Network().eval()


@pytest.fixture(scope="module")
def entries(network):
    """The content of the archive's entries, by their names below its root directory."""
    batch_axis = {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(
        network,
        (torch.rand(2, 3, 4),),
        {"gate": torch.rand(2, 12)},
        dynamic_shapes={"x": batch_axis, "gate": batch_axis},
    )
    file = io.BytesIO()
    torch.export.save(program, file)
    with zipfile.ZipFile(file) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def write_archive(directory, entries):
    with zipfile.ZipFile(directory / "model.pt2", "w") as archive:
        for name, content in entries.items():
            archive.writestr(f"model/{name}", content)
    return directory / "model.pt2"


def test_program_imports_without_evaluating_its_guards(network, entries, rng, tmp_path):
    program = json.loads(entries[PROGRAM]) | {"guards_code": ["undefined_name"]}
    model = bq.import_model(write_archive(tmp_path, entries | {PROGRAM: json.dumps(program)}))
    x, gate = rng.random((5, 3, 4), np.float32), rng.random((5, 12), np.float32)
    expected = network(torch.tensor(x), gate=torch.tensor(gate))["scores"]
    assert_close(model.predict({"x": x, "gate": gate}), expected.detach().numpy())


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        (PROGRAM, '"expr_str": "', '"expr_str": "len([]) + ', "the expr_str"),
        (PROGRAM, "torch.ops.aten.gelu.default", "torch.get_num_threads", "the target"),
        (PROGRAM, "torch.ops.aten.gelu.default", "torch.ops.aten.from_file.default", "the target"),
        (PROGRAM, '"name": "x"', '"name": "x = y"', "the name"),
        (PROGRAM, "first layer.weight", 'first\\"layer.weight', "the parameter_name"),
        (PROGRAM, "scores", "scores()", "the context"),
        ("data/weights/model_weights_config.json", 'pickle": false', 'pickle": true', "pickled objects"),
    ],
)
def test_string_that_could_be_evaluated_is_rejected(entries, name, old, new, message, tmp_path):
    path = write_archive(tmp_path, entries | {name: entries[name].decode().replace(old, new)})
    with pytest.raises(bq.ModelError, match=f"has {message} .* could run as code"):
        bq.import_model(path)


@pytest.mark.parametrize(
    "name", ["data/sample_inputs/model.pt", "data/constants/opaque_obj_0", "data/aotinductor/model/model.so"]
)
def test_entry_with_an_object_is_rejected(entries, name, tmp_path):
    content = io.BytesIO()
    torch.save(range(3), content)
    with pytest.raises(bq.ModelError, match=f"{name}, which PyTorch could run as code"):
        bq.import_model(write_archive(tmp_path, entries | {name: content.getvalue()}))


def test_corrupt_file_is_rejected(tmp_path):
    (tmp_path / "model.pt2").write_bytes(b"corrupt")
    with pytest.raises(bq.ModelError, match=r"is not a valid \.pt2 file"):
        bq.import_model(tmp_path / "model.pt2")
