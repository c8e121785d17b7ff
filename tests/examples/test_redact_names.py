import pyarrow as pa
import pyarrow.parquet as pq
from support.examples import run_example
from support.span_models import write_token_classifier
from support.task_models import LONG_TEXT

import bigquant_spark as bq


def test_every_name_is_replaced_and_an_invalid_row_is_null(spark, tmp_path):
    texts = [LONG_TEXT, "", None]
    pq.write_table(pa.table({"id": range(len(texts)), "text": texts}), tmp_path / "documents.parquet")
    directory = write_token_classifier(tmp_path / "model")
    run_example("redact_names", directory, tmp_path / "documents.parquet", tmp_path / "redacted")

    (entities,) = bq.quantize(directory, postprocessor=bq.Entities(aggregation="first")).predict([LONG_TEXT])
    names = [entity for entity in entities if entity["label"] == "PER"]
    assert names[-1]["start"] > len(LONG_TEXT) // 2
    expected = LONG_TEXT
    for name in reversed(names):
        expected = f"{expected[: name['start']]}[PER]{expected[name['end'] :]}"
    assert pq.read_table(tmp_path / "redacted").sort_by("id")["text"].to_pylist() == [expected, "", None]
