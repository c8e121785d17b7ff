"""Text architectures that are not native, against transformers on small random checkpoints."""

import shutil

import numpy as np
import pytest
from support import tiny_tokenizers
from support.checkpoints import create_pooling_module, rewrite_weights, update_json, write_modules
from support.huggingface_oracles import (
    assert_matches,
    compute_embeddings,
    compute_text_logits,
    randomize_weights,
    torch,
    transformers,
)

import bigquant_spark as bq
from bigquant_spark.importers.exported import extras, torch_export
from bigquant_spark.postprocessing.answer import Answer

pytestmark = pytest.mark.slow

TEXTS = ["The cat sat on the mat.", "", "Café 中文 </s> [SEP] hello", "sitting cats " * 100]
NLI_LABELS = dict(enumerate(["contradiction", "neutral", "entailment"]))


def save_checkpoint(directory, model_class, tokenizer_class, tokenizer, **settings):
    config = model_class.config_class(vocab_size=tokenizer.get_vocab_size(), **settings)
    randomize_weights(model_class(config)).save_pretrained(directory)
    tokenizer.save(str(directory / "tokenizer.json"))
    update_json(directory / "tokenizer_config.json", tokenizer_class=tokenizer_class, model_max_length=40)
    return directory


def save_megatron_bert(directory, class_suffix, **settings):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_hidden_layers": 1}
    model_class = getattr(transformers, f"MegatronBert{class_suffix}")
    tokenizer = tiny_tokenizers.build_word_piece_tokenizer()
    return save_checkpoint(directory, model_class, "BertTokenizer", tokenizer, **sizes, **settings)


def list_ops(model):
    return [node.op for node in model.graph.nodes]


def test_bart_classifier_matches_transformers(tmp_path):
    sizes = {"layers": 1, "attention_heads": 4, "ffn_dim": 48}
    settings = {f"{part}_{key}": size for part in ("encoder", "decoder") for key, size in sizes.items()}
    tokenizer = tiny_tokenizers.build_bpe_tokenizer()
    model_class = transformers.BartForSequenceClassification
    save_checkpoint(
        tmp_path, model_class, "BartTokenizer", tokenizer, d_model=32, id2label=NLI_LABELS, **settings
    )
    model = bq.import_model(tmp_path, pair=False)
    assert_matches(model.predict(TEXTS), compute_text_logits(tmp_path, TEXTS))
    assert model.labels == tuple(NLI_LABELS.values())
    assert list_ops(model).count("attention") == 3
    assert bq.compare(model, bq.quantize(model), TEXTS).outputs[0].relative_error < 0.05


