"""The table of readers, which convert the modules of a BigDL file to layers."""

from collections.abc import Callable

from bigquant_spark.errors import BigQuantError, ModelError
from bigquant_spark.importers.bigdl.serialized_module import SerializedModule
from bigquant_spark.nn.module import Module

type Reader = Callable[[SerializedModule], Module]

# By `SerializedModule.class_name`. readers.py and cells.py fill it.
READERS: dict[str, Reader] = {}


def register_reader(*class_names: str) -> Callable[[Reader], Reader]:
    """Returns a decorator that registers a function as the reader of these BigDL classes."""

    def add_reader(reader: Reader) -> Reader:
        READERS.update(dict.fromkeys(class_names, reader))
        return reader

    return add_reader


def read_layer(module: SerializedModule) -> Module:
    """Converts a module and the modules within it.

    Raises:
        ModelError: If an attribute or a tensor is missing or malformed.
    """
    try:
        layer = (
            read_layer(module.children[0]) if module.is_keras_wrapper else READERS[module.class_name](module)
        )
    except BigQuantError:
        raise
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise ModelError(
            f"BigDL layer {module.node_name!r} ({module.class_name}) is malformed: {error}."
        ) from error
    layer.name = module.message.name or layer.name
    return layer
