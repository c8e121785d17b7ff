"""Builds a retrieval index from long documents, and searches it.

    spark-submit examples/build_retrieval_index.py intfloat/e5-small-v2 documents index \\
        --passage-prefix 'passage: ' --query-prefix 'query: ' --query 'Who won the final?'
"""

import argparse
from collections.abc import Sequence

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

import bigquant_spark as bq


def build_index(documents: DataFrame, passages: bq.QuantizedModel) -> DataFrame:
    """Returns a row for each chunk of each document, and one with an error for each invalid document."""
    scored = bq.score(documents, passages, "text")
    chunks = scored.select("id", "text", "prediction_error", F.inline_outer("prediction"))
    # Offsets count from 0, and Spark's substr from 1.
    chunk_text = F.substr("text", F.col("start") + 1, F.col("end") - F.col("start"))
    embedding = F.col("prediction").alias("embedding")
    return chunks.select("id", "start", "end", chunk_text.alias("text"), embedding, "prediction_error")


def search_index(index: DataFrame, query_embedding: list[int], count: int) -> DataFrame:
    """Returns the `count` chunks with the largest dot product."""
    products = F.zip_with("embedding", F.lit(query_embedding), lambda x, y: x.cast("int") * y)
    score = F.aggregate(products, F.lit(0), lambda total, product: total + product)
    return index.withColumn("score", score).orderBy(F.desc("score")).limit(count)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "model", help="the Hugging Face id or directory of a model with normalized embeddings"
    )
    parser.add_argument("input", help="Parquet with the columns id and text")
    parser.add_argument("output", help="the directory of the index")
    parser.add_argument("--passage-prefix", default="")
    parser.add_argument("--query-prefix", default="")
    parser.add_argument("--query", help="print the three best chunks for this text")
    options = parser.parse_args(arguments)

    passages = bq.quantize(
        options.model,
        prefix=options.passage_prefix,
        chunking=bq.Chunking(overlap=32),
        postprocessor=bq.Embedding(dtype="int8"),
    )
    spark = SparkSession.builder.getOrCreate()
    build_index(spark.read.parquet(options.input), passages).write.parquet(options.output)
    if options.query:
        queries = passages.with_options(prefix=options.query_prefix, chunking=None)
        (query_embedding,) = queries.predict([options.query])
        for chunk in search_index(spark.read.parquet(options.output), query_embedding, 3).collect():
            print(f"{chunk.id} [{chunk.start}:{chunk.end}] {chunk.text!r:.100}")


if __name__ == "__main__":
    main()
