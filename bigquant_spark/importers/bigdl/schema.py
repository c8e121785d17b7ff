"""The fields of BigDL's protobuf messages that inference needs. The parser skips all others."""

from collections.abc import Iterator
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# A field is (number, type). "*" marks a repeated field, and "?" a member of the oneof "kind".
_MESSAGES = {
    "Module": {
        "name": (1, "string"),
        "children": (2, "Module*"),
        "weight": (3, "Tensor"),
        "bias": (4, "Tensor"),
        "predecessors": (5, "string*"),
        "class_name": (7, "string"),
        "attrs": (8, "Entry*"),
        "version": (9, "string"),
        "name_postfix": (11, "string"),
        "id": (12, "int32"),
        "input_shape": (13, "Shape"),
        "parameters": (16, "Tensor*"),
    },
    "Tensor": {
        "size": (2, "int32*"),
        "stride": (3, "int32*"),
        "offset": (4, "int32"),
        "is_scalar": (7, "bool"),
        "storage": (8, "Storage"),
        "id": (9, "int32"),
        "is_quantized": (10, "bool"),
    },
    "Storage": {
        "floats": (2, "float*"),
        "doubles": (3, "double*"),
        "ints": (6, "int32*"),
        "blobs": (8, "bytes*"),
        "id": (9, "int32"),
    },
    "Entry": {"key": (1, "string"), "value": (2, "Value")},
    "Value": {
        "int": (3, "int32?"),
        "long": (4, "int64?"),
        "float": (5, "float?"),
        "double": (6, "double?"),
        "text": (7, "string?"),
        "flag": (8, "bool?"),
        "tensor": (10, "Tensor?"),
        "module": (13, "Module?"),
        "table": (14, "Table?"),
        "array": (15, "Array?"),
        "data_format": (16, "int32?"),
    },
    "Array": {
        "ints": (3, "int32*"),
        "longs": (4, "int64*"),
        "floats": (5, "float*"),
        "doubles": (6, "double*"),
        "texts": (7, "string*"),
        "flags": (8, "bool*"),
        "tensors": (10, "Tensor*"),
        "modules": (13, "Module*"),
    },
    "Table": {"name": (1, "string"), "attrs": (2, "Entry*")},
    "Shape": {"sizes": (3, "int32*"), "parts": (4, "Shape*")},
}


def _create_module_class() -> Any:
    field_proto: Any = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="bigdl.proto", syntax="proto3")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for field_name, (number, declaration) in fields.items():
            label = field_proto.LABEL_REPEATED if declaration.endswith("*") else field_proto.LABEL_OPTIONAL
            field = message.field.add(name=field_name, number=number, label=label)
            type_name = declaration.rstrip("*?")
            if type_name in _MESSAGES:
                field.type = field_proto.TYPE_MESSAGE
                field.type_name = f".{type_name}"
            else:
                field.type = getattr(field_proto, f"TYPE_{type_name.upper()}")
            if declaration.endswith("?"):
                field.oneof_index = 0
        if any(field.HasField("oneof_index") for field in message.field):
            message.oneof_decl.add(name="kind")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Module"))


Module = _create_module_class()


def iterate_modules(module: Any) -> Iterator[Any]:
    """Yields a Module message and all those within it, whether they are children or attributes."""
    yield module
    for child in module.children:
        yield from iterate_modules(child)
    for entry in module.attrs:
        if entry.value.HasField("module"):
            yield from iterate_modules(entry.value.module)
