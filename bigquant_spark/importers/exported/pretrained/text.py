"""A text model whose network comes from ONNX."""

from dataclasses import dataclass

import numpy as np

from bigquant_spark.graph import TOKENS
from bigquant_spark.importers.common.pretrained.config import Config
from bigquant_spark.importers.exported.pretrained.checkpoint import ExportedCheckpoint
from bigquant_spark.importers.exported.pretrained.network import NetworkSignature, add_network
from bigquant_spark.importers.huggingface.builder import CheckpointBuilder, ModelParts
from bigquant_spark.importers.huggingface.model_config import get_class_name
from bigquant_spark.importers.huggingface.sentence_modules import SentenceModules
from bigquant_spark.importers.huggingface.text_model import build_text_model
from bigquant_spark.importers.huggingface.weights import Weights

# The outputs of each head, by the suffix of its class names.
_HEAD_OUTPUTS = {
    "ForSequenceClassification": ("logits",),
    "ForTokenClassification": ("logits",),
    "ForQuestionAnswering": ("start_logits", "end_logits"),
}
# These number their positions from `pad_token_id + 1`.
_OFFSET_POSITION_MODEL_TYPES = (
    "camembert", "data2vec-text", "esm", "ibert", "longformer", "luke", "mpnet", "roberta",
    "roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl", "xmod",
)  # fmt: skip
_DEFAULT_POSITION_COUNT = 512  # for relative positions, which have no limit of their own
# Two lengths show that the export is not tied to the one that was traced.
_SAMPLE_TOKEN_COUNTS = (7, 131)


@dataclass(frozen=True)
class _ExportedNetwork:
    """A `TextNetwork` that contains its head, so that its hidden states are already the head's output."""

    checkpoint: ExportedCheckpoint
    head: str  # a key of `_HEAD_OUTPUTS`, or empty for an embedding model

    def count_positions(self, weights: Weights) -> int:
        config = self.checkpoint.config
        count = config.get("max_position_embeddings") or config.get("n_positions") or _DEFAULT_POSITION_COUNT
        if config["model_type"] in _OFFSET_POSITION_MODEL_TYPES:
            count -= config.get("pad_token_id", 1) + 1
        return count

    def add_hidden_states(self, builder: CheckpointBuilder, max_tokens: int, has_type_input: bool) -> str:
        samples = [
            _create_sample(self.checkpoint.config, min(token_count, max_tokens), has_type_input)
            for token_count in _SAMPLE_TOKEN_COUNTS
        ]
        output_names = _HEAD_OUTPUTS.get(self.head, ("last_hidden_state",))
        network = self.checkpoint.convert_transformers_network(
            f"AutoModel{self.head}", NetworkSignature(samples, output_names, max_tokens)
        )
        inputs = {name: builder.add_input(name, "int32", (TOKENS,)) for name in samples[0]}
        outputs = add_network(builder, network, inputs)
        if len(outputs) == 1:
            return outputs[0]
        columns = [builder.add_node("reshape", output, shape=(TOKENS, 1)) for output in outputs]
        return builder.add_node("concat", *columns, name="answer_logits", axis=-1)

    def add_logits(self, builder: CheckpointBuilder, hidden_states: str) -> str:
        return hidden_states

    add_token_logits = add_answer_logits = add_logits


def build_model(checkpoint: ExportedCheckpoint) -> ModelParts:
    head = ""
    if not SentenceModules(checkpoint.repository).is_embedder:
        head = next(filter(get_class_name(checkpoint.config).endswith, _HEAD_OUTPUTS), "")
    return build_text_model(checkpoint, _ExportedNetwork(checkpoint, head))


def _create_sample(config: Config, token_count: int, has_type_input: bool) -> dict[str, np.ndarray]:
    """Random ids from the middle of the vocabulary, since the special tokens are at its ends."""
    quarter = config["vocab_size"] // 4
    ids = np.random.default_rng(0).integers(quarter, 3 * quarter, (1, token_count))
    if config.get("is_encoder_decoder"):  # its head pools this token
        ids[0, -1] = config["eos_token_id"]
    if not has_type_input:
        return {"input_ids": ids}
    is_second_text = np.arange(token_count) >= token_count // 2
    return {"input_ids": ids, "token_type_ids": is_second_text[None].astype(np.int64)}
