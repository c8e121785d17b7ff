"""The options that describe a text file's encoding and dialect."""

import codecs
import io
from dataclasses import dataclass
from typing import Literal, get_args

from bigquant_spark.errors import InputError

# How a value holds a quote: "a""b", "a\"b" as Spark writes it, a\"b with Python's escapechar, or a"b.
Quoting = Literal["double", "backslash", "escape", "none"]


@dataclass(frozen=True)
class TextOptions:
    """A field that is None is inferred from each file."""

    encoding: str = "utf-8"
    separator: str | None = None
    quoting: Quoting | None = None
    decimal: Literal[".", ","] | None = None
    header_line: int | None = None  # counted from 1

    def __post_init__(self) -> None:
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding)
        except LookupError as error:
            raise InputError(f"--encoding {self.encoding!r} is not the name of a text encoding.") from error
        if self.separator is not None and (not self.separator or set(self.separator) & set('"\r\n')):
            raise InputError(f"--separator {self.separator!r} is empty, or has a quote or a line break.")
        if self.quoting not in (None, *get_args(Quoting)):
            raise InputError(
                f"--quoting must be one of {', '.join(get_args(Quoting))}, not {self.quoting!r}."
            )

    def describe_decode_error(self) -> str:
        return f"not {codecs.lookup(self.encoding).name.upper()}; pass the file's encoding with --encoding"
