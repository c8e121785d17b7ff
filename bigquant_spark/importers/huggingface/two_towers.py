"""Models with an image encoder and a text encoder, whose embeddings are comparable: CLIP and SigLIP."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from bigquant_spark.errors import InputError, ModelError
from bigquant_spark.importers.common.pretrained.config import Config
from bigquant_spark.importers.common.pretrained.tokenizer import PretrainedTokenizer
from bigquant_spark.importers.huggingface.builder import CheckpointBuilder, ModelParts
from bigquant_spark.importers.huggingface.checkpoint import Checkpoint
from bigquant_spark.importers.huggingface.image_processor import add_processor_input
from bigquant_spark.importers.huggingface.model_config import has_classifier_head, validate_model_config
from bigquant_spark.importers.huggingface.patch_embeddings import add_patch_projection, require_image_size
from bigquant_spark.importers.huggingface.text_encoder import ClassifierHead, EmbeddingNames, TextEncoder
from bigquant_spark.importers.huggingface.transformer import AttentionPattern, LayerNames, Transformer
from bigquant_spark.model import FloatModel
from bigquant_spark.passes import optimize_graph
from bigquant_spark.postprocessing.candidate_labels import CandidateLabels
from bigquant_spark.postprocessing.signature import ScoreKind
from bigquant_spark.preprocessing.text.preprocessor import Tokenization

_DEFAULT_TEMPLATE = "This is a photo of {}."  # as in transformers' zero-shot image pipeline
_TEXT_EMBEDDING_NAMES = EmbeddingNames(
    "text_model.embeddings.token_embedding", "text_model.embeddings.position_embedding", norm=None
)


class TwoTowerModel(ABC):
    """Builds one tower of a checkpoint, a zero-shot classifier from both, or a fine-tuned image classifier.

    Attributes:
        image_processor: The image processor of a checkpoint that names none.
        text_defaults: transformers' defaults for `text_config`, which published files omit.
        vision_defaults: Likewise for `vision_config`.
        text_head: The layers from the text tower's hidden states to its embedding.
        text_pattern: The attention pattern of the text tower.
        score_kind: How the logits of candidate labels become probabilities.
    """

    image_processor: ClassVar[str]
    text_defaults: ClassVar[Mapping[str, Any]]
    vision_defaults: ClassVar[Mapping[str, Any]]
    text_head: ClassVar[ClassifierHead]
    text_pattern: ClassVar[AttentionPattern]
    score_kind: ClassVar[ScoreKind]

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.text_config = _read_tower_config(checkpoint.config, "text_config", self.text_defaults)
        self.vision_config = _read_tower_config(checkpoint.config, "vision_config", self.vision_defaults)
        self.vision_config.require_values(num_channels=3)
        self.vision_transformer = _create_transformer(self.vision_config, "vision_model")
        self._zero_shot = self._read_zero_shot_options()

    @abstractmethod
    def add_image_states(self, builder: CheckpointBuilder, patches: str) -> str:
        """Adds the image tower after its patch projection, and returns transformers' `last_hidden_state`."""

    @abstractmethod
    def add_image_head(self, builder: CheckpointBuilder, hidden_states: str) -> str:
        """Adds the layers from the image tower's hidden states to its embedding."""

    @abstractmethod
    def create_tokenization(
        self, tokenizer: PretrainedTokenizer, max_length: int, prefix: str
    ) -> Tokenization:
        """Returns the preprocessor of the text tower."""

    @classmethod
    def build_model(cls, checkpoint: Checkpoint) -> ModelParts:
        """Builds the model that the checkpoint's class and the options select."""
        options = checkpoint.options
        model_name = checkpoint.repository.name
        if checkpoint.repository.find_file("modules.json"):
            raise ModelError(
                f"{model_name} has a modules.json, which is not supported for a model with two towers."
            )
        is_classifier = has_classifier_head(checkpoint.config, "ForImageClassification", "Model")
        if is_classifier and (options.tower == "text" or options.candidate_labels is not None):
            raise InputError(f"{model_name} is an image classifier, which has no text tower.")
        model = cls(checkpoint)
        if options.tower != "text":
            return model._build_image_model(is_classifier)
        for name in "candidate_labels", "pair", "prompt_name":
            if getattr(options, name):
                raise InputError(f"{name} does not apply to the text tower of {model_name}.")
        return model._build_text_model(options.max_length, options.prefix or "")

    def _build_text_model(self, max_length: int | None, prefix: str) -> ModelParts:
        config = self.text_config
        transformer = _create_transformer(
            config,
            "text_model",
            final_norm="text_model.final_layer_norm",
            patterns=[self.text_pattern] * config["num_hidden_layers"],
        )
        encoder = TextEncoder(
            transformer, self.text_head, has_token_types=False, embeddings=_TEXT_EMBEDDING_NAMES
        )
        position_count = config["max_position_embeddings"]
        if max_length is None:
            max_length = position_count
        preprocessor = self.create_tokenization(self.checkpoint.read_tokenizer(), max_length, prefix)
        if max_length > position_count:
            model_name = self.checkpoint.repository.name
            raise InputError(f"max_length is {max_length}, but {model_name} has {position_count} positions.")
        preprocessor.check_tokenizer()
        builder = CheckpointBuilder(self.checkpoint.weights)
        x = encoder.add_logits(
            builder, encoder.add_hidden_states(builder, position_count, has_type_input=False)
        )
        embedding = builder.add_node("unit_length", x, name="normalize")
        return builder.build_embedder(embedding, preprocessor, position_count)

    def _build_image_model(self, is_classifier: bool) -> ModelParts:
        builder = CheckpointBuilder(self.checkpoint.weights)
        pixels, preprocessor = add_processor_input(builder, self.checkpoint, self.image_processor)
        require_image_size(builder, pixels, self.vision_config)
        patches = add_patch_projection(
            builder, pixels, "vision_model.embeddings.patch_embedding", self.vision_config
        )
        x = self.add_image_states(builder, patches)
        if is_classifier:
            height, width, _ = builder.types[patches].shape
            if first_patch := builder.types[x].shape[0] - height * width:
                x = builder.add_node("slice", x, name="patch_tokens", ranges=[(first_patch, None, 1), None])
            logits = builder.add_linear(builder.add_global_pool(x, "mean"), "classifier")
            return builder.build_classifier(logits, preprocessor, self.checkpoint.config)
        embedding = builder.add_node("unit_length", self.add_image_head(builder, x), name="image_embedding")
        if self._zero_shot is None:
            return builder.build_embedder(embedding, preprocessor)
        weights = self._embed_labels(self._zero_shot)
        logits = builder.add_node("linear", embedding, name="candidate_labels", weights=weights)
        labels = tuple(self._zero_shot.candidate_labels)
        return ModelParts(builder.build_graph({"logits": logits}), preprocessor, labels, self.score_kind)

    def _read_zero_shot_options(self) -> CandidateLabels | None:
        options = self.checkpoint.options
        if options.candidate_labels is None:
            return None
        is_multi_label = self.score_kind == "sigmoid"
        if options.multi_label not in (None, is_multi_label):
            raise InputError(
                f"multi_label={options.multi_label!r} does not apply to {self.checkpoint.repository.name}: SigLIP "
                "always scores each label independently, and CLIP never does."
            )
        template = _DEFAULT_TEMPLATE if options.hypothesis_template is None else options.hypothesis_template
        return CandidateLabels(options.candidate_labels, template)

    def _embed_labels(self, zero_shot: CandidateLabels) -> dict[str, np.ndarray]:
        """Returns the weights of a linear layer from an image's embedding to the logits of the candidate labels."""
        texts = [zero_shot.hypothesis_template.replace("{}", label) for label in zero_shot.candidate_labels]
        parts = self._build_text_model(None, "")
        with FloatModel(optimize_graph(parts.graph), parts.preprocessor) as text_tower:
            embeddings = text_tower.predict(texts)
        tensors = self.checkpoint.weights
        weights = {"weight": embeddings * math.exp(tensors["logit_scale"].item())}
        if self.score_kind == "sigmoid":
            weights["bias"] = np.full(len(texts), tensors["logit_bias"].item())
        return weights


def _read_tower_config(config: Config, key: str, defaults: Mapping[str, Any]) -> Config:
    # In old CLIP files, the `_dict` section replaces the other.
    section = config.get_section(key if config.get(f"{key}_dict") is None else f"{key}_dict")
    validate_model_config(section)
    section.require_values(is_causal=None)
    return Config(section.origin, {**defaults, **section})


def _create_transformer(config: Config, tower: str, **other_fields: Any) -> Transformer:
    names = LayerNames(
        layer=f"{tower}.encoder.layers.{{}}",
        query_key_value=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        attention_output="self_attn.out_proj",
        attention_norm="layer_norm1",
        up_projection="mlp.fc1",
        down_projection="mlp.fc2",
        feed_forward_norm="layer_norm2",
    )
    return Transformer.from_config(config, names, is_pre_norm=True, **other_fields)
