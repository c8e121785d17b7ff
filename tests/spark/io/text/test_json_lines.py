"""Record splitting and partition types of JSON Lines, without Spark."""

import io

import pytest

from bigquant_spark.preprocessing import parse_cause
from bigquant_spark.spark.io.text import json_records
from bigquant_spark.spark.io.text.json_lines import _infer_partition_type
from bigquant_spark.spark.io.text.json_records import read_records
from bigquant_spark.spark.io.text.options import TextOptions

MALFORMED = "malformed line"


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["7", "-1", None], "int"),
        (["7", "12345678901"], "bigint"),
        (["1.5"], "double"),
        (["2024-01-02"], "date"),
        (["2024-01-02 03:04:05"], "timestamp"),
        (["007"], "string"),
        (["1.10"], "string"),
        (["9" * 30], "string"),
    ],
)
def test_infer_partition_type_round_trips_every_value(values, expected):
    assert _infer_partition_type(values) == expected


def test_read_records_does_not_decode_single_object_lines(monkeypatch):
    monkeypatch.setattr(json_records, "_split_line", lambda line, path: [(None, line)])
    single = ['{"a": 1}\n', '{"a": {"b": [{"c": "}\\"{é"}]}} \r\n']
    joined = ['{"a": "}"}{"b": 1}', '{"a": 1}}']
    for others in [], joined:
        text = "".join(single) + "\n".join(others)
        (records,) = read_records(io.StringIO(text, newline=""), "/in.jsonl", TextOptions())
        assert (records["text"].drop_null().to_pylist(), records["error"].drop_null().to_pylist()) == (
            single,
            others,
        )


def test_read_records_yields_every_object_of_line():
    text = '{"a": 1},{"a": {"b": "} {"}} {"a": NaN},\n\n[{"a": 4}]\n{"a": 5} x\n{"a": 6}, "b": 7}\n'
    (records,) = read_records(io.StringIO(text), "/in.jsonl", TextOptions())
    assert [record["text"] or parse_cause(record["error"]) for record in records.to_pylist()] == [
        *('{"a": 1}', '{"a": {"b": "} {"}}', '{"a": NaN}', '{"a": 4}'),
        *('{"a": 5}', MALFORMED, '{"a": 6}', MALFORMED),
    ]
