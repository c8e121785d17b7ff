import json

import pytest
from support import huggingface_oracles as oracle
from support import tiny_tokenizers as tiny
from support.checkpoints import (
    HIDDEN_SIZE,
    create_pooling_module,
    update_json,
    write_bert,
    write_json,
    write_modules,
)
from support.huggingface_oracles import assert_matches, transformers
from support.tiny_tokenizers import TEXTS

from bigquant_spark.importers import import_model

PAIRS = [*zip(TEXTS, reversed(TEXTS), strict=True), (TEXTS[-1], TEXTS[-1][20:]), (TEXTS[-1][20:], TEXTS[-1])]
FAMILIES = ["Bert", "DistilBert", "Roberta", "XLMRoberta", "MPNet"]


def write_family(directory, family, head, **config_changes):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 400}
    sizes["hidden_dim" if family == "DistilBert" else "intermediate_size"] = 48
    config = getattr(transformers, f"{family}Config")(**sizes, max_position_embeddings=202, **config_changes)
    oracle.randomize_weights(getattr(transformers, family + head)(config)).save_pretrained(directory)
    write_json(directory / "tokenizer_config.json", {"model_max_length": 200})
    if family == "MPNet":
        pieces = tiny.list_word_pieces([*tiny.ROBERTA_SPECIALS, "[UNK]", "<mask>"])
        (directory / "vocab.txt").write_text("\n".join(pieces), encoding="utf-8")
    else:
        builders = {"Roberta": tiny.build_bpe_tokenizer, "XLMRoberta": tiny.build_unigram_tokenizer}
        tokenizer = builders.get(family, tiny.build_word_piece_tokenizer)()
        tokenizer.enable_truncation(16)  # as in MiniLM's file, the importer must ignore both
        tokenizer.enable_padding(length=16)
        tokenizer.save(str(directory / "tokenizer.json"))
    return directory


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("head", ["Model", "ForMaskedLM"])
def test_headless_encoder_outputs_mean_of_tokens(tmp_path, family, head):
    model = import_model(write_family(tmp_path, family, head))
    assert_matches(model.predict(TEXTS), oracle.compute_embeddings(tmp_path, TEXTS))


@pytest.mark.parametrize("family", FAMILIES)
def test_classifier_matches_transformers(tmp_path, family):
    write_family(tmp_path, family, "ForSequenceClassification", id2label={0: "no", 1: "maybe", 2: "yes"})
    model = import_model(tmp_path)
    assert_matches(model.predict(TEXTS), oracle.compute_text_logits(tmp_path, TEXTS))
    assert (model.labels, model.scores) == (("no", "maybe", "yes"), "logits")
    assert [node.attrs["first_only"] for node in model.graph.nodes if node.op == "attention"] == [False, True]
    assert_matches(
        import_model(tmp_path, pair=True).predict(PAIRS), oracle.compute_pair_scores(tmp_path, PAIRS)
    )


