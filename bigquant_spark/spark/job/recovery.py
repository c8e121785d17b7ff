"""Rolls a commit forward or back. A run calls this for its own commit, and for any that a killed run left.

Every step is idempotent, so a recovery that is itself killed needs only another recovery.
"""

import json
import logging
import posixpath

from py4j.protocol import Py4JError

from bigquant_spark.credentials import redact_credentials
from bigquant_spark.errors import InputError
from bigquant_spark.spark.job.filesystem import FileSystem
from bigquant_spark.spark.job.layout import (
    JOURNAL_NAME,
    MANIFEST,
    STAGING_PREFIX,
    SUCCESS,
    SUMMARY,
    get_journal_name,
    list_partition_directories,
    move_files,
)
from bigquant_spark.spark.job.manifest import Manifest, ManifestVersionError

_log = logging.getLogger(__name__)


def recover_output(file_system: FileSystem) -> None:
    """Leaves one complete output or none, and no staging directory. The caller holds the lock."""
    names = file_system.list_directory()
    for match in filter(None, map(JOURNAL_NAME.fullmatch, names)):
        run_id = match["run_id"]
        journal = json.loads(file_system.read_bytes(match[0]))
        if _is_committed(file_system, run_id):
            _roll_forward(file_system, run_id)
        else:
            _roll_back(file_system, run_id, journal["removed"], journal["added"])
        _unmark_partitions(
            file_system, list_partition_directories([*journal["removed"], *journal["added"]]), match[0]
        )
        file_system.sync("")
        file_system.delete_path(get_journal_name(run_id))
    for name in names:
        if name.startswith(STAGING_PREFIX):
            _restore_success_marker(file_system, name)
            _delete_staging_directory(file_system, name)


def _is_committed(file_system: FileSystem, run_id: str) -> bool:
    if not file_system.exists(MANIFEST):
        return False
    try:
        return Manifest.from_json(file_system.read_bytes(MANIFEST)).run_id == run_id
    except ManifestVersionError:
        raise
    except InputError:  # a run's own manifest arrives complete, so this is a corrupt earlier one
        return False


def _roll_forward(file_system: FileSystem, run_id: str) -> None:
    staging = STAGING_PREFIX + run_id
    if file_system.exists(f"{staging}/{SUMMARY}"):
        file_system.move_path(f"{staging}/{SUMMARY}", SUMMARY)


def _roll_back(
    file_system: FileSystem, run_id: str, removed: list[str], added: list[str] | dict[str, str]
) -> None:
    """`added` has the staged path of each new file, except in a journal of the first release."""
    previous_directory = f"{STAGING_PREFIX}{run_id}/previous"
    current_paths = _list_existing_files(file_system, [*removed, *added])
    moved_paths = file_system.list_files(previous_directory)
    missing = [path for path in removed if path not in current_paths and path not in moved_paths]
    if missing:
        raise InputError(
            f"A commit to {file_system.uri} was interrupted, and the earlier output cannot be restored: "
            f"{missing[0]} is missing from {previous_directory}. Empty the output directory and run the job again."
        )
    published_paths = [path for path in added if path in current_paths]
    if isinstance(added, dict):  # back to the checkpoint, so that the next run resumes
        move_files(file_system, {path: added[path] for path in published_paths})
    else:
        file_system.map_files(file_system.delete_path, published_paths)
    move_files(file_system, {f"{previous_directory}/{path}": path for path in removed if path in moved_paths})


def _list_existing_files(file_system: FileSystem, paths: list[str]) -> set[str]:
    """The entries of the directories of `paths`."""
    directories = ["", *list_partition_directories(paths)]
    listings = zip(directories, file_system.map_files(file_system.list_directory, directories), strict=True)
    return {posixpath.join(directory, name) for directory, names in listings for name in names}


def _unmark_partitions(file_system: FileSystem, directories: list[str], journal_name: str) -> None:
    """Also deletes the directories that are then empty, from the innermost."""
    file_system.map_files(
        file_system.delete_path, [f"{directory}/{journal_name}" for directory in directories]
    )
    while directories:
        file_system.map_files(file_system.delete_directory_if_empty, directories)
        directories = list_partition_directories(directories)


def _restore_success_marker(file_system: FileSystem, staging: str) -> None:
    """After the journal is deleted, so that a reader that waits for the marker can read at once."""
    if file_system.exists(SUCCESS):
        return
    if file_system.exists(MANIFEST):
        file_system.write_bytes(SUCCESS, b"")
    elif file_system.exists(f"{staging}/previous/{SUCCESS}"):
        file_system.move_path(f"{staging}/previous/{SUCCESS}", SUCCESS)


def _delete_staging_directory(file_system: FileSystem, staging: str) -> None:
    try:
        file_system.delete_path(staging)
    except OSError, Py4JError:  # another user's files, or tasks that are still writing
        _log.warning(
            "Cannot delete %s. The next run retries.", redact_credentials(file_system.get_uri(staging))
        )
