"""Reads numbers from text, with the decimal mark that their file uses."""

import contextlib
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from bigquant_spark.errors import InputError

_OTHER_MARK = {".": ",", ",": "."}
_EXPONENT = r"([eE][-+]?[0-9]+)?"
_SIGN = "[-+\N{MINUS SIGN}]?"
_NAMED_VALUES = {"true": 1.0, "false": 0.0} | {
    sign + word: float(sign + word) for sign in ("", "+", "-") for word in ("nan", "inf", "infinity")
}
# A mark with this many times the other's votes is the file's mark, and values with the other are invalid.
_DECISIVE_RATIO = 10


def _get_ungrouped_pattern(mark: str) -> str:
    return rf"[-+]?([0-9]+[{mark}]?[0-9]*|[{mark}][0-9]+){_EXPONENT}"


def _get_ambiguous_pattern(mark: str) -> str:
    """Such as 1.234, in which `mark` is either a decimal mark or a thousands separator."""
    return rf"{_SIGN}[1-9][0-9]{{0,2}}[{mark}][0-9]{{3}}"


def _get_grouped_pattern(mark: str, separators: str) -> str:
    return rf"{_SIGN}[1-9][0-9]{{0,2}}([{separators}][0-9]{{3}})+([{mark}][0-9]+)?"


def _match_cells(cells: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(cells, rf"^\s*({pattern})\s*$")


def _count_matches(cells: pa.Array, pattern: str) -> int:
    return _match_cells(cells, pattern).true_count


class NumberParser:
    """Parses the numbers of one file, block by block. Unless `decimal` is set, they vote on the mark."""

    def __init__(self, path: str, decimal: str | None, needs_evidence: bool = False) -> None:
        """With `needs_evidence`, a value such as 1.234 raises InputError unless another value shows the mark."""
        self._path = path
        self._decimal = decimal
        self._needs_evidence = needs_evidence
        self._votes: Counter[str] = Counter()
        self._has_grouping = False
        self._assumed_mark: str | None = None  # the mark with which ambiguous values were parsed

    def parse(self, cells: pa.Array, context: Sequence[pa.Array] = ()) -> pa.Array:
        """Null where a cell is not a number. `context` has all columns of the block, as further evidence."""
        if self._decimal != "," and self._votes["."] >= self._votes[","]:
            with contextlib.suppress(pa.ArrowInvalid):
                numbers = cells.cast(pa.float64())
                point_count = pc.match_substring(cells, ".").true_count
                if self._decimal or self._assumed_mark == "." or not point_count:
                    self._votes["."] += point_count
                    return numbers
        if self._decimal:
            return _parse_cells(cells, self._decimal, is_certain=True, has_grouping=True)
        self._count_votes(cells)
        ambiguous = cells.filter(_match_cells(cells, _get_ambiguous_pattern(".,")))
        if len(ambiguous) and not self._votes.total() and context:
            self._count_votes(pa.concat_arrays(context))
            if self._votes[","]:  # dates and versions in other columns look like numbers with a point
                self._votes["."] = 0
        mark = "," if self._votes[","] > self._votes["."] else "."
        is_certain = self._votes[mark] >= _DECISIVE_RATIO * self._votes[_OTHER_MARK[mark]]
        is_unknown = len(ambiguous) > 0 and self._needs_evidence and not self._votes.total()
        if is_unknown or (self._assumed_mark and (mark != self._assumed_mark or not is_certain)):
            evidence = (
                f"{ambiguous[0].as_py()!r} is a valid number with either" if is_unknown else "it uses both"
            )
            raise InputError(
                f"The decimal mark of {self._path} may be a point or a comma: {evidence}. "
                "Pass --decimal . or --decimal ,"
            )
        if is_certain and _count_matches(ambiguous, _get_ambiguous_pattern(mark)):
            self._assumed_mark = mark
        elif is_certain and mark == "." and self._votes[mark] >= 100 * _DECISIVE_RATIO:
            self._assumed_mark = mark  # enables the direct cast
        return _parse_cells(cells, mark, is_certain, self._has_grouping)

    def _count_votes(self, cells: pa.Array) -> None:
        for mark, other in _OTHER_MARK.items():
            marked = cells.filter(pc.match_substring(cells, mark))
            marked = marked.filter(pc.invert(_match_cells(marked, _get_ambiguous_pattern(mark))))
            self._votes[mark] += _count_matches(
                marked, rf"{_SIGN}([0-9]+[^0-9.,\x21-\x7e]?)*[{mark}][0-9]+{_EXPONENT}"
            )
            grouped_count = _count_matches(marked, _get_grouped_pattern(other, mark))
            self._votes[other] += grouped_count
            if grouped_count:
                self._has_grouping = True


def _parse_cells(cells: pa.Array, mark: str, is_certain: bool, has_grouping: bool) -> pa.Array:
    cells = pc.utf8_trim_whitespace(cells)
    is_regular = _match_cells(cells, _get_ungrouped_pattern(mark))
    if not is_certain:
        is_regular = pc.and_not(is_regular, _match_cells(cells, _get_ambiguous_pattern(mark)))
    numbers = pc.replace_substring(pc.if_else(is_regular, cells, None), ",", ".").cast(pa.float64())
    is_irregular = pc.invert(is_regular).fill_null(False)
    if not is_irregular.true_count:
        return numbers
    irregular = cells.filter(is_irregular).dictionary_encode()
    parsed = [
        _parse_irregular(text, mark, is_certain, has_grouping) for text in irregular.dictionary.to_pylist()
    ]
    return pc.replace_with_mask(numbers, is_irregular, pa.array(parsed, pa.float64()).take(irregular.indices))


def _parse_irregular(text: str, mark: str, is_certain: bool, has_grouping: bool) -> float | None:
    # NFKC would also turn a superscript into a digit.
    if any(unicodedata.category(character) == "No" for character in text):
        return None
    text = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-").lower()
    other = _OTHER_MARK[mark]
    if not is_certain and re.fullmatch(_get_ambiguous_pattern(".,"), text):
        return None
    if not has_grouping and re.fullmatch(_get_ambiguous_pattern(other), text):
        return None
    if re.fullmatch(_get_grouped_pattern(mark, f"{other} '"), text):
        text = re.sub(f"[{other} ']", "", text)
    if re.fullmatch(_get_ungrouped_pattern(mark), text):
        return float(text.replace(",", "."))
    return _NAMED_VALUES.get(text)
