"""PyTorch modules and exported programs, against their own outputs."""

import copy
import io

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from support import tiny_tokenizers
from support.onnx_oracle import assert_close

import bigquant_spark as bq

pytestmark = pytest.mark.slow
torch = pytest.importorskip("torch")
nn = torch.nn


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.users = nn.Embedding(9, 4)
        self.head = nn.Linear(7, 2)

    def forward(self, user, features):
        embedding = self.users(user)
        return {"scores": self.head(torch.cat([embedding, features], 1)), "embedding": embedding}


class BagOfTokens(nn.Module):
    def __init__(self, vocabulary_size):
        super().__init__()
        self.tokens = nn.Embedding(vocabulary_size, 8)

    def forward(self, ids, attention_mask):
        return (self.tokens(ids) * attention_mask[..., None]).sum(1) / attention_mask.sum(1, keepdim=True)


class DataDependentBranch(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


@pytest.fixture
def mlp():
    module = nn.Sequential(nn.Linear(3, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(), nn.Linear(32, 2))
    module[1].running_mean.normal_()
    return module


@torch.no_grad()
def compute_outputs(module, *arrays):
    return copy.deepcopy(module).float().eval()(*map(torch.tensor, arrays))


def test_module_is_traced_on_calibration_rows_and_left_unchanged(mlp, rng):
    mlp.double().train()
    mlp[3].eval()
    state = copy.deepcopy(mlp.state_dict())
    table = pd.DataFrame(rng.integers(9, size=(200, 3)), columns=["a", "b", "c"])
    model = bq.quantize(mlp, calibration=table, labels=["no", "yes"])
    assert [layer.training for layer in mlp] == [True, True, True, False, True]
    torch.testing.assert_close(mlp.state_dict(), state, rtol=0, atol=0)
    assert (model.column_names, model.labels, model.source.name) == (
        ("a", "b", "c"),
        ("no", "yes"),
        "Sequential",
    )
    np.testing.assert_allclose(model.predict(table), compute_outputs(mlp, table.to_numpy("f")), atol=0.05)


def test_inputs_and_outputs_keep_their_names(rng):
    module = Recommender()
    examples = {"features": torch.zeros(1, 3), "user": torch.zeros(1, dtype=torch.int64)}
    model = bq.import_model(module, example_inputs=examples)
    rows = {"user": rng.integers(9, size=5), "features": rng.standard_normal((5, 3), np.float32)}
    actual = model.predict(rows)
    assert list(actual) == ["scores", "embedding"]
    for name, expected in compute_outputs(module, *rows.values()).items():
        assert_close(actual[name], expected.numpy())


def test_image_options_supply_the_input_shape(rng):
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(4 * 6 * 10, 2))
    model = bq.import_model(module, resize=(8, 12), mean=0.5, std=0.25)
    pixels = rng.integers(256, size=(8, 12, 3), dtype=np.uint8)
    normalized = ((pixels / 255 - 0.5) / 0.25).astype("f").transpose(2, 0, 1)[None]
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    assert_close(model.predict([file.getvalue()]), compute_outputs(module, normalized).numpy())


def test_tokenizer_makes_the_token_axis_dynamic(tmp_path):
    tokenizer = tiny_tokenizers.build_word_piece_tokenizer()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    module = BagOfTokens(tokenizer.get_vocab_size())
    model = bq.import_model(module, tokenizer=tmp_path / "tokenizer.json", max_length=32)
    for text in "cat", "the cat sat on the mat, hello world":
        ids = np.array([tokenizer.encode(text).ids])
        assert_close(model.predict([text]), compute_outputs(module, ids, np.ones_like(ids)).numpy())


def test_nan_reaches_the_modules_own_replacement():
    class Imputed(nn.Linear):
        def forward(self, x):
            return super().forward(torch.where(x.isnan(), torch.tensor([1.0, 2.0]), x))

    module = Imputed(2, 1)
    rows = np.array([[np.nan, 5], [4, np.nan]], np.float32)
    model = bq.import_model(module, example_inputs=torch.ones(1, 2))
    assert_close(model.predict(rows), compute_outputs(module, rows).numpy())


@pytest.mark.parametrize(
    ("module", "examples", "error", "message"),
    [
        (nn.Linear(3, 2), None, bq.InputError, "Pass calibration rows, or .* example_inputs"),
        (nn.Linear(3, 2), torch.ones(1, 4), bq.InputError, r"fails on \(input: float32\[1, 4\]\)"),
        (nn.Linear(3, 2), ["text"], bq.InputError, "must be numbers of one shape"),
        (
            nn.Bilinear(3, 3, 2),
            (torch.ones(1, 3), torch.ones(2, 3)),
            bq.InputError,
            "must count the same rows",
        ),
        (nn.Softmax(0), torch.rand(2, 3), bq.ModelError, "does not score the rows of a batch independently"),
        (DataDependentBranch(), torch.ones(1, 3), bq.ModelError, "cannot branch on the values of a tensor"),
    ],
)
def test_module_that_cannot_be_traced_is_rejected(module, examples, error, message):
    with pytest.raises(error, match=message):
        bq.import_model(module, example_inputs=examples)


@pytest.mark.parametrize("dynamic_shapes", [None, [{0: torch.export.Dim.DYNAMIC}]], ids=["static", "dynamic"])
def test_pt2_file_matches_its_module(mlp, dynamic_shapes, rng, tmp_path):
    program = torch.export.export(mlp.eval(), (torch.rand(4, 3),), dynamic_shapes=dynamic_shapes)
    torch.export.save(program, tmp_path / "model.pt2")
    rows = rng.standard_normal((7, 3), np.float32)
    source = program if dynamic_shapes else tmp_path / "model.pt2"
    assert_close(bq.import_model(source).predict(rows), compute_outputs(mlp, rows).numpy())
