"""Settings that may change the result are rejected by name, and metadata is accepted. Needs no PyTorch."""

import re

import numpy as np
import pytest
from support import tiny_tokenizers as tiny
from support.checkpoints import (
    HIDDEN_SIZE,
    create_pooling_module,
    update_json,
    write_bert,
    write_json,
    write_modules,
)
from support.onnx_oracle import write_onnx_model

from bigquant_spark.errors import ModelError
from bigquant_spark.importers import import_model


@pytest.fixture
def directory(tmp_path):
    dense = "Dense", {"in_features": HIDDEN_SIZE, "out_features": 4}
    return write_modules(write_bert(tmp_path / "model"), create_pooling_module(), dense, ("Normalize", {}))


@pytest.mark.parametrize(
    ("filename", "key", "value"),
    [
        ("config.json", "position_embedding_type", "relative_key"),
        ("config.json", "is_decoder", True),
        ("config.json", "hidden_act", "mish"),
        ("config.json", "auto_map", {"AutoModel": "custom.Model"}),
        ("config.json", "quantization_config", {"bits": 4}),
        ("config.json", "transformers_weights", "other.safetensors"),
        ("config.json", "configuration_files", ["config.5.0.0.json"]),
        ("config.json", "per_layer_config", {"0": {"hidden_act": "relu"}}),
        ("config.json", "pruned_heads", {"0": [1]}),
        ("config.json", "sliding_window", 16),
        ("config.json", "rope_theta", 1000.0),
        ("config.json", "pre_norm", True),
        ("config.json", "classifier_pooling", "mean"),
        ("tokenizer_config.json", "fast_tokenizer_files", ["tokenizer.5.0.0.json"]),
        ("tokenizer_config.json", "tokenizer_class", "BertJapaneseTokenizer"),
        ("tokenizer_config.json", "truncation_side", "left"),
        ("tokenizer_config.json", "init_inputs", ["vocab"]),
        ("tokenizer_config.json", "do_word_segmentation", True),
        ("tokenizer_config.json", "cls_token", None),
        ("config_sentence_transformers.json", "query_prefix", "[Q] "),
        ("config_sentence_transformers.json", "model_type", "SparseEncoder"),
        ("sentence_bert_config.json", "query_length", 32),
        ("sentence_bert_config.json", "transformer_task", "fill-mask"),
        ("sentence_bert_config.json", "module_output_name", "sentence_embedding"),
        ("sentence_bert_config.json", "processor_kwargs", {"truncation_side": "left"}),
        ("1_Pooling/config.json", "pooling_mode_attention", True),
        ("1_Pooling/config.json", "pooling_mode", "weightedmean"),
        ("1_Pooling/config.json", "include_prompt", False),
        ("2_Dense/config.json", "activation_function", "custom.Tanh"),
        ("2_Dense/config.json", "module_input_name", "token_embeddings"),
        ("2_Dense/config.json", "gain", 2),
        ("3_Normalize/config.json", "p", 1),
    ],
)
def test_setting_that_may_change_output_is_rejected(directory, filename, key, value):
    update_json(directory / filename, **{key: value})
    with pytest.raises(ModelError) as error:
        import_model(directory, prefix="query: ")  # include_prompt matters only with a prefix
    path = directory / filename
    assert f"{path.name} of {path.parent}: {key} = {value!r} is not supported" in str(error.value)


@pytest.mark.parametrize(
    ("filename", "metadata"),
    [
        (
            "config.json",
            {
                "_attn_implementation_autoset": True,
                "_name_or_path": "runs/7",
                "adapters": {"adapters": {}, "config_map": {}},
                "attention_probs_dropout_prob": 0.2,
                "attn_implementation": "sdpa",
                "class_weights": [1, 3],
                "cross_attention_hidden_size": None,
                "finetuning_task": "sst2",
                "freeze_layers": 2,
                "gradient_checkpointing": True,
                "max_grad_norm": 1.0,
                "output_attentions": True,
                "pooler_num_attention_heads": 12,
                "pos_weight": 2.5,
                "pruned_heads": {},
                "summary_activation": "tanh",
                "task_specific_params": {"summarization": {"num_beams": 4}},
                "temperature": 1.0,
                "trained_by": "someone",
            },
        ),
        (
            "tokenizer_config.json",
            {
                "add_special_tokens": True,
                "backend": "tokenizers",
                "clean_up_tokenization_spaces": True,
                "do_basic_tokenize": True,
                "max_length": 12,
                "padding": "max_length",
                "padding_side": "left",
                "special_tokens_map_file": "/cache/special_tokens_map.json",
                "stride": 4,
                "truncation": True,
                "truncation_strategy": "longest_first",
                "use_auth_token": True,
            },
        ),
        (
            "config_sentence_transformers.json",
            {"__version__": {}, "similarity_fn_name": "dot", "notes": "v2"},
        ),
    ],
)
def test_metadata_does_not_change_the_model(directory, filename, metadata):
    expected = import_model(directory).content_hash
    update_json(directory / filename, **metadata)
    assert import_model(directory).content_hash == expected


