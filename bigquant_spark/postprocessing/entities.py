"""Named entities, from a token classifier's scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple, get_args

import numpy as np

from bigquant_spark.errors import InputError
from bigquant_spark.graph import TOKENS
from bigquant_spark.postprocessing.agreement import AgreementCounts, TaskPostprocessor
from bigquant_spark.postprocessing.base import OutputBatch
from bigquant_spark.postprocessing.signature import OutputSignature
from bigquant_spark.postprocessing.spans import (
    BatchWindows,
    find_changes,
    find_group_maxima,
    get_group_ends,
)
from bigquant_spark.preprocessing import Preprocessor, arrow, register_processor
from bigquant_spark.preprocessing.lazy_arrow import pa
from bigquant_spark.preprocessing.text.windows import WindowTokenization
from bigquant_spark.runtime.batch import find_token_rows

Aggregation = Literal["simple", "first", "average", "max"]

# The prefixes of BIO, BIOES and BILOU. A label with none of them continues an entity of the same label.
_BEGINNING_PREFIXES = ("B-", "S-", "U-")
_ENDING_PREFIXES = ("E-", "L-", "S-", "U-")
_PREFIXES = ("I-", *_BEGINNING_PREFIXES, *_ENDING_PREFIXES)


class _LabelScheme(NamedTuple):
    """The distinct entity labels, and arrays with an element for each of the model's classes."""

    entity_labels: list[str]
    label_indices: np.ndarray
    is_beginning: np.ndarray
    is_ending: np.ndarray


class _LabeledSpans(NamedTuple):
    """Tokens, words or entities, in the order of the batch. `starts` and `ends` count code points."""

    windows: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    classes: np.ndarray  # of an entity's first token or word
    scores: np.ndarray

    def select(self, indices: np.ndarray) -> _LabeledSpans:
        return _LabeledSpans(*(values[indices] for values in self))


@register_processor("Entities", keys=("aggregation", "ignore_labels", "overlap"))
@dataclass(frozen=True)
class Entities(TaskPostprocessor):
    """Gives a struct of `label`, `start`, `end`, `text` and `score` for each entity of a text, in order.

    A text past the token limit is scored in overlapping windows. Of overlapping entities, the longest is kept.

    Attributes:
        aggregation: How tokens get their class. With "simple" each has its own, so an entity can be part of a
            word. Otherwise a word has the class of its "first" token, of its tokens' "average" probabilities, or
            of the token with the "max" probability.
        ignore_labels: The labels that are not entities, without their prefixes.
        overlap: The number of tokens that consecutive windows share. The default is a quarter of a window.
    """

    aggregation: Aggregation = "simple"
    ignore_labels: Sequence[str] = ("O",)
    overlap: int | None = None

    merges_segments: ClassVar[bool] = True
    agreement_name: ClassVar[str] = "entity_f1"
    min_agreement: ClassVar[float] = 0.98
    max_score_error: ClassVar[float] = 0.006  # bert-base-NER loses 3.4 times this much F1 on news

    def __post_init__(self) -> None:
        if self.aggregation not in get_args(Aggregation):
            raise InputError(f"aggregation must be one of {get_args(Aggregation)}, not {self.aggregation!r}.")
        labels = (self.ignore_labels,) if isinstance(self.ignore_labels, str) else self.ignore_labels
        if not isinstance(labels, list | tuple) or not all(isinstance(label, str) for label in labels):
            raise InputError(f"ignore_labels must be a list of strings, not {self.ignore_labels!r}.")
        object.__setattr__(self, "ignore_labels", tuple(labels))

    def adapt_preprocessor(self, preprocessor: Preprocessor) -> Preprocessor:
        return WindowTokenization(preprocessor, self.overlap)

    def get_prediction_type(self, signature: OutputSignature) -> pa.DataType:
        _select_token_output(signature)
        span_fields = [("start", pa.int32()), ("end", pa.int32()), ("text", pa.string())]
        return pa.list_(pa.struct([("label", pa.string()), *span_fields, ("score", pa.float32())]))

    def build_predictions(self, signature: OutputSignature, outputs: OutputBatch) -> pa.Array:
        windows = BatchWindows(outputs)
        scheme = _parse_labels(signature.labels or ())
        scores = outputs.arrays[_select_token_output(signature)]
        entities = _group_entities(self._classify_tokens(signature, scores, windows), scheme)
        is_ignored = np.array([label in self.ignore_labels for label in scheme.entity_labels])
        entities = entities.select(~is_ignored[scheme.label_indices[entities.classes]])
        entities = _remove_overlaps(entities, windows)

        rows = windows.window_rows[entities.windows]
        spans = windows.extract_spans(rows, entities.starts, entities.ends)
        span_fields = spans.build_fields()
        labels = arrow.build_string_array(dict(enumerate(scheme.entity_labels)), len(scheme.entity_labels))
        fields = {
            "label": labels.take(arrow.build_number_array(scheme.label_indices[entities.classes])),
            **{name: span_fields[name] for name in ("start", "end", "text")},
            "score": arrow.build_number_array(entities.scores),
        }
        has_text = spans.starts < spans.ends
        structs = arrow.build_struct_array(fields).filter(arrow.build_number_array(has_text))
        return arrow.build_list_array(
            np.bincount(rows[has_text], minlength=len(windows.window_counts)), structs
        )

    def count_agreement(self, expected: pa.Array, actual: pa.Array) -> AgreementCounts:
        """An entity matches if its label and span do. Both sides' entities count, so the agreement is F1."""
        expected_scores = _index_scores(expected)
        actual_scores = _index_scores(actual)
        errors = [
            abs(score - actual_scores[key]) for key, score in expected_scores.items() if key in actual_scores
        ]
        return AgreementCounts(len(expected_scores) + len(actual_scores), 2 * len(errors), 2 * sum(errors))

    def _classify_tokens(
        self, signature: OutputSignature, scores: np.ndarray, windows: BatchWindows
    ) -> _LabeledSpans:
        """Returns the class of each text token of each window, or of each word."""
        batch_indices = np.flatnonzero(windows.token_indices >= 0)
        tokens = windows.token_indices[batch_indices]
        token_windows = find_token_rows(windows.window_offsets, batch_indices)
        probabilities = signature.compute_probabilities(scores[batch_indices])
        starts, ends = windows.offsets[tokens].T
        if self.aggregation != "simple" and len(tokens):
            first_tokens = np.flatnonzero(windows.is_word_start[tokens] | find_changes(token_windows))
            if self.aggregation == "first":
                probabilities = probabilities[first_tokens]
            elif self.aggregation == "max":
                probabilities = probabilities[find_group_maxima(probabilities.max(axis=1), first_tokens)]
            else:
                probabilities = _average_groups(probabilities, first_tokens)
            token_windows = token_windows[first_tokens]
            starts = starts[first_tokens]
            ends = ends[get_group_ends(first_tokens, len(tokens))]
        classes = probabilities.argmax(axis=1)
        return _LabeledSpans(
            token_windows, starts, ends, classes, probabilities[np.arange(len(classes)), classes]
        )


