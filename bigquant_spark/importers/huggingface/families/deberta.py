"""DeBERTa-v2 and v3: BERT with disentangled attention, which multiplies tokens by relative position embeddings."""

from dataclasses import dataclass

import numpy as np

from bigquant_spark.importers.common.pretrained.config import Config
from bigquant_spark.importers.huggingface.builder import ACTIVATIONS, CheckpointBuilder, ModelParts, Norm
from bigquant_spark.importers.huggingface.checkpoint import Checkpoint
from bigquant_spark.importers.huggingface.text_encoder import ClassifierHead, EmbeddingNames, TextEncoder
from bigquant_spark.importers.huggingface.text_model import build_text_model
from bigquant_spark.importers.huggingface.transformer import FEED_FORWARD_ACTIVATIONS, LayerNames, Transformer
from bigquant_spark.importers.huggingface.weights import Weights
from bigquant_spark.ops.attention_positions import POSITION_KEYS, POSITION_QUERIES, build_position_weights

CONFIG_KEYS = (
    "attention_head_size conv_act max_relative_positions norm_rel_ebd position_biased_input position_buckets "
    "relative_attention"
)

_LAYER_NAMES = LayerNames(
    query_key_value=("attention.self.query_proj", "attention.self.key_proj", "attention.self.value_proj")
)
# For each value of `pos_att_type`, the attention weight that it adds, and the module that projects that weight.
_POSITION_TERMS = {"c2p": (POSITION_KEYS, "key_proj"), "p2c": (POSITION_QUERIES, "query_proj")}
_EMBEDDING_PROJECTION = "embeddings.embed_proj"


