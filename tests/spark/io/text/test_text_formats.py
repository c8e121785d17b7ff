"""CSV and JSON Lines from various writers, through Spark: no row is lost, and no value is misread."""

import bz2
import csv
import gzip
import json
import random

import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from support.random_tables import create_random_table
from support.small_models import build_identity_model

from bigquant_spark.cli import main
from bigquant_spark.errors import InputError
from bigquant_spark.model import FloatModel
from bigquant_spark.ops import GraphBuilder
from bigquant_spark.preprocessing import parse_cause
from bigquant_spark.preprocessing.categorical import Categories
from bigquant_spark.spark.io.source import InputSource
from bigquant_spark.spark.io.text import files, parsed_rows
from bigquant_spark.spark.io.text.options import TextOptions
from bigquant_spark.spark.request import ScoringRequest

pytestmark = pytest.mark.classic

IDENTITY_MODEL = build_identity_model("float32", (2,))


@pytest.fixture
def create_source(spark, tmp_path):
    def write_and_resolve(name, text, model=IDENTITY_MODEL):
        (tmp_path / name).write_bytes(text.encode())
        return InputSource.from_name(spark, str(tmp_path / name), model)

    return write_and_resolve


def score_by_id(source, columns, model=IDENTITY_MODEL):
    """The prediction, or else the cause of the error, for each value of `id`."""
    rows = source.plan_scoring(ScoringRequest(model, columns)).score_rows(None).collect()
    results = {row["id"]: row["prediction"] or parse_cause(row["prediction_error"]) for row in rows}
    assert len(results) == len(rows)
    return results


def test_csv_accepts_mixed_line_endings(create_source):
    first = "\r"
    other = "\r\n"
    text = f'a.b,`c`,id{first}1,2,007{first}3,4,x{other}5,6,"y,""\nz"{other}{other}7,8,t {first}  {first}'
    table = create_source("in.csv", text)
    assert score_by_id(table, ["a.b", "`c`"]) == {"007": [1, 2], "x": [3, 4], 'y,"\nz': [5, 6], "t ": [7, 8]}
    assert sorted(table.sample_rows(IDENTITY_MODEL, ["a.b", "`c`"], 9).column(0).to_pylist()) == [1, 3, 5, 7]


def test_csv_unclosed_quote_invalidates_only_its_line(create_source):
    valid_lines = "".join(f"{n},note,{n},0\n" for n in range(10, 400))
    text = f'id,note,a,b\n1,"open,1,2\n{valid_lines}2,"x,y",3,4\n3,"two\nlines",5\n4,"open,7,8\n5,disk,9,0'
    expected = {"1": "malformed line", "2": [3, 4], "3": "malformed line", "4": "malformed line", "5": [9, 0]}
    assert score_by_id(create_source("in.csv", text), ["a", "b"]) == expected | {
        str(n): [n, 0] for n in range(10, 400)
    }


def test_csv_partition_value_stays_string(spark, tmp_path):
    for name, line_end in ("007", "\n"), ("8", "\r\n"):
        (tmp_path / f"id={name}").mkdir()
        (tmp_path / f"id={name}" / "in.csv").write_bytes(f"a,b{line_end}{name},2\r\n".encode())
    assert score_by_id(InputSource.from_name(spark, str(tmp_path), IDENTITY_MODEL), ["a", "b"]) == {
        "007": [7, 2],
        "8": [8, 2],
    }


def test_csv_rejects_numbers_with_units_or_symbols(create_source):
    invalid_cells = ["7d", "72F", '"1,200"', "(2)", "2-", "n/a", "5%"]
    text = "id,a,b\nplain, 1.5e1 ,TRUE\n" + "".join(f"{n},{cell},0\n" for n, cell in enumerate(invalid_cells))
    expected = {"plain": [15, 1]} | {str(n): "not a number" for n in range(len(invalid_cells))}
    assert score_by_id(create_source("in.csv", text), ["a", "b"]) == expected