def test_tokenizer_that_is_not_native_comes_from_transformers(tmp_path):
    sizes = {"embedding_size": 16, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
    tokenizer = tiny_tokenizers.build_unigram_tokenizer()
    model_class = transformers.AlbertForSequenceClassification
    save_checkpoint(tmp_path, model_class, "AlbertTokenizer", tokenizer, num_hidden_layers=2, **sizes)
    special_tokens = {"bos": "<s>", "cls": "<s>", "eos": "</s>", "sep": "</s>", "mask": "<mask>"}
    update_json(
        tmp_path / "tokenizer_config.json", **{f"{key}_token": text for key, text in special_tokens.items()}
    )
    source_tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    source = model_class.from_pretrained(tmp_path)
    pairs = [(TEXTS[0], TEXTS[3]), ("the cat", "sat on")]
    with torch.no_grad():
        expected = [
            source(**source_tokenizer(*pair, truncation=True, return_tensors="pt")).logits for pair in pairs
        ]
    assert_matches(bq.import_model(tmp_path, pair=True).predict(pairs), torch.cat(expected).numpy())


def test_answer_head_has_start_and_end_logits(tmp_path):
    save_megatron_bert(tmp_path, "ForQuestionAnswering")
    model = bq.import_model(tmp_path)
    assert isinstance(model.postprocessor, Answer)
    pair = "the cat", "hello world sat"
    inputs = transformers.AutoTokenizer.from_pretrained(tmp_path)(*pair, return_tensors="pt")
    with torch.no_grad():
        outputs = transformers.AutoModelForQuestionAnswering.from_pretrained(tmp_path)(**inputs)
    (actual,) = model.with_options(postprocessor=bq.RawOutputs()).predict([pair])
    assert_matches(actual, np.stack([outputs.start_logits[0], outputs.end_logits[0]], axis=1))


@pytest.fixture(scope="module")
def embedder_with_onnx(tmp_path_factory):
    """A sentence-transformers checkpoint, with an ONNX file as Optimum writes one."""
    directory = save_megatron_bert(tmp_path_factory.mktemp("embedder"), "Model")
    write_modules(directory, create_pooling_module(pooling_mode_cls_token=True), ("Normalize", {}))
    names = ["input_ids", "attention_mask", "token_type_ids"]
    (directory / "onnx").mkdir()
    torch.onnx.export(
        transformers.AutoModel.from_pretrained(directory),
        tuple(torch.ones(2, 5, dtype=torch.int64) for _ in names),
        directory / "onnx" / "model.onnx",
        input_names=names,
        output_names=["last_hidden_state", "pooler_output"],
        dynamic_shapes=[{0: "batch", 1: "sequence"}] * 3,
        verbose=False,
    )
    return directory


@pytest.fixture
def embedder(embedder_with_onnx, tmp_path):
    return shutil.copytree(embedder_with_onnx, tmp_path / "embedder")


def test_onnx_file_of_the_repository_is_used_and_verified(embedder, monkeypatch, caplog):
    monkeypatch.delattr(torch_export, "export_module")
    assert_matches(bq.import_model(embedder).predict(TEXTS), compute_embeddings(embedder, TEXTS))
    assert "not compared" not in caplog.text


def test_onnx_file_that_differs_from_the_checkpoint_is_not_used(embedder, caplog):
    rewrite_weights(embedder, lambda tensors: tensors | {"encoder.ln.bias": tensors["encoder.ln.bias"] + 1})
    assert_matches(bq.import_model(embedder).predict(TEXTS), compute_embeddings(embedder, TEXTS))
    assert "does not match the source model" in caplog.text


def test_onnx_file_needs_no_pytorch(embedder, monkeypatch, caplog):
    expected = compute_embeddings(embedder, TEXTS)
    monkeypatch.setattr(extras, "find_spec", lambda name: None)
    assert_matches(bq.import_model(embedder).predict(TEXTS), expected)
    assert "not compared with the PyTorch model, because torch is not installed" in caplog.text
    shutil.rmtree(embedder / "onnx")
    with pytest.raises(bq.SetupError, match=r"has no ONNX file.*pip install 'bigquant_spark\[torch\]'"):
        bq.import_model(embedder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"auto_map": {"AutoModel": "code.Model"}}, "never run"),
        ({"model_type": "unheard-of"}, "unknown to transformers"),
        ({"architectures": ["MegatronBertForSequenceClassification"]}, "lacks 2 weights.*classifier.bias"),
        ({"architectures": ["MegatronBertForMultipleChoice"]}, "architectures = .* is not supported"),
    ],
)
def test_checkpoint_that_cannot_be_reproduced_is_rejected(changes, message, tmp_path):
    save_megatron_bert(tmp_path, "Model")
    update_json(tmp_path / "config.json", **changes)
    with pytest.raises(bq.ModelError, match=message):
        bq.import_model(tmp_path)


def test_pickled_weights_are_not_read(tmp_path):
    save_megatron_bert(tmp_path, "Model")
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(bq.ModelError, match=r"Pickled weights \(pytorch_model.bin\) are not read"):
        bq.import_model(tmp_path)


@pytest.mark.hub
def test_repository_with_only_an_onnx_file_imports_by_id(caplog):
    model = bq.import_model("Xenova/all-MiniLM-L6-v2")
    actual = model.predict(TEXTS[:3])
    expected = compute_embeddings("sentence-transformers/all-MiniLM-L6-v2", TEXTS[:3])
    assert_matches(actual / np.linalg.norm(actual, axis=1, keepdims=True), expected)
    assert "because it has no model.safetensors" in caplog.text
