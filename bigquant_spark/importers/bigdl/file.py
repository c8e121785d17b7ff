"""Reads a file that BigDL's `saveModule` wrote."""

import collections
import itertools
import os
from collections.abc import Iterator
from typing import Any

from google.protobuf.message import DecodeError

from bigquant_spark.errors import InputError, ModelError
from bigquant_spark.importers.bigdl import cells, readers, schema  # noqa: F401 (readers fills READERS)
from bigquant_spark.importers.bigdl.registry import READERS, read_layer
from bigquant_spark.importers.bigdl.serialized_module import SerializedModule
from bigquant_spark.importers.bigdl.storage import TensorReader
from bigquant_spark.nn.module import Module
from bigquant_spark.passes.verifier import MAX_NODES

_JAVA_SERIALIZATION_MAGIC = b"\xac\xed"
_MAX_PROTOBUF_BYTES = 2**31 - 1


def read_bigdl_file(
    path: str | os.PathLike[str], weights_path: str | os.PathLike[str] | None = None
) -> Module:
    """Returns the root layer of a BigDL file. `bigquant_spark.nn.load` documents the arguments and errors."""
    message = _parse_file(path)
    if list(itertools.islice(schema.iterate_modules(message), MAX_NODES, MAX_NODES + 1)):
        raise ModelError(f"{path} has more than {MAX_NODES:,} layers.")
    root = SerializedModule(message, TensorReader(message, weights_path))
    if class_counts := collections.Counter(_iterate_unsupported_classes(root)):
        listing = ", ".join(
            f"{name} ({count} times)" if count > 1 else name for name, count in sorted(class_counts.items())
        )
        raise ModelError(f"{path} has layers that are not supported: {listing}. See docs/bigdl.md.")
    layer = read_layer(root)
    # Only Keras-style models record their input shape.
    row_shapes = [tuple(shape.sizes[1:]) for shape in message.input_shape.parts or [message.input_shape]]
    if all(shape and min(shape) > 0 for shape in row_shapes):
        layer.known_shapes = row_shapes
    return layer


def _parse_file(path: str | os.PathLike[str]) -> Any:
    try:
        with open(path, "rb") as file:
            if file.peek().startswith(_JAVA_SERIALIZATION_MAGIC):
                raise ModelError(
                    f"{path} uses Java serialization, which only BigDL can read. Save it there as protobuf: "
                    "Module.load(path).saveModule(newPath) in Scala, or Model.load(path).saveModel(new_path) "
                    "in Python."
                )
            content = file.read() if os.path.getsize(path) <= _MAX_PROTOBUF_BYTES else b""
    except OSError as error:
        raise InputError(f"Cannot read the model: {error}.") from error
    try:
        message = schema.Module.FromString(content)
    except DecodeError:
        message = None
    if message is None or message.class_name.count(".") < 2:  # other files may parse, but name no Scala class
        raise ModelError(
            f"{path} is not an .onnx file, nor a BigDL model that is complete, under 2 GB and nested less than "
            "100 deep. For a Hugging Face model, pass the directory of its config.json. Read a .bq file with load."
        )
    return message


def _iterate_unsupported_classes(module: SerializedModule) -> Iterator[str]:
    if module.is_keras_wrapper:
        submodules = module.children
    elif module.class_name == "BiRecurrent":  # its attributes repeat its children
        submodules = module.attribute_modules
    else:
        submodules = module.children + module.attribute_modules
        if module.class_name not in READERS and not cells.is_supported_cell(module):
            yield module.class_name
    for submodule in submodules:
        yield from _iterate_unsupported_classes(submodule)
