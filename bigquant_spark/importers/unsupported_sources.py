"""Says what to do with a model that no importer takes."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any

from bigquant_spark.errors import InputError

_BIGDL_SEARCH_BYTES = 1 << 20

_TORCH_FILE = (
    "is a PyTorch pickle, which is not loaded because it can run code. Create the module, load the file into "
    "it, and pass the module; or save it with torch.export.save, and pass the .pt2 file."
)
_PICKLE_FILE = (
    "is a pickle, which is not loaded because it can run code. If you trust it, load it yourself, and pass the "
    "scikit-learn estimator or PyTorch module."
)
_KERAS_ADVICE = 'Export it with model.export("model.onnx", format="onnx"), and pass that file.'
_TENSORFLOW_ADVICE = "Convert it to ONNX with tf2onnx, and pass that file."
_SOURCE_ADVICE = "Pass the Hugging Face id, the PyTorch module or the ONNX file that it was converted from."
TREE_ADVICE = (
    "Only neural networks and linear models are supported, since trees have no matrix products to quantize. "
    "Score it with its own library, in a pandas UDF."
)
_ADVICE_BY_SUFFIX = {
    ".bin": _TORCH_FILE,
    ".bq": "is already imported. Open it with bigquant_spark.load.",
    ".ckpt": _TORCH_FILE,
    ".gguf": f"is a GGUF file, whose weights are in llama.cpp's formats. {_SOURCE_ADVICE}",
    ".h5": f"is a Keras file. Load it with Keras. {_KERAS_ADVICE}",
    ".hdf5": f"is a Keras file. Load it with Keras. {_KERAS_ADVICE}",
    ".joblib": _PICKLE_FILE,
    ".keras": f"is a Keras file. Load it with Keras. {_KERAS_ADVICE}",
    ".mlmodel": f"is a Core ML model. {_SOURCE_ADVICE}",
    ".ort": f"is in ONNX Runtime's own format. {_SOURCE_ADVICE}",
    ".pb": f"is a TensorFlow graph. {_TENSORFLOW_ADVICE}",
    ".pickle": _PICKLE_FILE,
    ".pkl": _PICKLE_FILE,
    ".pt": _TORCH_FILE,
    ".pth": _TORCH_FILE,
    ".safetensors": "has weights but no architecture. Pass the directory that also has its config.json.",
    ".tflite": f"is a TensorFlow Lite file. {_TENSORFLOW_ADVICE}",
    ".xml": f"is an OpenVINO model. {_SOURCE_ADVICE}",
}
# By a file that identifies the directory's format.
_ADVICE_BY_FILENAME = {
    "saved_model.pb": f"is a TensorFlow SavedModel. {_TENSORFLOW_ADVICE}",
    "MLmodel": "is an MLflow model. Load it with its flavor's load_model, and pass the result.",
    "metadata/_SUCCESS": "is a saved MLlib model. Load it with its class's load method, and pass the result.",
}
# By an entry of `list_class_paths`, or by its package.
_ADVICE_BY_CLASS = {
    "bigquant_spark.Model": "It is already imported. Pass it to quantize, or use its with_options.",
    "torch.ScriptModule": "TorchScript cannot be traced again. Pass the module that it was compiled from.",
    "pyspark.PipelineModel": "Pass its MultilayerPerceptronClassificationModel, which is one of its stages, and "
    "apply the stages before it to the DataFrame.",
    "pyspark.Estimator": "Fit it first, and pass the fitted model.",
    "pyspark": "The only MLlib model that is supported is MultilayerPerceptronClassificationModel.",
    "onnxruntime": "Pass the ONNX file of the session.",
    "keras": _KERAS_ADVICE,
    "tf_keras": _TENSORFLOW_ADVICE,
    "tensorflow": _TENSORFLOW_ADVICE,
    "catboost": TREE_ADVICE,
    "lightgbm": TREE_ADVICE,
    "xgboost": TREE_ADVICE,
    "builtins.bytes": "If it is a serialized ONNX model, pass onnx.load_from_string(source).",
}
_DEFAULT_ADVICE = (
    "Pass a path, a Hugging Face id, a torch.nn.Module, a fitted scikit-learn estimator, an onnx.ModelProto, "
    "MLlib's multilayer perceptron, or a layer of nn. Export any other model to ONNX."
)
_STATE_DICT_ADVICE = (
    "A state dict has weights but no architecture. Create the module, call its load_state_dict, and pass it."
)


def list_class_paths(source: object) -> set[str]:
    """Names each class of `source` as "package.Class", which identifies it without importing its library."""
    return {f"{cls.__module__.partition('.')[0]}.{cls.__name__}" for cls in type(source).__mro__}


def reject_unsupported_file(path: str | os.PathLike[str], suffix: str) -> None:
    """Raises InputError if `path` is a file or a directory in a format that is known not to import."""
    if os.path.isdir(path) and not os.path.isfile(os.path.join(path, "config.json")):
        for filename, advice in _ADVICE_BY_FILENAME.items():
            if os.path.isfile(os.path.join(path, filename)):
                raise InputError(f"{os.fspath(path)} {advice}")
    if suffix in _ADVICE_BY_SUFFIX and os.path.isfile(path) and not _is_bigdl_file(path):
        raise InputError(f"{os.fspath(path)} {_ADVICE_BY_SUFFIX[suffix]}")


def create_object_error(source: Any) -> InputError:
    class_paths = list_class_paths(source)
    keys = class_paths | {class_path.partition(".")[0] for class_path in class_paths}
    advice = next((advice for key, advice in _ADVICE_BY_CLASS.items() if key in keys), _DEFAULT_ADVICE)
    if isinstance(source, Mapping):
        advice = _STATE_DICT_ADVICE
    return InputError(f"source has the type {type(source).__name__}, which cannot be imported. {advice}")


def _is_bigdl_file(path: str | os.PathLike[str]) -> bool:
    """A BigDL file may have any suffix, and names the class of each layer."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return b"com.intel.analytics." in file.read(_BIGDL_SEARCH_BYTES)
    return False
