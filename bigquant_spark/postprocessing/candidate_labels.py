"""Zero-shot text classification with an entailment model."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from bigquant_spark.errors import InputError
from bigquant_spark.graph import TensorType
from bigquant_spark.postprocessing.base import OutputBatch, Postprocessor
from bigquant_spark.postprocessing.raw import RawOutputs
from bigquant_spark.postprocessing.signature import OutputSignature
from bigquant_spark.postprocessing.top_k import TopK, find_class_outputs
from bigquant_spark.preprocessing import Preprocessor, register_processor
from bigquant_spark.preprocessing.lazy_arrow import pa
from bigquant_spark.preprocessing.text.hypotheses import HypothesisTokenization
from bigquant_spark.preprocessing.text.preprocessor import Tokenization

_OUTPUT_NAME = "scores"


@register_processor(
    "CandidateLabels", keys=("candidate_labels", "hypothesis_template", "multi_label", "top_k")
)
@dataclass(frozen=True)
class CandidateLabels(Postprocessor):
    """Gives the probability of each candidate label, by scoring the text with one hypothesis for each.

    Attributes:
        candidate_labels: The distinct labels, in the order of their probabilities.
        hypothesis_template: A sentence in which each label replaces `{}`.
        multi_label: Whether each label is scored alone, as entailment against contradiction. Otherwise the
            probabilities sum to 1. A single label is always scored alone.
        top_k: If set, the prediction is that of `TopK` for the candidate labels.
    """

    candidate_labels: Sequence[str]
    hypothesis_template: str = "This example is {}."
    multi_label: bool = False
    top_k: int | None = None

    merges_segments: ClassVar[bool] = True
    option_names: ClassVar[tuple[str, ...]] = ("candidate_labels", "hypothesis_template", "multi_label")

    def __post_init__(self) -> None:
        labels = self.candidate_labels
        if not isinstance(labels, list | tuple) or not labels or not all(isinstance(x, str) for x in labels):
            raise InputError(f"candidate_labels must be a non-empty list of strings, not {labels!r}.")
        if len(set(labels)) < len(labels):
            raise InputError(f"candidate_labels must be distinct, not {labels!r}.")
        object.__setattr__(self, "candidate_labels", tuple(labels))
        if not isinstance(self.hypothesis_template, str) or "{}" not in self.hypothesis_template:
            raise InputError(
                f"hypothesis_template must be a string with {{}} for the label, not {self.hypothesis_template!r}."
            )
        if not isinstance(self.multi_label, bool):
            raise InputError(f"multi_label must be True or False, not {self.multi_label!r}.")
        self._get_score_postprocessor()  # validates top_k

    def adapt_preprocessor(self, preprocessor: Preprocessor) -> Preprocessor:
        if not isinstance(preprocessor, Tokenization):
            raise InputError(
                "candidate_labels needs an entailment model that takes text, or the text tower of CLIP or SigLIP. "
                "An imported image model does not contain that tower: pass the labels to import_model or quantize."
            )
        hypotheses = [self.hypothesis_template.replace("{}", label) for label in self.candidate_labels]
        return HypothesisTokenization(preprocessor, hypotheses)

    def select_top_k(self, k: int) -> Postprocessor:
        return dataclasses.replace(self, top_k=k)

    def get_prediction_type(self, signature: OutputSignature) -> pa.DataType:
        _select_entailment_output(signature)
        return self._get_score_postprocessor().get_prediction_type(self._create_score_signature())

    def estimate_row_bytes(self, signature: OutputSignature) -> int:
        return self._get_score_postprocessor().estimate_row_bytes(self._create_score_signature())

    def build_predictions(self, signature: OutputSignature, outputs: OutputBatch) -> pa.Array:
        labels = signature.labels or ()
        logits = outputs.arrays[_select_entailment_output(signature)].reshape(-1, len(labels))
        entailment_index = find_entailment_class(labels)
        label_count = len(self.candidate_labels)
        if self.multi_label or label_count == 1:
            classes = np.array([_find_contradiction_class(labels), entailment_index])
            scores = signature.compute_probabilities(logits.take(classes, axis=1))[:, 1]
        else:
            scores = signature.compute_probabilities(
                logits[:, entailment_index].reshape(-1, label_count).copy()
            )
        score_batch = OutputBatch({_OUTPUT_NAME: scores.reshape(-1, label_count)})
        return self._get_score_postprocessor().build_predictions(self._create_score_signature(), score_batch)

    def _get_score_postprocessor(self) -> Postprocessor:
        return RawOutputs() if self.top_k is None else TopK(self.top_k)

    def _create_score_signature(self) -> OutputSignature:
        """Describes the labels' probabilities as if they were a classifier's output."""
        types = {_OUTPUT_NAME: TensorType("float32", (len(self.candidate_labels),))}
        return OutputSignature(types, self.candidate_labels, "probabilities", max_tokens=0)


def find_entailment_class(labels: Sequence[str]) -> int | None:
    """Returns the index of the class that means entailment, or None if `labels` are not an entailment model's."""
    return _find_class(labels, "entail") if len(labels) > 1 else None


def _find_contradiction_class(labels: Sequence[str]) -> int:
    """A two-class model has "not_entailment" instead, which is the class at the other end."""
    index = _find_class(labels, "contradict")
    if index is None:
        return len(labels) - 1 if find_entailment_class(labels) == 0 else 0
    return index


def _find_class(labels: Sequence[str], prefix: str) -> int | None:
    return next((index for index, label in enumerate(labels) if label.lower().startswith(prefix)), None)


def _select_entailment_output(signature: OutputSignature) -> str:
    if find_entailment_class(signature.labels or ()) is None:
        raise InputError(
            "candidate_labels needs an entailment model, one of whose labels starts with 'entail', but the model's "
            f"labels are {signature.labels and signature.labels[:8]!r}. If its classes are unnamed, pass labels=."
        )
    names = find_class_outputs(signature.types, signature.labels)
    if len(names) != 1 or signature.score_kind != "logits":
        raise InputError(
            f"candidate_labels needs one output of class logits, but the model has {list(signature.types)}, with "
            f"scores={signature.score_kind!r}."
        )
    return names[0]
