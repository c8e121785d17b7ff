"""Builds graph nodes from the PyTorch modules of a checkpoint."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bigquant_spark.graph import Graph
from bigquant_spark.importers.common.pretrained.config import Config
from bigquant_spark.importers.huggingface.weights import Weights
from bigquant_spark.ops import GraphBuilder
from bigquant_spark.postprocessing import Postprocessor, ScoreKind
from bigquant_spark.preprocessing import Preprocessor

# From transformers' names for activation functions to those of the `activation` operator.
ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
    "tanh": "tanh",
}

_BATCH_NORM_EPSILON = 1e-5


class Norm(NamedTuple):
    """A kind of layer normalization.

    Attributes:
        epsilon: The term that is added to the variance.
        has_bias: Whether the module has a bias.
        is_rms: Whether it is RMSNorm, which does not subtract the mean.
        scale_offset: The term that is added to the module's weight.
    """

    epsilon: float
    has_bias: bool = True
    is_rms: bool = False
    scale_offset: float = 0


@dataclass(frozen=True)
class ModelParts:
    """The arguments of a FloatModel, with a graph that is not optimized yet."""

    graph: Graph
    preprocessor: Preprocessor
    labels: tuple[str, ...] | None = None
    score_kind: ScoreKind = "logits"
    postprocessor: Postprocessor | None = None


class CheckpointBuilder(GraphBuilder):
    """A GraphBuilder that looks up each layer's parameters in a checkpoint.

    In its methods, `x` is the input value, and `name` is both the PyTorch module's name and the new node's.
    """

    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.weights = weights

    def add_linear(self, x: str, name: str, has_bias: bool = True, input_gain: float = 1) -> str:
        """Adds a linear layer that reads `x * input_gain`."""
        weight = self.weights[f"{name}.weight"] * input_gain
        bias = self.weights[f"{name}.bias"] if has_bias else None
        return self.add_node("linear", x, name=name, weights={"weight": weight, "bias": bias})

    def add_packed_linear(self, x: str, modules: Sequence[str], name: str, has_bias: bool) -> str:
        """Adds one node, which concatenates the outputs of the linear layers `modules`."""
        keys = ("weight", "bias") if has_bias else ("weight",)
        weights = {
            key: np.concatenate([self.weights[f"{module}.{key}"] for module in modules]) for key in keys
        }
        return self.add_node("linear", x, name=name, weights=weights)

    def add_scale(self, x: str, scale: np.ndarray) -> str:
        """Multiplies `x` by a constant. The passes fold it into a linear layer that produces `x`."""
        weights = {"scale": scale, "shift": np.zeros_like(scale)}
        return self.add_node("affine", x, name=f"{x}.scaled", weights=weights)

    def add_conv(self, x: str, name: str, stride: tuple[int, int], is_padded: bool = True) -> str:
        """Adds a convolution. With `is_padded`, each side is padded by half the kernel size."""
        weight = self.weights[f"{name}.weight"].transpose(0, 2, 3, 1)
        _, height, width, channels_per_group = weight.shape
        return self.add_node(
            "conv",
            x,
            name=name,
            weights={"weight": weight, "bias": self.weights.get(f"{name}.bias")},
            stride=stride,
            padding=(height // 2, width // 2) * 2 if is_padded else (0, 0, 0, 0),
            groups=self.types[x].shape[-1] // channels_per_group,
        )

    def add_batch_norm(self, x: str, name: str) -> str:
        weight, bias, mean, variance = (
            self.weights[f"{name}.{key}"].astype(np.float64)
            for key in ("weight", "bias", "running_mean", "running_var")
        )
        scale = weight / np.sqrt(variance + _BATCH_NORM_EPSILON)
        return self.add_node("affine", x, name=name, weights={"scale": scale, "shift": bias - mean * scale})

    def add_norm(self, x: str, name: str, norm: Norm, gain: float = 1) -> str:
        """Adds a layer norm of the kind `norm`, whose output is multiplied by `gain`."""
        scale = self.weights[f"{name}.weight"]
        if norm.scale_offset:
            scale = scale + norm.scale_offset
        shift = self.weights[f"{name}.bias"] if norm.has_bias else np.zeros_like(scale)
        weights = {"scale": scale * gain, "shift": shift * gain}
        attrs = {"rms": True} if norm.is_rms else {}
        return self.add_node("layer_norm", x, name=name, weights=weights, epsilon=norm.epsilon, **attrs)

    def add_activation(self, x: str, kind: str | None) -> str:
        """Adds an activation function. A `kind` of None is the identity."""
        return self.add_node("activation", x, name=f"{x}.{kind}", activation=(kind,)) if kind else x

    def add_residual(self, x: str, residual: str) -> str:
        return self.add_node("binary", x, residual, name=f"{x}.sum", kind="add")

    def add_global_pool(self, x: str, kind: str) -> str:
        return self.add_node("global_pool", x, name=f"pool.{kind}", kind=kind)

    def build_classifier(
        self,
        logits: str,
        preprocessor: Preprocessor,
        config: Config,
        max_tokens: int = 0,
        activation: str | None = None,
    ) -> ModelParts:
        """Completes a model that outputs a score for each class.

        Args:
            logits: The output value of the classification head.
            preprocessor: What converts rows to the graph's inputs.
            config: The source of the class names and of `problem_type`.
            max_tokens: The token limit of a text model.
            activation: The function to apply to the logits.
        """
        labels = get_labels(config, self.types[logits].item_size)
        outputs = {"scores" if activation else "logits": self.add_activation(logits, activation)}
        score_kind: ScoreKind = "logits"
        if activation == "sigmoid":
            score_kind = "probabilities"
        elif config.get("problem_type") == "regression":
            score_kind = "values"
        elif config.get("problem_type") == "multi_label_classification" or len(labels) == 1:
            score_kind = "sigmoid"
        return ModelParts(self.build_graph(outputs, max_tokens), preprocessor, labels, score_kind)

    def build_embedder(self, embedding: str, preprocessor: Preprocessor, max_tokens: int = 0) -> ModelParts:
        """Completes a model that outputs the value `embedding`."""
        return ModelParts(self.build_graph({"embedding": embedding}, max_tokens), preprocessor)


def get_labels(config: Config, class_count: int) -> tuple[str, ...]:
    """A class with no name, or with transformers' placeholder name, is labeled with its index."""
    names = config.get("id2label") or config.get("label_names") or {}
    if isinstance(names, list):
        names = {str(index): name for index, name in enumerate(names)}
    labels = []
    for index in range(class_count):
        name = names.get(str(index))
        labels.append(str(index if name in (None, f"LABEL_{index}") else name))
    return tuple(labels)
