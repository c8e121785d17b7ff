"""Extractive question answering: the most probable span of a context."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from bigquant_spark.errors import InputError
from bigquant_spark.graph import TOKENS, TensorType
from bigquant_spark.postprocessing.agreement import AgreementCounts, TaskPostprocessor
from bigquant_spark.postprocessing.base import OutputBatch
from bigquant_spark.postprocessing.signature import OutputSignature
from bigquant_spark.postprocessing.spans import (
    BatchWindows,
    find_group_maxima,
    get_group_ends,
    get_group_starts,
)
from bigquant_spark.preprocessing import Preprocessor, arrow, register_processor
from bigquant_spark.preprocessing.lazy_arrow import pa
from bigquant_spark.preprocessing.text.preprocessor import require_tokenization
from bigquant_spark.preprocessing.text.windows import WindowTokenization

# SQuAD models are trained on windows of 384 tokens that overlap by 128.
DEFAULT_WINDOW_LENGTH = 384
_MAX_DEFAULT_OVERLAP = 128
_DEFAULT_OVERLAP_DIVISOR = 3

_MASKED_LOGIT = -1e4
_ESTIMATED_ROW_BYTES = 1 << 10


@register_processor("Answer", keys=("allow_no_answer", "max_answer_tokens", "overlap"))
@dataclass(frozen=True)
class Answer(TaskPostprocessor):
    """Gives a struct of `text`, `start`, `end` and `score` for each row of a question and a context.

    The answer is the span with the largest product of a start probability and an end probability, extended to
    whole words. A context past the token limit is scored in overlapping windows.

    Attributes:
        allow_no_answer: Whether the answer is empty if the model finds that more probable than any span, as a
            model that is trained on SQuAD 2 can.
        max_answer_tokens: The maximum length of a span.
        overlap: The number of tokens that consecutive windows share. The default is a third of the model's
            `max_length`, and at most 128.
    """

    allow_no_answer: bool = False
    max_answer_tokens: int = 15
    overlap: int | None = None

    merges_segments: ClassVar[bool] = True
    agreement_name: ClassVar[str] = "matching_answers"
    min_agreement: ClassVar[float] = 0.97
    max_score_error: ClassVar[float] = 0.009  # DistilBERT changes 2 to 3.4 times this fraction of its answers
    max_synthetic_error: ClassVar[float | None] = 0.014  # at 0.022, it changes 3.1% of them

    def __post_init__(self) -> None:
        if not isinstance(self.allow_no_answer, bool):
            raise InputError(f"allow_no_answer must be True or False, not {self.allow_no_answer!r}.")
        if type(self.max_answer_tokens) is not int or self.max_answer_tokens < 1:
            raise InputError(f"max_answer_tokens must be a positive integer, not {self.max_answer_tokens!r}.")

    def adapt_preprocessor(self, preprocessor: Preprocessor) -> Preprocessor:
        tokenization = require_tokenization(preprocessor, "Answer")
        if not tokenization.pair:
            raise InputError(
                "Answer needs a model that takes a question and a context. Import it with pair=True."
            )
        default_overlap = min(tokenization.max_length // _DEFAULT_OVERLAP_DIVISOR, _MAX_DEFAULT_OVERLAP)
        return WindowTokenization(tokenization, default_overlap if self.overlap is None else self.overlap)

    def get_prediction_type(self, signature: OutputSignature) -> pa.DataType:
        _select_logit_outputs(signature)
        return pa.struct(
            [("text", pa.string()), ("start", pa.int32()), ("end", pa.int32()), ("score", pa.float32())]
        )

    def estimate_row_bytes(self, signature: OutputSignature) -> int:
        return _ESTIMATED_ROW_BYTES

    def build_predictions(self, signature: OutputSignature, outputs: OutputBatch) -> pa.Array:
        windows = BatchWindows(outputs)
        logits = np.column_stack([outputs.arrays[name] for name in _select_logit_outputs(signature)])
        token_indices = _pad_windows(windows.token_indices, windows, signature.max_tokens, -1)
        start_probabilities, end_probabilities = (
            _compute_probabilities(signature, column, windows) for column in logits.T
        )
        no_answer_scores = start_probabilities[:, 0] * end_probabilities[:, 0]
        is_context = token_indices >= 0
        first_positions, last_positions, window_scores = self._find_best_spans(
            np.where(is_context, start_probabilities, -1), np.where(is_context, end_probabilities, 0)
        )

        first_windows = get_group_starts(windows.window_counts)
        best_windows = find_group_maxima(window_scores, first_windows)
        scores = window_scores[best_windows]
        first_tokens = token_indices[best_windows, first_positions[best_windows]]
        last_tokens = token_indices[best_windows, last_positions[best_windows]]
        # A window without the answer gives "no answer" a high score, so the lowest one counts.
        no_answer_scores = np.minimum.reduceat(no_answer_scores, first_windows)
        has_answer = first_tokens >= 0
        if self.allow_no_answer:
            has_answer &= scores >= no_answer_scores

        starts, ends = np.zeros((2, len(scores)), int)
        starts[has_answer], ends[has_answer] = _extend_to_words(
            first_tokens[has_answer], last_tokens[has_answer], windows
        )
        fields = windows.extract_spans(np.arange(len(scores)), starts, ends).build_fields()
        fields["score"] = arrow.build_number_array(np.where(has_answer, scores, no_answer_scores))
        return arrow.build_struct_array(fields)

    def count_agreement(self, expected: pa.Array, actual: pa.Array) -> AgreementCounts:
        """Two answers match if their texts do."""
        pairs = zip(expected.to_pylist(), actual.to_pylist(), strict=True)
        errors = [
            abs(left["score"] - right["score"]) for left, right in pairs if left["text"] == right["text"]
        ]
        return AgreementCounts(len(expected), len(errors), sum(errors))

    def _find_best_spans(
        self, start_scores: np.ndarray, end_scores: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns each window's best first position, last position and score, from [windows, positions] scores."""
        span_length = min(self.max_answer_tokens, end_scores.shape[1])
        padded_scores = np.pad(end_scores, ((0, 0), (0, span_length - 1)))
        end_candidates = sliding_window_view(padded_scores, span_length, axis=1)  # [windows, starts, lengths]
        # A negative score ranks a position outside the context below a span whose probability underflows to 0.
        scores = np.where(start_scores < 0, start_scores, start_scores * end_candidates.max(axis=2))
        indices = np.arange(len(scores))
        first_positions = scores.argmax(axis=1)
        last_positions = first_positions + end_candidates[indices, first_positions].argmax(axis=1)
        return first_positions, last_positions, scores[indices, first_positions]


