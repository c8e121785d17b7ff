"""Header detection and record splitting of delimited text, without Spark."""

import csv
import io
import random

import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pytest
from support.random_tables import create_random_table

from bigquant_spark.errors import InputError
from bigquant_spark.preprocessing import parse_cause
from bigquant_spark.spark.io.text import csv_records
from bigquant_spark.spark.io.text.csv_header import find_header
from bigquant_spark.spark.io.text.options import TextOptions

HEADINGS = ["id", "text", "x"]
ROWS = [["1", "tea", "5"], ["2", "coffee", "6"]]
MALFORMED = "malformed line"


def read_csv(text, columns=("text",), path="/in.csv", **options):
    """The headings, and then each record's values or the cause of its error."""
    options = TextOptions(**options)
    header = find_header(io.StringIO(text, newline=""), path, columns, options)
    rows = [list(header.headings)]
    reader = csv_records.RecordReader(io.StringIO(text, newline=""), path, header, options)
    for columns, errors in reader.read_blocks():
        values = zip(*(column.fill_null("").to_pylist() for column in columns), strict=True)
        rows += [parse_cause(errors[n]) if n in errors else list(row) for n, row in enumerate(values)]
    return rows


@pytest.fixture(params=[40, 1 << 20], ids=["small blocks", "one block"])
def block_size(request, monkeypatch):
    monkeypatch.setattr(csv_records, "BLOCK_SIZE", request.param)


@pytest.mark.parametrize(
    "text",
    [
        "id;text;x\n1;tea;5\n2;coffee;6",
        "id\ttext\tx\r\n1\ttea\t5\r\n2\tcoffee\t6\r\n",
        "id|text|x\r1|tea|5\r2|coffee|6\r",
        "\ufeffsep=;\nid;text;x\n1;tea;5\n2;coffee;6\n",
        "Sales, by text\n\nid,text,x\n1,tea,5\n2,coffee,6\n",
        "Sales;;\nExported;2024;\n;;\nid;text;x\n1;tea;5\n2;coffee;6\n",
        "text\nid,text,x\n1,tea,5\n2,coffee,6\n",
        "Item,Item,Amount\nid,text,x\n1,tea,5\n2,coffee,6\n",
        '\n\nid, text, x\n1, "tea", 5\n\n  \n2, coffee, 6\n,,\n\n',
        "id,text,x\n1, tea, 5\n2, coffee, 6\n",
        " id ,text ,x \n1,tea,5\n2,coffee,6\n",
        'id,text,x,\n"1","tea","5"\n2,coffee,6\n',
    ],
)
def test_reader_infers_dialect(text, block_size):
    assert read_csv(text) == [HEADINGS, *ROWS]


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("id;text,x\n1;a,b\n", {"separator": ";"}, [["id", "text,x"], ["1", "a,b"]]),
        ('id||text\n1||a|b\n2||"c||d"\n', {"separator": "||"}, [["id", "text"], ["1", "a|b"], ["2", "c||d"]]),
        ("a,b\nid,text\n1,tea\n", {"header_line": 2}, [["id", "text"], ["1", "tea"]]),
        ('id,text\n1,a\\"b\\\\\n', {"quoting": "escape"}, [["id", "text"], ["1", 'a"b\\']]),
        ("id,text\n1,a,\n2,b,\n", {}, [["id", "text", ""], ["1", "a", ""], ["2", "b", ""]]),
        ('text\na;b\n""\ntext\nc,d\n', {}, [["text"], ["a;b"], [""], ["text"], MALFORMED]),
        ("id,text\n1,a\n\ufeffid,text\n2\n3,b,c\n", {}, [["id", "text"], ["1", "a"], *[MALFORMED] * 3]),
    ],
)
def test_reader_applies_options_and_flags_malformed_rows(text, options, expected):
    assert read_csv(text, **options) == expected


def test_find_header_rejects_data_row_that_matches_column_name():
    with pytest.raises(InputError, match="--header-line 3"):
        read_csv("id,kind\n1,image\n2,text\n3,image\n")


@pytest.mark.parametrize(
    ("path", "lines", "expected"),
    [
        ("/in.csv", [r'"15\" laptop"', r"C:\dir", r'"a\\b,\"c\""'], ['15" laptop', r"C:\dir", r'a\b,"c"']),
        ("/in.csv", ['"C:\\dir,\\"', r'"a\\b,""c"""'], ["C:\\dir,\\", r'a\\b,"c"']),
        ("/in.csv", [r'"a\\b,c"'], [r"a\\b,c"]),
        ("/in.csv", [r"15\" laptop", r"C:\\dir"], ['15" laptop', r"C:\dir"]),
        ("/in.csv", [r"a\,b"], ["a,b"]),
        ("/in.csv", [r"\\server"], [r"\\server"]),
        ("/part-00000-5f-c000.csv", [r'"a\\b,c"'], [r"a\b,c"]),
        ("/in.csv", ['"Big" TV', '27" monitor', '"a,b"'], ['"Big" TV', '27" monitor', "a,b"]),
        ("/in.csv", ['"Dear Ann,\nthanks, bye"', '"a\r\n\r\nb"'], ["Dear Ann,\nthanks, bye", "a\r\n\r\nb"]),
    ],
)
def test_reader_infers_quoting_style(path, lines, expected):
    text = "id,text\n" + "".join(f"{index},{line}\n" for index, line in enumerate(lines))
    assert [row[1] for row in read_csv(text, path=path)[1:]] == expected


