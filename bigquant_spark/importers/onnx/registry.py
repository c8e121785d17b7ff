"""The converter of each ONNX operator.

A converter takes the builder, then the node's inputs by position and its attributes by name. So a parameter
that was an attribute in one opset and is an input in a later one needs no extra code, provided that it keeps
the attribute's name. An attribute that is not in the converter's signature is an error, never ignored.
"""

from collections.abc import Callable
from typing import Any

type Converter = Callable[..., Any]

CONVERTERS: dict[str, Converter] = {}
# The converters of these also handle a node whose inputs are all constant. `onnx.reference` folds the others.
SELF_FOLDING_OPS: set[str] = set()


def register_converter[C: Converter](*ops: str, folds_constants: bool = False) -> Callable[[C], C]:
    """Returns a decorator that registers a converter.

    Args:
        *ops: The operators, prefixed with their domain unless it is the default one: "ai.onnx.ml.Scaler".
        folds_constants: Whether the converter also handles nodes whose inputs are all constant. Outside the
            default domain it always does.
    """

    def add_to_registry(converter: C) -> C:
        CONVERTERS.update(dict.fromkeys(ops, converter))
        if folds_constants:
            SELF_FOLDING_OPS.update(ops)
        return converter

    return add_to_registry
