"""A preprocessor and a postprocessor that exist only in this file, scored on workers that cannot import it."""

import functools
import importlib
import json
import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyspark import TaskContext
from pyspark.sql import functions as F

import bigquant_spark as bq
from bigquant_spark import cli
from bigquant_spark.graph import TOKENS
from bigquant_spark.ops import GraphBuilder

if TaskContext.get():  # the test session puts tests/ on the workers' path
    raise ImportError("A worker must not import this module.")

TEXTS = ["tea for Two", None, "café au lait", "", "a B c D"] * 4
WORD_SCORES = [0.0, 1.0]  # of a word that starts with a lowercase letter, and with a capital


@functools.cache
def compile_pattern(pattern):
    return re.compile(pattern)


def find_words(text, pattern):
    return list(compile_pattern(pattern).finditer(text))


@bq.register_processor("test.word_shapes")
@dataclass(frozen=True)
class WordShapes(bq.Preprocessor):
    """Gives each word the id 1 if it is capitalized, and otherwise 0. A row's metadata is its words' spans."""

    pattern: str = r"\w+"

    def check_columns(self, graph, fields):
        if [field.type for field in fields] not in ([pa.string()], [pa.large_string()]):
            raise bq.InputError(f"WordShapes takes one string column, not {fields}.")

    def preprocess_columns(self, graph, columns, threads):
        rows = []
        errors = {}
        for index, text in enumerate(columns[0].to_pylist()):
            if text is None:
                errors[index] = bq.ErrorCause.NULL.format_error()
            elif words := find_words(text, self.pattern):
                rows.append(words)
            else:
                errors[index] = "no words"
        ids = np.array([word[0].istitle() for words in rows for word in words], np.int32)
        batch = bq.Batch({"ids": ids}, np.cumsum([0, *map(len, rows)]))
        return bq.PreprocessedBatch(
            batch, errors, metadata=[[word.span() for word in words] for words in rows]
        )


@bq.register_processor("test.word_files")
@dataclass(frozen=True)
class WordFiles(WordShapes):
    """Reads each row from a file."""

    file_suffixes = (".words",)

    def check_columns(self, graph, fields):
        if [field.type for field in fields] not in ([pa.binary()], [pa.large_binary()]):
            raise bq.InputError(f"WordFiles takes one binary column, not {fields}.")

    def preprocess_columns(self, graph, columns, threads):
        return super().preprocess_columns(graph, [columns[0].cast(pa.string())], threads)


@bq.register_processor("test.spans")
@dataclass(frozen=True)
class Spans(bq.Postprocessor):
    """Gives the spans of the words whose score exceeds `threshold`."""

    threshold: float

    def get_prediction_type(self, signature):
        return pa.list_(pa.struct({"start": pa.int32(), "end": pa.int32()}))

    def build_predictions(self, signature, outputs):
        scores = np.split(outputs.arrays["scores"][:, 0], outputs.token_offsets[1:-1])
        rows = [
            [span for span, score in zip(spans, row_scores, strict=True) if score > self.threshold]
            for spans, row_scores in zip(outputs.metadata, scores, strict=True)
        ]
        return pa.array(rows, self.get_prediction_type(signature))


EXPECTED = [
    {"prediction": [{"start": 8, "end": 11}], "prediction_error": None},
    {"prediction": None, "prediction_error": "null input"},
    {"prediction": [], "prediction_error": None},
    {"prediction": None, "prediction_error": "no words"},
    {"prediction": [{"start": 2, "end": 3}, {"start": 6, "end": 7}], "prediction_error": None},
] * 4


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    builder = GraphBuilder()
    ids = builder.add_input("ids", "int32", (TOKENS,))
    scores = builder.add_node("embedding", ids, weights={"weight": np.float32(WORD_SCORES)[:, None]})
    float_model = bq.FloatModel(builder.build_graph({"scores": scores}, max_tokens=16))
    path = tmp_path_factory.mktemp("model") / "model.bq"
    bq.quantize(float_model.with_options(preprocessor=WordShapes(), postprocessor=Spans(0.5))).save(path)
    return bq.load(path)


@pytest.fixture
def df(spark):
    return spark.createDataFrame(list(enumerate(TEXTS)), "id int, text string")


def collect_results(df):
    return df.orderBy("id").select("prediction", "prediction_error").toArrow().to_pylist()


@pytest.fixture(scope="module", autouse=True)
def _check_workers_cannot_import_this_module(spark):
    def can_import(name):
        try:
            return importlib.import_module(name) is not None
        except ImportError:
            return False

    (row,) = spark.range(1).select(F.udf(can_import, "boolean")(F.lit(__name__))).collect()
    assert row[0] is False


def test_quantize_save_and_load_keep_the_processors(model):
    assert isinstance(model, bq.QuantizedModel)
    assert (model.preprocessor, model.postprocessor) == (WordShapes(), Spans(0.5))
    assert model.predict(TEXTS[:1]) == [EXPECTED[0]["prediction"]]


@pytest.mark.parametrize("udf", ["arrow", "pandas"])
def test_score_uses_the_processors(df, model, udf):
    assert collect_results(bq.score(df, model, "text", udf=udf)) == EXPECTED


def test_predict_udf_uses_the_processors(df, model):
    scored = df.select("id", bq.predict_udf(model)("text").alias("result"))
    assert collect_results(scored.select("id", "result.*")) == EXPECTED


def test_score_files_uses_the_processors(spark, model, tmp_path):
    pq.write_table(
        pa.table({"id": range(len(TEXTS)), "text": TEXTS}), tmp_path / "rows.parquet", row_group_size=7
    )
    assert collect_results(bq.score_files(spark, model, str(tmp_path), "text")) == EXPECTED


def test_ml_stage_uses_the_processors(df, model):
    assert collect_results(bq.BigQuantModel(model, inputCol="text").transform(df)) == EXPECTED


def test_workers_run_the_latest_definition_of_a_class(df, model):
    for value in 1, 2:

        @bq.register_processor("test.constant")
        @dataclass(frozen=True)
        class Constant(bq.Postprocessor):
            def get_prediction_type(self, signature):
                return pa.int64()

            def build_predictions(self, signature, outputs, value=value):
                return pa.array([value] * len(outputs.metadata))

        results = collect_results(bq.score(df, model.with_options(postprocessor=Constant()), "text"))
        assert {result["prediction"] for result in results} == {None, value}


@pytest.mark.classic
def test_job_reads_files_by_suffix_and_counts_a_custom_cause(model, tmp_path):
    model.with_options(preprocessor=WordFiles()).save(tmp_path / "model.bq")
    (tmp_path / "input").mkdir()
    for name, text in {"a.words": TEXTS[0], "b.words": "?!", "c.png": "skipped"}.items():
        (tmp_path / "input" / name).write_text(text)
    paths = {"model": tmp_path / "model.bq", "input": tmp_path / "input", "output": tmp_path / "output"}
    assert cli.main(["score", *(f"--{flag}={path}" for flag, path in paths.items())]) == 0
    actual = pq.read_table(paths["output"]).sort_by("path").drop_columns("path").to_pylist()
    assert actual == [EXPECTED[0], EXPECTED[3]]
    assert json.loads((paths["output"] / "_summary.json").read_text())["errors_by_cause"] == {"no words": 1}
