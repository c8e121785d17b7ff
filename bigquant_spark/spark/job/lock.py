"""Mutual exclusion between runs on one output directory.

Object stores have neither file locks nor an atomic create. So each run creates a lock file of its own, and holds
the lock if a listing then shows no other. A heartbeat distinguishes a live run from a killed one.
"""

import contextlib
import functools
import hashlib
import logging
import os
import random
import re
import socket
import threading
import time
from pathlib import Path
from typing import Self

from py4j.protocol import Py4JError

from bigquant_spark.credentials import redact_credentials
from bigquant_spark.errors import InputError
from bigquant_spark.spark.job.filesystem import FileSystem

HEARTBEAT_SECONDS = 3.0
TIMEOUT_SECONDS = 30.0

_LOCK_NAME = re.compile(r"\.bigquant-lock-(?P<host_id>[0-9a-f]+)-(?P<pid>\d{1,9})-[0-9a-f]+")

_log = logging.getLogger(__name__)


class OutputLock:
    """Raises InputError on entry if a live run holds the lock."""

    def __init__(self, file_system: FileSystem, run_id: str) -> None:
        self._file_system = file_system
        self.name = f".bigquant-lock-{_get_host_id()}-{os.getpid()}-{run_id}"
        self._released = threading.Event()
        self._heartbeat_thread = threading.Thread(target=self._send_heartbeats, daemon=True)

    def __enter__(self) -> Self:
        while True:
            for name in self._list_locks():
                self._wait_for_release(name)
            try:
                self._file_system.create_directory("")
                self._write_lock_file()
            except OSError as error:
                raise InputError(
                    f"Cannot write to the output directory {self._file_system.uri}: {error.strerror or error}."
                ) from error
            if list(self._list_locks()) == [self.name]:
                self._heartbeat_thread.start()
                return self
            self._file_system.delete_path(self.name)  # two runs started together: back off
            time.sleep(random.uniform(0, HEARTBEAT_SECONDS / 3))

    def __exit__(self, *exception: object) -> None:
        self._released.set()
        self._heartbeat_thread.join()
        with contextlib.suppress(OSError, Py4JError):  # the lock expires by itself
            self._file_system.delete_path(self.name)

    def is_held(self) -> bool:
        """False after another run took the lock, which it does if this one stalls for TIMEOUT_SECONDS."""
        return self._file_system.exists(self.name)

    def _write_lock_file(self) -> None:
        self._file_system.write_bytes(self.name, f"{socket.gethostname()}\n".encode())

    def _send_heartbeats(self) -> None:
        while not self._released.wait(HEARTBEAT_SECONDS):
            with contextlib.suppress(OSError, Py4JError):  # a storage outage may end before the job does
                if self.is_held():
                    self._write_lock_file()

    def _list_locks(self) -> dict[str, int]:
        """The modification time of each lock file."""
        entries = self._file_system.list_directory().items()
        return {name: status.modification_time for name, status in entries if _LOCK_NAME.fullmatch(name)}

    def _wait_for_release(self, name: str) -> None:
        """Compares modification times only with each other, so the hosts' clocks need not agree."""
        uri = redact_credentials(self._file_system.uri)
        initial_time = self._list_locks().get(name)
        deadline = time.monotonic() + TIMEOUT_SECONDS
        if not _has_owner_exited(name):
            _log.warning(
                "%s is locked. Waiting up to %g s for a heartbeat from its owner.", uri, TIMEOUT_SECONDS
            )
        while not _has_owner_exited(name) and time.monotonic() < deadline:
            time.sleep(HEARTBEAT_SECONDS / 3)
            modification_time = self._list_locks().get(name)
            if modification_time is None:
                return
            if modification_time != initial_time:
                raise InputError(
                    f"Another run is writing to {uri} (lock file {name}). Wait until it ends, or choose "
                    "another output directory."
                )
        self._file_system.delete_path(name)


@functools.cache
def _get_host_id() -> str:
    """Equal for two processes only if they share a PID namespace."""
    identity = socket.gethostname()
    with contextlib.suppress(OSError):  # only Linux has these
        identity += Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
    return hashlib.sha256(identity.encode()).hexdigest()[:12]


def _has_owner_exited(lock_name: str) -> bool:
    """False if that is unknown, as it is for a process on another host."""
    match = _LOCK_NAME.fullmatch(lock_name)
    if match and match["host_id"] == _get_host_id():
        try:
            os.kill(int(match["pid"]), 0)
        except OSError as error:
            return isinstance(error, ProcessLookupError)
    return False