@pytest.mark.parametrize(
    ("config", "score_kind"),
    [
        ({}, "probabilities"),
        ({"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}, "sigmoid"),
        ({"sentence_transformers": {"activation_fn": "torch.nn.modules.activation.Tanh"}}, "sigmoid"),
    ],
)
def test_cross_encoder_applies_configured_activation(tmp_path, config, score_kind):
    model = import_model(write_bert(tmp_path, ["LABEL_0"], **config))
    assert_matches(model.predict(PAIRS), oracle.compute_pair_scores(tmp_path, PAIRS))
    assert model.scores == score_kind


def test_models_saved_by_sentence_transformers_match_it(tmp_path):
    library = oracle.sentence_transformers
    tanh = oracle.torch.nn.Tanh()
    ranker = library.CrossEncoder(
        str(write_bert(tmp_path / "a", ["x", "y"])), activation_fn=tanh, max_length=30
    )
    ranker.save(str(tmp_path / "b"), create_model_card=False)
    assert_matches(import_model(tmp_path / "b").predict(PAIRS), ranker.predict(PAIRS))
    embedder = library.SentenceTransformer(str(write_bert(tmp_path / "c")), truncate_dim=12)
    embedder.max_seq_length = 20
    embedder.save(str(tmp_path / "d"), create_model_card=False)
    assert_matches(
        import_model(tmp_path / "d").predict(TEXTS), oracle.compute_embeddings(tmp_path / "d", TEXTS)
    )


def create_dense_module(in_features, out_features, activation, **config_changes):
    sizes = {"in_features": in_features, "out_features": out_features}
    return "Dense", sizes | {"activation_function": f"torch.nn.{activation}"} | config_changes


@pytest.mark.parametrize(
    "modules",
    [
        [
            create_pooling_module(pooling_mode_cls_token=True),
            create_dense_module(HIDDEN_SIZE, 8, "Tanh"),
            ("Normalize", {}),
        ],
        [create_pooling_module(pooling_mode_mean_sqrt_len_tokens=True, pooling_mode_max_tokens=True)],
        [
            create_pooling_module(pooling_mode=["lasttoken", "cls"]),
            create_dense_module(2 * HIDDEN_SIZE, 8, "Identity", bias=False),
        ],
        [
            create_pooling_module(),
            create_dense_module(HIDDEN_SIZE, HIDDEN_SIZE, "GELU", use_residual=True),
            create_dense_module(HIDDEN_SIZE, 8, "ReLU", use_residual=True),
        ],
        [create_pooling_module(), ("Dropout", {"dropout": 0.5}), ("LayerNorm", {"dimension": HIDDEN_SIZE})],
    ],
)
def test_sentence_modules_match_sentence_transformers(tmp_path, modules):
    write_modules(write_bert(tmp_path), *modules)
    assert_matches(import_model(tmp_path).predict(TEXTS), oracle.compute_embeddings(tmp_path, TEXTS))


@pytest.mark.parametrize(
    ("import_options", "encode_options"),
    [
        ({}, {}),
        ({"prompt_name": "query"}, {"prompt_name": "query"}),
        ({"prefix": ""}, {"prompt": ""}),
        ({"prefix": "cat", "max_length": 40}, {"prompt": "cat", "max_length": 40}),
    ],
)
def test_prompts_length_and_lower_case_match_sentence_transformers(tmp_path, import_options, encode_options):
    write_modules(write_bert(tmp_path), create_pooling_module())
    write_json(tmp_path / "tokenizer_config.json", {"do_lower_case": False, "model_max_length": 50})
    write_json(tmp_path / "sentence_bert_config.json", {"max_seq_length": 24, "do_lower_case": True})
    prompts = {"prompts": {"query": "Query: ", "other": "passage: "}, "default_prompt_name": "other"}
    write_json(tmp_path / "config_sentence_transformers.json", prompts)
    expected = oracle.compute_embeddings(tmp_path, TEXTS, **encode_options)
    assert_matches(import_model(tmp_path, **import_options).predict(TEXTS), expected)


@pytest.mark.parametrize(
    "config_changes",
    [
        {"do_lower_case": False},
        {"strip_accents": False, "tokenize_chinese_chars": False},
        {
            "added_tokens_decoder": {
                str(len(tiny.list_word_pieces())): {"content": "on the", "normalized": True}
            }
        },
    ],
)
@pytest.mark.parametrize("has_tokenizer_json", [False, True])
def test_tokenizer_follows_its_config(tmp_path, config_changes, has_tokenizer_json):
    write_family(tmp_path, "Bert", "Model")
    update_json(tmp_path / "tokenizer_config.json", **config_changes)
    if not has_tokenizer_json:
        (tmp_path / "tokenizer.json").unlink()
        tiny.build_word_piece_tokenizer().model.save(str(tmp_path))
    assert_matches(import_model(tmp_path).predict(TEXTS), oracle.compute_embeddings(tmp_path, TEXTS))


@pytest.mark.parametrize(
    "config_changes", [{"num_hidden_layers": 1, "num_attention_heads": 2}, {"sinusoidal_pos_embds": True}]
)
def test_distilbert_config_variants_match_sentence_transformers(tmp_path, config_changes):
    update_json(write_family(tmp_path, "DistilBert", "Model") / "config.json", **config_changes)
    assert_matches(import_model(tmp_path).predict(TEXTS), oracle.compute_embeddings(tmp_path, TEXTS))


def test_roberta_tokenizer_is_built_from_vocabulary_and_merges(tmp_path):
    write_family(tmp_path, "Roberta", "Model")
    (tmp_path / "tokenizer.json").unlink()
    tiny.build_bpe_tokenizer().model.save(str(tmp_path))
    vocabulary = json.loads((tmp_path / "vocab.json").read_bytes())
    write_json(tmp_path / "vocab.json", vocabulary | {"<mask>": len(vocabulary)})
    update_json(tmp_path / "tokenizer_config.json", add_prefix_space=True)
    assert_matches(import_model(tmp_path).predict(TEXTS), oracle.compute_embeddings(tmp_path, TEXTS))
