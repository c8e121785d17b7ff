"""Reads a SentencePiece model file, whose schema is sentencepiece_model.proto."""

import base64
import struct
from typing import Any

from google.protobuf import empty_pb2, message, unknown_fields

from bigquant_spark.errors import ModelError
from bigquant_spark.importers.common.pretrained.config import Config

# The field numbers of ModelProto, SentencePiece, TrainerSpec and NormalizerSpec.
_PIECES, _TRAINER_SPEC, _NORMALIZER_SPEC = 1, 2, 3
_PIECE_TEXT, _PIECE_SCORE = 1, 2
_MODEL_TYPE, _BYTE_FALLBACK, _UNKNOWN_ID = 3, 35, 40
_PRECOMPILED_CHARSMAP = 2

_UNIGRAM_MODEL_TYPE = 1


def parse_sentencepiece_model(content: bytes, origin: str) -> Config:
    """Returns the vocabulary and the character map of a Unigram model, with the keys of tokenizer.json.

    Raises:
        ModelError: If `content` is not such a model.
    """
    try:
        fields = _parse_fields(content)
        pieces = [dict(_parse_fields(value)) for number, value in fields if number == _PIECES]
        trainer = dict(_parse_fields(dict(fields)[_TRAINER_SPEC]))
        charsmap = dict(_parse_fields(dict(fields)[_NORMALIZER_SPEC])).get(_PRECOMPILED_CHARSMAP)
    except (message.DecodeError, KeyError) as error:
        raise ModelError(f"{origin} is not a SentencePiece model ({error!r}).") from error
    if trainer.get(_MODEL_TYPE, _UNIGRAM_MODEL_TYPE) != _UNIGRAM_MODEL_TYPE:
        raise ModelError(f"{origin} has model_type {trainer[_MODEL_TYPE]}, but only Unigram is supported.")
    model = {
        "vocab": [
            (piece[_PIECE_TEXT].decode(), _decode_float(piece.get(_PIECE_SCORE, 0))) for piece in pieces
        ],
        "unk_id": trainer.get(_UNKNOWN_ID, 0),
        "byte_fallback": bool(trainer.get(_BYTE_FALLBACK)),
    }
    normalizer = charsmap and {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(charsmap)}
    return Config(origin, {"model": model, "normalizer": normalizer})


def _parse_fields(content: bytes) -> list[tuple[int, Any]]:
    """Returns the number and the raw value of each field of a message."""
    fields = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(content))
    return [(field.field_number, field.data) for field in fields]


def _decode_float(bits: int) -> float:
    return struct.unpack("<f", bits.to_bytes(4, "little"))[0]
