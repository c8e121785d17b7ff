"""Reads the tensors of a safetensors checkpoint as float32."""

import numpy as np
from safetensors import SafetensorError, safe_open

from bigquant_spark.errors import ModelError
from bigquant_spark.importers.common.pretrained.repository import Repository

PICKLED_WEIGHTS_ADVICE = (
    "Pickled weights (pytorch_model.bin) are not read: load the model in its own library, and pass that object. "
    'Or pass a revision that has safetensors, such as "refs/pr/N" for the pull request that adds them.'
)

_WEIGHTS_FILENAME = "model.safetensors"
_FLOAT_DTYPES = ("F32", "F16", "BF16", "F64")
_BATCH_COUNTER_SUFFIX = ".num_batches_tracked"  # batch norm uses it only in training
_LEGACY_PARAMETER_NAMES = {"gamma": "weight", "beta": "bias"}


class Weights:
    """The tensors of a checkpoint by name. A tensor is read when it is looked up.

    Args:
        repository: The directory of the safetensors files.
        prefix: The prefix that a checkpoint with a head puts before its base model's names. It is removed.
    """

    def __init__(self, repository: Repository, prefix: str = "") -> None:
        self._origin = repository.name
        self._locations: dict[str, tuple[safe_open, str]] = {}  # the shard, and the key within it
        self._used_names: set[str] = set()
        for filename in list_shards(repository):
            try:
                shard = safe_open(repository.get_file(filename), "numpy")
            except SafetensorError as error:
                raise ModelError(
                    f"{filename} of {self._origin} is corrupt ({error}). Download it again."
                ) from error
            for key in shard.keys():  # noqa: SIM118 (not a dict)
                layer, dot, parameter = key.removeprefix(f"{prefix}.").rpartition(".")
                self._locations[layer + dot + _LEGACY_PARAMETER_NAMES.get(parameter, parameter)] = shard, key

    def __contains__(self, name: str) -> bool:
        return name in self._locations

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self:
            raise ModelError(f"{self._origin} lacks the weight {name!r}, which its config requires.")
        shard, key = self._locations[name]
        self._used_names.add(name)
        dtype = shard.get_slice(key).get_dtype()
        if dtype not in _FLOAT_DTYPES:
            raise ModelError(f"{key!r} of {self._origin} is {dtype}. Import the model's float checkpoint.")
        if dtype == "BF16":
            import ml_dtypes  # noqa: F401 (registers the type with NumPy, and takes almost a second)
        tensor = shard.get_tensor(key).astype(np.float32, copy=False)
        if not np.isfinite(tensor).all():
            raise ModelError(f"{key!r} of {self._origin} contains NaN or infinity.")
        return tensor

    def get(self, name: str) -> np.ndarray | None:
        return self[name] if name in self else None

    def reject_unused(self, prefix: str | tuple[str, ...]) -> None:
        """Raises ModelError for an unread tensor under `prefix`: that layer differs from the one that was built."""
        for name, (_, key) in self._locations.items():
            is_unused = name not in self._used_names and not name.endswith(_BATCH_COUNTER_SUFFIX)
            if is_unused and name.startswith(prefix):
                raise ModelError(
                    f"{self._origin} has the weight {key!r}, which its config does not account for. "
                    "Export a modified architecture to ONNX, and merge an adapter into the weights."
                )


def list_shards(repository: Repository) -> list[str]:
    """Returns the names of the safetensors files. Raises ModelError if there are none."""
    if repository.find_file(_WEIGHTS_FILENAME):
        return [_WEIGHTS_FILENAME]
    index_filename = f"{_WEIGHTS_FILENAME}.index.json"
    if not repository.find_file(index_filename):
        raise ModelError(f"{repository.name} has no {_WEIGHTS_FILENAME}. {PICKLED_WEIGHTS_ADVICE}")
    return sorted(set(repository.read_config(index_filename)["weight_map"].values()))
