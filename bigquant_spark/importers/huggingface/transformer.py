"""The stack of transformer layers that all text families and vision transformers share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from bigquant_spark.graph import TOKENS
from bigquant_spark.importers.common.pretrained.config import Config
from bigquant_spark.importers.huggingface.builder import ACTIVATIONS, CheckpointBuilder, Norm
from bigquant_spark.importers.huggingface.rotary import Rotary
from bigquant_spark.importers.huggingface.weights import Weights
from bigquant_spark.ops.elementwise import GATE_FUNCTIONS

FEED_FORWARD_ACTIVATIONS = ACTIVATIONS | {"quick_gelu": "quick_gelu"}
GATE_ACTIVATIONS = {name: kind for name, kind in ACTIVATIONS.items() if kind in GATE_FUNCTIONS}

_QUICK_GELU_SLOPE = 1.702


@dataclass(frozen=True)
class LayerNames:
    """A family's names for the modules of one layer, relative to `layer`. The defaults are BERT's.

    Attributes:
        layer: The layer, to be formatted with its index.
        query_key_value: The three projections, or one that packs them.
        attention_output: The projection after the attention.
        attention_norm: The norm of the attention sublayer.
        up_projection: The first feed-forward layer. In a gated block with no `gate_projection`, it packs the gates
            and then the values.
        down_projection: The last feed-forward layer.
        feed_forward_norm: The norm of the feed-forward sublayer.
        gate_projection: The layer that computes the gates of a gated block.
        query_key_norms: The norms of each query head and each key head.
        output_norms: For each sublayer, a further norm of its output, before the residual sum.
        output_scales: For each sublayer, a parameter that multiplies its output (LayerScale).
    """

    layer: str = "encoder.layer.{}"
    query_key_value: tuple[str, ...] = ("attention.self.query", "attention.self.key", "attention.self.value")
    attention_output: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    up_projection: str = "intermediate.dense"
    down_projection: str = "output.dense"
    feed_forward_norm: str = "output.LayerNorm"
    gate_projection: str | None = None
    query_key_norms: tuple[str, str] | None = None
    output_norms: tuple[str, str] | None = None
    output_scales: tuple[str, str] | None = None


class AttentionPattern(NamedTuple):
    """The rotary positions of one layer, and how many earlier and later keys a query sees. None is all of them."""

    rotary: Rotary | None = None
    keys_before: int | None = None
    keys_after: int | None = None


def read_layer_patterns(
    config: Config, patterns: Mapping[str, AttentionPattern], is_sliding: Callable[[int], bool]
) -> list[AttentionPattern]:
    """Returns the pattern of each layer.

    Args:
        config: The source of `num_hidden_layers` and `layer_types`.
        patterns: The pattern for each layer type.
        is_sliding: Whether the layer with an index has a sliding window, if the config has no `layer_types`.
    """
    layer_count = config["num_hidden_layers"]
    layer_types = config.get("layer_types") or [
        "sliding_attention" if is_sliding(index) else "full_attention" for index in range(layer_count)
    ]
    if len(layer_types) != layer_count or not set(layer_types) <= patterns.keys():
        config.raise_unsupported("layer_types", patterns)
    return [patterns[layer_type] for layer_type in layer_types]


@dataclass(frozen=True)
class Transformer:
    """The hyperparameters of a stack of transformer layers.

    Attributes:
        names: The module names in the checkpoint.
        layer_count: The number of layers.
        head_count: The number of query heads.
        activation: A value of `FEED_FORWARD_ACTIVATIONS`, or with `is_gated` of `GATE_ACTIVATIONS`.
        norm: The kind of all norms.
        is_pre_norm: Whether a norm precedes each sublayer. Otherwise it follows the residual sum.
        has_first_norm: Whether the first layer's attention has such a preceding norm.
        final_norm: The full name of a norm after the last layer.
        is_gated: Whether the feed-forward block is GeGLU or SwiGLU.
        has_qkv_bias: Whether the query, key and value projections have a bias.
        has_attention_output_bias: Likewise for the projection after the attention.
        has_feed_forward_bias: Likewise for the feed-forward layers.
        key_value_head_count: The number of key heads, if query heads share them.
        query_gain: Multiplies the query norm, for scores that are not divided by the root of the head size.
        patterns: The pattern of each layer. Without them, every query sees every key.
        load_relative_bias: Returns the attention bias for each head and relative position, if the model has one.
    """

    names: LayerNames
    layer_count: int
    head_count: int
    activation: str
    norm: Norm
    is_pre_norm: bool = False
    has_first_norm: bool = True
    final_norm: str | None = None
    is_gated: bool = False
    has_qkv_bias: bool = True
    has_attention_output_bias: bool = True
    has_feed_forward_bias: bool = True
    key_value_head_count: int | None = None
    query_gain: float = 1
    patterns: Sequence[AttentionPattern] = ()
    load_relative_bias: Callable[[Weights], np.ndarray] | None = None

    @classmethod
    def from_config(cls, config: Config, names: LayerNames, **other_fields: Any) -> Self:
        """Reads the hyperparameters from a config that uses BERT's keys."""
        activations = GATE_ACTIVATIONS if other_fields.get("is_gated") else FEED_FORWARD_ACTIVATIONS
        return cls(
            names,
            layer_count=config["num_hidden_layers"],
            head_count=config["num_attention_heads"],
            activation=config.get_choice("hidden_act", activations, "gelu"),
            norm=Norm(config.get("layer_norm_eps", 1e-12)),
            **other_fields,
        )

    def add_layers(self, builder: CheckpointBuilder, x: str, max_tokens: int = 0) -> str:
        """Adds all layers after the value `x`, and returns the last hidden state.

        Args:
            builder: The graph under construction.
            x: The embeddings.
            max_tokens: The token limit, if `x` is ragged.
        """
        for index in range(self.layer_count):
            x = self.add_layer(builder, x, index, max_tokens)
        return builder.add_norm(x, self.final_norm, self.norm) if self.final_norm else x

    def add_layer(self, builder: CheckpointBuilder, x: str, layer_index: int, max_tokens: int) -> str:
        """Adds one layer's attention and feed-forward sublayers. A family may override this."""
        layer = self.names.layer.format(layer_index)
        for sublayer_index, name in enumerate((self.names.attention_norm, self.names.feed_forward_norm)):
            y = x
            if self.is_pre_norm and (self.has_first_norm or layer_index or sublayer_index):
                y = builder.add_norm(x, f"{layer}.{name}", self.norm)
            if sublayer_index == 0:
                y = self._add_attention(builder, y, layer_index, max_tokens)
            else:
                y = self.add_feed_forward(builder, y, layer)
            x = builder.add_residual(self._add_output_transform(builder, y, layer, sublayer_index), x)
            if not self.is_pre_norm:
                x = builder.add_norm(x, f"{layer}.{name}", self.norm)
        builder.weights.reject_unused(f"{layer}.")
        return x

    def add_attention_node(
        self, builder: CheckpointBuilder, qkv: str, layer_index: int, max_tokens: int
    ) -> str:
        """Adds the attention over the packed queries, keys and values. A family may override this."""
        rotary, keys_before, keys_after = self.patterns[layer_index] if self.patterns else AttentionPattern()
        weights = {
            "relative_bias": self.load_relative_bias(builder.weights) if self.load_relative_bias else None,
            "rotary": rotary.get_table(max_tokens) if rotary else None,
        }
        optional_attrs = {
            "key_value_heads": self.key_value_head_count,
            "keys_before": keys_before,
            "keys_after": keys_after,
        }
        return builder.add_node(
            "attention",
            qkv,
            name=f"{self.names.layer.format(layer_index)}.attention",
            weights=weights,
            heads=self.head_count,
            **{key: value for key, value in optional_attrs.items() if value is not None},
        )

    def add_feed_forward(self, builder: CheckpointBuilder, x: str, layer: str) -> str:
        """Adds the feed-forward block of the module `layer`, without its norm and residual sum."""
        up_name = f"{layer}.{self.names.up_projection}"
        has_bias = self.has_feed_forward_bias
        down_gain = 1.0
        if self.is_gated:
            gate_names = [f"{layer}.{self.names.gate_projection}"] if self.names.gate_projection else []
            x = builder.add_packed_linear(x, [*gate_names, up_name], up_name, has_bias)
            width = builder.types[x].shape[-1] // 2
            weights = {"scale": np.ones(width), "shift": np.zeros(width)}
            x = builder.add_node(
                "gated_activation", x, name=f"{up_name}.gated", weights=weights, function=self.activation
            )
        elif self.activation == "quick_gelu":  # x * sigmoid(slope * x) = silu(slope * x) / slope
            x = builder.add_scale(builder.add_linear(x, up_name, has_bias), np.array(_QUICK_GELU_SLOPE))
            x = builder.add_activation(x, "silu")
            down_gain = 1 / _QUICK_GELU_SLOPE
        else:
            x = builder.add_activation(builder.add_linear(x, up_name, has_bias), self.activation)
        return builder.add_linear(x, f"{layer}.{self.names.down_projection}", has_bias, down_gain)

    def _add_attention(self, builder: CheckpointBuilder, x: str, layer_index: int, max_tokens: int) -> str:
        layer = self.names.layer.format(layer_index)
        modules = [f"{layer}.{name}" for name in self.names.query_key_value]
        x = builder.add_packed_linear(x, modules, f"{layer}.attention.qkv", self.has_qkv_bias)
        if self.names.query_key_norms:
            x = self._add_query_key_norms(
                builder, x, [f"{layer}.{name}" for name in self.names.query_key_norms]
            )
        x = self.add_attention_node(builder, x, layer_index, max_tokens)
        return builder.add_linear(x, f"{layer}.{self.names.attention_output}", self.has_attention_output_bias)

    def _add_query_key_norms(self, builder: CheckpointBuilder, qkv: str, norm_names: Sequence[str]) -> str:
        key_start = self.head_count
        value_start = key_start + (self.key_value_head_count or self.head_count)
        value_stop = 2 * value_start - key_start
        shape = builder.types[qkv].shape
        heads = builder.add_node(
            "reshape", qkv, name=f"{qkv}.heads", shape=(TOKENS, value_stop, shape[-1] // value_stop)
        )
        queries, keys, values = (
            builder.add_node("slice", heads, name=f"{qkv}.{name}", ranges=[None, (start, stop, 1), None])
            for name, start, stop in (
                ("queries", 0, key_start),
                ("keys", key_start, value_start),
                ("values", value_start, value_stop),
            )
        )
        queries = builder.add_norm(queries, norm_names[0], self.norm, self.query_gain)
        keys = builder.add_norm(keys, norm_names[1], self.norm)
        heads = builder.add_node("concat", queries, keys, values, name=f"{qkv}.normalized_heads", axis=-2)
        return builder.add_node("reshape", heads, name=f"{qkv}.normalized", shape=shape)

    def _add_output_transform(
        self, builder: CheckpointBuilder, x: str, layer: str, sublayer_index: int
    ) -> str:
        if self.names.output_norms:
            x = builder.add_norm(x, f"{layer}.{self.names.output_norms[sublayer_index]}", self.norm)
        if self.names.output_scales:
            x = builder.add_scale(x, builder.weights[f"{layer}.{self.names.output_scales[sublayer_index]}"])
        return x
