"""The input of a model family's `build_model`."""

import functools
from dataclasses import dataclass

from bigquant_spark.importers.common.options import ImportOptions
from bigquant_spark.importers.common.pretrained.config import Config
from bigquant_spark.importers.common.pretrained.repository import Repository
from bigquant_spark.importers.common.pretrained.tokenizer import PretrainedTokenizer, read_tokenizer
from bigquant_spark.importers.huggingface.weights import Weights


@dataclass(frozen=True)
class Checkpoint:
    """A model to import.

    Attributes:
        repository: The source that the user named.
        directory: The directory of config.json and the weights. Only sentence-transformers uses a subdirectory.
        config: The content of config.json.
        weights_prefix: The family's `base_model_prefix`.
        options: The user's import options.
    """

    repository: Repository
    directory: Repository
    config: Config
    weights_prefix: str
    options: ImportOptions

    @functools.cached_property
    def weights(self) -> Weights:
        """Downloaded on first use, so that an unsupported config is rejected before the largest download."""
        return Weights(self.directory, self.weights_prefix)

    def read_tokenizer(self, lower_case: bool = False) -> PretrainedTokenizer:
        """Reads the model's tokenizer. With `lower_case`, it lowercases texts first."""
        return read_tokenizer(self.directory, self.config, lower_case)
