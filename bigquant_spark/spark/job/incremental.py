"""Decides what an incremental run appends: the input files that the output's manifest lacks."""

import posixpath
from typing import Any, NamedTuple

from bigquant_spark.credentials import redact_credentials
from bigquant_spark.errors import InputError
from bigquant_spark.model import Model
from bigquant_spark.spark.io.listing import BINARY_FORMAT, InputFile
from bigquant_spark.spark.io.source import InputSource
from bigquant_spark.spark.io.text.options import TextOptions
from bigquant_spark.spark.job.manifest import Manifest, describe_option_change
from bigquant_spark.storage import normalize_s3_scheme

WAY_OUT = "To score all files again, replace --incremental with --overwrite, or choose another output."


def list_data_files(source: InputSource, model: Model) -> list[InputFile]:
    files = source.list_data_files(model)
    if files is None:
        raise InputError(
            f"--incremental needs an input of files, but only Spark's catalog or connector defines the rows of "
            f"{source.name}. Pass the directory of a plain dataset, or use --overwrite."
        )
    return files


def check_appendable(
    manifest: Manifest | None, output_name: str, model: Model, options: dict[str, Any]
) -> Manifest:
    """Raises InputError unless the earlier output has a manifest with the same model and options."""
    if manifest is None:
        raise InputError(f"{output_name} has no manifest, so its input files are unknown. {WAY_OUT}")
    if manifest.model_hash != model.content_hash:
        raise InputError(
            f"{output_name} was scored with another model (hash {manifest.model_hash[:12]}, not "
            f"{model.content_hash[:12]}). {WAY_OUT}"
        )
    # Every reader gives the same rows.
    previous_options = {"encoding": TextOptions.encoding} | manifest.options | {"udf": None}
    if change := describe_option_change(previous_options, options | {"udf": None}):
        raise InputError(f"{output_name} was scored with {change}. {WAY_OUT}")
    return manifest


def has_every_file(manifest: Manifest, source: InputSource) -> bool:
    """Faster than `list_data_files`, which takes as long again as the listing."""
    return bool(source.listing.files) and set(manifest.input_files).issuperset(source.listing.files)


class InputChanges(NamedTuple):
    """How the files of an input differ from those of a manifest. The paths of the last two are normalized."""

    scored: list[InputFile]
    new: list[InputFile]
    deleted: list[InputFile]  # except those that an earlier run accepted


def compare_input_files(source: InputSource, files: list[InputFile], manifest: Manifest) -> InputChanges:
    """Raises InputError if one of the input's `files` has changed since it was scored, or the input has moved."""
    # An empty table file added no row, so it may have been filled since.
    previous_files = (file for file in manifest.input_files if file.size or source.format == BINARY_FORMAT)
    unseen = {normalize_s3_scheme(file.path): file for file in previous_files}
    changes = InputChanges([], [], [])
    for file in files:
        path = _normalize_path(file.path)
        if not (previous := unseen.pop(path, None)):
            changes.new.append(file._replace(path=path))
        elif (previous.size, previous.modification_time) == (file.size, file.modification_time):
            changes.scored.append(file)
        else:
            raise InputError(f"{file.path} has changed since it was scored. {WAY_OUT}")
    roots = tuple(f"{_normalize_path(root).rstrip('/')}/" for root in source.listing.roots)
    is_same_input = _normalize_path(manifest.input) == _normalize_path(source.name)
    if not (is_same_input or changes.scored):
        _reject_moved_input(source.name, files, manifest)
    accepted_paths = set(manifest.deleted_files)
    changes.deleted.extend(
        file._replace(path=path)
        for path, file in unseen.items()
        if (is_same_input or path.startswith(roots)) and path not in accepted_paths
    )
    return changes


def reject_replaced_files(source: InputSource, changes: InputChanges) -> None:
    """Raises InputError if a new file may repeat the rows of a deleted one."""
    if replacement := _find_replacement(source, changes):
        deleted, new = replacement
        raise InputError(
            f"{deleted.path} was scored and is no longer in the input. Its rows stay in the output, so any that the "
            f"new file {new.path} repeats would be duplicates. If the new files have only new rows, add "
            f"--allow-deleted-files. {WAY_OUT}"
        )


def _find_replacement(source: InputSource, changes: InputChanges) -> tuple[InputFile, InputFile] | None:
    """A deleted file, and a new one that a move, a rewrite or a compaction may have made from it.

    Paths cannot tell a partition that has expired from one that was rewritten, as from v1/ to v2/.
    """
    by_identity = {_omit_directory(file): file for file in changes.deleted}
    for file in changes.new:
        deleted = by_identity.get(_omit_directory(file))
        if not deleted and file.size and source.format != BINARY_FORMAT:  # an image's path identifies its row
            deleted = next(iter(changes.deleted), None)
        if deleted:
            return deleted, file
    return None


def _reject_moved_input(input_name: str, files: list[InputFile], manifest: Manifest) -> None:
    """Another mount point or symbolic link would duplicate every row. A few files may match by chance."""
    current, previous = set(map(_omit_directory, files)), set(map(_omit_directory, manifest.input_files))
    if 2 * len(current & previous) > min(len(current), len(previous)):
        raise InputError(
            f"{input_name} has files with the same names, sizes and modification times as those that were scored "
            f"from {manifest.input}, so their rows would be duplicates. Pass that path as --input. {WAY_OUT}"
        )


def _omit_directory(file: InputFile) -> InputFile:
    return file._replace(path=posixpath.basename(file.path))


def _normalize_path(path: str) -> str:
    return normalize_s3_scheme(redact_credentials(path))
