"""The graph of a text model, from token ids to hidden states and logits."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bigquant_spark.graph import TOKENS
from bigquant_spark.importers.huggingface.builder import CheckpointBuilder
from bigquant_spark.importers.huggingface.transformer import Transformer
from bigquant_spark.importers.huggingface.weights import Weights

_TOKEN_TYPE_EMBEDDINGS = "embeddings.token_type_embeddings"


class EmbeddingNames(NamedTuple):
    """A family's names for the modules before the transformer, or None if it lacks one. The defaults are BERT's."""

    words: str = "embeddings.word_embeddings"
    positions: str | None = "embeddings.position_embeddings"
    norm: str | None = "embeddings.LayerNorm"
    projection: str | None = None


class ClassifierHead(NamedTuple):
    """The layers that compute a row's logits from its hidden states.

    Attributes:
        hidden_layer: The name of a linear layer after the pooling, if there is one.
        activation: The function that follows it.
        output_layer: The name of the last linear layer.
        pooling: The `kind` of the global_pool operator.
        has_output_bias: Whether the last layer has a bias.
    """

    hidden_layer: str | None
    activation: str | None
    output_layer: str
    pooling: str = "first"
    has_output_bias: bool = True


@dataclass(frozen=True)
class TextEncoder:
    """What distinguishes one family of text models from another. A family with other heads overrides their methods.

    Attributes:
        transformer: The layers that follow the embeddings.
        head: The head of the family's sequence classifiers.
        padding_id: Position ids start at `padding_id + 1`.
        has_token_types: Whether the checkpoint has token type embeddings.
        embeddings: The module names of the other embeddings.
        position_count: The maximum sequence length of a model that has no position embeddings.
        word_scale: The factor of the word embeddings.
    """

    transformer: Transformer
    head: ClassifierHead
    padding_id: int = -1
    has_token_types: bool = True
    embeddings: EmbeddingNames = EmbeddingNames()  # noqa: RUF009 (immutable)
    position_count: int = 0
    word_scale: float = 1

    def count_positions(self, weights: Weights) -> int:
        """Returns the maximum sequence length."""
        if self.embeddings.positions is None:
            return self.position_count
        return len(weights[f"{self.embeddings.positions}.weight"]) - self.padding_id - 1

    def add_hidden_states(self, builder: CheckpointBuilder, max_tokens: int, has_type_input: bool) -> str:
        """Adds the inputs, the embeddings and the transformer, and returns the last hidden state.

        Args:
            builder: The graph under construction.
            max_tokens: The token limit, to which the position tables are truncated.
            has_type_input: Whether rows have token type ids. Otherwise type 0 is folded into another table.
        """
        x = self.add_embeddings(builder, max_tokens, has_type_input)
        if self.embeddings.norm:
            x = builder.add_norm(x, self.embeddings.norm, self.transformer.norm)
        if self.embeddings.projection:
            x = builder.add_linear(x, self.embeddings.projection)
        return self.transformer.add_layers(builder, x, max_tokens)

    def add_logits(self, builder: CheckpointBuilder, hidden_states: str) -> str:
        """Adds the head of a sequence classifier."""
        x = builder.add_global_pool(hidden_states, self.head.pooling)
        if self.head.hidden_layer:
            x = builder.add_activation(builder.add_linear(x, self.head.hidden_layer), self.head.activation)
        return builder.add_linear(x, self.head.output_layer, self.head.has_output_bias)

    def add_token_logits(self, builder: CheckpointBuilder, hidden_states: str) -> str:
        """Adds the head of a token classifier, which outputs [tokens, labels]."""
        return builder.add_linear(hidden_states, "classifier")

    def add_answer_logits(self, builder: CheckpointBuilder, hidden_states: str) -> str:
        """Adds the question-answering head, which outputs each token's start logit and end logit."""
        return builder.add_linear(hidden_states, "qa_outputs")

    def add_embeddings(self, builder: CheckpointBuilder, max_tokens: int, has_type_input: bool) -> str:
        """Adds the inputs, and returns the sum of the embeddings, before their norm."""
        weights = builder.weights
        names = self.embeddings
        ids = builder.add_input("input_ids", "int32", (TOKENS,))
        tables: dict[str, np.ndarray] = {}  # by module name
        if names.positions:
            tables[names.positions] = weights[f"{names.positions}.weight"][: self.padding_id + 1 + max_tokens]
        tables[names.words] = weights[f"{names.words}.weight"]
        if self.word_scale != 1:
            tables[names.words] = tables[names.words] * self.word_scale
        addends: list[str] = []
        if self.has_token_types:
            type_table = weights[f"{_TOKEN_TYPE_EMBEDDINGS}.weight"]
            if has_type_input:
                type_ids = builder.add_input("token_type_ids", "int32", (TOKENS,))
                addends = [
                    builder.add_node(
                        "embedding", type_ids, name=_TOKEN_TYPE_EMBEDDINGS, weights={"weight": type_table}
                    )
                ]
            else:
                first_name = names.positions or names.words
                tables[first_name] = tables[first_name] + type_table[0]
        for name, table in tables.items():
            indices = (
                ids if name == names.words else builder.add_node("positions", ids, padding_id=self.padding_id)
            )
            addends = [builder.add_node("embedding", indices, *addends, name=name, weights={"weight": table})]
        return addends[0]
