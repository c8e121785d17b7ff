"""The names under which model files store preprocessors and postprocessors.

A file holds a name and JSON settings, never a module path, so loading it cannot import code of its choice.
"""

import dataclasses
import importlib
from collections.abc import Callable, Sequence
from typing import Any

from bigquant_spark.errors import InputError, ModelError
from bigquant_spark.graph import freeze_attr

# Importing a module registers its class. A process imports only those that its models use.
_BUILTIN_MODULES = {
    "Answer": "bigquant_spark.postprocessing.answer",
    "CandidateLabels": "bigquant_spark.postprocessing.candidate_labels",
    "Categories": "bigquant_spark.preprocessing.categorical",
    "Detections": "bigquant_spark.postprocessing.detections",
    "Embedding": "bigquant_spark.postprocessing.embedding",
    "Entities": "bigquant_spark.postprocessing.entities",
    "ImagePreprocessing": "bigquant_spark.preprocessing.image.preprocessor",
    "Imputation": "bigquant_spark.preprocessing.imputation",
    "Tokenization": "bigquant_spark.preprocessing.text.preprocessor",
    "TopK": "bigquant_spark.postprocessing.top_k",
}

_classes_by_name: dict[str, Any] = {}


def register_processor[T: type](
    name: str, *, keys: Sequence[str] | None = None, optional_keys: Sequence[str] = ()
) -> Callable[[T], T]:
    """Returns a class decorator that lets models save and load a `Preprocessor` or `Postprocessor`.

    The class must be a frozen dataclass. Its fields are its settings: strings, numbers, booleans, None, or
    tuples of those.

    Args:
        name: The name that model files store, such as "acme.spectrogram". It must never change.
        keys: The file's key for each field, in order, so that fields can be renamed. Defaults to the field names.
        optional_keys: The keys that a file omits while their field has its default. List a field that you add
            later, so that the models that do not set it keep their `content_hash`.

    Raises:
        InputError: The class is not a dataclass, `keys` does not match its fields, or another class has `name`.
    """

    def register_class(cls: Any) -> Any:
        if "__dataclass_fields__" not in vars(cls):
            raise InputError(
                f"{cls.__qualname__} is not a dataclass. Put @dataclass(frozen=True) below @register_processor."
            )
        field_names = [field.name for field in dataclasses.fields(cls) if field.init]
        if keys is not None and not len(set(keys)) == len(keys) == len(field_names):
            raise InputError(f"keys must have one distinct key for each of {field_names}, not {keys!r}.")
        # Running a definition again, as a notebook does, replaces the class.
        previous = _classes_by_name.get(name, cls)
        is_same_definition = (previous.__module__, previous.__qualname__) == (
            cls.__module__,
            cls.__qualname__,
        )
        if not is_same_definition or _BUILTIN_MODULES.get(name, cls.__module__) != cls.__module__:
            raise InputError(f"The name {name!r} is already registered for another processor.")
        # Stored on the class, so that it reaches a worker that receives the class by value.
        cls._registration = name, dict(zip(keys or field_names, field_names, strict=True))
        cls._optional_keys = frozenset(optional_keys)
        _classes_by_name[name] = cls
        return cls

    return register_class


def is_builtin(processor: object) -> bool:
    return type(processor).__module__.startswith("bigquant_spark.")


def encode_processor(processor: Any) -> dict[str, Any]:
    """The JSON object that a model file stores for `processor`."""
    if "_registration" not in vars(type(processor)):  # a subclass must not be saved as its base class
        raise ModelError(
            f"{type(processor).__qualname__} is not registered. Decorate it with @register_processor(name)."
        )
    name, fields_by_key = processor._registration
    defaults = {field.name: field.default for field in dataclasses.fields(processor)}
    settings = {}
    for key, field_name in fields_by_key.items():
        value: Any = getattr(processor, field_name)
        if key not in processor._optional_keys or value != defaults[field_name]:
            settings[key] = vars(value) if dataclasses.is_dataclass(value) else value
    return {"kind": name, "settings": settings}


def find_processor_class(base_class: type, kind: str) -> Any:
    """The subclass of `base_class` that is registered as `kind`, or None."""
    if kind in _BUILTIN_MODULES:
        importlib.import_module(_BUILTIN_MODULES[kind])
    cls = _classes_by_name.get(kind)
    return cls if cls is not None and issubclass(cls, base_class) else None


def list_builtin_names(package: str) -> list[str]:
    """The names of the built-in processors in `package`, such as "postprocessing"."""
    return [name for name, module in _BUILTIN_MODULES.items() if module.split(".")[1] == package]


def decode_processor(base_class: type, *, kind: str, settings: dict[str, Any]) -> Any:
    """The inverse of `encode_processor`. A missing setting takes its field's default."""
    role = base_class.__name__.lower()
    cls = find_processor_class(base_class, kind)
    if cls is None:
        raise ModelError(
            f"Its {role} {kind!r} is not registered. Upgrade bigquant_spark, or import the module that "
            "registers that name first."
        )
    _, fields_by_key = cls._registration
    if unknown_keys := settings.keys() - fields_by_key.keys():
        raise ModelError(
            f"Its {role} {kind!r} has the unknown setting {min(unknown_keys)!r}. "
            f"Upgrade {cls.__module__.partition('.')[0]}."
        )
    return cls(**{fields_by_key[key]: freeze_attr(value) for key, value in settings.items()})
