"""Downloads from the Hugging Face Hub, through the huggingface_hub cache."""

import functools
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import tqdm

from bigquant_spark.errors import ModelError


class HubSnapshot:
    """One commit of a Hub repository, whose files are downloaded on demand.

    Args:
        model_id: The repository, such as "intfloat/e5-small-v2".
        revision: A branch, tag or commit. None means "main".

    Raises:
        ModelError: If the repository is neither reachable nor cached.
    """

    def __init__(self, model_id: str, revision: str | None) -> None:
        self._model_id = model_id
        try:
            # This also caches the commit's file list, which identifies the absent files in offline mode.
            directory = huggingface_hub.snapshot_download(
                model_id,
                revision=revision,
                allow_patterns="config.json",
                tqdm_class=functools.partial(tqdm, disable=True),  # type: ignore[call-overload]
            )
        except errors.HFValidationError as error:
            raise ModelError(f"{model_id} is neither a model directory nor a Hugging Face id.") from error
        except (errors.EntryNotFoundError, errors.HfHubHTTPError) as error:
            raise self._create_download_error("config.json", error) from error
        self.commit = Path(directory).name

    def find_file(self, filename: str) -> Path | None:
        """Returns the path of a file in the cache, after any download, or None if the commit has no such file.

        Raises:
            ModelError: If the download fails. Treating the file as absent could change the model's output.
        """
        if self._is_cached_as_absent(filename):
            return None
        try:
            return Path(huggingface_hub.hf_hub_download(self._model_id, filename, revision=self.commit))
        except (errors.EntryNotFoundError, errors.HfHubHTTPError) as error:
            cause = _get_cause(error)
            if isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == 404:
                return None  # a read-only cache may have no file list
            raise self._create_download_error(filename, error) from error

    def has_file(self, filename: str) -> bool:
        """Whether the commit has a file. It is downloaded only if the cache has no file list."""
        try:
            entries = huggingface_hub.get_cached_repo_tree(self._model_id, revision=self.commit)
        except errors.CachedRepoTreeNotFoundError:
            return self.find_file(filename) is not None
        return any(entry.path == filename for entry in entries)

    def _is_cached_as_absent(self, filename: str) -> bool:
        try:
            entries = huggingface_hub.get_cached_repo_tree(self._model_id, revision=self.commit)
        except errors.CachedRepoTreeNotFoundError:
            # A cache that hf_hub_download alone has filled records each absent file, and has no file list.
            entry = huggingface_hub.try_to_load_from_cache(self._model_id, filename, revision=self.commit)
            return entry is not None and not isinstance(entry, str)
        return all(entry.path != filename for entry in entries)

    def _create_download_error(self, filename: str, error: Exception) -> ModelError:
        reason = str(_get_cause(error)).strip().splitlines()[0]
        return ModelError(
            f"{self._model_id} is not a directory, and the Hugging Face Hub did not return its {filename} "
            f"({reason}). Check the id and the revision. For a private or gated model, set HF_TOKEN. Without "
            "network access, pass the model's directory, or import the model once online."
        )


def _get_cause(error: Exception) -> BaseException:
    """LocalEntryNotFoundError reports a cache miss, and wraps the network error that led to the look-up."""
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        return error.__cause__
    return error
