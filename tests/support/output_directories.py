"""Runs the commit protocol without Spark, and interrupts it before a chosen file operation."""

import itertools
import os
import shutil
import signal
import traceback
import warnings
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from bigquant_spark.errors import InputError
from bigquant_spark.spark.job.filesystem import LocalFileSystem
from bigquant_spark.spark.job.layout import get_data_file_name
from bigquant_spark.spark.job.manifest import Manifest, OutputFile
from bigquant_spark.spark.job.output import Commit
from bigquant_spark.spark.job.parquet_output import ParquetOutput
from bigquant_spark.spark.job.transaction import open_transaction


def write_spark_files(directory, label, file_count=2):
    """One row in each file, with the names that Spark's writer uses."""
    directory.mkdir(parents=True, exist_ok=True)
    for index in range(file_count):
        table = pa.table({"id": [index], "label": [label]})
        pq.write_table(table, directory / f"part-{index:05d}-{label}-c000.snappy.parquet")
    (directory / "_SUCCESS").touch()


def get_local_path(uri):
    return Path(uri.removeprefix("file:").removeprefix("viewfs://hidden"))


def open_output_transaction(file_system):
    return open_transaction(ParquetOutput(None, file_system))


def stage_files(transaction, label, is_partitioned=False):
    """A commit of two rows, whose `label` column, summary and model hash are all `label`."""
    directory = f".bigquant-checkpoint-{transaction.run_id}/data"
    local_directory = get_local_path(transaction.output.file_system.get_uri(directory))
    write_spark_files(local_directory, label)
    staged_paths = {}
    files = []
    for split, source in enumerate(sorted(local_directory.glob("part-*"))):
        partition = f"Area={label}/day={split}/" if is_partitioned else ""
        path = partition + get_data_file_name(transaction.run_id, split, 0)
        staged_paths[path] = f"{directory}/{source.name}"
        files.append(OutputFile(path, split, source.stat().st_size, 1))
    manifest = Manifest(transaction.run_id, label, "input", {}, [], files)
    return Commit(manifest, label, staged_paths, None, [], False, transaction.check_lock)


def write_output(file_system, label, *, overwrite=True, reject=False, is_partitioned=False):
    """A complete run."""
    with open_output_transaction(file_system) as transaction:
        if transaction.output.exists() and not overwrite:
            raise InputError("add --overwrite")
        commit = stage_files(transaction, label, is_partitioned)
        (transaction.reject_output if reject else transaction.commit_output)(commit)


def write_earlier_output(directory, kind):
    if kind == "with manifest":
        write_output(LocalFileSystem(directory), "old")
    elif kind == "partitioned":
        write_output(LocalFileSystem(directory), "old", is_partitioned=True)
    elif kind == "without manifest":
        write_spark_files(directory, "old")
        (directory / "_summary.json").write_text("old")


def read_label(directory):
    """The label of the complete output in `directory`, or None if it has none. Fails on any other content."""
    names = {path.name for path in directory.glob("[!.]*")}
    if not names:
        return None
    label = (directory / "_summary.json").read_text()
    rows = pq.read_table(directory, partitioning=None).sort_by("id")
    assert rows.to_pydict() == {"id": [0, 1], "label": [label] * 2}
    if "_manifest.json" in names:
        manifest = Manifest.from_json((directory / "_manifest.json").read_text())
        assert manifest.model_hash == label
        paths = {path.relative_to(directory) for path in directory.rglob("[!._]*")}
        file_paths = {Path(file.path) for file in manifest.output_files}
        partitions = {parent for path in file_paths for parent in path.parents[:-1]}
        assert {path for path in paths if not str(path).startswith(".")} == file_paths | partitions
    return label


def list_hidden_names(directory):
    return sorted(path.name for path in directory.glob(".*") if path.suffix != ".crc")


def intercept_writes(file_system, callback):
    """Calls `callback` before each operation that changes the file system."""

    def wrap_operation(operation):
        def call_operation(*arguments):
            callback()
            return operation(*arguments)

        return call_operation

    for name in "create_directory", "write_bytes", "move_path", "delete_path":
        setattr(file_system, name, wrap_operation(getattr(file_system, name)))
    file_system.map_files = lambda function, items: list(map(function, items))  # in a repeatable order
    return file_system


class CopyingFileSystem(LocalFileSystem):
    """As on an object store, a file moves by a copy and a delete, and a directory is deleted file by file."""

    def move_path(self, source, destination):
        if (self._root / source).is_dir():
            return super().move_path(source, destination)
        shutil.copyfile(self._root / source, self._root / destination)
        self.delete_path(source)

    def delete_path(self, path):
        if (self._root / path).is_dir():
            for name in sorted(self.list_directory(path)):
                self.delete_path(f"{path}/{name}")
        super().delete_path(path)


def run_in_child_process(function):
    """The exit code of a forked process that calls `function`."""
    # Forking is safe despite other threads, since the child takes none of their locks.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        pid = os.fork()
    if pid == 0:
        try:
            function()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def run_until_killed(function, file_system, step):
    """Calls `function(file_system)` in a process that gets SIGKILL before write number `step`, if it has one."""
    steps = itertools.count()

    def kill_at_step():
        if next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    exit_code = run_in_child_process(lambda: function(intercept_writes(file_system, kill_at_step)))
    assert exit_code in (0, -signal.SIGKILL)
    return exit_code != 0