@pytest.mark.parametrize("separator", ",;\t|")
def test_reader_parses_regular_lines_with_pyarrow(separator, monkeypatch):
    monkeypatch.delattr(csv_records.RecordReader, "_parse_irregular_block")
    text = 'id,text\r\n007,"a,""b"""\r\nNULL,""\n é,NA'.replace(",", separator)
    assert read_csv(text)[1:] == [["007", f'a{separator}"b"'], ["NULL", ""], [" é", "NA"]]


def test_reader_keeps_quotes_in_unquoted_tsv():
    texts = ['"We won," he said.', '"It is open', "plain", 'and closed."', '"A whole quote."', 'a 5" nail']
    rows = [[str(index), text, "1"] for index, text in enumerate(texts)]
    assert read_csv("\n".join(map("\t".join, [HEADINGS, *rows]))) == [HEADINGS, *rows]


@pytest.mark.parametrize("separator", [",", "\t"])
def test_reader_rejects_records_inside_quoted_value_as_ambiguous(separator):
    rows = [["1", "radio", "5"], ["2", '"Big TV', "6"], ["3", "lamp", "7"], ["4", 'monitor 27"', "8"]]
    text = "\n".join(map(separator.join, [HEADINGS, *rows]))
    with pytest.raises(InputError, match=r"/in\.csv .* line 3 .* line 5.* --quoting none"):
        read_csv(text)
    assert read_csv(text, quoting="none") == [HEADINGS, *rows]
    assert len(read_csv(text, quoting="double")) == 3


@pytest.mark.parametrize(
    "table",
    [
        {"label": ["a", "b"], "text": ["tea", "Hi John,\nThanks,\nBest,\nAnn"]},
        {"label": ["a", "b"], "text": ["tea", "red,green\nblue,pink\ngray,teal\nand others"]},
        {"label": ["a", "b"], "text": ["tea", "Hi John,\nThanks,\nBye, Ann"]},
        {"text": ["line one\nline two", "tea, hot"]},
        {"long,\nname": ["a", "b"], "text": ["tea", "rum"]},
    ],
)
def test_reader_accepts_line_breaks_in_prose(table):
    expected = [list(table), *map(list, zip(*table.values(), strict=True))]
    assert read_csv(pd.DataFrame(table).to_csv(index=False)) == expected


@pytest.mark.parametrize("rows", ["a,1\nb,2\n", 'a,"1"\nb,2\n', 'a,1\nb,27"\nc,3\n'])
def test_find_header_rejects_unclosed_quote(rows):
    with pytest.raises(InputError, match=r"header on line 1 of /in\.csv has a quote that is not closed"):
        read_csv(f'text,"size\n{rows}')


def test_quote_closed_in_another_column_invalidates_only_its_line(block_size):
    text = 'id,text,x\n0,"a,b",4\n1,"open,5\n2,lamp,6\n3,tv,27"\n'
    assert read_csv(text)[2:] == [MALFORMED, ["2", "lamp", "6"], ["3", "tv", '27"']]


def test_reader_rejects_change_of_assumed_quoting_style(monkeypatch):
    monkeypatch.setattr(csv_records, "BLOCK_SIZE", 1)
    with pytest.raises(InputError, match="--quoting backslash"):
        read_csv('id,text\n1,"a\\\\b,c"\n2,"5\\" nail"\n')


@pytest.mark.parametrize("seed", range(40))
def test_reader_round_trips_random_tables_from_each_writer(seed, block_size):
    generator = random.Random(seed)
    table = create_random_table(generator, generator.randint(1, 30))
    expected = [list(table), *([str(value) for value in row] for row in zip(*table.values(), strict=True))]
    separator = generator.choice(",;\t|")
    terminator = generator.choice(["\n", "\r\n"])
    csv_module_output, pyarrow_output = io.StringIO(), io.BytesIO()
    quoting = generator.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC])
    csv.writer(csv_module_output, delimiter=separator, lineterminator=terminator, quoting=quoting).writerows(
        expected
    )
    as_text = pa.table({name: list(map(str, values)) for name, values in table.items()})
    pyarrow.csv.write_csv(as_text, pyarrow_output, pyarrow.csv.WriteOptions(delimiter=separator))
    pandas_output = pd.DataFrame(table).to_csv(sep=separator, lineterminator=terminator, index=False)
    for text in csv_module_output.getvalue(), pyarrow_output.getvalue().decode(), pandas_output:
        assert read_csv(text, ["a", "b"]) == expected
