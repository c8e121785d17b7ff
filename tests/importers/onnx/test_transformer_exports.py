"""Small random transformers, as PyTorch exports them and as ONNX Runtime's tools rewrite them."""

import warnings

import numpy as np
import pytest
from support.onnx_oracle import assert_close, assert_matches_onnx_runtime, list_ops, run_row_by_row

import bigquant_spark as bq

pytestmark = pytest.mark.slow
torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

MAX_LENGTH = 80
SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": MAX_LENGTH,
    "initializer_range": 0.2,
    "bos_token_id": 0,
}
DEBERTA = {
    "relative_attention": True,
    "pooler_hidden_size": 32,
    "intermediate_size": 24,
    "position_buckets": 16,
}


class FirstOutput(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids=input_ids, attention_mask=attention_mask)[0]


def export_module(path, module, inputs, axes):
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            path,
            input_names=list(inputs),
            output_names=["y"],
            dynamo=False,
            opset_version=17,
            dynamic_axes=dict.fromkeys(inputs, axes),
        )
    return path


def export_transformer(directory, class_name, **config_values):
    torch.manual_seed(0)
    model_class = getattr(transformers, class_name)
    model = model_class(model_class.config_class(**SIZES | config_values))
    ids = torch.randint(3, 50, (2, 9))
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    return export_module(directory / "model.onnx", FirstOutput(model), inputs, {0: "batch", 1: "tokens"})


def check_transformer(path, rng):
    """Returns the imported model, after comparing it with ONNX Runtime at several lengths."""
    model = bq.import_model(path, max_length=MAX_LENGTH)
    ids = [rng.integers(3, 50, size=length) for length in (1, 9, MAX_LENGTH)]
    expected = run_row_by_row(path, {"input_ids": ids, "attention_mask": list(map(np.ones_like, ids))})["y"]
    for actual_row, expected_row in zip(model.predict(ids), expected, strict=True):
        assert_close(actual_row, expected_row)
    return model


def list_attention_weights(model):
    return [sorted(node.weights) for node in model.graph.nodes if node.op == "attention"]


@pytest.mark.parametrize(
    ("config_values", "expected_tables"),
    [
        ({"pos_att_type": ["p2c", "c2p"], "conv_kernel_size": 3}, ["position_keys", "position_queries"]),
        ({"pos_att_type": ["c2p"], "position_buckets": -1, "num_attention_heads": 1}, ["position_keys"]),
        (
            {"pos_att_type": ["p2c"], "share_att_key": True, "norm_rel_ebd": "layer_norm"},
            ["position_queries"],
        ),
    ],
)
def test_deberta_position_terms_are_fused(config_values, expected_tables, tmp_path, rng):
    path = export_transformer(tmp_path, "DebertaV2ForSequenceClassification", **DEBERTA | config_values)
    expected = [["position_indices", *expected_tables]] * 2
    assert list_attention_weights(check_transformer(path, rng)) == expected

    static_model = bq.import_model(
        path, input_shapes={"input_ids": (9,)}, constants={"attention_mask": [[1] * 9]}
    )
    assert list_attention_weights(static_model) == expected
    rows = {"input_ids": rng.integers(50, size=(2, 9))}
    assert_matches_onnx_runtime(static_model, path, rows, attention_mask=[[1] * 9])


@pytest.mark.parametrize(
    ("class_name", "config_values"),
    [
        ("CLIPTextModelWithProjection", {"eos_token_id": 2}),
        ("CLIPTextModelWithProjection", {"eos_token_id": 7}),
        ("Qwen3ForSequenceClassification", {"num_key_value_heads": 1, "head_dim": 8, "pad_token_id": 7}),
    ],
)
def test_pooling_by_token_index_matches(class_name, config_values, tmp_path, rng):
    path = export_transformer(tmp_path, class_name, intermediate_size=24, use_cache=False, **config_values)
    assert "gather_tokens" in list_ops(check_transformer(path, rng))


@pytest.mark.parametrize(
    ("class_name", "config_values"),
    [
        ("RoFormerModel", {"intermediate_size": 24}),
        ("GPTJModel", {"rotary_dim": 8, "eos_token_id": 0, "use_cache": False}),
    ],
)
def test_interleaved_rotary_positions_are_fused(class_name, config_values, tmp_path, rng):
    model = check_transformer(export_transformer(tmp_path, class_name, **config_values), rng)
    assert list_attention_weights(model) == [["rotary"]] * 2
    assert not {"take", "concat", "slice"} & set(list_ops(model))


def test_output_of_the_transformer_optimizer_has_the_layers_of_its_input(tmp_path, rng):
    optimizer = pytest.importorskip("onnxruntime.transformers.optimizer")
    path = export_transformer(tmp_path, "BertModel", intermediate_size=24, attn_implementation="eager")
    optimized = optimizer.optimize_model(str(path), "bert", num_heads=2, hidden_size=32, opt_level=0)
    operator_counts = optimized.get_fused_operator_statistics()
    assert all(
        operator_counts[op] for op in ("Attention", "EmbedLayerNormalization", "SkipLayerNormalization")
    )
    optimized.save_model_to_file(str(tmp_path / "optimized.onnx"))
    actual = list_ops(check_transformer(tmp_path / "optimized.onnx", rng))
    assert sorted(actual) == sorted(list_ops(bq.import_model(path, max_length=MAX_LENGTH)))


class PackedLstm(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = torch.nn.LSTM(4, 8, batch_first=True, bidirectional=True)

    def forward(self, x, lengths):
        packed = torch.nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        outputs, (state, _) = self.lstm(packed)
        padded, _ = torch.nn.utils.rnn.pad_packed_sequence(outputs, batch_first=True, total_length=6)
        return padded.sum(1) + state.transpose(0, 1).flatten(1)


def test_packed_sequences_need_no_fallback(tmp_path, rng):
    inputs = {"x": torch.randn(3, 6, 4), "lengths": torch.tensor([3, 6, 2])}
    path = export_module(tmp_path / "model.onnx", PackedLstm(), inputs, {0: "batch"})
    model = bq.import_model(path)
    assert "onnx_fallback" not in list_ops(model)
    assert_matches_onnx_runtime(
        model, path, {"x": rng.normal(size=(3, 6, 4)), "lengths": np.array([1, 6, 4])}
    )
