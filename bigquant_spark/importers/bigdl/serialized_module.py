"""Access to the attributes and parameters of one module in a BigDL file."""

import functools
import itertools
import re
from typing import Any

from bigquant_spark.importers.bigdl.storage import TensorReader

_PACKAGE_PATTERN = re.compile(r"^com\.intel\.analytics\.bigdl\.(dllib\.)?(nn\.)?")


class SerializedModule:
    """A Module message. `module["kW"]` is an attribute: a scalar, array, list, dict or SerializedModule.

    Attributes:
        message: The protobuf message.
        tensor_reader: The reader of the file's tensors.
        parent: The module that contains this one.
        class_name: The Scala class, relative to BigDL's `nn` package, such as "Linear" or "quantized.Linear".
        node_name: The name by which a graph's edges refer to the module.
    """

    def __init__(
        self, message: Any, tensor_reader: TensorReader, parent: SerializedModule | None = None
    ) -> None:
        self.message = message
        self.tensor_reader = tensor_reader
        self.parent = parent
        self.class_name = _PACKAGE_PATTERN.sub("", message.class_name)
        self.node_name = message.name or message.class_name.rpartition(".")[2] + message.name_postfix
        self._attrs = {entry.key: entry.value for entry in message.attrs}

    @functools.cached_property
    def children(self) -> list[SerializedModule]:
        return [SerializedModule(child, self.tensor_reader, self) for child in self.message.children]

    @property
    def attribute_modules(self) -> list[SerializedModule]:
        return [self[key] for key, value in self._attrs.items() if value.HasField("module")]

    @property
    def is_keras_wrapper(self) -> bool:
        """A Keras-style layer is saved with one child, the ordinary layer that implements it."""
        return "keras" in self.class_name.split(".") and len(self.children) == 1

    @functools.cached_property
    def next_parameters(self) -> dict[int, Any]:
        """For each int8 tensor among a container's parameters, by storage id, the Tensor message after it."""
        pairs = itertools.pairwise(self.message.parameters)
        return {tensor.storage.id: next_tensor for tensor, next_tensor in pairs if tensor.is_quantized}

    def __getitem__(self, key: str) -> Any:
        value = self.get(key)
        if value is None:
            raise ValueError(f"the attribute {key} is missing")
        return value

    def get(self, key: str, default: Any = None) -> Any:
        attribute: Any = self._attrs.get(key)
        field_name = attribute.WhichOneof("kind") if attribute else None
        if field_name is None:
            return default
        value = getattr(attribute, field_name)
        match field_name:
            case "array" if value.tensors:
                return list(map(self.tensor_reader.read, value.tensors))
            case "array":
                return [item for _, items in value.ListFields() for item in items]
            case "table":
                return {entry.key: entry.value.int for entry in value.attrs}
            case "module":
                return SerializedModule(value, self.tensor_reader, self)
            case "tensor":
                return self.tensor_reader.read(value)
        return value

    def get_height_and_width(self, *prefixes: str) -> tuple[int, int]:
        """Returns the attributes <prefix>H and <prefix>W, for the first prefix that the module has."""
        prefix = next((prefix for prefix in prefixes if f"{prefix}H" in self._attrs), prefixes[0])
        return self[f"{prefix}H"], self[f"{prefix}W"]

    def get_tensor_messages(self, key: str) -> Any:
        return self._attrs[key].array.tensors

    def read_parameters(self) -> list[Any]:
        """Returns the weight and the bias, if present. Files up to BigDL 0.5.0 have a field for each."""
        legacy_tensors = [tensor for tensor in (self.message.weight, self.message.bias) if tensor.size]
        tensors = self.message.parameters or legacy_tensors
        return [self.tensor_reader.read(tensor) for tensor in tensors[:2]]
