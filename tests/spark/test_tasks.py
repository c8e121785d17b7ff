"""Every task through every interface. `predict` is the reference, and has its own tests."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import small_models, task_models

import bigquant_spark as bq
from bigquant_spark.cli import main
from bigquant_spark.ops import GraphBuilder
from bigquant_spark.spark.broadcast.driver import broadcast_model
from bigquant_spark.spark.session import is_connect

TEXTS = [task_models.LONG_TEXT, "hello 🙂 world", None, ""]


def build_chunked_embedder():
    postprocessor = bq.Embedding(dimensions=8, dtype="int8")
    return task_models.import_embedder(chunking=bq.Chunking(overlap=4), postprocessor=postprocessor), {
        "text": TEXTS
    }


def build_list_embedder():
    model = task_models.import_embedder(postprocessor=bq.Embedding(dtype="binary"))
    return model, {"texts": [TEXTS, [], None, ["cat"]]}


def build_entity_recognizer():
    model = task_models.import_token_model(
        "BertForTokenClassification", "classifier", ("O", "B-PER", "I-PER")
    )
    return model, {"text": TEXTS}


def build_question_answerer():
    model = task_models.import_token_model("BertForQuestionAnswering", "qa_outputs", ("start", "end"))
    return model, {"question": ["the cat?"] * len(TEXTS), "context": TEXTS}


def build_zero_shot_classifier():
    model = task_models.import_classifier(("entailment", "contradiction"), candidate_labels=["cat", "mat"])
    return model, {"text": TEXTS}


def build_detector():
    """Its scores and boxes are linear in the pixels."""
    rng = np.random.default_rng(0)
    builder = GraphBuilder()
    pixels = builder.add_node("cast", builder.add_input("image", "uint8", (8, 8, 3)), dtype="float32")
    flat = builder.add_node("reshape", pixels, shape=(192,))
    weights = {"weight": rng.normal(size=(60, 192)) / 20_000, "bias": np.repeat([4, 4, 2, 2, 0.5, 0.5], 10)}
    head = builder.add_node("reshape", builder.add_node("linear", flat, weights=weights), shape=(6, 10))
    model = bq.FloatModel(builder.build_graph({"output": head}), bq.ImagePreprocessing((8, 8)))
    model = model.with_options(letterbox=True, postprocessor=bq.Detections(layout="yolov8"))
    return model, {"image": [*small_models.make_image_rows(2), b"not an image"]}


TASKS = [
    build_detector,
    build_chunked_embedder,
    build_list_embedder,
    build_entity_recognizer,
    build_question_answerer,
    build_zero_shot_classifier,
]


def read_results(table, prediction="prediction"):
    """Each row's prediction and error, in the order of `id`."""
    table = table.sort_by("id")
    return list(zip(table[prediction].to_pylist(), table[f"{prediction}_error"].to_pylist(), strict=True))


@pytest.mark.parametrize("build_task", TASKS)
def test_saved_task_gives_the_same_result_through_every_interface(spark, tmp_path, build_task):
    float_model, columns = build_task()
    names = list(columns)
    table = pa.table({"id": range(len(columns[names[0]])), **columns})
    input_path = str(tmp_path / "input.parquet")
    pq.write_table(table, input_path)
    original = bq.quantize(float_model)
    original.save(tmp_path / "model.bq")
    model = bq.load(tmp_path / "model.bq")
    result = original.score_arrow([table[name] for name in names]).result
    expected = [(row["prediction"], row["prediction_error"]) for row in result.to_pylist()]
    assert expected[0][0]
    assert model.predict(table.select(names).slice(0, 2)) == [prediction for prediction, _ in expected[:2]]

    df = bq.score(spark.read.parquet(input_path), model, names, output_column="score")
    df = bq.BigQuantModel(model, inputCols=names, outputCol="stage").transform(df)
    for udf_type in "pandas", "arrow":
        struct = bq.predict_udf(model, udf=udf_type, list_inputs="texts" in columns)(*names)
        df = df.withColumns({udf_type: struct.prediction, f"{udf_type}_error": struct.prediction_error})
    scored = df.toArrow()
    for interface in "score", "stage", "pandas", "arrow":
        assert read_results(scored, interface) == expected
    assert read_results(bq.score_files(spark, model, input_path, names).toArrow()) == expected

    if not is_connect(spark):  # the job needs a SparkContext
        paths = [f"--model={tmp_path}/model.bq", f"--input={input_path}", f"--output={tmp_path}/output"]
        assert main(["score", *paths, "--column", *names]) == 0
        assert read_results(pq.read_table(tmp_path / "output")) == expected


def test_truncated_rows_are_marked_through_every_interface(spark, tmp_path):
    model = task_models.import_embedder()
    input_path = str(tmp_path / "input.parquet")
    pq.write_table(pa.table({"text": TEXTS}), input_path)
    df = bq.score_files(spark, model, input_path, "text", output_column="a", truncated_column="files")
    df = bq.score(df, model, "text", output_column="b", truncated_column="score")
    df = bq.BigQuantModel(model, inputCol="text", truncatedCol="stage").transform(df)
    df = df.withColumn("udf", bq.predict_udf(model, mark_truncated=True)("text").truncated)
    for text, *marks in df.select("text", "files", "score", "stage", "udf").collect():
        assert marks == [text == task_models.LONG_TEXT] * 4
    with pytest.raises(bq.InputError, match="truncated_column is 'TEXT', but there is already a column"):
        bq.score(df, model, "text", output_column="c", truncated_column="TEXT")


def test_estimator_keeps_the_task_options_and_variants_share_one_broadcast(spark):
    model, _ = build_chunked_embedder()
    df = spark.createDataFrame(pa.table({"text": task_models.make_sentences(8)})).selectExpr(
        "text", "array(text) texts"
    )
    passages = bq.BigQuantEstimator(model, inputCol="texts").fit(df).model
    assert passages.preprocessor == model.preprocessor
    assert not passages.postprocessor.has_default_ranges

    queries = passages.with_options(prefix="query: ", chunking=None)
    passages_handle = broadcast_model(spark, passages)
    assert broadcast_model(spark, queries).base is passages_handle
    rows = bq.score(df, queries, "text").collect()
    assert [row.prediction for row in rows] == queries.predict([row.text for row in rows])


@pytest.mark.parametrize("list_inputs", [False, True])
def test_arrow_batches_shrink_as_predictions_outgrow_their_inputs(spark, list_inputs):
    key = "spark.sql.execution.arrow.maxBytesPerBatch"
    chunking = None if list_inputs else bq.Chunking(overlap=60)
    model = task_models.import_token_model("BertForTokenClassification", "classifier", "OABCDEFGH")
    initial_settings = set(spark.conf.getAll)
    try:
        bq.predict_udf(
            model.with_options(chunking=chunking, postprocessor=bq.RawOutputs()), list_inputs=list_inputs
        )
        assert int(spark.conf.get(key).rstrip("b")) < 1 << 20
    finally:
        for name in {key, *spark.conf.getAll} - (initial_settings - {key}):
            spark.conf.unset(name)
