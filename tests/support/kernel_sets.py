"""Switches the process between kernel sets, and emulates the newer x86 sets on a CPU that has only AVX2."""

import functools
import importlib.util
import os
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from bigquant_spark.native import available_kernel_sets, isa

_SUPPORT_DIRECTORY = Path(__file__).parent
_EXT_DIRECTORY = _SUPPORT_DIRECTORY.parents[1] / "ext"
_BUILD_DIRECTORY = _SUPPORT_DIRECTORY.parents[1] / "build" / "emulated"
_EMULATED_SETS = ["avxvnni", "avx512vnni"] if "avx2" in available_kernel_sets() else []
KERNEL_SETS = list(dict.fromkeys([*reversed(available_kernel_sets()), *_EMULATED_SETS]))


def _build_if_stale(filename, *command):
    """Returns the output file of a compiler, which runs again only if a source has changed."""
    target = _BUILD_DIRECTORY / filename
    sources = [*_EXT_DIRECTORY.rglob("*"), *_SUPPORT_DIRECTORY.glob("*.h"), Path(__file__)]
    if not target.exists() or target.stat().st_mtime < max(source.stat().st_mtime for source in sources):
        _BUILD_DIRECTORY.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=_BUILD_DIRECTORY) as directory:
            subprocess.run([*command, "-o", Path(directory, filename)], check=True)
            os.replace(Path(directory, filename), target)
    return target


def build_kernel_module(name, header, *compiler_flags):
    """Compiles and imports the kernels with the acc32 backend and the vector header `header`."""
    directives = (_EXT_DIRECTORY / "cython_directives.txt").read_text().strip()
    cython = [sys.executable, "-m", "cython", "--directive", directives]
    source = _build_if_stale("kernels_acc32.c", *cython, _EXT_DIRECTORY / "kernels_acc32.pyx")
    flags = [
        *["-O1", "-shared", "-fPIC", "-ffp-contract=off", "-fwrapv", "-fno-strict-aliasing", "-Wno-psabi"],
        f"-I{_EXT_DIRECTORY / 'simd'}",
        f"-I{sysconfig.get_path('include')}",
        f'-DVECTOR_HEADER="{header}"',
    ]
    library = _build_if_stale(f"{name}.so", "cc", *flags, *compiler_flags, source, "-lm")
    return _import_extension("kernels_acc32", library)


@functools.cache
def _build_emulated_module(name):
    """Compiles a set with software versions of the intrinsics that AVX2 lacks. Returns None without SIMDe."""
    if name == "avx512vnni" and not Path("/usr/include/simde").is_dir():
        return None
    intrinsics = _SUPPORT_DIRECTORY / f"emulated_{name}.h"
    return build_kernel_module(name, f"{name}.h", "-mavx2", "-mfma", "-DEMULATED", "-include", intrinsics)


def _import_extension(name, library):
    spec = importlib.util.spec_from_file_location(name, library)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _get_module_name(kernel_set_name):
    return f"bigquant_spark.native._kernels_{kernel_set_name}"


def load_kernel_sets(directory):
    """Replaces the installed kernels with those of the build in `directory`."""
    for name in available_kernel_sets():
        (library,) = directory.glob(f"_kernels_{name}.*.so")
        sys.modules[_get_module_name(name)] = _import_extension(_get_module_name(name), library)
    isa.kernel_set.cache_clear()


def is_runnable(name):
    if name in available_kernel_sets():
        return True
    return name in _EMULATED_SETS and _build_emulated_module(name) is not None


@contextmanager
def use_kernel_set(name, module=None):
    """Selects an installed or emulated kernel set, or a `module` from `build_kernel_module` under a new name."""
    if module is None and name not in available_kernel_sets():
        if not is_runnable(name):
            hint = "AVX2 and libsimde-dev emulate them" if name == "avx512vnni" else "they are not emulated"
            pytest.skip(f"this CPU cannot run the {name} kernels ({hint})")
        module = _build_emulated_module(name)
    with pytest.MonkeyPatch.context() as patch:
        if module is not None:
            patch.setattr(isa, "available_kernel_sets", lambda: [name, *available_kernel_sets()])
            patch.setitem(sys.modules, _get_module_name(name), module)
        patch.setenv("BIGQUANT_ISA", name)
        isa.kernel_set.cache_clear()
        try:
            yield
        finally:
            isa.kernel_set.cache_clear()
