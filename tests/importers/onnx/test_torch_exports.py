"""Models as both of PyTorch's exporters write them."""

import warnings

import numpy as np
import pytest
from support import tiny_tokenizers
from support.onnx_oracle import (
    assert_close,
    assert_matches_onnx_runtime,
    create_session,
    list_ops,
    make_random_rows,
    run_row_by_row,
)

import bigquant_spark as bq

pytestmark = pytest.mark.slow
torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional


class FunctionalModule(nn.Module):
    def __init__(self, forward, **parts):
        super().__init__()
        self.function = forward
        self.parts = nn.ModuleDict(parts)

    def forward(self, x):
        return self.function(x, **self.parts)


@pytest.fixture(params=[False, True], ids=["torchscript", "dynamo"])
def export_model(request, tmp_path):
    """A function that exports a module with one of the exporters, and returns the path."""
    if request.param:
        pytest.importorskip("onnxscript")
    torch.manual_seed(0)

    def export_module(module, inputs, dynamic_axes=("batch",), **options):
        axes = dict(enumerate(dynamic_axes))
        if axes and request.param:
            options["dynamic_shapes"] = [axes] * len(inputs)
        elif axes:
            options["dynamic_axes"] = dict.fromkeys(inputs, axes)
        path = tmp_path / "model.onnx"
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                module.eval(),
                tuple(inputs.values()),
                path,
                input_names=list(inputs),
                dynamo=request.param,
                verbose=False,
                **options,
            )
        return path

    return export_module


def build_recommender():
    def forward(x, users, films, mlp):
        user = users(x[:, 0])
        item = films(x[:, 1])
        return (user * item).sum(1) + mlp(torch.cat([user, item], 1)).squeeze(1)

    mlp = nn.Sequential(nn.Linear(16, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 1))
    module = FunctionalModule(forward, users=nn.Embedding(9, 8), films=nn.Embedding(7, 8), mlp=mlp)
    return module, torch.randint(5, (2, 2))


def build_embedding_bag():
    return nn.Sequential(nn.EmbeddingBag(9, 8), nn.Linear(8, 3)), torch.randint(5, (2, 4))


def build_recurrent_network():
    lstm = nn.LSTM(4, 5, batch_first=True, bidirectional=True)
    gru = nn.GRU(10, 6, 2, batch_first=True)
    module = FunctionalModule(lambda x, lstm, gru: gru(lstm(x)[0])[1][-1], lstm=lstm, gru=gru)
    return module, torch.randn(2, 7, 4)


def build_1d_network():
    return nn.Sequential(
        nn.Conv1d(4, 8, 3, padding=2, dilation=2),
        nn.PReLU(8),
        nn.MaxPool1d(3, 2, ceil_mode=True),
        nn.Conv1d(8, 8, 3, padding=1, padding_mode="reflect", groups=2),
        nn.GroupNorm(2, 8),
        nn.ConvTranspose1d(8, 2, 3, 2),
        nn.LogSoftmax(1),
    ), torch.randn(2, 4, 20)


def build_inverted_residual():
    def forward(x, stem, depthwise, gate, project):
        x = stem(x)
        y = depthwise(x)
        return (project(y * gate(y)) + x).mean((2, 3))

    return FunctionalModule(
        forward,
        stem=nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.Hardswish()),
        depthwise=nn.Sequential(nn.Conv2d(8, 8, 5, 1, 2, groups=8), nn.SiLU()),
        gate=nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 8, 1), nn.Hardsigmoid()),
        project=nn.Conv2d(8, 8, 1),
    ), torch.randn(2, 3, 12, 10)


def build_segmenter():
    def forward(x, first, up):
        x = functional.gelu(first(x), approximate="tanh")
        small = functional.avg_pool2d(x, 3, 2, 1)
        resized = (functional.interpolate(small, size=(8, 8), mode=mode) for mode in ("nearest", "bilinear"))
        return functional.pixel_shuffle(torch.cat([up(small), *resized], 1), 2)

    module = FunctionalModule(forward, first=nn.Conv2d(3, 4, 3, padding=1), up=nn.ConvTranspose2d(4, 4, 2, 2))
    return module, torch.randn(2, 3, 8, 8)


def build_encoder():
    layer = nn.TransformerEncoderLayer(16, 4, 24, batch_first=True, activation="gelu")
    module = FunctionalModule(lambda x, layer: functional.normalize(layer(x).mean(1)), layer=layer)
    return module, torch.randn(2, 6, 16)


ENCODER_LAYER = ["linear", "attention", "linear", "layer_norm", "linear", "linear", "layer_norm"]
EXPECTED_OPS = {
    build_inverted_residual: ["conv", "conv", "global_pool", "linear", "binary", "conv", "global_pool"],
    build_encoder: [*ENCODER_LAYER, "global_pool", "unit_length"],
}


@pytest.mark.parametrize(
    "build_module",
    [
        build_recommender,
        build_embedding_bag,
        build_recurrent_network,
        build_1d_network,
        build_inverted_residual,
        build_segmenter,
        build_encoder,
    ],
)
def test_exported_module_matches_onnx_runtime(build_module, export_model, rng):
    module, example = build_module()
    path = export_model(module, {"x": example})
    model = bq.import_model(path)
    assert_matches_onnx_runtime(model, path, make_random_rows(model, 3, rng))
    assert "onnx_fallback" not in list_ops(model)
    if build_module in EXPECTED_OPS:
        assert list_ops(model) == EXPECTED_OPS[build_module]


