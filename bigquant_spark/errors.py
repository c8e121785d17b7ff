"""The exceptions for errors that the user can correct. The command line prints them without a traceback."""

import sys

from bigquant_spark.credentials import redact_credentials


def escape_unprintable(text: str, keep: str = "") -> str:
    """Replaces each unprintable character that is not in `keep` with its Python escape, such as `\\x1b`.

    Names come from model files, so a terminal must not interpret their control sequences. Idempotent.
    """
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() or char in keep else repr(char)[1:-1] for char in text)


def sanitize_message(text: str) -> str:
    """`text` without credentials, and without control characters other than line feeds and tabs."""
    return escape_unprintable(redact_credentials(text), keep="\n\t")


class BigQuantError(Exception):
    """The base class. The message says how to correct the error.

    Its message is sanitized. So are those of the exceptions that are being handled when it is created, which a
    traceback prints too: other libraries quote a model's names and URIs in them verbatim.
    """

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        pending = [self, sys.exception()]
        visited = set()
        while pending:
            error = pending.pop()
            if error is not None and id(error) not in visited:
                visited.add(id(error))
                error.args = tuple(
                    sanitize_message(arg) if isinstance(arg, str) else arg for arg in error.args
                )
                if isinstance(error, OSError):  # with an errno, it prints these attributes instead of `args`
                    for name in "strerror", "filename", "filename2":
                        if isinstance(value := getattr(error, name), str):
                            setattr(error, name, sanitize_message(value))
                pending += error.__cause__, error.__context__


class ModelError(BigQuantError, ValueError):
    """A model is damaged, inconsistent, or uses something that is not supported."""


class InputError(BigQuantError, ValueError):
    """Rows, columns or options do not match the model."""


class MissingShapeError(InputError):
    """A source does not fix its input shape, and no option specifies it."""


class AccuracyError(BigQuantError):
    """Quantizing cannot keep the outputs within the tolerance."""


class SetupError(BigQuantError, RuntimeError):
    """The environment lacks something, such as Java, a Spark session, a table connector or a kernel set."""


class ReleasedError(BigQuantError, RuntimeError):
    """Native memory was used after its release."""
