"""DETR: a ResNet, a transformer encoder over its pixels, and a decoder of object queries.

No node depends on the image's size, so each image is scored at its own, as transformers' pipeline does.
"""

import math

import numpy as np

from bigquant_spark.importers.common.pretrained.config import Config
from bigquant_spark.importers.huggingface.builder import (
    ACTIVATIONS,
    CheckpointBuilder,
    ModelParts,
    Norm,
    get_labels,
)
from bigquant_spark.importers.huggingface.checkpoint import Checkpoint
from bigquant_spark.importers.huggingface.families import resnet, timm
from bigquant_spark.importers.huggingface.image_processor import add_detr_input
from bigquant_spark.importers.huggingface.model_config import has_classifier_head
from bigquant_spark.ops.variable_size import INFERRED_LENGTH
from bigquant_spark.postprocessing.detections import Detections

# Without this prefix, the backbone's weights have the names of a ResNet on its own.
WEIGHTS_PREFIX = "model.backbone.conv_encoder.model"
CONFIG_KEYS = (
    "activation_function decoder_attention_heads encoder_attention_heads "
    "position_embedding_type scale_embedding"
)

_NORM = Norm(epsilon=1e-5)
_POSITION_TEMPERATURE = 10_000
_BOX_HEAD_LAYERS = 3


def build_model(checkpoint: Checkpoint) -> ModelParts:
    config = checkpoint.config
    config.require_values(num_channels=3, position_embedding_type="sine", dilation=False)
    if not has_classifier_head(config, "ForObjectDetection"):
        config.raise_unsupported("architectures", ["DetrForObjectDetection"])
    builder = CheckpointBuilder(checkpoint.weights)
    pixels, preprocessor = add_detr_input(builder, checkpoint)
    features = _add_backbone(builder, pixels, config)
    features = builder.add_conv(features, "model.input_projection", (1, 1))
    transformer = _Transformer(builder, config, features)
    queries = transformer.add_decoder(transformer.add_encoder())

    logits = builder.add_linear(queries, "class_labels_classifier")
    boxes = queries
    for index in range(_BOX_HEAD_LAYERS):
        boxes = builder.add_linear(boxes, f"bbox_predictor.layers.{index}")
        boxes = builder.add_activation(boxes, "relu" if index < _BOX_HEAD_LAYERS - 1 else "sigmoid")
    graph = builder.build_graph({"logits": logits, "pred_boxes": boxes})
    labels = get_labels(config, builder.types[logits].shape[-1] - 1)
    return ModelParts(graph, preprocessor, labels, postprocessor=Detections(layout="detr"))


def _add_backbone(builder: CheckpointBuilder, pixels: str, config: Config) -> str:
    backbone = config.get_section("backbone_config")
    if backbone.get("model_type") == "resnet":
        return resnet.add_transformers_layers(builder, pixels, backbone)
    backbone.require_values(model_type="timm_backbone", output_stride=32)
    config.get_section("backbone_kwargs").require_values(output_stride=32)
    architecture = backbone.get("backbone") or config.get("backbone") or "resnet50"
    if not timm.is_native_architecture(
        Config(config.origin, {"architecture": architecture.partition(".")[0]})
    ):
        (backbone if backbone else config).raise_unsupported("backbone", ["resnet<depth>"])
    return timm.add_resnet_layers(builder, pixels)


