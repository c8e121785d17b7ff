"""Replaces the names of people in texts of any length with a placeholder.

spark-submit examples/redact_names.py dslim/bert-base-NER documents redacted
"""

import argparse
from collections.abc import Sequence

from pyspark.sql import Column, SparkSession
from pyspark.sql import functions as F

import bigquant_spark as bq


def replace_spans(text: Column, spans: Column, placeholder: str) -> Column:
    """Replaces the last span first, so that the offsets of the others stay valid."""

    def replace_span(result: Column, span: Column) -> Column:
        # Offsets count from 0, and Spark's overlay from 1.
        return F.overlay(result, F.lit(placeholder), span["start"] + 1, span["end"] - span["start"])

    return F.aggregate(F.reverse(spans), text, replace_span)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="the Hugging Face id or directory of a token classifier")
    parser.add_argument("input", help="Parquet with the columns id and text")
    parser.add_argument("output", help="the directory of the redacted texts")
    parser.add_argument("--label", default="PER", help="the label of the entities to replace")
    options = parser.parse_args(arguments)

    # "first" labels whole words, so no part of a name remains.
    model = bq.quantize(options.model, postprocessor=bq.Entities(aggregation="first"))
    spark = SparkSession.builder.getOrCreate()
    scored = bq.score(spark.read.parquet(options.input), model, "text")
    names = F.filter("prediction", lambda entity: entity["label"] == options.label)
    # An invalid row has a null prediction, so its text becomes null instead of passing through.
    redacted = replace_spans(F.col("text"), names, f"[{options.label}]")
    scored.select("id", redacted.alias("text"), "prediction_error").write.parquet(options.output)


if __name__ == "__main__":
    main()
