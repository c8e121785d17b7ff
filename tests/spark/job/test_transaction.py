"""The commit protocol under kills and storage errors. Only the last tests need Spark."""

import errno
import functools
import itertools
import os
import shutil
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException
from support.output_directories import (
    CopyingFileSystem,
    intercept_writes,
    list_hidden_names,
    open_output_transaction,
    read_label,
    run_in_child_process,
    run_until_killed,
    write_earlier_output,
    write_output,
)

from bigquant_spark.errors import BigQuantError, InputError
from bigquant_spark.spark.job.filesystem import HadoopFileSystem, LocalFileSystem

EARLIER_OUTPUTS = {"with manifest": "old", "without manifest": "old", "partitioned": "old", "none": None}


def write_new_output(file_system):
    write_output(file_system, "new")


def run_recovery(file_system):
    """A run that fails before it writes a row."""
    with open_output_transaction(file_system):
        pass


def has_journal(directory):
    return any(directory.glob("COMMIT-IN-PROGRESS-*"))


def check_interrupted_output(directory):
    """A reader gets one complete output, or an error."""
    if has_journal(directory):
        assert not (directory / "_SUCCESS").exists()
        with pytest.raises(pa.ArrowInvalid, match="COMMIT-IN-PROGRESS"):
            pq.read_table(directory)
    else:
        read_label(directory)


def read_recovered_label(directory):
    label = read_label(directory)
    assert (directory / "_SUCCESS").exists() == (label is not None)
    assert list_hidden_names(directory) == []
    return label


def collapse_repeats(labels):
    return [label for label, _ in itertools.groupby(labels)]


@pytest.mark.parametrize("file_system_class", [LocalFileSystem, CopyingFileSystem])
@pytest.mark.parametrize("earlier", EARLIER_OUTPUTS)
def test_commit_is_atomic_under_kill_at_each_step(tmp_path, earlier, file_system_class):
    labels = []
    for step in itertools.count():
        write_earlier_output(directory := tmp_path / str(step), earlier)
        if not run_until_killed(write_new_output, file_system_class(directory), step):
            break
        check_interrupted_output(directory)
        run_recovery(file_system_class(directory))
        labels.append(read_recovered_label(directory))
    assert collapse_repeats(labels) == [EARLIER_OUTPUTS[earlier], "new"]
    assert read_recovered_label(directory) == "new"


@pytest.mark.parametrize("is_committed", [False, True])
@pytest.mark.parametrize("earlier", EARLIER_OUTPUTS)
def test_recovery_is_idempotent_under_kill_at_each_step(tmp_path, earlier, is_committed):
    for step in itertools.count():  # finds the last step before the commit point, or the first after it
        write_earlier_output(tmp_path / str(step), earlier)
        assert run_until_killed(write_new_output, LocalFileSystem(tmp_path / str(step)), step)
        if any('"new"' in path.read_text() for path in (tmp_path / str(step)).glob("_manifest.json")):
            break
    interrupted = tmp_path / str(step if is_committed else step - 1)
    assert has_journal(interrupted)
    for step in itertools.count():
        directory = shutil.copytree(interrupted, tmp_path / f"recovery-{step}")
        was_killed = run_until_killed(run_recovery, CopyingFileSystem(directory), step)
        check_interrupted_output(directory)
        run_recovery(LocalFileSystem(directory))
        assert read_recovered_label(directory) == ("new" if is_committed else EARLIER_OUTPUTS[earlier])
        if not was_killed:
            break


def test_partitioned_commit_stops_readers_of_each_partition_under_kill_at_each_step(tmp_path):
    labels = []
    for step in itertools.count():
        write_earlier_output(directory := tmp_path / str(step), "partitioned")
        write = functools.partial(write_output, label="new", is_partitioned=True)
        if not run_until_killed(write, CopyingFileSystem(directory), step):
            break
        check_interrupted_output(directory)
        # Spark reads only the partition directories.
        unmarked = [path for path in directory.glob("Area=*/day=*") if not has_journal(path)]
        areas = [path.parent.name for partition in unmarked for path in partition.glob("part-*")]
        assert any(directory.glob("Area=*/*/COMMIT-*")) or sorted(areas) == ["day=0", "day=1"]
        run_recovery(LocalFileSystem(directory))
        labels.append(read_recovered_label(directory))
    assert collapse_repeats(labels) == ["old", "new"]


def test_reject_preserves_earlier_output_under_kill_at_each_step(tmp_path):
    labels = []
    for step in itertools.count():
        file_system = LocalFileSystem(directory := tmp_path / str(step))
        write_output(file_system, "old")
        write_output(file_system, "first", reject=True)
        was_killed = run_until_killed(
            lambda system: write_output(system, "second", reject=True), file_system, step
        )
        assert read_label(directory) == "old"
        labels.append(read_label(directory / ".bigquant-rejected"))
        write_new_output(file_system)
        assert read_recovered_label(directory) == "new"
        if not was_killed:
            break
    assert collapse_repeats(labels) == ["first", None, "second"]


@pytest.mark.parametrize("earlier", EARLIER_OUTPUTS)
def test_commit_rolls_back_or_reports_storage_error_at_each_step(tmp_path, earlier):
    for step in itertools.count():
        write_earlier_output(directory := tmp_path / str(step), earlier)
        steps = itertools.count()

        def fail_at_step(steps=steps, step=step):
            if next(steps) == step:
                raise OSError(errno.ENOSPC, "No space left on device")

        try:
            write_new_output(intercept_writes(LocalFileSystem(directory), fail_at_step))
        except OSError, InputError:
            assert read_recovered_label(directory) == EARLIER_OUTPUTS[earlier]
        except BigQuantError as error:
            assert "Run the job again to recover" in str(error)
            run_recovery(LocalFileSystem(directory))
            assert read_recovered_label(directory) == "new"
        else:
            assert read_label(directory) == "new"
        if next(steps) <= step:
            break


