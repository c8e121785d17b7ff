"""ModernBERT, ELECTRA, NomicBERT, Qwen3 and Gemma 3, on small random checkpoints."""

import numpy as np
import pytest
from safetensors.numpy import load_file
from support import family_checkpoints as checkpoints
from support import huggingface_oracles as oracle
from support import tiny_tokenizers as tiny
from support.checkpoints import create_pooling_module, update_json, write_json, write_modules
from support.family_checkpoints import describe_native_plan, edit_config
from support.huggingface_oracles import assert_matches, transformers
from support.tiny_tokenizers import TEXTS

import bigquant_spark as bq
from bigquant_spark.errors import ModelError

PAIRS = list(zip(TEXTS, reversed(TEXTS), strict=True))
DECODER_SIZES = {"head_dim": 16, "num_key_value_heads": 2, "sliding_window": 12}
CONFIGS = {
    "ModernBert": {"local_attention": 12, "global_attn_every_n_layers": 2, "pad_token_id": 0},
    "Electra": {"embedding_size": 16},
    "NomicBert": {},
    "Qwen3": DECODER_SIZES,
    "Gemma3Text": DECODER_SIZES | {"sliding_window_pattern": 2, "query_pre_attn_scalar": 20},
}
LINEAR_SCALING = {"rope_type": "linear", "factor": 4.0}
# The keys of the original implementation, as in nomic-ai/nomic-embed-text-v1.5.
NOMIC_CONFIG = {
    "activation_function": "swiglu",
    "architectures": ["NomicBertModel"],
    "attn_pdrop": 0.1,
    "auto_map": {"AutoModel": "nomic-ai/nomic-bert-2048--modeling_hf_nomic_bert.NomicBertModel"},
    "causal": False,
    "dense_seq_output": True,
    "fused_bias_fc": True,
    "fused_dropout_add_ln": True,
    "layer_norm_epsilon": 1e-3,
    "max_trained_positions": 64,
    "mlp_fc1_bias": False,
    "model_type": "nomic_bert",
    "n_embd": 32,
    "n_head": 4,
    "n_inner": 48,
    "n_layer": 3,
    "n_positions": 150,
    "parallel_block": False,
    "prenorm": False,
    "qkv_proj_bias": False,
    "rotary_emb_base": 500,
    "rotary_emb_fraction": 1.0,
    "rotary_emb_interleaved": False,
    "rotary_emb_scale_base": None,
    "rotary_scaling_factor": None,
    "scale_attn_weights": True,
    "summary_activation": None,
    "use_flash_attn": True,
    "use_rms_norm": False,
}


def write_family(directory, family, head="Model", **config_changes):
    sizes = checkpoints.LAYER_SIZES | {
        "vocab_size": checkpoints.VOCABULARY_SIZE,
        "max_position_embeddings": 150,
    }
    config = getattr(transformers, f"{family}Config")(**sizes | CONFIGS[family] | config_changes)
    checkpoints.save_random_model(directory, family + head, config)
    if family == "Qwen3":
        checkpoints.write_qwen_tokenizer(directory)
    elif family == "Gemma3Text":
        checkpoints.write_gemma_tokenizer(directory)
    else:
        tiny.build_word_piece_tokenizer().save(str(directory / "tokenizer.json"))
        write_json(directory / "tokenizer_config.json", {"pad_token": "[PAD]"})
    if family == "ModernBert":
        update_json(directory / "tokenizer_config.json", model_input_names=["input_ids", "attention_mask"])
    update_json(directory / "tokenizer_config.json", model_max_length=150)
    return directory


@pytest.mark.parametrize(
    ("family", "head", "config_changes"),
    [
        ("ModernBert", "ForMaskedLM", {}),
        (
            "ModernBert",
            "Model",
            {"attention_bias": True, "mlp_bias": True, "norm_bias": True, "norm_eps": 0.01},
        ),
        ("ModernBert", "Model", {"hidden_activation": "silu", "rope_scaling": LINEAR_SCALING}),
        ("Electra", "ForPreTraining", {}),
        ("Electra", "Model", {"embedding_size": 32, "hidden_act": "quick_gelu"}),
        ("NomicBert", "Model", {}),
        (
            "NomicBert",
            "Model",
            {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 50}},
        ),
        ("Qwen3", "Model", {"attention_bias": True}),
        ("Qwen3", "ForCausalLM", {"use_sliding_window": True, "max_window_layers": 1}),
        ("Gemma3Text", "Model", {"rope_scaling": LINEAR_SCALING}),
        ("Gemma3Text", "Model", {"use_bidirectional_attention": True}),
    ],
)
def test_embeddings_match_sentence_transformers(tmp_path, family, head, config_changes):
    model = bq.import_model(write_family(tmp_path, family, head, **config_changes))
    assert_matches(model.predict(TEXTS), oracle.compute_embeddings(tmp_path, TEXTS))