def test_csv_parses_numbers_and_keeps_categories_as_strings(create_source):
    builder = GraphBuilder()
    code = builder.add_node("cast", builder.add_input("code", "int32", (1,)), dtype="float32")
    both = builder.add_node("concat", code, builder.add_input("age", "float32", (1,)), axis=-1)
    model = FloatModel(builder.build_graph({"y": both}), Categories(("code",), ("007", "7")))
    table = create_source(
        "in.csv", "id, CODE, Age\na, 007, 30\nb, 7 , 41.5\nc, 7, old\nTotal, 7, 71.5", model
    )
    expected = {"a": [0, 30], "b": [1, 41.5], "c": "not a number", "Total": "malformed line"}
    assert score_by_id(table, ["code", "age"], model) == expected


@pytest.mark.parametrize("name", ["in.csv", "in.jsonl"])
def test_category_matches_unambiguous_alternative_spelling(create_source, name):
    builder = GraphBuilder()
    code = builder.add_node("cast", builder.add_input("code", "int32", (1,)), dtype="float32")
    model = FloatModel(
        builder.build_graph({"y": code}), Categories(("code",), ("tea", " rum", "café", "Ale", "ALE"))
    )
    spellings = ["tea", " rum", "tea ", "rum", "Tea", "tea.", "cafe\u0301", "ALE", "ale"]
    frame = pd.DataFrame({"code": spellings, "id": list("abcdefghi")})
    is_csv = name == "in.csv"
    text = frame.to_csv(index=False) if is_csv else frame.to_json(orient="records", lines=True)
    unknown = model.predict(pa.table({"code": ["gin"]})).tolist()[0]
    expected = [[0], [1], [0], [1], [0], [0], [2], [4], unknown]
    assert score_by_id(create_source(name, text, model), ["code"], model) == dict(
        zip("abcdefghi", expected, strict=True)
    )


def test_json_64_bit_integers_mixed_with_floats_are_not_rounded(create_source):
    text = '\ufeff{"id": 9223372036854775807, "x": [1, 2], "note": "\\"} {"}\n{"id": 2.0, "x": [3, 4]}'
    assert score_by_id(create_source("in.jsonl", text), ["x"]) == {
        "9223372036854775807": [1, 2],
        "2.0": [3, 4],
    }


def test_json_string_in_nested_array_invalidates_only_its_row(create_source):
    model = build_identity_model("float32", (1, 2))
    text = '{"id": 1, "x": [[1, 2]]}\n{"id": 2, "x": [[3, "n/a"]]}'
    assert score_by_id(create_source("in.jsonl", text), ["x"], model) == {1: [[1, 2]], 2: "null element"}


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("in.csv", "x,id,x\n1,2,3\n", "2 columns are named 'x'.*'x0' or 'x2'"),
        ("in.csv", "i\0d\0,\0x\0", "not UTF-8.*--encoding"),
        ("in.jsonl", "", "no JSON object"),
        ("in.csv", "", "is empty"),
    ],
)
def test_unreadable_or_ambiguous_file_is_rejected(create_source, name, text, cause):
    with pytest.raises(InputError, match=cause):
        score_by_id(create_source(name, text), ["x"])


def run_job(directory, input_path, *options):
    """The output's rows in the order of `id`, and the summary."""
    IDENTITY_MODEL.save(directory / "model.bq")
    paths = f"--model={directory}/model.bq", f"--input={input_path}", f"--output={directory}/output"
    assert main(["score", *paths, *options]) == 0
    rows = sorted(pq.read_table(directory / "output").to_pylist(), key=lambda row: int(row["id"]))
    return rows, json.loads((directory / "output" / "_summary.json").read_text())


def write_with_csv_module(table, path, separator):
    with gzip.open(f"{path}.gz", "wt", newline="") as file:
        writer = csv.writer(file, delimiter=separator, quoting=csv.QUOTE_ALL)
        writer.writerows([table, *zip(*table.values(), strict=True)])


