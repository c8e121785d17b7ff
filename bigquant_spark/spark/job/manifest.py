"""`_manifest.json`: the files of an output, and what they were computed from."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Any

from bigquant_spark.credentials import redact_credentials
from bigquant_spark.errors import InputError
from bigquant_spark.spark.io.listing import InputFile

FORMAT_VERSION = 1


class ManifestVersionError(InputError):
    """A later release wrote the manifest."""


@dataclass(frozen=True)
class OutputFile:
    path: str  # relative to the output directory
    split: int
    size: int
    rows: int


@dataclass(frozen=True)
class Manifest:
    run_id: str
    model_hash: str
    input: str
    options: dict[str, Any]
    input_files: list[InputFile]
    output_files: list[OutputFile]
    schema: dict[str, Any] | None = None  # in Spark's JSON form
    # The paths of the input files whose deletion --allow-deleted-files accepted.
    deleted_files: list[str] = dataclasses.field(default_factory=list)

    def append_to(self, previous: Manifest) -> Manifest:
        """The manifest of an output that also has the rows of `previous`."""
        input_files = {
            file.path: file for file in map(redact_file, (*previous.input_files, *self.input_files))
        }
        output_files = previous.output_files + self.output_files
        return dataclasses.replace(
            self,
            input_files=sorted(input_files.values()),
            output_files=output_files,
            deleted_files=previous.deleted_files,
        )

    def to_json(self) -> str:
        document = {
            "format_version": FORMAT_VERSION,
            "run_id": self.run_id,
            "model_hash": self.model_hash,
            "input": self.input,
            "options": self.options,
            "input_files": [
                {"path": file.path, "size": file.size, "modification_time": file.modification_time}
                for file in self.input_files
            ],
            "output_files": [dataclasses.asdict(file) for file in self.output_files],
        }
        if self.schema:
            document["schema"] = self.schema
        if self.deleted_files:
            document["deleted_files"] = self.deleted_files
        return redact_credentials(json.dumps(document, indent=2)) + "\n"

    @classmethod
    def from_json(cls, content: str | bytes) -> Manifest:
        """Ignores unknown keys, which a later release may add without changing the format version."""
        try:
            document = json.loads(content)
            version = document["format_version"]
            if version <= FORMAT_VERSION:
                return cls(
                    run_id=document["run_id"],
                    model_hash=document["model_hash"],
                    input=document["input"],
                    options=document["options"],
                    input_files=[
                        InputFile(file["path"], file["size"], file["modification_time"])
                        for file in document["input_files"]
                    ],
                    output_files=[
                        OutputFile(file["path"], file["split"], file["size"], file["rows"])
                        for file in document["output_files"]
                    ],
                    schema=document.get("schema"),
                    deleted_files=document.get("deleted_files", []),
                )
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"The manifest is invalid: {error!r}.") from error
        raise ManifestVersionError(
            f"The manifest has format_version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade bigquant_spark."
        )


def redact_file(file: InputFile) -> InputFile:
    """`file` as a manifest or a checkpoint stores it."""
    return InputFile(redact_credentials(file.path), file.size, file.modification_time)


def describe_option_change(previous: dict[str, Any], current: dict[str, Any]) -> str | None:
    """The first option whose value differs, with both values, or None."""
    for name in previous | current:
        if previous.get(name) != current.get(name):
            values = [
                json.dumps(options[name]) if name in options else "unset" for options in (previous, current)
            ]
            return f"--{name.replace('_', '-')} {values[0]}, not {values[1]}"
    return None