class _Transformer:
    """Adds the encoder and the decoder for the feature map `features`. Both normalize after each residual."""

    def __init__(self, builder: CheckpointBuilder, config: Config, features: str) -> None:
        self._builder = builder
        self._config = config
        self._features = features
        self._width = builder.types[features].shape[-1]
        self._activation = config.get_choice("activation_function", ACTIVATIONS, "relu")
        # Each axis has half of the channels, in pairs of a sine and a cosine.
        channels = np.arange(self._width // 2)
        weights = {
            "frequencies": math.tau / _POSITION_TEMPERATURE ** (channels // 2 * 2 / len(channels)),
            "phases": channels % 2 * math.pi / 2,
        }
        self._pixel_positions = builder.add_node("pixel_positions", features, weights=weights)

    def add_encoder(self) -> str:
        builder = self._builder
        x = builder.add_node("inferred_reshape", self._features, shape=(INFERRED_LENGTH, self._width))
        for index in range(self._config["encoder_layers"]):
            name = f"model.encoder.layers.{index}"
            positioned = builder.add_residual(x, self._pixel_positions)
            x = self._add_self_attention(x, positioned, name, self._config["encoder_attention_heads"])
            x = self._add_feed_forward(x, name)
        return x

    def add_decoder(self, memory: str) -> str:
        builder = self._builder
        head_count = self._config["decoder_attention_heads"]
        positioned_memory = builder.add_residual(memory, self._pixel_positions)
        query_positions = builder.weights["model.query_position_embeddings.weight"]

        def add_positions(queries: str) -> str:
            weights = {"scale": np.ones_like(query_positions), "shift": query_positions}
            return builder.add_node("affine", queries, name=f"{queries}.positioned", weights=weights)

        x = self._add_initial_queries(len(query_positions))
        for index in range(self._config["decoder_layers"]):
            name = f"model.decoder.layers.{index}"
            if index > 0:
                x = self._add_self_attention(x, add_positions(x), name, head_count)
            attention = f"{name}.encoder_attn"
            context = self._add_cross_attention(
                add_positions(x), positioned_memory, memory, attention, head_count
            )
            x = self._add_attention_output(context, x, attention)
            x = self._add_feed_forward(x, name)
        return builder.add_norm(x, "model.decoder.layernorm", _NORM)

    def _add_initial_queries(self, query_count: int) -> str:
        """The result of the first self-attention. Its input is zero, so every value vector is the bias."""
        builder = self._builder
        name = "model.decoder.layers.0.self_attn"
        products = builder.weights[f"{name}.out_proj.weight"] * builder.weights[f"{name}.v_proj.bias"]
        output = np.array([math.fsum(row) for row in products]) + builder.weights[f"{name}.out_proj.bias"]
        weights = {"value": np.tile(output, (query_count, 1))}
        constant = builder.add_node("constant", self._features, name=name, weights=weights)
        return builder.add_norm(constant, f"{name}_layer_norm", _NORM)

    def _add_self_attention(self, x: str, positioned: str, layer: str, head_count: int) -> str:
        builder = self._builder
        name = f"{layer}.self_attn"
        modules = [f"{name}.q_proj", f"{name}.k_proj"]
        queries_and_keys = builder.add_packed_linear(positioned, modules, f"{name}.qk_proj", has_bias=True)
        values = builder.add_linear(x, f"{name}.v_proj")
        packed = builder.add_node("concat", queries_and_keys, values, name=f"{name}.qkv", axis=-1)
        return self._add_attention_output(
            builder.add_node("attention", packed, name=name, heads=head_count), x, name
        )

    def _add_cross_attention(self, queries: str, keys: str, values: str, name: str, head_count: int) -> str:
        """The `attention` operator needs as many keys as queries, so this multiplies the matrices itself."""
        builder = self._builder
        head_size = self._width // head_count

        def split_heads(x: str, axes: tuple[int, int, int]) -> str:
            x = builder.add_node(
                "inferred_reshape", x, name=f"{x}.heads", shape=(INFERRED_LENGTH, head_count, head_size)
            )
            return builder.add_node("transpose", x, name=f"{x}.transposed", axes=axes)

        queries = builder.add_linear(queries, f"{name}.q_proj")
        queries = split_heads(builder.add_scale(queries, np.full(self._width, head_size**-0.5)), (1, 0, 2))
        keys = split_heads(builder.add_linear(keys, f"{name}.k_proj"), (1, 2, 0))
        values = split_heads(builder.add_linear(values, f"{name}.v_proj"), (1, 0, 2))
        scores = builder.add_node("matmul", queries, keys, name=f"{name}.scores")
        probabilities = builder.add_node("softmax", scores, name=f"{name}.probabilities")
        context = builder.add_node("matmul", probabilities, values, name=name)
        context = builder.add_node("transpose", context, name=f"{name}.transposed", axes=(1, 0, 2))
        return builder.add_node(
            "inferred_reshape", context, name=f"{name}.merged", shape=(INFERRED_LENGTH, self._width)
        )

    def _add_attention_output(self, context: str, residual: str, name: str) -> str:
        builder = self._builder
        x = builder.add_residual(builder.add_linear(context, f"{name}.out_proj"), residual)
        return builder.add_norm(x, f"{name}_layer_norm", _NORM)

    def _add_feed_forward(self, x: str, layer: str) -> str:
        builder = self._builder
        hidden = builder.add_activation(builder.add_linear(x, f"{layer}.fc1"), self._activation)
        x = builder.add_residual(builder.add_linear(hidden, f"{layer}.fc2"), x)
        return builder.add_norm(x, f"{layer}.final_layer_norm", _NORM)
