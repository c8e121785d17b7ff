import pyarrow as pa
import pyarrow.parquet as pq
from support.small_models import build_image_model, make_image_rows

import bigquant_spark as bq
from bigquant_spark.cli import main
from bigquant_spark.spark.session import is_connect


def test_paths_are_read_in_calibration_and_through_every_interface(spark, tmp_path):
    images = make_image_rows(4)
    paths = [tmp_path / f"{index}.png" for index in range(len(images))]
    for path, image in zip(paths, images, strict=True):
        path.write_bytes(image)
    input_path = str(tmp_path / "input.parquet")
    pq.write_table(pa.table({"id": range(5), "uri": [*map(str, paths), f"{tmp_path}/missing"]}), input_path)
    df = spark.read.parquet(input_path)

    float_model = build_image_model(int8=False)
    model = bq.quantize(float_model, calibration=df.where("id < 4"), columns="uri", input_type="path")
    predictions = model.with_options(input_type="image").predict(images).tolist()
    expected = [{"prediction": prediction, "prediction_error": None} for prediction in predictions]
    expected.append({"prediction": None, "prediction_error": "unreadable file: no such file"})

    tables = [
        bq.score(df, model, "uri").toArrow(),
        bq.BigQuantModel(model, inputCols=["uri"]).transform(df).toArrow(),
    ]
    if not is_connect(spark):  # the job needs a SparkContext
        model.save(tmp_path / "model.bq")
        arguments = [f"--model={tmp_path}/model.bq", f"--input={input_path}", f"--output={tmp_path}/output"]
        assert main(["score", *arguments, "--column", "uri"]) == 0
        tables.append(pq.read_table(tmp_path / "output"))
    for table in tables:
        assert table.sort_by("id").select(["prediction", "prediction_error"]).to_pylist() == expected
