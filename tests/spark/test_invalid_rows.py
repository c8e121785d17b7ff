"""Every 20th row is invalid, in each way that its input type allows. No interface may drop, move or alter a row."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import small_models

import bigquant_spark as bq
from bigquant_spark.cli import main

IMAGE = small_models.make_image_rows(1)[0]
SHORT_ROW = [0.5] * 5
INVALID_ROWS = {
    "table": [
        None,
        [],
        SHORT_ROW,
        SHORT_ROW * 2,
        *([*SHORT_ROW, x] for x in (None, float("nan"), float("inf"), 1e300)),
    ],
    "image": [None, b"", b"<html>", IMAGE[:60], b"P6 9 70000 255 "],
    "text": [None, b"caf\xe9"],
    "tokens": [None, [None], [1] * 5, [10], [-1], [2**40]],
}


class PartlyInvalidInput:
    """A Parquet file for a model of `kind`, and the expected prediction of each row."""

    def __init__(self, kind, directory):
        build_model, make_rows = small_models.KINDS[kind]
        invalid_rows = INVALID_ROWS[kind]
        row_count = 20 * len(invalid_rows)
        rows = make_rows(row_count)
        if kind == "table":
            rows = rows.tolist()
        columns = rows if kind == "tokens" else {"x": rows}
        self.model = build_model()
        self.path = str(directory / "in.parquet")
        self.names = list(columns)
        self.expected = (
            self.model.score_arrow(list(map(pa.array, columns.values()))).result.field(0).to_pylist()
        )
        assert None not in self.expected
        for position, invalid_row in enumerate(invalid_rows):
            index = position * (row_count - 1) // (len(invalid_rows) - 1)  # includes the first and last rows
            columns[self.names[0]][index] = invalid_row
            self.expected[index] = None
        pq.write_table(pa.table({"id": range(row_count), **columns}), self.path, row_group_size=17)

    def check_rows(self, rows):
        rows = sorted(rows, key=lambda row: row["id"])
        assert [row["id"] for row in rows] == list(range(len(self.expected)))
        assert [row["prediction"] for row in rows] == self.expected
        assert [bool(row["prediction_error"]) for row in rows] == [row is None for row in self.expected]

    def check_frame(self, df):
        self.check_rows(row.asDict(recursive=True) for row in df.collect())


@pytest.fixture(params=INVALID_ROWS)
def case(request, tmp_path):
    return PartlyInvalidInput(request.param, tmp_path)


def test_score_arrow_keeps_invalid_rows_and_predict_rejects_them(case):
    columns = pq.read_table(case.path, columns=case.names)
    result = case.model.score_arrow(columns.columns, threads=3).result
    case.check_rows(row | {"id": index} for index, row in enumerate(result.to_pylist()))
    with pytest.raises(bq.InputError, match="Row 0: null input"):
        case.model.predict(columns)


@pytest.mark.parametrize("udf", ["pandas", "arrow"])
def test_score_keeps_invalid_rows(spark, case, udf):
    case.check_frame(bq.score(spark.read.parquet(case.path), case.model, case.names, udf=udf))


def test_predict_udf_keeps_invalid_rows(spark, case):
    actual = spark.read.parquet(case.path).select("id", bq.predict_udf(case.model)(*case.names).alias("p"))
    case.check_frame(actual.select("id", "p.*"))


def test_score_files_keeps_invalid_rows(spark, case):
    case.check_frame(bq.score_files(spark, case.model, case.path, case.names, keep=["id"]))


def test_pipeline_stage_keeps_invalid_rows(spark, case):
    stage = bq.BigQuantModel(case.model, inputCols=case.names)
    case.check_frame(stage.transform(spark.read.parquet(case.path)))


@pytest.mark.classic
@pytest.mark.usefixtures("spark")
def test_job_keeps_invalid_rows(case, tmp_path):
    case.model.save(tmp_path / "model.bq")
    options = [
        f"--model={tmp_path}/model.bq",
        f"--input={case.path}",
        f"--output={tmp_path}/out",
        "--max-error-rate=0.05",
    ]
    assert main(["score", *options, "--column", *case.names]) == 0
    case.check_rows(pq.read_table(tmp_path / "out").to_pylist())
