"""Finds pairs of near-duplicate images, such as resized or recompressed copies.

spark-submit examples/near_duplicate_images.py facebook/dinov2-small photos pairs
"""

import argparse
from collections.abc import Sequence

from pyspark.ml.feature import BucketedRandomProjectionLSH
from pyspark.ml.functions import array_to_vector
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

import bigquant_spark as bq


def find_pairs(embeddings: DataFrame, min_cosine: float) -> DataFrame:
    """An approximate join: it compares only the rows that share a locality-sensitive hash."""
    vectors = embeddings.select("path", array_to_vector("prediction").alias("vector"))
    # For unit vectors, the squared distance is 2 - 2 * cosine.
    max_distance = (2 - 2 * min_cosine) ** 0.5
    hashing = BucketedRandomProjectionLSH(
        inputCol="vector", outputCol="hashes", bucketLength=0.02, numHashTables=8
    )
    pairs = hashing.fit(vectors).approxSimilarityJoin(vectors, vectors, max_distance, "distance")
    return pairs.select(
        F.col("datasetA.path").alias("first"),
        F.col("datasetB.path").alias("second"),
        (1 - F.col("distance") ** 2 / 2).alias("cosine"),
    ).where(F.col("first") < F.col("second"))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="the Hugging Face id or directory of an image classifier or embedder")
    parser.add_argument("input", help="a directory of images")
    parser.add_argument("output", help="the directory of the pairs, in Parquet")
    parser.add_argument("--min-cosine", type=float, default=0.95)
    options = parser.parse_args(arguments)

    model = bq.quantize(options.model, postprocessor=bq.Embedding(normalize=True), input_type="path")
    spark = SparkSession.builder.getOrCreate()
    paths = spark.read.format("binaryFile").load(options.input).select("path")
    scored = bq.score(paths, model, "path").cache()
    for row in scored.where("prediction_error IS NOT NULL").take(10):
        print(f"Skipped {row.path}: {row.prediction_error}")
    find_pairs(scored.where("prediction_error IS NULL"), options.min_cosine).write.parquet(options.output)
    scored.unpersist()


if __name__ == "__main__":
    main()
