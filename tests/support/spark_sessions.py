"""The Spark session that the tests share: local, or over a local Spark Connect server with --connect."""

import os
import socket
import sys
from pathlib import Path

import numpy as np


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start_session(use_connect, directory):
    from pyspark.sql import SparkSession

    os.environ |= {"SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": sys.executable}
    paths = os.environ.get("PYTHONPATH"), str(Path(__file__).parents[1])  # workers unpickle support.spy_model
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    settings = {
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.log.level": "OFF",
        "spark.sql.shuffle.partitions": "2",
        "spark.sql.warehouse.dir": str(directory / "warehouse"),
        "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC",  # faster start-up
        # A file system that only Hadoop can open, backed by the local one.
        "spark.hadoop.fs.viewfs.mounttable.hidden.linkFallback": "file:///",
    }
    builder = SparkSession.builder.config(map=settings)
    if use_connect:
        builder = builder.config("spark.connect.grpc.binding.address", "127.0.0.1")
        return builder.remote("local[2]").getOrCreate()
    return builder.master("local[2,2]").getOrCreate()


def collect_predictions(df, column="prediction"):
    """The column as one array, in the order of `id`."""
    rows = sorted(df.select("id", column).collect(), key=lambda row: row["id"])
    return np.array([row[column] for row in rows], np.float32)


def create_feature_frame(spark, rows, data_type="array<float>"):
    return spark.createDataFrame(list(enumerate(rows.tolist())), f"id long, features {data_type}")
