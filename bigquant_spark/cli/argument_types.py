"""Parsers for the values of command-line flags."""

import argparse
import csv
import json
from typing import Any


class AppendNames(argparse.Action):
    """Collects names separated by spaces or commas, or from a repeated flag. Quotes escape a comma."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, flag: Any = None) -> None:
        names = [name for row in csv.reader(values) for name in row]
        setattr(namespace, self.dest, (getattr(namespace, self.dest, None) or []) + names)


def parse_positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def parse_fraction(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise argparse.ArgumentTypeError(f"{text} is not between 0 and 1; 5% is 0.05")
    return float(text)


def parse_separator(text: str) -> str:
    return "\t" if text == "tab" else text.replace("\\t", "\t")


def parse_named_value(text: str) -> tuple[str, Any]:
    name, _, value = text.rpartition("=")
    try:
        return name, json.loads(value)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not NAME=VALUE with a JSON value, such as state=0 or image=[3,224,224]"
        ) from None


def parse_sizes(text: str) -> list[int]:
    return [parse_positive_integer(size) for size in text.strip("()[],").split(",")]


def parse_axis(text: str) -> int | str | None:
    if text == "none":
        return None
    return int(text) if text.isdecimal() else text