@pytest.mark.parametrize(
    ("family", "config_changes"),
    [
        ("ModernBert", {"classifier_pooling": "cls"}),
        (
            "ModernBert",
            {"classifier_pooling": "mean", "classifier_bias": True, "classifier_activation": "silu"},
        ),
        ("Electra", {}),
        ("NomicBert", {}),
        ("Qwen3", {"pad_token_id": checkpoints.VOCABULARY_SIZE - 1}),
        ("Gemma3Text", {}),
    ],
)
def test_classifier_matches_transformers(tmp_path, family, config_changes):
    write_family(tmp_path, family, "ForSequenceClassification", num_labels=3, **config_changes)
    assert_matches(bq.import_model(tmp_path).predict(TEXTS), oracle.compute_text_logits(tmp_path, TEXTS))
    assert_matches(
        bq.import_model(tmp_path, pair=True).predict(PAIRS), oracle.compute_pair_scores(tmp_path, PAIRS)
    )


@pytest.mark.parametrize(
    ("family", "head"),
    [
        *((family, "ForTokenClassification") for family in ("ModernBert", "Electra", "NomicBert", "Qwen3")),
        *((family, "ForQuestionAnswering") for family in ("ModernBert", "Electra")),
    ],
)
@oracle.torch.no_grad()
def test_token_logits_match_transformers(tmp_path, family, head):
    model = bq.import_model(write_family(tmp_path, family, head))
    (batch,) = model.iterate_batches([("who sat?", TEXTS[4]) if head == "ForQuestionAnswering" else TEXTS[4]])
    inputs = {name: oracle.torch.tensor(ids[None].astype(np.int64)) for name, ids in batch.arrays.items()}
    outputs = getattr(transformers, family + head).from_pretrained(tmp_path)(**inputs)
    expected = (
        np.stack(outputs.to_tuple()[:2], axis=-1) if "start_logits" in outputs else outputs.logits.numpy()
    )
    assert_matches(model.run_batch(batch)["logits"], expected[0])


@pytest.mark.parametrize(
    ("family", "published_keys"),
    [
        (
            "ModernBert",
            {"global_rope_theta": 300.0, "local_rope_theta": 20.0, "position_embedding_type": "absolute"},
        ),
        ("Qwen3", {"rope_theta": 300.0, "rope_scaling": None, "max_window_layers": 28}),
        ("Qwen3", {"rope_theta": 300.0, "rope_scaling": {"type": "linear", "factor": 2.0}}),
        ("Gemma3Text", {"rope_theta": 300.0, "rope_local_base_freq": 20.0, "rope_scaling": LINEAR_SCALING}),
    ],
)
def test_config_of_transformers_4_matches_sentence_transformers(tmp_path, family, published_keys):
    edit_config(write_family(tmp_path, family), ("rope_parameters", "layer_types"), **published_keys)
    assert_matches(bq.import_model(tmp_path).predict(TEXTS), oracle.compute_embeddings(tmp_path, TEXTS))


def test_original_nomic_config_matches_equivalent_transformers_config(tmp_path):
    rope_parameters = {"rope_type": "default", "rope_theta": 500}
    write_family(tmp_path, "NomicBert", layer_norm_eps=1e-3, rope_parameters=rope_parameters)
    expected = oracle.compute_embeddings(tmp_path, TEXTS)
    write_json(tmp_path / "config.json", NOMIC_CONFIG)
    assert_matches(bq.import_model(tmp_path).predict(TEXTS), expected)
    edit_config(tmp_path, rotary_scaling_factor=2)
    assert bq.import_model(tmp_path).preprocessor.max_length == NOMIC_CONFIG["max_trained_positions"]


@pytest.mark.parametrize("family", ["Qwen3", "Gemma3Text"])
def test_published_embedder_layout_matches_sentence_transformers(tmp_path, family):
    if family == "Qwen3":
        edit_config(write_family(tmp_path, family), architectures=["Qwen3ForCausalLM"])
        update_json(tmp_path / "tokenizer_config.json", chat_template="{{ messages }}")
        modules = [create_pooling_module(pooling_mode_lasttoken=True, pooling_mode_mean_tokens=False)]
    else:
        write_family(tmp_path, family, use_bidirectional_attention=True)
        dense = {
            "in_features": 32,
            "out_features": 24,
            "bias": False,
            "activation_function": "torch.nn.Identity",
        }
        modules = [create_pooling_module(pooling_mode_mean_tokens=True), ("Dense", dense)]
    write_modules(tmp_path, *modules, ("Normalize", {}))
    write_json(
        tmp_path / "config_sentence_transformers.json", {"prompts": {"query": "Instruct: cat\nQuery:"}}
    )
    expected = oracle.compute_embeddings(tmp_path, TEXTS, prompt_name="query")
    assert_matches(bq.import_model(tmp_path, prompt_name="query").predict(TEXTS), expected)


