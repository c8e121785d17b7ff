"""Maps CSV headings and JSON keys to unique Spark column names, and resolves the user's spelling of them."""

import dataclasses
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence

from pyspark.sql import DataFrame

from bigquant_spark.errors import InputError
from bigquant_spark.preprocessing.column_names import normalize_name
from bigquant_spark.spark.column_selection import SelectedColumn, select_columns


def normalize_heading(heading: str) -> str:
    """Also unifies the Unicode forms of a character, which differ between the programs that write text files."""
    return normalize_name(unicodedata.normalize("NFKC", heading))


def make_unique_names(headings: Sequence[str]) -> list[str]:
    """Spark's names for blank and duplicate headings: `_c` or the heading, followed by the index.

    Spark ignores case, so of headings that differ only in case, only the one in lower case keeps its name.
    """
    counts = Counter(headings)
    case_insensitive_counts = Counter(map(str.lower, headings))
    used_names = set(case_insensitive_counts)
    names = []
    for index, name in enumerate(headings):
        is_duplicate = case_insensitive_counts[name.lower()] > 1 and (
            name != name.lower() or counts[name] > 1
        )
        if not name or is_duplicate:
            name = f"{name or '_c'}{index}"
            while name.lower() in used_names:
                name += "_"
            used_names.add(name.lower())
        names.append(name)
    return names


@dataclasses.dataclass(frozen=True)
class NamedColumns:
    """The columns of `df`, and the heading or key that each has in the input."""

    df: DataFrame
    headings: Sequence[str]

    def select_columns(self, requested_names: Sequence[str]) -> list[SelectedColumn]:
        """A name matches a heading exactly, or else regardless of case and surrounding spaces."""
        columns_by_key = defaultdict(list)
        for heading, column_name in zip(self.headings, self.df.columns, strict=False):
            columns_by_key[normalize_heading(heading)].append((heading, column_name))
        column_names = []
        for name in requested_names:
            candidates = columns_by_key[normalize_heading(name)]
            matches = [column_name for heading, column_name in candidates if heading == name]
            matches = matches or [column_name for _, column_name in candidates]
            if len(matches) > 1:
                raise InputError(
                    f"{len(matches)} columns are named {name!r}. Select one of them as "
                    f"{' or '.join(map(repr, matches))}."
                )
            column_names.append(matches[0] if matches else name)
        return select_columns(self.df, column_names)
