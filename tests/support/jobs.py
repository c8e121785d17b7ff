"""Runs `run_job` on the shared session, and interrupts it after some of its tasks."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyspark.sql import functions as F
from support import small_models

import bigquant_spark as bq
from bigquant_spark.spark.job import staging
from bigquant_spark.spark.tasks import collect_results

ROWS = small_models.make_tabular_rows(120)


def write_rows(path, ids, **columns):
    """A Parquet file of the rows of ROWS with the indices `ids`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    features = pa.array(list(ROWS[ids]), pa.list_(pa.float32()))
    pq.write_table(pa.table({"id": ids, "features": features, **columns}), path, row_group_size=7)
    return path


def run_interrupted_job(*arguments, **options):
    """Only the first task finishes. Then the driver gets Ctrl-C."""

    def run_first_task(df, function):
        collect_results(df.where(F.spark_partition_id() == 0), function)
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(staging, "collect_results", run_first_task)
        bq.run_job(*arguments, **options)


def read_with_spark(spark, directory):
    """The column types and the sorted rows."""
    df = spark.read.parquet(str(directory))
    return df.dtypes, sorted(df.collect(), key=repr)


def read_predictions(directory):
    return pq.read_table(directory).sort_by("id")["prediction"].to_pylist()


def read_manifest(directory):
    return json.loads((directory / "_manifest.json").read_text())