@pytest.mark.parametrize("family", CONFIGS)
def test_quantized_model_is_native_and_survives_saving(tmp_path, family):
    float_model = bq.import_model(write_family(tmp_path, family))
    bq.quantize(float_model).save(tmp_path / "model.bq")
    model = bq.load(tmp_path / "model.bq")
    kernels = describe_native_plan(model).kernels
    assert kernels.count("attention") == 3
    assert kernels.count("gated_activation") == (0 if family == "Electra" else 3)
    assert [node.precision for node in model.graph.nodes if node.name.endswith("qkv")] == ["int8"] * 3
    actual, expected = model.predict(TEXTS), float_model.predict(TEXTS)
    assert (np.linalg.norm(actual - expected, axis=1) < 0.1 * np.linalg.norm(expected, axis=1)).all()


@pytest.mark.parametrize("family", ["Qwen3", "Gemma3Text"])
def test_chunks_cover_text_and_match_their_own_embeddings(tmp_path, family):
    model = bq.quantize(write_family(tmp_path, family), calibration=TEXTS * 2)
    text = "The cat sat on the mat, café 中文.\n" * 12
    (chunks,) = model.with_options(chunking=bq.Chunking(max_tokens=40)).predict([text])
    texts = [text[chunk["start"] : chunk["end"]] for chunk in chunks]
    assert len(texts) > 1
    assert (chunks[0]["start"], chunks[-1]["end"]) == (0, len(text))
    np.testing.assert_array_equal([chunk["prediction"] for chunk in chunks], model.predict(texts))


@pytest.mark.parametrize(("intermediate_size", "expected"), [(48, 32_768), (9728, 13_797)])
def test_default_max_length_fits_the_row_limits(tmp_path, caplog, intermediate_size, expected):
    write_family(tmp_path, "Qwen3", max_position_embeddings=40_960, intermediate_size=intermediate_size)
    update_json(tmp_path / "tokenizer_config.json", model_max_length=131_072)
    model = bq.import_model(tmp_path)
    assert model.preprocessor.max_length == expected
    assert f"takes 40960 tokens, but max_length is {expected}" in caplog.text
    assert_matches(model.predict(TEXTS[:2]), oracle.compute_embeddings(tmp_path, TEXTS[:2]))


def test_layers_share_rotary_tables_in_file(tmp_path):
    model = bq.quantize(write_family(tmp_path, "ModernBert"))
    model.save(tmp_path / "first.bq")
    assert sum(name.endswith(".rotary") for name in load_file(tmp_path / "first.bq")) == 2  # global and local
    bq.load(tmp_path / "first.bq").save(tmp_path / "second.bq")
    assert (tmp_path / "second.bq").read_bytes() == (tmp_path / "first.bq").read_bytes()


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("ModernBert", {"hidden_activation": "relu"}, "hidden_activation = 'relu'"),
        ("ModernBert", {"classifier_pooling": "max"}, "classifier_pooling = 'max'"),
        ("ModernBert", {"layer_types": ["chunked_attention"] * 3}, "layer_types = "),
        ("ModernBert", {"rope_parameters": {"rope_theta": 10}}, "rope_theta = 10"),
        ("ModernBert", {"auto_map": {"AutoModel": "custom.Model"}}, "auto_map = "),
        ("NomicBert", {"prenorm": True}, "prenorm = True"),
        ("NomicBert", {"rotary_emb_interleaved": True}, "rotary_emb_interleaved = True"),
        ("NomicBert", {"rotary_emb_fraction": 0}, "rotary_emb_fraction = 0"),
        ("NomicBert", {"moe_every_n_layers": 2}, "moe_every_n_layers = 2"),
        ("NomicBert", {"parallel_block": True}, "parallel_block = True"),
        ("Qwen3", {"rope_scaling": {"rope_type": "yarn", "factor": 4}}, "rope_type = 'yarn'"),
        ("Qwen3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5"),
        ("Qwen3", {"is_causal": False}, "is_causal = False"),
        ("Qwen3", {"architectures": ["Qwen3ForQuestionAnswering"]}, "architectures = "),
        ("Gemma3Text", {"attn_logit_softcapping": 50}, "attn_logit_softcapping = 50"),
    ],
)
def test_unimplemented_setting_is_rejected(tmp_path, family, changes, message):
    edit_config(write_family(tmp_path, family), **changes)
    with pytest.raises(ModelError, match=message):
        bq.import_model(tmp_path)


def test_decoder_classifier_whose_texts_end_in_padding_is_rejected(tmp_path):
    write_family(tmp_path, "Qwen3", "ForSequenceClassification")
    edit_config(tmp_path, pad_token_id=transformers.AutoTokenizer.from_pretrained(tmp_path).eos_token_id)
    with pytest.raises(ModelError, match="the tokenizer ends every text with that token"):
        bq.import_model(tmp_path)
