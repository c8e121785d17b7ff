"""Combines a text encoder with its tokenizer, and with a pooling layer or the head of a task."""

import dataclasses
import logging
from enum import StrEnum
from typing import Protocol

from bigquant_spark.errors import InputError
from bigquant_spark.importers.common.pretrained.config import Config
from bigquant_spark.importers.huggingface.builder import CheckpointBuilder, ModelParts
from bigquant_spark.importers.huggingface.checkpoint import Checkpoint
from bigquant_spark.importers.huggingface.model_config import get_class_name
from bigquant_spark.importers.huggingface.sentence_modules import SentenceModules
from bigquant_spark.importers.huggingface.weights import Weights
from bigquant_spark.passes.verifier import MAX_ROW_ELEMENTS, MAX_TOKENS
from bigquant_spark.postprocessing.answer import DEFAULT_WINDOW_LENGTH, Answer
from bigquant_spark.postprocessing.candidate_labels import find_entailment_class
from bigquant_spark.postprocessing.entities import Entities
from bigquant_spark.preprocessing.text.preprocessor import Tokenization

_log = logging.getLogger(__name__)

_HEADLESS_SUFFIXES = ("Model", "ForMaskedLM", "ForPreTraining", "ForCausalLM")


class _Head(StrEnum):
    """The values are the suffixes of transformers' class names."""

    SEQUENCE = "ForSequenceClassification"
    TOKEN = "ForTokenClassification"
    ANSWER = "ForQuestionAnswering"


class TextNetwork(Protocol):
    """The layers of a text model, from its token ids. `TextEncoder` documents the methods."""

    def count_positions(self, weights: Weights) -> int: ...

    def add_hidden_states(self, builder: CheckpointBuilder, max_tokens: int, has_type_input: bool) -> str: ...

    def add_logits(self, builder: CheckpointBuilder, hidden_states: str) -> str: ...

    def add_token_logits(self, builder: CheckpointBuilder, hidden_states: str) -> str: ...

    def add_answer_logits(self, builder: CheckpointBuilder, hidden_states: str) -> str: ...


def build_text_model(checkpoint: Checkpoint, encoder: TextNetwork) -> ModelParts:
    """Builds an embedding model, or a model with the head and the postprocessor that the checkpoint specifies.

    Raises:
        InputError: If `pair`, `prefix`, `prompt_name` or `max_length` is invalid for this model.
    """
    config = checkpoint.config
    options = checkpoint.options
    modules = SentenceModules(checkpoint.repository)
    head = None if modules.is_embedder else _get_head(config)
    is_pair = _takes_pairs(checkpoint, modules, head)
    if is_pair or head is None:
        modules.reject_chat_template()
    prefix = modules.resolve_prefix(options.prefix, options.prompt_name)
    tokenizer = checkpoint.read_tokenizer(modules.lower_case)

    position_count = encoder.count_positions(checkpoint.weights)
    max_length = options.max_length
    if max_length is None:
        max_length = int(min(modules.max_length or tokenizer.max_length or position_count, position_count))
        if head is _Head.ANSWER:
            max_length = min(max_length, DEFAULT_WINDOW_LENGTH)
        max_length = _limit_default_length(checkpoint, max_length)
    preprocessor = Tokenization(tokenizer.json, max_length, prefix, is_pair)
    if max_length > position_count:
        raise InputError(
            f"max_length is {max_length}, but {checkpoint.repository.name} has {position_count} positions."
        )
    preprocessor.check_tokenizer()

    builder = CheckpointBuilder(checkpoint.weights)
    hidden_states = encoder.add_hidden_states(builder, max_length, is_pair and tokenizer.has_token_types)
    if head is None:
        embedding = modules.add_embedding(builder, hidden_states, has_prefix=bool(prefix))
        preprocessor = dataclasses.replace(preprocessor, accepts_prefix=modules.read_include_prompt())
        return builder.build_embedder(embedding, preprocessor, max_length)
    if head is _Head.TOKEN:
        logits = encoder.add_token_logits(builder, hidden_states)
        parts = builder.build_classifier(logits, preprocessor, config, max_length)
        return dataclasses.replace(parts, postprocessor=Entities())
    if head is _Head.ANSWER:
        logits = encoder.add_answer_logits(builder, hidden_states)
        return ModelParts(
            builder.build_graph({"logits": logits}, max_length), preprocessor, postprocessor=Answer()
        )
    logits = encoder.add_logits(builder, hidden_states)
    activation = modules.get_score_activation(config, builder.types[logits].item_size) if is_pair else None
    return builder.build_classifier(logits, preprocessor, config, max_length, activation)


def _limit_default_length(checkpoint: Checkpoint, max_length: int) -> int:
    """Reduces `max_length` to what a graph can hold, whose widest value is a gated block's gates and values."""
    width = checkpoint.config.get("intermediate_size")
    limit = min(MAX_TOKENS, MAX_ROW_ELEMENTS // (2 * width)) if isinstance(width, int) else MAX_TOKENS
    if max_length > limit:
        _log.warning(
            "%s takes %d tokens, but max_length is %d, the limit for a model of its width. Pass chunking to "
            "score all of a longer text.",
            checkpoint.repository.name,
            max_length,
            limit,
        )
    return min(max_length, limit)


def _get_head(config: Config) -> _Head | None:
    """Raises ModelError if the config names a class with an unsupported head."""
    class_name = get_class_name(config)
    suffixes = (*_Head, *_HEADLESS_SUFFIXES)
    if class_name and not class_name.endswith(suffixes):
        config.raise_unsupported("architectures", [f"*{suffix}" for suffix in suffixes])
    return next((head for head in _Head if class_name.endswith(head)), None)


def _takes_pairs(checkpoint: Checkpoint, modules: SentenceModules, head: _Head | None) -> bool:
    options = checkpoint.options
    if head is None and (options.pair or modules.is_cross_encoder or options.candidate_labels is not None):
        raise InputError(
            f"{checkpoint.repository.name} has no classification head, so it cannot score pairs of texts, or a "
            "text with candidate labels."
        )
    if options.pair is not None:
        return bool(options.pair)
    if head is not _Head.SEQUENCE:
        return head is _Head.ANSWER
    config = checkpoint.config
    labels = [str(label) for label in (config.get("id2label") or {}).values()]
    is_entailment_model = options.candidate_labels is not None or find_entailment_class(labels) is not None
    return is_entailment_model or modules.is_cross_encoder or _is_reranker_config(config)


def _is_reranker_config(config: Config) -> bool:
    """Many rerankers are not marked as cross-encoders, but can be recognized by their single label."""
    if "sbert_ce_default_activation_function" in config or "sentence_transformers" in config:
        return True
    label_count = config.get("num_labels") or len(config.get("id2label") or ())
    return label_count == 1 and config.get("problem_type") is None
