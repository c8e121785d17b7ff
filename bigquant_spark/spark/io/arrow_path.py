"""Paths on an object store that the JVM cannot open, with the glob syntax of Hadoop."""

import fnmatch
import re
from dataclasses import dataclass

import pyarrow.fs

from bigquant_spark.errors import InputError
from bigquant_spark.storage import location_exists, parse_remote_uri, resolve_location

_MAX_GLOB_ALTERNATIVES = 10_000
_ESCAPE = re.compile(r"\\(.)", re.DOTALL)
# Matches an escape too, so that a search skips escaped braces.
_INNERMOST_BRACES = re.compile(r"\\.|\{(?P<alternatives>(?:\\.|[^\\{}])*)\}", re.DOTALL)
_ALTERNATIVE = re.compile(r"((?:\\.|[^\\,])*),", re.DOTALL)


@dataclass(frozen=True)
class ArrowPath:
    """Has the methods of `HadoopPath`."""

    uri: str

    @classmethod
    def from_uri(cls, uri: str) -> ArrowPath:
        """Removes empty segments, as Hadoop does."""
        scheme, authority, path = parse_remote_uri(uri)
        return cls("/".join([f"{scheme}://{authority}", *filter(None, path.split("/"))]))

    def __str__(self) -> str:
        return self.uri

    def with_path(self, qualified_path: str) -> ArrowPath:
        return ArrowPath.from_uri(qualified_path)

    def exists(self) -> bool:
        return location_exists(self.uri)

    def expand_glob(self) -> list[str]:
        scheme, authority, path = parse_remote_uri(self.uri)
        root = f"{scheme}://{authority}"
        return sorted({uri for pattern in _expand_braces(path) for uri in _match_segments(root, pattern)})


def _expand_braces(pattern: str) -> list[str]:
    pending = [pattern]
    expanded: list[str] = []
    while pending:
        text = pending.pop()
        if match := next((match for match in _INNERMOST_BRACES.finditer(text) if match[0][0] == "{"), None):
            alternatives = _ALTERNATIVE.findall(match["alternatives"] + ",")
            pending += [text[: match.start()] + item + text[match.end() :] for item in alternatives]
        else:
            expanded.append(text)
        if len(pending) + len(expanded) > _MAX_GLOB_ALTERNATIVES:
            raise InputError(f"The glob {pattern} has more than {_MAX_GLOB_ALTERNATIVES:,} alternatives.")
    return expanded


def _match_segments(root: str, pattern: str) -> list[str]:
    """Lists a directory only for a segment that has a wildcard."""
    uris = [root]
    are_listed = False
    for segment in filter(None, pattern.split("/")):
        are_listed = bool(re.search(r"[*?\[]", _ESCAPE.sub("", segment)))
        if are_listed:
            name_pattern = re.sub(r"\\(.)|\[\^", _translate_for_fnmatch, segment)
            uris = [
                f"{uri}/{name}"
                for uri in uris
                for name in _list_names(uri)
                if fnmatch.fnmatchcase(name, name_pattern)
            ]
        else:
            name = _ESCAPE.sub(r"\1", segment)
            uris = [f"{uri}/{name}" for uri in uris]
    return uris if are_listed else list(filter(location_exists, uris))


def _translate_for_fnmatch(match: re.Match[str]) -> str:
    """fnmatch escapes a character with brackets, and negates a class with `!`."""
    if match[1] is None:
        return "[!"
    return f"[{match[1]}]" if match[1] in "*?[" else match[1]


def _list_names(uri: str) -> list[str]:
    file_system, path = resolve_location(uri)
    entries = file_system.get_file_info(pyarrow.fs.FileSelector(path, allow_not_found=True))
    return [entry.base_name for entry in entries]
