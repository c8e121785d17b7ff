"""The names in an output directory."""

import functools
import posixpath
import re
from collections.abc import Iterable, Mapping

from bigquant_spark.errors import InputError
from bigquant_spark.spark.job.filesystem import FileStatus, FileSystem

MANIFEST = "_manifest.json"
SUMMARY = "_summary.json"
SUCCESS = "_SUCCESS"
REJECTED_DIRECTORY = ".bigquant-rejected"
STAGING_PREFIX = ".bigquant-staging-"
CHECKPOINT_PREFIX = ".bigquant-checkpoint-"

# Visible to Parquet readers, and sorts before `part-`, so that their schema inference opens it and fails.
JOURNAL_NAME = re.compile(r"COMMIT-IN-PROGRESS-(?P<run_id>[0-9a-f]+)\.parquet")

_PARTITION_NAME = re.compile(r"[^.=][^=]*=.*", re.DOTALL)
_OUTPUT_NAME = re.compile(r"part-.*\.parquet|_SUCCESS|_summary\.json|_manifest\.json|_(committed|started)_.*")


def get_journal_name(run_id: str) -> str:
    return f"COMMIT-IN-PROGRESS-{run_id}.parquet"


def get_data_file_name(run_id: str, split: int, file_index: int) -> str:
    """With the run id, a reader that listed an earlier output cannot open this run's files by mistake."""
    return f"part-{split:05d}-{run_id}-{file_index:03d}.parquet"


def get_checksum_path(path: str) -> str:
    """Hadoop's local file system writes this file beside each file, and verifies it on reading."""
    directory, name = posixpath.split(path)
    return posixpath.join(directory, f".{name}.crc")


def list_output_entries(file_system: FileSystem, directory: str = "") -> dict[str, FileStatus]:
    """A job's files and partition directories in `directory`. Raises InputError if it holds other data."""
    try:
        entries = file_system.list_directory(directory)
    except NotADirectoryError:
        raise InputError(f"The output {file_system.uri} is not a directory. Choose another path.") from None
    output_entries = {}
    for name, status in sorted(entries.items()):
        is_checksum = name.startswith(".") and name.endswith(".crc")
        checksummed_name = name[1:].removesuffix(".crc") if is_checksum else name
        if (_PARTITION_NAME if status.is_directory else _OUTPUT_NAME).fullmatch(checksummed_name):
            output_entries[posixpath.join(directory, name)] = status
        elif not (name.startswith(".") or name == "lost+found" or JOURNAL_NAME.fullmatch(name)):
            raise InputError(
                f"{file_system.uri} already exists and holds {posixpath.join(directory, name)!r}, which no scoring "
                "job wrote, so it is not replaced. Remove it yourself, or choose another output directory."
            )
    return output_entries


def list_output_files(file_system: FileSystem) -> list[str]:
    """The files that `--overwrite` replaces, in all partitions. Raises InputError if there is other data."""
    paths = []
    directories = [""]
    while directories:
        listings = file_system.map_files(functools.partial(list_output_entries, file_system), directories)
        entries = [entry for listing in listings for entry in listing.items()]
        paths += [path for path, status in entries if not status.is_directory]
        directories = [path for path, status in entries if status.is_directory]
    return paths


def list_partition_directories(paths: Iterable[str]) -> list[str]:
    """The directories of `paths`, other than the root."""
    return sorted(set(map(posixpath.dirname, paths)) - {""})


def move_files(file_system: FileSystem, destinations: Mapping[str, str]) -> None:
    """Moves each key of `destinations` to its value, and creates the directories."""
    file_system.map_files(file_system.create_directory, list_partition_directories(destinations.values()))
    file_system.map_files(lambda source: file_system.move_path(source, destinations[source]), destinations)
