"""The baselines' chunked embedding, with the overflowing windows of the tokenizers library.

That tokenizes each document once, which is less work than a text splitter does, but it cuts inside words.
"""

import functools
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from benchmarks.baseline_preprocessing import TextPreprocessor, load_tokenizer
from benchmarks.baselines import Infer

OVERLAP = 32
_PREPROCESSOR = TextPreprocessor("sentence-transformers/all-MiniLM-L6-v2", 256)


@functools.cache
def _load_window_tokenizer() -> Tokenizer:
    tokenizer = Tokenizer.from_str(load_tokenizer(_PREPROCESSOR).to_str())
    tokenizer.enable_truncation(_PREPROCESSOR.max_length, stride=OVERLAP)
    return tokenizer


def embed_documents(infer: Infer, batch_size: int, documents: list[Any]) -> list[Any]:
    encodings = _load_window_tokenizer().encode_batch(documents)
    windows = [[encoding, *encoding.overflowing] for encoding in encodings]
    token_ids = [window.ids for document_windows in windows for window in document_windows]
    vectors: dict[int, np.ndarray] = {}
    for indices, batch in _PREPROCESSOR.pad_batches(token_ids, batch_size):
        vectors.update(zip(np.asarray(indices).tolist(), infer(batch).copy(), strict=True))
    ordered_vectors = (vectors[index] for index in range(len(token_ids)))
    return [
        [_describe_window(window, next(ordered_vectors)) for window in document_windows]
        for document_windows in windows
    ]


def _describe_window(window: Any, vector: np.ndarray) -> dict[str, Any]:
    offsets = window.offsets  # the first and the last are those of special tokens
    return {"start": offsets[1][0], "end": offsets[-2][1], "prediction": vector}
