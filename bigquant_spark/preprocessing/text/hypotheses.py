"""Pairs a text with each of several hypotheses, for zero-shot classification by an entailment model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from bigquant_spark.errors import InputError
from bigquant_spark.graph import Graph
from bigquant_spark.preprocessing.base import Column, PreprocessedBatch, Preprocessor
from bigquant_spark.preprocessing.splitting import RowSplitter
from bigquant_spark.preprocessing.text.base import TextPreprocessor, build_token_batch, map_text_rows
from bigquant_spark.preprocessing.text.chunking import TextChunker
from bigquant_spark.preprocessing.text.preprocessor import Tokenization, require_tokenization

if TYPE_CHECKING:
    from bigquant_spark.preprocessing.text.encoder import EncodedText


@dataclass(frozen=True, init=False)
class HypothesisTokenization(TextPreprocessor):
    """Takes one text column, and gives a segment with the pair (text, hypothesis) for each hypothesis.

    Attributes:
        tokenization: The model's preprocessor, which takes pairs.
        hypotheses: The second text of each segment.
    """

    tokenization: Tokenization
    hypotheses: tuple[str, ...]

    def __init__(self, tokenization: Preprocessor, hypotheses: Sequence[str]) -> None:
        object.__setattr__(self, "tokenization", require_tokenization(tokenization, "candidate_labels"))
        object.__setattr__(self, "hypotheses", tuple(hypotheses))
        if not self.tokenization.pair:
            raise InputError("candidate_labels needs a model that takes pairs. Import it with pair=True.")

    @property
    def column_count(self) -> int:
        return 1

    @property
    def splitter(self) -> RowSplitter | None:
        chunking = self.tokenization.chunking
        return TextChunker(self.tokenization, chunking, self.hypotheses) if chunking else None

    def preprocess_columns(self, graph: Graph, columns: Sequence[Column], threads: int) -> PreprocessedBatch:
        rows, errors = map_text_rows(self._encode_pairs, columns)
        return PreprocessedBatch(
            build_token_batch(graph, self.tokenization.encoder, [pair for pairs in rows for pair in pairs]),
            errors,
            is_truncated=[any(pair.is_truncated for pair in pairs) for pairs in rows],
            segment_counts=[len(self.hypotheses)] * len(rows),
        )

    def _encode_pairs(self, text: str) -> list[EncodedText]:
        return [self.tokenization.encode_row(text, hypothesis) for hypothesis in self.hypotheses]