def _select_token_output(signature: OutputSignature) -> str:
    if signature.labels is None:
        raise InputError(
            "Entities needs the label of each class, such as B-PER. Import the model with labels=."
        )
    shape = TOKENS, len(signature.labels)
    names = [
        name
        for name, output_type in signature.types.items()
        if output_type.shape == shape and output_type.dtype == "float32"
    ]
    if len(names) != 1 or signature.score_kind == "values":
        actual = ", ".join(f"{name!r} ({output_type})" for name, output_type in signature.types.items())
        raise InputError(
            f"Entities needs one output with class scores for each token; the model has {actual}."
        )
    return names[0]


def _parse_labels(labels: Sequence[str]) -> _LabelScheme:
    class_labels = [label[2:] if label.startswith(_PREFIXES) else label for label in labels]
    indices = {label: index for index, label in enumerate(dict.fromkeys(class_labels))}
    return _LabelScheme(
        entity_labels=list(indices),
        label_indices=np.array([indices[label] for label in class_labels]),
        is_beginning=np.array([label.startswith(_BEGINNING_PREFIXES) for label in labels]),
        is_ending=np.array([label.startswith(_ENDING_PREFIXES) for label in labels]),
    )


def _group_entities(tokens: _LabeledSpans, scheme: _LabelScheme) -> _LabeledSpans:
    """Joins the consecutive `tokens` or words of each entity. Its score is the mean of theirs."""
    is_first = find_changes(tokens.windows) | find_changes(scheme.label_indices[tokens.classes])
    is_first |= scheme.is_beginning[tokens.classes]
    is_first[1:] |= scheme.is_ending[tokens.classes[:-1]]
    first_tokens = np.flatnonzero(is_first)
    return tokens.select(first_tokens)._replace(
        ends=tokens.ends[get_group_ends(first_tokens, len(is_first))],
        scores=_average_groups(tokens.scores, first_tokens),
    )


def _average_groups(values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Averages float32 `values` along their first axis, over the groups that begin at `starts`."""
    sizes = np.diff(starts, append=len(values)).astype(np.float32)
    return (np.add.reduceat(values, starts).T / sizes).T


def _remove_overlaps(entities: _LabeledSpans, windows: BatchWindows) -> _LabeledSpans:
    """Sorts `entities` by row and start. In a row with several windows, it keeps the best of those that overlap."""
    entities = entities.select(np.lexsort((entities.starts, windows.window_rows[entities.windows])))
    rows = windows.window_rows[entities.windows]
    is_kept = windows.window_counts[rows] == 1
    indices = np.flatnonzero(~is_kept)
    columns = (
        indices,
        rows[indices],
        entities.starts[indices],
        entities.ends[indices],
        entities.scores[indices],
    )
    # Each decision depends on the previous one, so this loop has no array form.
    best_index = best_row = best_end = -1
    best_rank = 0, 0.0
    for index, row, start, end, score in zip(*(column.tolist() for column in columns), strict=True):
        rank = end - start, score
        if row == best_row and start < best_end:
            if rank <= best_rank:
                continue
            is_kept[best_index] = False
        is_kept[index] = True
        best_index, best_row, best_end, best_rank = index, row, end, rank
    return entities.select(is_kept)


def _index_scores(predictions: pa.Array) -> dict[tuple[int, str, int, int], float]:
    """Returns the score of each entity by its row, label, start and end."""
    return {
        (row, entity["label"], entity["start"], entity["end"]): entity["score"]
        for row, entities in enumerate(predictions.to_pylist())
        for entity in entities
    }