@dataclass(frozen=True)
class _RelativePositions:
    """The relative position embeddings, which all layers share.

    Attributes:
        embeddings: One row for each query position minus key position, or bucket of those, from -span to span - 1.
        bucket_count: The span if distant positions share logarithmic buckets, and otherwise not positive.
        max_distance: The distance at which those buckets reach the span.
        shares_projections: Whether a layer projects the embeddings with its token projections.
    """

    embeddings: np.ndarray
    bucket_count: int
    max_distance: int
    shares_projections: bool

    def compute_indices(self, max_tokens: int) -> np.ndarray:
        """The row of `embeddings` for each key position minus query position, from 1 - `max_tokens` upward."""
        positions = np.arange(max_tokens - 1, -max_tokens, -1)
        if self.bucket_count > 0:
            exact_count = self.bucket_count // 2
            # Each step rounds to float32, as in transformers, because a rounding can change a bucket.
            ratios = np.append(np.maximum(abs(positions), exact_count), self.max_distance - 1) / exact_count
            logarithms = np.log(ratios.astype(np.float32), dtype=np.float64).astype(np.float32)
            buckets = np.ceil(logarithms[:-1] / logarithms[-1] * (exact_count - 1)).astype(int) + exact_count
            positions = np.where(abs(positions) <= exact_count, positions, np.sign(positions) * buckets)
        return np.clip(positions + len(self.embeddings) // 2, 0, len(self.embeddings) - 1)


@dataclass(frozen=True)
class _DebertaTransformer(Transformer):
    """A transformer with disentangled attention.

    Attributes:
        terms: The keys of `_POSITION_TERMS` in the config. They scale the scores even without `positions`.
        positions: The relative position embeddings, if the model has them.
        convolution_activation: If set, a convolution of the embeddings is added to the first layer's output.
    """

    terms: tuple[str, ...] = ()
    positions: _RelativePositions | None = None
    convolution_activation: str | None = None

    def add_layer(self, builder: CheckpointBuilder, x: str, layer_index: int, max_tokens: int) -> str:
        y = super().add_layer(builder, x, layer_index, max_tokens)
        if layer_index or not self.convolution_activation:
            return y
        convolved = builder.add_activation(_add_convolution(builder, x), self.convolution_activation)
        return builder.add_norm(builder.add_residual(convolved, y), "encoder.conv.LayerNorm", self.norm)

    def add_attention_node(
        self, builder: CheckpointBuilder, qkv: str, layer_index: int, max_tokens: int
    ) -> str:
        name = f"{self.names.layer.format(layer_index)}.attention"
        query_gain = (1 + len(self.terms)) ** -0.5
        qkv = builder.add_scale(qkv, np.repeat([query_gain, 1, 1], builder.types[qkv].shape[-1] // 3))
        weights = {}
        if self.positions and self.terms:
            indices = self.positions.compute_indices(max_tokens)
            tables = {}
            for key, projection in map(_POSITION_TERMS.__getitem__, self.terms):
                module = f"{name}.self.{'' if self.positions.shares_projections else 'pos_'}{projection}"
                vectors = self.positions.embeddings @ builder.weights[f"{module}.weight"].T
                vectors += builder.weights[f"{module}.bias"]
                if key == POSITION_QUERIES:
                    vectors *= query_gain
                tables[key] = (vectors.reshape(len(vectors), self.head_count, -1).swapaxes(0, 1), indices)
            weights = build_position_weights(tables)
        return builder.add_node("attention", qkv, name=name, weights=weights, heads=self.head_count)


class _DebertaEncoder(TextEncoder):
    def add_hidden_states(self, builder: CheckpointBuilder, max_tokens: int, has_type_input: bool) -> str:
        """Unlike ELECTRA, DeBERTa projects its embeddings before their norm, and with no bias."""
        x = self.add_embeddings(builder, max_tokens, has_type_input)
        if self.embeddings.projection:
            x = builder.add_linear(x, self.embeddings.projection, has_bias=False)
        x = builder.add_norm(x, "embeddings.LayerNorm", self.transformer.norm)
        return self.transformer.add_layers(builder, x, max_tokens)


def build_model(checkpoint: Checkpoint) -> ModelParts:
    config = checkpoint.config
    config.require_values(conv_groups=1)
    norm = Norm(config.get("layer_norm_eps", 1e-7))
    position_count = config.get("max_position_embeddings", 512)
    term_names = config.get("pos_att_type") or []
    if isinstance(term_names, str):
        term_names = _split_names(term_names)
    has_convolution = config.get("conv_kernel_size", 0) > 0
    transformer = _DebertaTransformer(
        _LAYER_NAMES,
        layer_count=config["num_hidden_layers"],
        head_count=config["num_attention_heads"],
        activation=config.get_choice("hidden_act", FEED_FORWARD_ACTIVATIONS, "gelu"),
        norm=norm,
        terms=tuple(term for term in _POSITION_TERMS if term in term_names),
        positions=_read_relative_positions(config, checkpoint.weights, norm, position_count),
        convolution_activation=config.get_choice("conv_act", ACTIVATIONS, "tanh")
        if has_convolution
        else None,
    )
    embeddings = EmbeddingNames()
    if not config.get("position_biased_input", True):
        embeddings = embeddings._replace(positions=None)
    if config.get("embedding_size", config["hidden_size"]) != config["hidden_size"]:
        embeddings = embeddings._replace(projection=_EMBEDDING_PROJECTION)
    encoder = _DebertaEncoder(
        transformer,
        ClassifierHead(
            "pooler.dense", config.get_choice("pooler_hidden_act", ACTIVATIONS, "gelu"), "classifier"
        ),
        has_token_types=config.get("type_vocab_size", 0) > 0,
        embeddings=embeddings,
        position_count=position_count,
    )
    return build_text_model(checkpoint, encoder)


def _split_names(names: str) -> list[str]:
    return [name.strip() for name in names.lower().split("|")]


def _read_relative_positions(
    config: Config, weights: Weights, norm: Norm, position_count: int
) -> _RelativePositions | None:
    if not config.get("relative_attention"):
        return None
    bucket_count = config.get("position_buckets", -1)
    max_distance = config.get("max_relative_positions", -1)
    if max_distance < 1:
        max_distance = position_count
    embeddings = weights["encoder.rel_embeddings.weight"].astype(np.float64)
    has_valid_buckets = bucket_count <= 0 or 0 < bucket_count // 2 < max_distance - 1
    if not has_valid_buckets or len(embeddings) != 2 * (bucket_count if bucket_count > 0 else max_distance):
        config.raise_unsupported("position_buckets" if bucket_count > 0 else "max_relative_positions")
    if "layer_norm" in _split_names(config.get("norm_rel_ebd", "none")):
        embeddings -= embeddings.mean(axis=1, keepdims=True)
        embeddings /= np.sqrt(embeddings.var(axis=1, keepdims=True) + norm.epsilon)
        embeddings = embeddings * weights["encoder.LayerNorm.weight"] + weights["encoder.LayerNorm.bias"]
    return _RelativePositions(embeddings, bucket_count, max_distance, bool(config.get("share_att_key")))


def _add_convolution(builder: CheckpointBuilder, x: str) -> str:
    name = "encoder.conv.conv"
    weight = builder.weights[f"{name}.weight"]
    output_count, _, size = weight.shape
    windows = builder.add_node(
        "token_windows", x, name=f"{name}.windows", first_offset=-(size // 2), size=size
    )
    weights = {
        "weight": weight.swapaxes(1, 2).reshape(output_count, -1),
        "bias": builder.weights[f"{name}.bias"],
    }
    return builder.add_node("linear", windows, name=name, weights=weights)