def _select_logit_outputs(signature: OutputSignature) -> list[str]:
    """Returns one output with both logits, or the output of the start logits and that of the end logits."""
    types = {name: output_type for name, output_type in signature.types.items() if output_type.is_ragged}
    combined = [name for name in types if types[name] == TensorType("float32", (TOKENS, 2))]
    separate = [name for name in types if types[name].dtype == "float32" and types[name].item_size == 1]
    if signature.score_kind == "logits":
        if len(combined) == 1:
            return combined
        if len(separate) == 2:
            return sorted(separate, key=lambda name: "start" not in name.lower())
    actual = ", ".join(f"{name!r} ({output_type})" for name, output_type in signature.types.items())
    raise InputError(
        f"Answer needs a start logit and an end logit for each token; the model has {actual}, with "
        f"scores={signature.score_kind!r}."
    )


def _pad_windows(values: np.ndarray, windows: BatchWindows, length: int, padding: float) -> np.ndarray:
    """Converts a value for each token of the batch to [windows, length]."""
    token_counts = np.diff(windows.window_offsets)
    padded = np.full((len(token_counts), length), padding, values.dtype)
    padded[np.arange(length) < token_counts[:, None]] = values
    return padded


def _compute_probabilities(
    signature: OutputSignature, logits: np.ndarray, windows: BatchWindows
) -> np.ndarray:
    """The softmax over each window's context and its first token, which stands for no answer.

    Every window is padded to the same length in every batch, so that its sum has the same order.
    """
    is_candidate = windows.token_indices >= 0
    is_candidate[windows.window_offsets[:-1][np.diff(windows.window_offsets) > 0]] = True
    masked_logits = np.where(is_candidate, logits, _MASKED_LOGIT)
    return signature.compute_probabilities(
        _pad_windows(masked_logits, windows, signature.max_tokens, _MASKED_LOGIT)
    )


def _extend_to_words(
    first_tokens: np.ndarray, last_tokens: np.ndarray, windows: BatchWindows
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the start of the word of each of `first_tokens`, and the end of the word of each of `last_tokens`."""
    word_starts = np.flatnonzero(windows.is_word_start)
    word_ends = get_group_ends(word_starts, len(windows.is_word_start))
    words = np.cumsum(windows.is_word_start) - 1
    return windows.offsets[word_starts[words[first_tokens]], 0], windows.offsets[
        word_ends[words[last_tokens]], 1
    ]