def write_with_pandas(table, path, separator):
    pd.DataFrame(table).to_csv(f"{path}.bz2", sep=separator, decimal="," if separator == ";" else ".")


def write_with_pyarrow(table, path, separator):
    pyarrow.csv.write_csv(pa.table(table), path, pyarrow.csv.WriteOptions(delimiter=separator))


@pytest.mark.parametrize("prefix", ["", "viewfs://hidden"], ids=["pyarrow", "hadoop"])
def test_job_round_trips_random_tables_from_each_writer(spark, tmp_path, prefix):
    def write_with_spark(table, path, separator):
        rows = spark.createDataFrame(pa.table(table)).coalesce(1)
        rows.write.csv(
            str(path),
            sep=separator,
            header=True,
            ignoreLeadingWhiteSpace=False,
            ignoreTrailingWhiteSpace=False,
        )

    generator = random.Random(len(prefix))
    expected = []
    (tmp_path / "input").mkdir()
    cases = [
        (write, s)
        for write in (write_with_csv_module, write_with_pandas, write_with_pyarrow)
        for s in ",;\t|"
    ]
    for index, (write, separator) in enumerate([*cases, (write_with_spark, "\t" if prefix else ",")]):
        table = create_random_table(generator, 60, len(expected))
        expected += [(str(n), text, [a, b]) for n, a, text, b in zip(*table.values(), strict=True)]
        shuffled = {name: table[name] for name in generator.sample(list(table), len(table))}
        write(shuffled, tmp_path / "input" / f"{index} [x].csv", separator)
    rows, summary = run_job(tmp_path, f"{prefix}{tmp_path}/input", "--column=a,b")
    assert [(row["id"], row["text"], row["prediction"]) for row in rows] == expected
    assert (summary["reader"] == "workers") == (not prefix)


def test_summary_counts_skipped_lines(spark, tmp_path, capsys):
    (tmp_path / "input").mkdir()
    frame = pd.DataFrame({"id": ["1", None, "2"], "a": [1, None, 3], "b": [2, None, 4]})
    frame.to_csv(tmp_path / "input" / "1.csv", index=False)
    # Enough rows for the preflight sample, which parses the first file too.
    (tmp_path / "input" / "2.csv").write_text('Title\nid,a,b\n\n"3\n\n",5,6\n' + "4,7,8\n" * 2100 + " \n")
    rows, summary = run_job(tmp_path, tmp_path / "input", "--column=a,b")
    assert (len(rows), summary["errors"], summary["skipped_lines"]) == (2103, 0, 4)
    assert "Skipped lines: 4" in capsys.readouterr().out


def test_job_writes_floats_without_dictionary_encoding(spark, tmp_path):
    (tmp_path / "in.csv").write_text("id,a,b\n" + "1,2,3\n" * 100)
    run_job(tmp_path, tmp_path / "in.csv", "--column=a,b", "--output-column=Score")
    row_group = pq.read_metadata(next((tmp_path / "output").glob("part-*"))).row_group(0)
    assert [row_group.column(index).has_dictionary_page for index in range(2)] == [True, False]


def test_job_reads_text_options_from_config_file(spark, tmp_path):
    text = 'x\tid\nid\ta\tb\tnote\n1\t1.234\t2\t"é"\n'
    (tmp_path / "in.csv.bz2").write_bytes(bz2.compress(text.encode("utf-16-be")))
    settings = (
        'encoding = "utf-16-be"',
        "separator = '\\t'",
        'quoting = "none"',
        'decimal = ","',
        "header_line = 2",
    )
    (tmp_path / "job.toml").write_text("\n".join(settings))
    rows, _ = run_job(
        tmp_path, tmp_path / "in.csv.bz2", "--column=a,b", f"--config={tmp_path}/job.toml", "--udf=pandas"
    )
    assert rows == [{"id": "1", "note": '"é"', "prediction": [1234, 2], "prediction_error": None}]


