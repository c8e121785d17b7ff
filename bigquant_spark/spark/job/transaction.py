"""One run's exclusive access to an output, of any format."""

import contextlib
import secrets
from collections.abc import Iterator

from py4j.protocol import Py4JError

from bigquant_spark.errors import BigQuantError
from bigquant_spark.spark.errors import get_error_message
from bigquant_spark.spark.job.checkpoint import delete_checkpoints, load_checkpoint
from bigquant_spark.spark.job.layout import (
    CHECKPOINT_PREFIX,
    MANIFEST,
    REJECTED_DIRECTORY,
    SUMMARY,
    move_files,
)
from bigquant_spark.spark.job.lock import OutputLock
from bigquant_spark.spark.job.output import Commit, Output


class Transaction:
    """Stage the rows in a checkpoint, and then call `commit_output` or `reject_output`."""

    def __init__(self, output: Output, run_id: str, lock: OutputLock) -> None:
        self.output = output
        self.run_id = run_id
        self.lock_path = lock.name
        self._file_system = output.file_system
        self._lock = lock
        self._scratch_directory = CHECKPOINT_PREFIX + run_id
        self._has_started_commit = False
        self._is_committed = False
        self._keeps_checkpoint = True

    def check_lock(self) -> None:
        if not self._lock.is_held():
            raise BigQuantError(
                f"This run lost its lock on {self._file_system.uri} and committed nothing. Either the lock "
                "file was deleted, or this run stalled and another run took over."
            )

    def discard_checkpoint(self) -> None:
        """By default, a run that does not commit leaves its finished splits for the next."""
        self._keeps_checkpoint = False

    def commit_output(self, commit: Commit) -> None:
        self.check_lock()
        self._has_started_commit = True
        self.output.commit(commit)
        self._is_committed = True
        self.discard_checkpoint()

    def reject_output(self, commit: Commit) -> None:
        """Publishes the files as REJECTED_DIRECTORY, and leaves the earlier output unchanged."""
        self.check_lock()
        directory = f"{self._scratch_directory}/rejected"
        self._file_system.create_directory(directory)
        move_files(
            self._file_system, {source: f"{directory}/{path}" for path, source in commit.staged_paths.items()}
        )
        for name, text in {SUMMARY: commit.summary, MANIFEST: commit.manifest.to_json()}.items():
            self._file_system.write_bytes(f"{directory}/{name}", text.encode())
        self.check_lock()
        self._remove_rejected_output()
        self._file_system.move_path(directory, REJECTED_DIRECTORY)
        self.discard_checkpoint()

    def close(self) -> None:
        """Finishes the commit if it passed the commit point, and otherwise undoes it."""
        try:
            if not self._lock.is_held():  # the lock's new owner may be using the files
                return
            self.output.recover()
            if self._is_committed:
                self._remove_rejected_output()
            checkpoint = load_checkpoint(self._file_system) if self._keeps_checkpoint else None
            delete_checkpoints(self._file_system, checkpoint if checkpoint and checkpoint.records else None)
        except (OSError, Py4JError) as error:
            if self._has_started_commit:  # otherwise only staged files remain
                raise BigQuantError(
                    f"The commit to {self.output.name} was interrupted: {get_error_message(error)}\n"
                    "Run the job again to recover the output."
                ) from error

    def _remove_rejected_output(self) -> None:
        """By a move, so that no reader sees a part of it."""
        if self._file_system.exists(REJECTED_DIRECTORY):
            self._file_system.create_directory(self._scratch_directory)
            self._file_system.move_path(REJECTED_DIRECTORY, f"{self._scratch_directory}/superseded")


@contextlib.contextmanager
def open_transaction(output: Output) -> Iterator[Transaction]:
    """Locks and recovers the output."""
    output.check_directory()  # before a lock file is written into an unrelated directory
    existed = output.file_system.exists("")
    run_id = secrets.token_hex(8)
    try:
        with OutputLock(output.file_system, run_id) as lock:
            output.recover()
            transaction = Transaction(output, run_id, lock)
            try:
                yield transaction
            except Exception:
                with contextlib.suppress(OSError, Py4JError):
                    transaction.check_lock()  # the real cause, since the tasks fail without the lock file
                raise
            finally:
                transaction.close()
    finally:
        if not existed:
            output.file_system.delete_directory_if_empty("")
