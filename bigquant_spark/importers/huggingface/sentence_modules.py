"""What sentence-transformers adds to an encoder: prompts, a length limit, and the modules that follow it."""

from typing import NamedTuple

from bigquant_spark.errors import InputError, ModelError
from bigquant_spark.importers.common.pretrained.config import Config, KeyFilter
from bigquant_spark.importers.common.pretrained.repository import Repository
from bigquant_spark.importers.huggingface.builder import CheckpointBuilder
from bigquant_spark.importers.huggingface.model_config import get_class_name
from bigquant_spark.importers.huggingface.weights import Weights

# The key that enables each pooling mode in older files, in the order in which several modes are concatenated.
_POOLING_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
# The `kind` of the global_pool operator for each supported mode.
_POOLING_KINDS = {
    "cls": "first",
    "max": "max",
    "mean": "mean",
    "mean_sqrt_len_tokens": "sum_over_sqrt",
    "lasttoken": "last",
}
_TORCH_ACTIVATIONS = {
    "Identity": None,
    "Tanh": "tanh",
    "ReLU": "relu",
    "GELU": "gelu",
    "SiLU": "silu",
    "Sigmoid": "sigmoid",
}
_ENCODER_CONFIG_FILENAMES = [
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
_ENCODER_KEYS = {
    "do_lower_case", "max_seq_length", "modality_config", "module_output_name", "transformer_task",
    "unpad_inputs",
}  # fmt: skip
_POOLING_KEYS = {
    "embedding_dimension", "include_prompt", "pooling_mode", "word_embedding_dimension",
    *_POOLING_FLAGS.values(),
}  # fmt: skip
# The modules that may follow the pooling, and the keys of their config.json.
_MODULE_KEYS = {
    "Dense": {"activation_function", "bias", "in_features", "out_features", "use_residual"},
    "Dropout": {"dropout"},
    "LayerNorm": {"dimension"},
    "Normalize": set(),
}
_KEY_FILTER = KeyFilter(
    computation_words="activation dim length normalize pooling precision prefix prompt prompts scale suffix "
    "truncate",
    known_keys="activation_fn default_prompt_name prompts truncate_dim",
)


class _Module(NamedTuple):
    class_name: str
    directory: Repository


class SentenceModules:
    """The sentence-transformers files of a repository.

    As in sentence-transformers, a model without modules.json gets mean pooling, or last-token pooling if it is a
    causal language model.

    Attributes:
        encoder_directory: The directory of the transformers model.
        is_embedder: Whether the repository holds a SentenceTransformer.
        is_cross_encoder: Whether it holds a CrossEncoder.
        max_length: Its `max_seq_length`.
        lower_case: Its `do_lower_case`.
    """

    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._config = Config(repository.name, {})
        self._output_modules: list[_Module] = []
        self.encoder_directory = repository
        self.is_embedder = False
        self.is_cross_encoder = False
        self.max_length: int | None = None
        self.lower_case = False
        if not repository.find_file("modules.json"):
            return
        self._config = repository.read_config("config_sentence_transformers.json", optional=True)
        self.is_cross_encoder = self._config.get_choice(
            "model_type", {"SentenceTransformer": False, "CrossEncoder": True}, "SentenceTransformer"
        )
        self.is_embedder = not self.is_cross_encoder
        _KEY_FILTER.reject_unknown(self._config)
        encoder, *self._output_modules = self._read_modules()
        self.encoder_directory = encoder.directory
        encoder_config = self._read_encoder_config()
        self.max_length = encoder_config.get("max_seq_length")
        self.lower_case = bool(encoder_config.get("do_lower_case"))

    def _read_modules(self) -> list[_Module]:
        modules = []
        for entry in self._repository.read_json("modules.json"):
            class_name = entry["type"]
            if class_name.startswith("sentence_transformers."):
                class_name = class_name.rpartition(".")[2]
            modules.append(_Module(class_name, self._repository.open_subdirectory(entry["path"])))
        names = [module.class_name for module in modules]
        if self.is_embedder:
            is_supported = names[:2] == ["Transformer", "Pooling"] and set(names[2:]) <= _MODULE_KEYS.keys()
            supported = f"Transformer, Pooling, then any of {', '.join(_MODULE_KEYS)}"
        else:
            is_supported = names == ["Transformer"]
            supported = "Transformer alone"
        if not is_supported:
            raise ModelError(
                f"modules.json of {self._repository.name} lists {', '.join(names)}. Supported: {supported}."
            )
        return modules

    def _read_encoder_config(self) -> Config:
        for filename in _ENCODER_CONFIG_FILENAMES:
            config = self.encoder_directory.read_config(filename, optional=True)
            if config:
                break
        if self.is_embedder:
            config.require_values(
                transformer_task="feature-extraction", module_output_name="token_embeddings"
            )
        else:
            config.require_values(transformer_task="sequence-classification", module_output_name="scores")
        modalities = config.get_section("modality_config")
        modalities.reject_other_keys(["text"])  # with "message", each text goes through a chat template
        modalities.get_section("text").require_values(
            method="forward", method_output_name="last_hidden_state" if self.is_embedder else "logits"
        )
        config.reject_other_keys(_ENCODER_KEYS)
        return config

    def reject_chat_template(self) -> None:
        """Raises ModelError for a chat template, which sentence-transformers applies if modules.json is absent."""
        if self.is_embedder or self.is_cross_encoder:
            return
        self._repository.read_config("tokenizer_config.json", optional=True).reject_enabled("chat_template")
        if self._repository.find_file("chat_template.jinja"):
            raise ModelError(f"{self._repository.name} has a chat_template.jinja, which is not supported.")

    def resolve_prefix(self, prefix: str | None, prompt_name: str | None) -> str:
        """Returns `prefix`, or else the prompt that `prompt_name` names, or else the model's default prompt."""
        prompts = self._config.get_section("prompts")
        if prefix is not None:
            if prompt_name is not None:
                raise InputError(f"prefix={prefix!r} and prompt_name={prompt_name!r} are mutually exclusive.")
            return prefix
        if prompt_name is None:
            return prompts.get(self._config.get("default_prompt_name", "")) or ""
        if prompt_name not in prompts:
            hint = f"Its prompts are {sorted(prompts)}" if prompts else "It has none: pass the text as prefix"
            raise InputError(f"prompt_name: {self._repository.name} has no prompt {prompt_name!r}. {hint}.")
        return prompts[prompt_name] or ""

    def get_score_activation(self, model_config: Config, label_count: int) -> str | None:
        """Returns the activation that a CrossEncoder applies to its logits."""
        for config, key in (
            (self._config, "activation_fn"),
            (model_config.get_section("sentence_transformers"), "activation_fn"),
            (model_config, "sbert_ce_default_activation_function"),
        ):
            if config.get(key):
                return _parse_activation(config, key)
        return "sigmoid" if label_count == 1 else None

    def read_include_prompt(self) -> bool:
        """Returns whether the pooling includes the tokens of a prefix."""
        if not self._output_modules:
            return True
        return self._output_modules[0].directory.read_config("config.json").get("include_prompt") is not False

    def add_embedding(self, builder: CheckpointBuilder, hidden_states: str, has_prefix: bool) -> str:
        """Adds the pooling and the modules after it, and returns the sentence embedding."""
        if not self._output_modules:
            config = self.encoder_directory.read_config("config.json")
            is_causal = get_class_name(config).endswith("ForCausalLM") and config.get("is_causal", True)
            return builder.add_global_pool(hidden_states, "last" if is_causal else "mean")
        pooling, *modules = self._output_modules
        x = _add_pooling(builder, hidden_states, pooling.directory.read_config("config.json"), has_prefix)
        for class_name, directory in modules:
            config = directory.read_config("config.json", optional=class_name != "Dense")
            config.require_values(
                module_input_name="sentence_embedding", module_output_name="sentence_embedding"
            )
            config.reject_other_keys({"module_input_name", "module_output_name", *_MODULE_KEYS[class_name]})
            if class_name == "Dense":
                x = _add_dense(builder, x, config, Weights(directory))
            elif class_name == "LayerNorm":
                tensors = Weights(directory)
                weights = {"scale": tensors["norm.weight"], "shift": tensors["norm.bias"]}
                x = builder.add_node("layer_norm", x, name="sentence.norm", weights=weights, epsilon=1e-5)
            elif class_name == "Normalize":
                x = builder.add_node("unit_length", x, name="normalize")
        if dimension_count := self._config.get("truncate_dim"):
            x = builder.add_node("slice", x, name="truncate", ranges=[(0, dimension_count, 1)])
        return x


def _add_pooling(builder: CheckpointBuilder, hidden_states: str, config: Config, has_prefix: bool) -> str:
    config.reject_other_keys(_POOLING_KEYS)
    if has_prefix:
        config.require_values(include_prompt=True)
    enabled_modes = [mode for mode, flag in _POOLING_FLAGS.items() if config.get(flag)]
    modes = config.get("pooling_mode") or enabled_modes or ["mean"]
    if isinstance(modes, str):
        modes = [modes]
    pooled_values = []
    for mode in modes:
        kind = Config(config.origin, {"pooling_mode": mode}).get_choice("pooling_mode", _POOLING_KINDS)
        pooled_values.append(builder.add_global_pool(hidden_states, kind))
    if len(pooled_values) == 1:
        return pooled_values[0]
    return builder.add_node("concat", *pooled_values, name="pool", axis=-1)


def _add_dense(builder: CheckpointBuilder, x: str, config: Config, tensors: Weights) -> str:
    bias = tensors["linear.bias"] if config.get("bias", True) else None
    y = builder.add_node(
        "linear", x, name="dense", weights={"weight": tensors["linear.weight"], "bias": bias}
    )
    y = builder.add_activation(y, _parse_activation(config, "activation_function"))
    if not config.get("use_residual"):
        return y
    if builder.types[x] != builder.types[y]:
        x = builder.add_node(
            "linear", x, name="dense.residual", weights={"weight": tensors["residual.weight"]}
        )
    return builder.add_residual(y, x)


def _parse_activation(config: Config, key: str) -> str | None:
    class_path = config.get(key, "torch.nn.Tanh")
    class_name = class_path.rpartition(".")[2]
    if not class_path.startswith("torch.nn.") or class_name not in _TORCH_ACTIVATIONS:
        config.raise_unsupported(key, [f"torch.nn.{name}" for name in _TORCH_ACTIVATIONS])
    return _TORCH_ACTIVATIONS[class_name]