def test_recovery_keeps_journal_if_staging_directory_was_deleted(tmp_path):
    for step in itertools.count():
        write_earlier_output(directory := tmp_path / str(step), "without manifest")
        assert run_until_killed(write_new_output, LocalFileSystem(directory), step)
        if len(list(directory.glob("part-*"))) == 1:
            break
    shutil.rmtree(*directory.glob(".bigquant-staging-*"))
    with pytest.raises(InputError, match="the earlier output cannot be restored"):
        run_recovery(LocalFileSystem(directory))
    assert has_journal(directory)


def test_commit_preserves_directory_inode_and_unrelated_hidden_files(tmp_path):
    write_earlier_output(directory := tmp_path / "volume", "without manifest")
    (directory / "._summary.json.crc").touch()
    (directory / ".gitkeep").touch()
    (directory / "lost+found").mkdir()
    directory.chmod(0o2700)
    inode = directory.stat().st_ino
    (tmp_path / "link").symlink_to(directory)
    write_new_output(LocalFileSystem(tmp_path / "link"))
    assert (directory.stat().st_ino, stat.S_IMODE(directory.stat().st_mode)) == (inode, 0o2700)
    assert (tmp_path / "link").is_symlink()
    assert [path.name for path in directory.glob(".*")] == [".gitkeep"]
    (directory / "lost+found").rmdir()
    assert read_label(directory) == "new"


def test_commit_replaces_output_on_mount_point(tmp_path):
    write_earlier_output(volume := tmp_path / "volume", "without manifest")
    (mount_point := tmp_path / "mount").mkdir()
    script = 'mount --bind "$0" "$1" && shift && exec "$@"'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, volume, mount_point]
    if not shutil.which("unshare") or subprocess.run([*command, "true"], capture_output=True).returncode:
        pytest.skip("needs a private mount namespace")
    code = (
        f"import sys; sys.path.insert(0, {str(Path(__file__).parents[2])!r})\n"
        "from support.output_directories import LocalFileSystem, write_output\n"
        f"write_output(LocalFileSystem({str(mount_point)!r}), 'new')"
    )
    subprocess.run([*command, sys.executable, "-P", "-c", code], check=True)
    assert read_recovered_label(volume) == "new"


def test_commit_does_not_need_writable_parent_directory():
    def write_as_unprivileged_user():
        if os.getuid() == 0:
            os.setuid(65534)
        write_new_output(LocalFileSystem(directory))
        with pytest.raises(InputError, match=r"Cannot write to the output directory .*Permission denied"):
            write_new_output(LocalFileSystem(directory.with_name("sibling")))

    with tempfile.TemporaryDirectory() as parent:  # other users cannot enter tmp_path
        write_earlier_output(directory := Path(parent) / "output", "with manifest")
        directory.chmod(0o777)
        os.chmod(parent, 0o555)
        assert run_in_child_process(write_as_unprivileged_user) == 0
        assert read_recovered_label(directory) == "new"


@pytest.mark.parametrize(
    "name",
    ["notes.txt", "_summary.json.bak", "data.crc", "_delta_log/", "part-0.parquet/", "day=1/notes.txt"],
)
def test_transaction_rejects_directory_with_other_data(tmp_path, name):
    write_earlier_output(tmp_path, "with manifest")
    if name.endswith("/"):
        (tmp_path / name).mkdir()
    else:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    expected = sorted(tmp_path.iterdir())
    with pytest.raises(InputError, match="which no scoring job wrote"):
        write_new_output(LocalFileSystem(tmp_path))
    assert sorted(tmp_path.iterdir()) == expected


def test_transaction_rejects_regular_file_as_output(tmp_path):
    (tmp_path / "part-0.parquet").touch()
    with pytest.raises(InputError, match="is not a directory"):
        write_new_output(LocalFileSystem(tmp_path / "part-0.parquet"))


@pytest.mark.classic
def test_spark_reads_complete_output_or_fails_at_each_commit_step_on_hadoop(spark, tmp_path):
    """A copy of the directory before each operation is what a kill at that point leaves."""
    directory = tmp_path / "output"
    snapshots = []

    def open_with_hadoop(path):
        return HadoopFileSystem(spark, f"viewfs://hidden{path}")

    def take_snapshot():
        ignore = shutil.ignore_patterns("*.bigquant-lock-*")
        snapshots.append(shutil.copytree(directory, tmp_path / str(len(snapshots)), ignore=ignore))

    write_output(open_with_hadoop(directory), "old")
    listed_before_commit = spark.read.parquet(str(directory))
    write_new_output(intercept_writes(open_with_hadoop(directory), take_snapshot))
    with pytest.raises((PySparkException, Py4JJavaError), match="FILE_NOT_EXIST"):
        listed_before_commit.collect()
    results = []
    labels = []
    for snapshot in snapshots[5:]:  # the earlier ones differ only in their staging directory
        try:
            results.append([row.label for row in spark.read.parquet(str(snapshot)).head(3)])
        except (PySparkException, Py4JJavaError) as error:
            assert "COMMIT-IN-PROGRESS" in str(error)
            results.append("error")
        run_recovery(open_with_hadoop(snapshot))
        labels.append(read_recovered_label(snapshot))
    assert collapse_repeats(results) == [["old", "old"], "error", ["new", "new"]]
    assert collapse_repeats(labels) == ["old", "new"]