@pytest.mark.parametrize("has_base_model", [True, False])
def test_peft_adapter_is_rejected(tmp_path, has_base_model):
    if has_base_model:
        write_bert(tmp_path)
    write_json(tmp_path / "adapter_config.json", {"peft_type": "LORA", "base_model_name_or_path": "bert"})
    with pytest.raises(ModelError, match=r"adapter_config\.json.*merge_and_unload"):
        import_model(tmp_path)


def test_unsupported_head_is_rejected(tmp_path):
    write_bert(tmp_path, architectures=["BertForMultipleChoice"])
    with pytest.raises(ModelError, match=r"architectures = \['BertForMultipleChoice'\] is not supported"):
        import_model(tmp_path)


def test_unsupported_sentence_module_is_rejected(directory):
    with pytest.raises(ModelError, match="lists Transformer, LSTM, Pooling"):
        import_model(write_modules(directory, ("LSTM", {}), create_pooling_module()))


def test_chat_template_is_rejected_where_sentence_transformers_applies_it(directory, tmp_path):
    update_json(directory / "sentence_bert_config.json", modality_config={"message": {"method": "forward"}})
    with pytest.raises(ModelError, match="modality_config: message = "):
        import_model(directory)
    (write_bert(tmp_path / "encoder") / "chat_template.jinja").write_text("{{ messages }}")
    with pytest.raises(ModelError, match=r"chat_template\.jinja"):
        import_model(tmp_path / "encoder")
    (write_bert(tmp_path / "classifier", ["no", "yes"]) / "chat_template.jinja").write_text("{{ messages }}")
    assert import_model(tmp_path / "classifier").labels == ("no", "yes")


def test_tokenizer_algorithm_must_match_its_class(directory):
    tiny.build_bpe_tokenizer().save(str(directory / "tokenizer.json"))
    with pytest.raises(ModelError, match="type = 'BPE', but tokenizer_class = 'BertTokenizer'"):
        import_model(directory)


def import_onnx_with_tokenizer(directory, tokenizer):
    text = "g (int64[N, T] input_ids) => (float[N, T, 4] y) { y = Gather(table, input_ids) }"
    path = write_onnx_model(directory, text, table=np.ones((400, 4)))
    return import_model(path, tokenizer=tokenizer, max_length=8, pooling="mean")


def test_left_truncation_in_tokenizer_json_is_rejected(directory):
    tokenizer = tiny.build_word_piece_tokenizer()
    tokenizer.enable_truncation(16, direction="left")
    tokenizer.save(str(directory / "tokenizer.json"))
    with pytest.raises(ModelError, match=r"tokenizer\.json of .*, truncation: direction = 'Left'"):
        import_model(directory)
    for source in directory, directory / "tokenizer.json":
        with pytest.raises(ModelError, match=r"truncation: direction = '[Ll]eft'"):
            import_onnx_with_tokenizer(directory, source)


@pytest.mark.parametrize(
    ("build_tokenizer", "class_name", "start_token", "end_token"),
    [
        (tiny.build_word_piece_tokenizer, "BertTokenizer", "[CLS]", "[SEP]"),
        (tiny.build_bpe_tokenizer, "RobertaTokenizer", "<s>", "</s>"),
    ],
)
def test_tokenizer_without_post_processor_requires_class(
    tmp_path, build_tokenizer, class_name, start_token, end_token
):
    tokenizer = build_tokenizer()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    update_json(tmp_path / "tokenizer.json", post_processor=None)
    for source in tmp_path, tmp_path / "tokenizer.json":
        with pytest.raises(
            ModelError, match=re.escape(f"no post_processor that adds {start_token} and {end_token}")
        ):
            import_onnx_with_tokenizer(tmp_path, source)
    for configured_class, tokens in (
        (class_name, [start_token, "cat", end_token]),
        ("PreTrainedTokenizerFast", ["cat"]),
    ):
        write_json(tmp_path / "config.json", {"tokenizer_class": configured_class})
        (batch,) = import_onnx_with_tokenizer(tmp_path, tmp_path).iterate_batches(["cat"])
        assert batch.arrays["input_ids"].tolist() == list(map(tokenizer.token_to_id, tokens))
