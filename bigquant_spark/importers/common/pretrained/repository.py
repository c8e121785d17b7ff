"""The files of a pretrained model, in a local directory or on the Hugging Face Hub."""

import copy
import json
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bigquant_spark.errors import BigQuantError, InputError, ModelError
from bigquant_spark.importers.common.pretrained.config import Config
from bigquant_spark.model.source import ModelSource, describe_directory

if TYPE_CHECKING:
    from bigquant_spark.importers.common.pretrained.hub import HubSnapshot


class Repository:
    """A model directory or a Hub repository. Only the files that are requested are downloaded.

    Args:
        source: A directory or a Hub id.
        revision: A branch, tag or commit of a Hub repository.

    Raises:
        InputError: If `source` is a directory and `revision` is set.
        ModelError: If `source` is neither.
    """

    def __init__(self, source: str | os.PathLike[str], revision: str | None = None) -> None:
        self.name = self._root = os.fspath(source)
        self._subdirectory = Path()
        self._snapshot: HubSnapshot | None = None
        self._read_files: dict[str, Path] = {}  # shared with its views
        if not os.path.isdir(source):
            if not isinstance(source, str) or source.startswith(("/", ".", "~")):
                raise ModelError(f"There is no model directory at {self.name}.")
            from bigquant_spark.importers.common.pretrained import hub  # huggingface_hub is slow to import

            self._snapshot = hub.HubSnapshot(source, revision)
        elif revision is not None:
            raise InputError(
                f"revision={revision!r} applies to a Hugging Face id, but {self.name} is a directory."
            )

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Raises ModelError for the exceptions that a value of the wrong type or shape causes."""
        try:
            yield
        except BigQuantError:
            raise
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise ModelError(f"The config or weights of {self.name} are malformed: {error!r}.") from error

    def open_subdirectory(self, path: str) -> Repository:
        """Returns a view whose file names are relative to `path`, which may be empty."""
        view = copy.copy(self)
        view._subdirectory = self._subdirectory / path
        view.name = f"{self.name}/{path}" if path else self.name
        return view

    def find_file(self, filename: str) -> Path | None:
        """Returns the local path of a file, or None if the repository has no such file.

        Raises:
            ModelError: If the file is unreadable. Treating it as absent could change the model's output.
        """
        relative_path = self._resolve_filename(filename)
        if self._snapshot:
            return self._snapshot.find_file(relative_path)
        path = self._find_local_file(filename)
        if path:
            self._read_files[relative_path] = path
        return path

    def has_file(self, filename: str) -> bool:
        """Whether `find_file` would find the file, which is not downloaded for this."""
        if self._snapshot:
            return self._snapshot.has_file(self._resolve_filename(filename))
        return self._find_local_file(filename) is not None

    def describe_source(self) -> ModelSource:
        """The Hub id and its commit, or the directory's name and the hash of the files that were read."""
        if self._snapshot:
            return ModelSource(self._root, self._snapshot.commit)
        return describe_directory(self._root, self._read_files)

    def _resolve_filename(self, filename: str) -> str:
        relative_path = self._subdirectory / filename
        if relative_path.is_absolute() or ".." in relative_path.parts:
            raise ModelError(f"{self._root} refers to {relative_path}, which is outside the model.")
        return relative_path.as_posix()

    def _find_local_file(self, filename: str) -> Path | None:
        path = Path(self._root, self._resolve_filename(filename))
        try:
            return path if stat.S_ISREG(path.stat().st_mode) else None
        except OSError as error:
            if isinstance(error, FileNotFoundError | NotADirectoryError) and not path.is_symlink():
                return None
            raise ModelError(f"{filename} of {self.name} cannot be read: {error.strerror}.") from error

    def get_file(self, filename: str) -> Path:
        """Returns the local path of a required file."""
        path = self.find_file(filename)
        if path is None:
            raise ModelError(f"{self.name} has no {filename}.")
        return path

    def read_json(self, filename: str) -> Any:
        try:
            return json.loads(self.get_file(filename).read_bytes())
        except (json.JSONDecodeError, UnicodeDecodeError) as error:
            raise ModelError(f"{filename} of {self.name} is not valid JSON: {error}.") from error

    def read_config(self, filename: str, optional: bool = False) -> Config:
        """Reads a file that holds a JSON object. An absent `optional` file gives an empty Config."""
        values = {} if optional and not self.find_file(filename) else self.read_json(filename)
        if not isinstance(values, dict):
            raise ModelError(f"{filename} of {self.name} is not a JSON object.")
        return Config(f"{filename} of {self.name}", values)