def test_undecodable_row_error_names_encoding_option(spark, tmp_path, monkeypatch):
    monkeypatch.setattr(parsed_rows, "_MIN_MACS_TO_REPARTITION", 0)
    (tmp_path / "in.csv").write_bytes('id,x\né,"[1, 2]"\n7,"[3, 4.5]"\n8,[a]\n'.encode("cp1252"))
    df = (
        InputSource.from_name(spark, str(tmp_path), IDENTITY_MODEL)
        .plan_scoring(ScoringRequest(IDENTITY_MODEL, ["x"]))
        .score_rows(None)
    )
    assert df.rdd.getNumPartitions() > 1
    assert sorted(map(tuple, df.collect())) == [
        ("7", [3, 4.5], None),
        ("8", None, "not a number: column 'x' has '[a]'"),
        ("\ufffd", None, "malformed line: not UTF-8; pass the file's encoding with --encoding"),
    ]
    with pytest.raises(InputError, match="--encoding 'base64'"):
        TextOptions(encoding="base64")


def test_csv_error_names_file_without_input_column(spark, tmp_path):
    (tmp_path / "1.tsv").write_text("id\ta\tb\n1\t2\t3\n")
    (tmp_path / "2.tsv").write_text("id\ta\n1\t2\n")
    with pytest.raises(InputError, match=r"2\.tsv has no column 'b'"):
        score_by_id(InputSource.from_name(spark, str(tmp_path), IDENTITY_MODEL), ["a", "b"])


def test_json_splits_objects_on_one_line_and_merges_keys_by_case(create_source):
    text = (
        '{"id": 1, "ID": "a", "x": [1, 2], "n": {"k": 1, "K": 2}},{"id": 2, "X": [3, 4]}{"id": 3, "x": [5, 6]}\n'
        "// a comment\n"
    )
    plan = create_source("_in.jsonl", text).plan_scoring(
        ScoringRequest(IDENTITY_MODEL, ["x"], ["id", "ID", "n"])
    )
    rows = [row.asDict(recursive=True) for row in plan.score_rows(None).collect()]
    assert [list(row.values())[:4] for row in rows] == [
        [1, "a", {"K0": 2, "k": 1}, [1, 2]],
        [2, None, None, [3, 4]],
        [3, None, None, [5, 6]],
        [None] * 4,
    ]
    assert parse_cause(rows[3]["prediction_error"]) == "malformed line"
    assert plan.row_count == 4


def test_json_file_is_split_at_line_boundaries(create_source, monkeypatch):
    monkeypatch.setattr(files, "_MIN_SPLIT_BYTES", 1)
    monkeypatch.setattr(files, "_TASK_BYTES", 200)
    text = "".join(json.dumps({"id": n, "x": [n, 1], "note": "é" * (n % 40)}) + "\n" for n in range(8))
    df = create_source("in.jsonl", text).plan_scoring(ScoringRequest(IDENTITY_MODEL, ["x"])).score_rows(None)
    assert df.rdd.getNumPartitions() == 2
    assert [(row.id, row.prediction) for row in df.collect()] == [(n, [n, 1]) for n in range(8)]


def test_json_partition_directories_become_typed_columns(spark, tmp_path):
    for row_id, directory in enumerate(["day=7/code=007/id=9", "day=8/code=8/id=9"]):
        (tmp_path / directory).mkdir(parents=True)
        (tmp_path / directory / "in.jsonl").write_text(json.dumps({"id": row_id, "x": [1, 2]}))
    source = InputSource.from_name(spark, str(tmp_path), IDENTITY_MODEL)
    df = source.plan_scoring(ScoringRequest(IDENTITY_MODEL, ["x"])).score_rows(None)
    assert df.columns == ["id", "day", "code", "prediction", "prediction_error"]
    assert sorted(map(tuple, df.collect())) == [(0, 7, "007", [1, 2], None), (1, 8, "8", [1, 2], None)]