def test_static_batch_size_in_a_reshape_is_removed(export_model, rng):
    parts = {"conv": nn.Conv2d(1, 4, 3), "last": nn.Linear(16, 3)}
    module = FunctionalModule(lambda x, conv, last: last(conv(x).relu().view(8, -1)), **parts)
    model = bq.import_model(export_model(module, {"x": torch.randn(8, 1, 4, 4)}, dynamic_axes=()))
    rows = make_random_rows(model, 8, rng)["x"]
    assert_close(model.predict(rows[:3]), module(torch.tensor(rows))[:3].detach().numpy())


def test_static_batch_size_in_initial_states_is_removed(export_model, rng):
    module = FunctionalModule(
        lambda x, rnn: rnn(x)[0], rnn=nn.RNN(3, 5, nonlinearity="relu", batch_first=True)
    )
    model = bq.import_model(export_model(module, {"x": torch.randn(4, 6, 3)}, dynamic_axes=()))
    rows = make_random_rows(model, 3, rng)["x"]
    assert_close(model.predict(rows), module(torch.tensor(rows)).detach().numpy())


def test_static_time_axis_is_not_mistaken_for_the_batch(export_model, rng):
    module = FunctionalModule(lambda x, lstm: lstm(x)[0], lstm=nn.LSTM(3, 4))
    path = export_model(module, {"x": torch.randn(5, 1, 3)}, dynamic_axes=())
    model = bq.import_model(path)
    rows = make_random_rows(model, 2, rng)["x"]
    assert_close(model.predict(rows), [create_session(path).run(None, {"x": row})[0] for row in rows])


class TextModel(nn.Module):
    def __init__(self, inner, pooled):
        super().__init__()
        self.inner = inner
        self.pooled = pooled

    def forward(self, input_ids, attention_mask):
        y = self.inner(input_ids=input_ids, attention_mask=attention_mask)[0]
        mask = attention_mask[..., None].float()
        return (y * mask).sum(1) / mask.sum(1).clamp(min=1e-9) if self.pooled else y


@pytest.mark.parametrize(
    ("family", "head", "attention", "pooled"),
    [
        ("Bert", "Model", "sdpa", True),
        ("Roberta", "ForSequenceClassification", "eager", False),
        ("MPNet", "Model", "eager", False),
    ],
)
def test_text_encoder_imports_as_fused_layers(family, head, attention, pooled, export_model, tmp_path):
    transformers = pytest.importorskip("transformers")
    tokenizer = tiny_tokenizers.build_word_piece_tokenizer()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    config = getattr(transformers, f"{family}Config")(
        vocab_size=tokenizer.get_vocab_size(),
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=24,
        max_position_embeddings=34,
        initializer_range=0.3,
        attn_implementation=attention,
    )
    ids = torch.randint(5, 50, (2, 7))
    inputs = {"input_ids": ids, "attention_mask": (ids * 0 + 1).tril(5)}
    module = TextModel(getattr(transformers, family + head)(config), pooled)
    path = export_model(module, inputs, ("batch", "tokens"))
    model = bq.import_model(path, tokenizer=tmp_path / "tokenizer.json", max_length=32, pooling="none")
    tokenizer.enable_truncation(32)
    ids = [tokenizer.encode(text).ids for text in tiny_tokenizers.TEXTS]
    (expected,) = run_row_by_row(
        path, {"input_ids": ids, "attention_mask": list(map(np.ones_like, ids))}
    ).values()
    for actual, expected_row in zip(model.predict(tiny_tokenizers.TEXTS), expected, strict=True):
        assert_close(actual, expected_row)
    body = [op for op in list_ops(model) if op != "global_pool"]
    assert sorted(body[:3]) == ["embedding", "embedding", "positions"]
    assert body[3:11] == ["layer_norm", *ENCODER_LAYER]


@pytest.mark.parametrize("family", ["ModernBert", "Qwen3"])
def test_rotary_transformer_runs_on_fused_kernels(family, export_model, rng):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 2}
    if family == "ModernBert":
        token_ids = {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "cls", "sep")}
        options = {"local_attention": 8, **token_ids}
        expected_attrs = {"keys_before": 4, "keys_after": 4}
    else:
        options = {"num_key_value_heads": 2, "head_dim": 8, "use_cache": False}
        expected_attrs = {"keys_after": 0, "key_value_heads": 2}
    config = getattr(transformers, f"{family}Config")(
        **sizes, **options, num_attention_heads=4, initializer_range=0.2
    )
    module = FunctionalModule(
        lambda x, encoder: encoder(input_ids=x, attention_mask=torch.ones_like(x)).last_hidden_state,
        encoder=getattr(transformers, f"{family}Model")(config),
    )
    path = export_model(module, {"x": torch.randint(50, (2, 20))}, ("batch", "tokens"))
    model = bq.import_model(path, max_length=80)
    fused_ops = {"embedding", "layer_norm", "linear", "concat", "attention", "gated_activation"}
    assert set(list_ops(model)) <= fused_ops
    last_attention = [node for node in model.graph.nodes if node.op == "attention"][-1]
    assert last_attention.attrs.items() >= expected_attrs.items()
    assert_matches_onnx_runtime(model, path, {"x": [rng.integers(50, size=length) for length in (1, 9, 80)]})
