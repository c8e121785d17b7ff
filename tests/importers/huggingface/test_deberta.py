import numpy as np
import pytest
from support import huggingface_oracles as oracle
from support import tiny_tokenizers as tiny
from support.checkpoints import update_json, write_json
from support.huggingface_oracles import assert_matches, transformers
from support.tiny_tokenizers import TEXTS

import bigquant_spark as bq

V3_CONFIG = {
    "relative_attention": True,
    "pos_att_type": ["p2c", "c2p"],
    "position_buckets": 16,
    "position_biased_input": False,
    "share_att_key": True,
    "norm_rel_ebd": "layer_norm",
}
CONFIGS = {
    "v3": V3_CONFIG,
    "published_buckets": V3_CONFIG | {"position_buckets": 256, "max_position_embeddings": 512},
    "v2_convolution": V3_CONFIG | {"conv_kernel_size": 3, "conv_act": "gelu", "attention_head_size": 8},
    "separate_projections": {
        "relative_attention": True,
        "pos_att_type": "c2p|p2c",
        "max_relative_positions": 9,
    },
    "position_keys": V3_CONFIG | {"pos_att_type": ["c2p"], "max_relative_positions": 40},
    "position_queries": V3_CONFIG | {"pos_att_type": ["p2c"], "share_att_key": False},
    "absolute_positions": {"pos_att_type": ["c2p"], "type_vocab_size": 2, "embedding_size": 20},
}


def write_deberta(directory, head, **config_values):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
    config_values = {"vocab_size": 400, "max_position_embeddings": 200, **sizes} | config_values
    config = transformers.DebertaV2Config(**config_values)
    oracle.randomize_weights(getattr(transformers, f"DebertaV2{head}")(config)).save_pretrained(directory)
    tiny.build_word_piece_tokenizer().save(str(directory / "tokenizer.json"))
    write_json(
        directory / "tokenizer_config.json",
        {"tokenizer_class": "BertTokenizer", "model_max_length": config.max_position_embeddings},
    )
    return directory


@pytest.mark.parametrize("name", CONFIGS)
def test_deberta_embeddings_match_transformers(name, tmp_path):
    model = bq.import_model(write_deberta(tmp_path, "Model", **CONFIGS[name]))
    texts = [*TEXTS, " ".join(TEXTS * 4)]
    assert_matches(model.predict(texts), oracle.compute_embeddings(tmp_path, texts))
    attention_nodes = [node for node in model.graph.nodes if node.op == "attention"]
    has_terms = CONFIGS[name].get("relative_attention", False)
    assert ["position_indices" in node.weights for node in attention_nodes] == [has_terms] * 2
    assert "affine" not in [node.op for node in model.graph.nodes]


def test_deberta_classifier_matches_transformers(tmp_path):
    write_deberta(tmp_path, "ForSequenceClassification", num_labels=3, **V3_CONFIG)
    model = bq.import_model(tmp_path)
    assert_matches(model.predict(TEXTS), oracle.compute_text_logits(tmp_path, TEXTS))
    assert [node.attrs["first_only"] for node in model.graph.nodes if node.op == "attention"] == [False, True]
    pairs = list(zip(TEXTS, reversed(TEXTS), strict=True))
    assert_matches(
        bq.import_model(tmp_path, pair=True).predict(pairs), oracle.compute_pair_scores(tmp_path, pairs)
    )


def test_saved_deberta_gives_the_same_bits_for_a_row_alone(tmp_path):
    model = bq.quantize(write_deberta(tmp_path, "Model", **V3_CONFIG, num_attention_heads=1))
    expected = model.predict(TEXTS)
    model.save(tmp_path / "model.bq")
    loaded = bq.load(tmp_path / "model.bq")
    np.testing.assert_array_equal(np.vstack([loaded.predict([text]) for text in TEXTS]), expected)


@pytest.mark.parametrize(
    "changes", [{"conv_groups": 2}, {"position_buckets": 8}, {"conv_act": "mish"}], ids=str
)
def test_unsupported_deberta_config_is_rejected(changes, tmp_path):
    write_deberta(tmp_path, "Model", **CONFIGS["v2_convolution"])
    update_json(tmp_path / "config.json", **changes)
    with pytest.raises(bq.ModelError, match=next(iter(changes))):
        bq.import_model(tmp_path)


@pytest.mark.hub
def test_published_deberta_matches_transformers():
    source = "cross-encoder/nli-deberta-v3-xsmall"
    premise = "The café on the corner serves crêpes until midnight, except on Mondays. "
    pairs = [(premise, "The café serves food."), (premise * 25, "It never opens.")]
    assert_matches(bq.import_model(source).predict(pairs), oracle.compute_pair_scores(source, pairs))
