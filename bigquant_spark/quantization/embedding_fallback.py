"""The accuracy fallback without calibration rows, for a model whose result is an embedding or a function of one."""

import dataclasses

from bigquant_spark.graph import Graph
from bigquant_spark.model import Model
from bigquant_spark.postprocessing.features import EMBEDDING_OUTPUT
from bigquant_spark.quantization import config
from bigquant_spark.quantization.accuracy.candidate import Candidate
from bigquant_spark.quantization.accuracy.fallback import apply_accuracy_fallback
from bigquant_spark.quantization.accuracy.output_kinds import OutputKind
from bigquant_spark.quantization.accuracy.validator import AccuracyValidator
from bigquant_spark.runtime import Batch


def find_embedding(model: Model) -> str | None:
    """Returns the value by which to judge an image or text model, or None if it has no embedding.

    That is an embedder's output, or the unit vector that a zero-shot classifier compares with its labels. Synthetic
    images are all alike to such a classifier, so any error would seem large beside the variation of its logits.
    """
    graph = model.graph
    if len(graph.outputs) > 1 or not model.preprocessor.has_bounded_inputs(graph):
        return None
    if EMBEDDING_OUTPUT in graph.outputs:
        output_type = model.output_types[EMBEDDING_OUTPUT]
        is_vector = output_type.dtype == "float32" and len(output_type.shape) == 1
        is_wide = is_vector and output_type.shape[0] >= config.MIN_EMBEDDING_SIZE
        return graph.outputs[EMBEDDING_OUTPUT] if is_wide else None
    producers = graph.find_producers()
    (output,) = graph.outputs.values()
    head = producers.get(output)
    source = producers.get(head.inputs[0]) if model.labels and head and head.op == "linear" else None
    return source.output if source and source.op == "unit_length" else None


def apply_embedding_fallback(model: Model, candidate: Candidate, batch: Batch, embedding: str) -> Graph:
    """Moves layers of `candidate` to int16 until the value `embedding` is accurate enough on the synthetic `batch`."""
    (output_name,) = model.graph.outputs

    def expose_embedding(graph: Graph) -> Graph:
        return dataclasses.replace(graph, outputs={output_name: embedding})

    trial = dataclasses.replace(
        candidate,
        high_precision=expose_embedding(candidate.high_precision),
        low_precision=expose_embedding(candidate.low_precision),
    )
    validator = AccuracyValidator(model, trial.high_precision, [batch])
    validator.output_kinds = {output_name: OutputKind.EMBEDDING}
    graph = trial.build_graph()
    if (
        validator.has_finite_outputs
        and validator.measure_stable_error(graph) > config.DATA_FREE_EMBEDDING_ERROR
    ):
        graph, _ = apply_accuracy_fallback(trial, validator, config.DATA_FREE_EMBEDDING_ERROR)
    return dataclasses.replace(graph, outputs=candidate.low_precision.outputs)
