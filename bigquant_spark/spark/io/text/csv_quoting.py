"""The quoting styles of delimited files, and the heuristics that infer them."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from bigquant_spark.spark.io.text.csv_header import NUMBER
from bigquant_spark.spark.io.text.options import Quoting

# A line that needs its quotes to have the right width is this much stronger evidence than an enclosed value.
_QUOTED_SEPARATOR_WEIGHT = 10
_SPARK_FILE_NAME = re.compile(r"/part-\d{5}-[-\w]+[-.]c\d{3}\.[^/]*$")


def convert_backslash_escapes(line: str, delimiter: str, is_continuation: bool) -> str:
    """`line` with doubled quotes. Unlike the csv module's escapechar, Spark's applies only inside quotes."""
    if "\\" not in line:
        return line

    def convert_value(value: re.Match[str]) -> str:
        return re.sub(r'\\(["\\])', lambda escape: '""' if escape[1] == '"' else "\\", value[0])

    quoted_value = rf'(?s)(?<![^{re.escape(delimiter)}]) *"(?:[^"\\]|\\.)*+'
    opening_quote = '"' if is_continuation else ""  # a continuation line starts inside a quoted value
    return re.sub(quoted_value, convert_value, opening_quote + line).removeprefix(opening_quote)


def list_styles(text: str, delimiter: str) -> list[Quoting]:
    """The styles in which `text` may have been written, if it is quoted at all."""
    styles: list[Quoting] = ["double"]
    if "\\" in text:
        if '"' in text and re.search(r'\\["\\]', text):
            styles.append("backslash")
        if "\\" not in re.sub(rf'\\["\\\r\n{re.escape(delimiter)}]', "", text):
            styles.append("escape")
    return styles


def select_style(
    rows: Mapping[Quoting, list[list[str]]], assumed: Quoting | None, path: str, text: str, delimiter: str
) -> Quoting:
    """Chooses among styles that are equally valid for `text`, given the `rows` that each of them yields."""
    if assumed and assumed in rows:
        return assumed
    escape_counts = {style: sum(value.count('\\"') for row in rows[style] for value in row) for style in rows}
    other_counts = [count for style, count in escape_counts.items() if style != "escape"]
    if "escape" in rows and all(escape_counts["escape"] < count for count in other_counts):
        return "escape"  # it leaves the fewest escapes unresolved
    # With its default escape character, Spark never doubles a quote.
    doubled_quote = rf'[^\\\r\n{re.escape(delimiter)}]""'
    if "backslash" in rows and _SPARK_FILE_NAME.search(path) and not re.search(doubled_quote, text):
        return "backslash"
    return next(iter(rows))


def is_unquoted(lines: Sequence[str], delimiter: str, width: int) -> bool:
    """Whether the quotes in `lines` are part of the text, as in a file written by joining values."""
    counts: Counter[str] = Counter()
    for line in lines:
        if '"' in line:
            fields = line.rstrip("\r\n").split(delimiter)
            if len(fields) == width:
                counts.update(_classify_quotes(field) for field in fields if '"' in field)
            else:
                counts["enclosed"] += _QUOTED_SEPARATOR_WEIGHT
    # An opening and a closing quote on different lines may enclose one value, so they are no evidence.
    unpaired = counts["closing"] - counts["opening"]
    if delimiter == "\t":  # tab-separated files are often unquoted, and other delimited files seldom
        return counts["literal"] + abs(unpaired) >= max(1, counts["enclosed"])
    return counts["literal"] + max(0, unpaired) > 4 * counts["enclosed"]


def _classify_quotes(field: str) -> str:
    field = field.strip(" ")
    if re.fullmatch(r'(?:[^"\\]|\\.)*+', field):
        return "escaped"
    if re.fullmatch(r'"(?:[^"]|"")*+"|"(?:[^"\\]|\\.)*+"', field):
        return "enclosed"
    if re.fullmatch(r'"(?:[^"]|"")*+|"(?:[^"\\]|\\.)*+', field):
        return "opening"
    if re.fullmatch(r'(?:[^"]|"")*+"|(?:[^"\\]|\\.)*+"', field):
        return "closing"
    return "escaped" if re.fullmatch(r'(?:[^"]|"")*+', field) else "literal"


def needs_quotes(line: str, delimiter: str) -> bool:
    """Whether `line` is one quoted value that holds a delimiter or an escaped quote."""
    value = line.rstrip("\r\n")
    return _classify_quotes(value) == "enclosed" and (delimiter in value or '"' in value[1:-1])


def resembles_record(line: str, delimiter: str, reference: Sequence[str]) -> bool:
    """Whether `line` has as many values as the record `reference`, and numbers where that has numbers."""
    fields = line.rstrip("\r\n").split(delimiter)
    if len(fields) != len(reference):
        return False
    pairs = list(zip(fields, reference, strict=True))
    number_matches = [
        bool(NUMBER.fullmatch(field.strip('"')))
        for field, other in pairs
        if field and NUMBER.fullmatch(other)
    ]
    if number_matches:
        return 2 * number_matches.count(True) >= len(number_matches)
    # In prose, a space or a line break follows each comma.
    is_prose = all(field[:1] in ("", " ") and not other.startswith(" ") for field, other in pairs[1:])
    return len(fields) == 1 or not is_prose
