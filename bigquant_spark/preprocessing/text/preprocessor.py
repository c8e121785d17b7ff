"""The preprocessor of a model that takes a text, or a pair of texts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self

from bigquant_spark.errors import InputError, ModelError
from bigquant_spark.graph import TOKENS, Graph
from bigquant_spark.preprocessing.base import Column, PreprocessedBatch, Preprocessor
from bigquant_spark.preprocessing.registry import register_processor
from bigquant_spark.preprocessing.text.base import TextPreprocessor, build_token_batch, map_text_rows
from bigquant_spark.preprocessing.text.chunking import ESTIMATED_DOCUMENT_BYTES, Chunking, TextChunker
from bigquant_spark.runtime import Batch

if TYPE_CHECKING:
    from bigquant_spark.preprocessing.text.encoder import EncodedText, TextEncoder

_INPUT_NAMES = ("input_ids", "token_type_ids")
_OPTIONAL_KEYS = ("chunking", "padded_length", "padding_id", "accepts_prefix")
_ESTIMATED_ROW_BYTES = 4 << 10
# Random ids would not do: a transformer's activation outliers are on special tokens and punctuation.
_SYNTHETIC_TEXTS = (
    "The council said on Tuesday that the old bridge will stay closed until repairs end in March 2031.",
    "I didn't expect much, but it's a warm, funny and rather clever film!",
    "How do I reset the password on my router?",
    "Shares fell 4.5% after the company cut its forecast; analysts blamed weak demand (and higher costs).",
    "two dogs are running through wet grass",
    "Terrible service. The parcel came late, and nobody answered my emails.",
    "Cells use the energy in sugar to build proteins, which in turn carry signals between them.",
    "El equipo ganó la final por dos goles. Das Wetter bleibt kühl.",
)


@register_processor(
    "Tokenization",
    keys=("tokenizer_json", "max_length", "prefix", "pair", *_OPTIONAL_KEYS),
    optional_keys=_OPTIONAL_KEYS,
)
@dataclass(frozen=True)
class Tokenization(TextPreprocessor):
    """Converts text columns to `input_ids` and, if the graph takes it, `token_type_ids`.

    Attributes:
        tokenizer_json: The content of a tokenizer.json file. Its padding and truncation are ignored.
        max_length: The maximum number of tokens in a row, including the special tokens.
        prefix: A string to prepend to the first text.
        pair: Whether a row has two texts, as for a cross-encoder.
        chunking: How a text is split into chunks. Without it, a text is truncated to `max_length`.
        padded_length: The length to which every row is padded, for a model that attends to its padding; or 0.
        padding_id: The id of a padding token.
        accepts_prefix: False if the source model excludes a prefix from its pooling, which the graph cannot do.
    """

    tokenizer_json: str
    max_length: int
    prefix: str = ""
    pair: bool = False
    chunking: Chunking | None = None
    padded_length: int = 0
    padding_id: int = 0
    accepts_prefix: bool = True

    option_names: ClassVar[tuple[str, ...]] = ("prefix", "max_length", "chunking")
    is_bypassed_by_arrays: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if type(self.max_length) is not int or self.max_length < 1:
            raise ModelError(f"max_length must be a positive integer, not {self.max_length!r}.")
        for name, value in ("tokenizer_json", self.tokenizer_json), ("prefix", self.prefix):
            if not isinstance(value, str):
                raise ModelError(f"{name} must be a string, not {type(value).__name__}.")
        for name, flag in ("pair", self.pair), ("accepts_prefix", self.accepts_prefix):
            if not isinstance(flag, bool):
                raise ModelError(f"{name} must be True or False, not {flag!r}.")
        if self.prefix and not self.accepts_prefix:
            raise ModelError(
                f"prefix={self.prefix!r} is not supported for this model. Its pooling has include_prompt=False, "
                "but the imported model would pool over the prefix's tokens too."
            )
        for name, number in ("padded_length", self.padded_length), ("padding_id", self.padding_id):
            if type(number) is not int or number < 0:
                raise ModelError(f"{name} must be an integer of at least 0, not {number!r}.")
        if isinstance(self.chunking, Mapping):  # as a model file stores it
            object.__setattr__(self, "chunking", Chunking(**self.chunking))
        if not isinstance(self.chunking, Chunking | None):
            raise ModelError(f"chunking must be a Chunking instance or None, not {self.chunking!r}.")
        if self.chunking and (self.chunking.max_tokens or 0) > self.max_length:
            raise ModelError(
                f"Chunking's max_tokens is {self.chunking.max_tokens}, but max_length is {self.max_length}."
            )

    def __repr__(self) -> str:
        settings = f"max_length={self.max_length}, prefix={self.prefix!r}, pair={self.pair}"
        if self.chunking:
            settings += f", chunking={self.chunking}"
        if self.padded_length:
            settings += f", padded_length={self.padded_length}, padding_id={self.padding_id}"
        return f"Tokenization({settings})"

    @cached_property
    def encoder(self) -> TextEncoder:
        # Only a process that scores needs the tokenizers library.
        from bigquant_spark.preprocessing.text.encoder import TextEncoder

        return TextEncoder(
            self.tokenizer_json, self.max_length, self.pair, self.padded_length, self.padding_id
        )

    def __getstate__(self) -> dict[str, Any]:
        # Omits the encoder, whose word cache holds the user's data.
        return {setting.name: getattr(self, setting.name) for setting in fields(self)}

    def with_options(self, **options: Any) -> Self:
        tokenization = super().with_options(**options)
        tokenization.check_tokenizer()
        return tokenization

    @property
    def splitter(self) -> TextChunker | None:
        return TextChunker(self, self.chunking) if self.chunking else None

    @property
    def column_count(self) -> int:
        return 2 if self.pair else 1

    def check_tokenizer(self) -> None:
        """Loads the tokenizer. Raises ModelError if it is corrupt, or its special tokens fill `max_length`.

        Raises InputError if a chunk is no longer than its overlap.
        """
        _ = self.encoder
        if self.splitter:
            self.splitter.check_capacity()

    def check_graph(self, graph: Graph) -> None:
        takes_only_ids = all(
            name in _INPUT_NAMES and input_type.shape == (TOKENS,)
            for name, input_type in graph.inputs.items()
        )
        if not takes_only_ids or "input_ids" not in graph.inputs:
            raise ModelError(
                f"A tokenizer produces {_INPUT_NAMES}, but the model takes {list(graph.inputs)}."
            )
        if self.max_length > graph.max_tokens:
            raise ModelError(
                f"max_length is {self.max_length}, but the model takes {graph.max_tokens} tokens."
            )
        if self.padded_length and not self.max_length <= self.padded_length <= graph.max_tokens:
            raise ModelError(
                f"padded_length must be from max_length={self.max_length} to the model's {graph.max_tokens} "
                f"tokens, not {self.padded_length}."
            )

    def _suggest_option(self, graph: Graph, column_count: int) -> str:
        if not graph.outputs.keys() & {"logits", "scores"}:
            return ""
        if self.pair and column_count == 1:
            return " To score single texts, import it with pair=False."
        if not self.pair and column_count == 2:
            return " To score pairs, import it with pair=True."
        return ""

    def encode_row(self, first_text: str, second_text: str | None = None) -> EncodedText:
        return self.encoder.encode_row(self.prefix + first_text, second_text)

    def preprocess_columns(self, graph: Graph, columns: Sequence[Column], threads: int) -> PreprocessedBatch:
        encodings, errors = map_text_rows(self.encode_row, columns)
        batch = build_token_batch(graph, self.encoder, encodings)
        return PreprocessedBatch(
            batch, errors, is_truncated=[encoding.is_truncated for encoding in encodings]
        )

    def estimate_row_bytes(self, graph: Graph) -> int:
        return ESTIMATED_DOCUMENT_BYTES if self.chunking else _ESTIMATED_ROW_BYTES

    def make_synthetic_batch(self, graph: Graph, row_count: int) -> Batch:
        texts = _SYNTHETIC_TEXTS[:row_count]
        preprocessed = self.preprocess_columns(graph, [texts, texts[::-1]] if self.pair else [texts], 1)
        if preprocessed.errors:
            error = next(iter(preprocessed.errors.values()))
            raise InputError(f"The tokenizer rejects a synthetic text ({error}). Pass calibration rows.")
        return preprocessed.batch


def require_tokenization(preprocessor: Preprocessor, feature: str) -> Tokenization:
    """Returns `preprocessor`. Raises InputError, which names `feature`, if it is not a `Tokenization`."""
    if not isinstance(preprocessor, Tokenization):
        raise InputError(
            f"{feature} applies to a model that takes text, but this one has the preprocessor "
            f"{type(preprocessor).__name__}. For an ONNX file, pass tokenizer."
        )
    return preprocessor
