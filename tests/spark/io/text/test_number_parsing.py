"""Parsing numbers with either decimal mark."""

import pyarrow as pa
import pyarrow.csv
import pytest

from bigquant_spark.errors import InputError
from bigquant_spark.spark.io.text.number_parsing import NumberParser


def parse_numbers(*blocks, decimal=None, needs_evidence=False):
    parser = NumberParser("/in.csv", decimal, needs_evidence)
    return [number for block in blocks for number in parser.parse(pa.array(block, pa.string())).to_pylist()]


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["1.234", " 2.5 ", "+1e3", "TRUE", None, ".5", "5."], [1.234, 2.5, 1000, 1, None, 0.5, 5]),
        (
            ["\N{MINUS SIGN}1.5", "\uff11\uff12", "2\N{SUPERSCRIPT TWO}", "1_0", "0x10"],
            [-1.5, 12, *[None] * 3],
        ),
        (["1,5", "1,234", "1.234", "-2,5e1", "7"], [1.5, 1.234, None, -25, 7]),
        (["1.234,5", "1.234", "1.234.567"], [1234.5, 1234, 1234567]),
        (["1\N{NO-BREAK SPACE}234,5", "1,234"], [1234.5, 1.234]),
        (["1,234.5", "1,200", "1.234"], [1234.5, 1200, 1.234]),
        (["1,200", "3"], [None, 3]),
        (["1,5", "2.5", "1.234"], [None, 2.5, None]),
    ],
)
def test_parser_infers_decimal_mark(texts, expected):
    assert parse_numbers(texts) == expected


def test_parser_uses_explicit_decimal_mark():
    assert parse_numbers(["1.234", "2.5"], decimal=",") == [1234, None]
    assert parse_numbers(["1.234", "1,234", "1,5"], decimal=".") == [1.234, 1234, None]


def test_parser_rejects_ambiguous_decimal_mark():
    with pytest.raises(InputError, match=r"'1\.234'.*--decimal"):
        parse_numbers(["1.234", "7"], needs_evidence=True)
    with pytest.raises(InputError, match="--decimal"):
        parse_numbers(["1.234"], ["1,5"])
