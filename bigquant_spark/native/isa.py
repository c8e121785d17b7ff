"""ISA dispatch: selects the kernel set for this CPU."""

import functools
import importlib
import os
from types import ModuleType
from typing import NamedTuple

from bigquant_spark.errors import SetupError


class KernelSet(NamedTuple):
    """The kernels, compiled for one instruction set."""

    name: str
    module: ModuleType


def available_kernel_sets() -> list[str]:
    """Returns the names of the kernel sets that this CPU can run, fastest first."""
    return _import_extension("_cpu").list_runnable_kernel_sets()


@functools.cache
def kernel_set() -> KernelSet:
    """Returns this process's kernel set: the one that BIGQUANT_ISA names, or else the fastest.

    Raises:
        SetupError: This CPU cannot run the named set, or the compiled kernels are missing.
    """
    available = available_kernel_sets()
    name = os.environ.get("BIGQUANT_ISA") or available[0]
    if name not in available:
        raise SetupError(
            f"BIGQUANT_ISA={name} names a kernel set that this machine cannot run. "
            f"Unset it, or choose one of: {', '.join(available)}."
        )
    return KernelSet(name, _import_extension(f"_kernels_{name}"))


def _import_extension(name: str) -> ModuleType:
    try:
        return importlib.import_module(f"{__package__}.{name}")
    except ModuleNotFoundError as error:
        raise SetupError(
            f"The compiled kernels are missing from {os.path.dirname(__file__)}. Install bigquant_spark with "
            "pip for this Python; it cannot run from a source directory or from a --py-files zip."
        ) from error
