"""Loads the tensors that an ONNX file stores in other files.

`onnx` reads them only from regular files in the model's directory, so that a model cannot read arbitrary paths.
In the Hugging Face cache every file is a link, which is followed here if it stays in the cache's blob stores.
"""

from collections.abc import Iterator
from pathlib import Path

import onnx
from onnx import external_data_helper


def iterate_external_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Yields the initializers and attribute tensors whose data is not loaded, including those of subgraphs."""
    tensors = [*model.graph.initializer]
    nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    while nodes:
        for attribute in nodes.pop().attribute:
            tensors += [attribute.t, *attribute.tensors]
            for graph in (attribute.g, *attribute.graphs):
                tensors += graph.initializer
                nodes += graph.node
    return filter(external_data_helper.uses_external_data, tensors)


def load_external_data(model: onnx.ModelProto, model_directory: Path) -> None:
    """Loads all external tensors into `model`. Raises the errors of `onnx` if a location is not allowed."""
    model_directory = model_directory.resolve()
    blob_directories = _find_blob_directories(model_directory)
    for tensor in iterate_external_tensors(model):
        data_directory = model_directory
        location = Path(external_data_helper.ExternalDataInfo(tensor).location)
        if blob_directories and not location.is_absolute() and ".." not in location.parts:
            target = (model_directory / location).resolve()
            if any(map(target.is_relative_to, blob_directories)):
                data_directory = target.parent
                external_data_helper.remove_external_data_field(tensor, "location")
                tensor.external_data.add(key="location", value=target.name)
        external_data_helper.load_external_data_for_tensor(tensor, str(data_directory))


def _find_blob_directories(model_directory: Path) -> list[Path]:
    """For a directory below CACHE/models--NAME/snapshots, the repository's blob store and the shared one."""
    for directory in model_directory.parents:
        repository = directory.parent
        if directory.name == "snapshots" and repository.name.startswith("models--"):
            return [repository / "blobs", repository.parent / "blobs"]
    return []
