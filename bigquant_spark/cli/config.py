"""The TOML format of `--config`. ConfigArgParse turns its entries into flags, so one parser validates both."""

import json
import tomllib
from typing import Any

import configargparse

from bigquant_spark.errors import InputError


class TomlConfigParser(configargparse.ConfigFileParser):
    """Reads top-level keys, with underscores or dashes. A table becomes a list of NAME=VALUE arguments."""

    def parse(self, stream: Any) -> Any:
        try:
            entries = tomllib.load(stream)
        except ValueError as error:
            raise InputError(f"--config {stream.name} is not valid TOML: {error}.") from error
        arguments = {key.replace("_", "-"): _format_argument(value) for key, value in entries.items()}
        shape = arguments.get("input-shape")
        if isinstance(shape, list) and not any(isinstance(size, list) for size in shape):
            arguments["input-shape"] = [shape]  # a flat list is one shape, not one flag for each size
        return arguments


def _format_argument(value: object) -> str | list[Any]:
    if isinstance(value, dict):
        return [
            f"{name}={item if isinstance(item, str) else json.dumps(item, default=str)}"
            for name, item in value.items()
        ]
    return value if isinstance(value, list) else str(value)
