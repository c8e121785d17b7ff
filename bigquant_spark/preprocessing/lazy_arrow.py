"""`pyarrow`, imported when one of its names is first used.

That import takes longer than loading a small model, and scoring NumPy arrays or lists does not need it.
"""

import functools
import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pyarrow as pa
else:

    class _DeferredModule:
        """`lazy_loader.load` would put a stand-in in `sys.modules`, whose lock can deadlock with other imports."""

        def __getattr__(self, name: str) -> Any:
            value = getattr(importlib.import_module("pyarrow"), name)
            setattr(self, name, value)
            return value

    pa = _DeferredModule()

__all__ = ["is_instance", "pa"]


def is_instance(value: object, package: str, *class_names: str) -> bool:
    """`isinstance` for classes of a package that may not have been imported."""
    cls: type = type(value)
    return _is_subclass(cls, package, class_names)


@functools.lru_cache
def _is_subclass(cls: type, package: str, class_names: tuple[str, ...]) -> bool:
    return any(
        base.__name__ in class_names and base.__module__.partition(".")[0] == package for base in cls.__mro__
    )
