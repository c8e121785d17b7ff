"""Build the archive that spark-submit's --archives takes to executors that lack bigquant_spark.

It copies the installed files, with no package index, so the executors need this Python version,
operating system and CPU family.
"""

import argparse
import importlib.metadata
import importlib.resources
import sys
import tarfile
from collections.abc import Iterable, Iterator
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import BinaryIO

import bigquant_spark
from bigquant_spark.atomic_write import write_atomically
from bigquant_spark.errors import InputError, SetupError

# What scoring imports. Spark provides pyspark, and onnx runs the fallback operators.
_WORKER_LIBRARIES = ("numpy", "onnx", "pandas", "pillow", "pyarrow", "tokenizers")
# Small and absent from most clusters, so included even with --no-libraries.
_BUNDLED_LIBRARIES: tuple[str, ...] = ("lazy-loader", "simplejpeg")
_ONLY_FOR_DOWNLOADS = {"huggingface-hub"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--output", "-o", type=Path, default=Path("bigquant.tar.gz"), help="default: bigquant.tar.gz")
    add("--no-libraries", action="store_true", help=f"the executors have {', '.join(_WORKER_LIBRARIES)}")


def run(options: argparse.Namespace) -> int:
    output = options.output
    if not output.name.endswith((".tar.gz", ".tgz", ".tar")):
        raise InputError(f"Spark unpacks by extension: end --output {output} with .tar.gz or .tar.")
    bigquant_spark.kernel_set()  # an archive without kernels would fail only on the cluster
    files = dict(_list_package_files(importlib.resources.files(bigquant_spark), "bigquant_spark"))
    omitted = _WORKER_LIBRARIES if options.no_libraries else ()
    files |= _list_library_files(_BUNDLED_LIBRARIES + _WORKER_LIBRARIES, omitted)
    with write_atomically(output) as stream, _open_archive(stream, output.suffix) as archive:
        for name, file in files.items():
            archive.add(file, name)
    megabytes = output.stat().st_size / 1e6
    python_version = ".".join(map(str, sys.version_info[:2]))
    print(f"Wrote {output}: {megabytes:.0f} MB, for Python {python_version}. Add to spark-submit:")
    print(f"  --archives {output}#bigquant --conf spark.executorEnv.PYTHONPATH=bigquant")
    return 0


def _open_archive(stream: BinaryIO, suffix: str) -> tarfile.TarFile:
    if suffix == ".tar":
        return tarfile.open(fileobj=stream, mode="w", dereference=True)
    return tarfile.open(fileobj=stream, mode="w:gz", compresslevel=1, dereference=True)


def _list_package_files(directory: Traversable, name: str) -> Iterator[tuple[str, str]]:
    """Through importlib, which also finds the kernels of an editable install."""
    for entry in directory.iterdir():
        if entry.is_file():
            yield f"{name}/{entry.name}", str(entry)
        elif entry.name != "__pycache__":
            yield from _list_package_files(entry, f"{name}/{entry.name}")


def _list_library_files(libraries: Iterable[str], omitted: Iterable[str] = ()) -> dict[str, str]:
    """Maps archive names to installed paths, for `libraries` and their dependencies, except `omitted`."""
    from packaging.requirements import Requirement
    from packaging.utils import canonicalize_name

    files = {}
    pending = list(libraries)
    visited = {*_ONLY_FOR_DOWNLOADS, *omitted}
    while pending:
        if (name := canonicalize_name(pending.pop())) in visited:
            continue
        visited.add(name)
        library = importlib.metadata.distribution(name)
        if not library.files:
            raise SetupError(f"{name} has no list of its files. Install it with pip, or add --no-libraries.")
        for file in library.files:
            if not {"..", "tests", "__pycache__"} & set(file.parts):
                files[str(file)] = str(file.locate())
        requirements = map(Requirement, library.requires or ())
        pending += [
            requirement.name
            for requirement in requirements
            if not requirement.marker or requirement.marker.evaluate({"extra": ""})
        ]
    return files
