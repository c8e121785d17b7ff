"""A checkpoint whose layers come from ONNX."""

import functools
from typing import cast

from bigquant_spark.errors import ModelError
from bigquant_spark.graph import Graph
from bigquant_spark.importers.common.pretrained.tokenizer import PretrainedTokenizer
from bigquant_spark.importers.exported.extras import list_missing_modules
from bigquant_spark.importers.exported.pretrained.network import (
    NetworkSignature,
    SourceModule,
    convert_network,
)
from bigquant_spark.importers.huggingface.checkpoint import Checkpoint
from bigquant_spark.importers.huggingface.weights import Weights

# An exported network contains its weights, so a builder looks up none.
NO_WEIGHTS = cast(Weights, {})


class ExportedCheckpoint(Checkpoint):
    """Gives the native families' preprocessing and heads a network that is converted as a whole.

    PyTorch and transformers are imported only when they are needed, since they are optional.
    """

    @functools.cached_property
    def weights(self) -> Weights:
        return NO_WEIGHTS

    def read_tokenizer(self, lower_case: bool = False) -> PretrainedTokenizer:
        """A tokenizer that is not implemented natively is built by transformers, if that is installed."""
        try:
            return super().read_tokenizer(lower_case)
        except ModelError:
            if lower_case or list_missing_modules("transformers"):
                raise
        from bigquant_spark.importers.exported.pretrained.source_tokenizer import load_source_tokenizer

        return load_source_tokenizer(self.directory, self.config["vocab_size"])

    def convert_transformers_network(self, auto_class_name: str, signature: NetworkSignature) -> Graph:
        def load_module() -> SourceModule:
            from bigquant_spark.importers.exported.pretrained.source_modules import load_transformers_module

            return load_transformers_module(self.directory, self.config, auto_class_name, signature)

        return convert_network(self.directory, load_module, signature)

    def convert_timm_network(self, signature: NetworkSignature) -> Graph:
        def load_module() -> SourceModule:
            from bigquant_spark.importers.exported.pretrained.source_modules import load_timm_module

            return load_timm_module(self.directory, self.config)

        return convert_network(self.directory, load_module, signature)
