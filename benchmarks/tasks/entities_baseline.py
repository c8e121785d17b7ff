"""The baselines' named entities: a softmax in NumPy, and a loop that groups tokens as transformers' "simple" does."""

from typing import Any

import numpy as np

from benchmarks.baseline_preprocessing import TextPreprocessor, load_tokenizer
from benchmarks.baselines import Infer

HUB_ID = "dslim/bert-base-NER"
# That repository has no tokenizer.json, and its vocabulary is that of its base model.
PREPROCESSOR = TextPreprocessor("google-bert/bert-base-cased", 512)
_LABELS = ("O", "B-MISC", "I-MISC", "B-PER", "I-PER", "B-ORG", "I-ORG", "B-LOC", "I-LOC")


def find_entities(infer: Infer, batch_size: int, texts: list[Any]) -> list[Any]:
    encodings = load_tokenizer(PREPROCESSOR).encode_batch(texts)
    predictions: list[Any] = [None] * len(texts)
    for indices, batch in PREPROCESSOR.pad_batches([encoding.ids for encoding in encodings], batch_size):
        logits = infer(batch)
        exponentials = np.exp(logits - logits.max(axis=-1, keepdims=True))
        probabilities = exponentials / exponentials.sum(axis=-1, keepdims=True)
        for row, row_probabilities in zip(np.asarray(indices).tolist(), probabilities, strict=True):
            offsets = encodings[row].offsets[1:-1]  # without the special tokens
            predictions[row] = _group_tokens(texts[row], offsets, row_probabilities[1 : len(offsets) + 1])
    return predictions


def _group_tokens(
    text: str, offsets: list[tuple[int, int]], probabilities: np.ndarray
) -> list[dict[str, Any]]:
    groups: list[tuple[str, list[int]]] = []
    for token, class_index in enumerate(probabilities.argmax(axis=1).tolist()):
        prefix, _, label = _LABELS[class_index].rpartition("-")
        if prefix == "B" or not groups or groups[-1][0] != label:
            groups.append((label, []))
        groups[-1][1].append(token)
    scores = probabilities.max(axis=1).tolist()
    entities = []
    for label, tokens in groups:
        if label != "O":
            start, end = offsets[tokens[0]][0], offsets[tokens[-1]][1]
            score = sum(scores[token] for token in tokens) / len(tokens)
            entities.append(
                {"label": label, "start": start, "end": end, "text": text[start:end], "score": score}
            )
    return entities
