"""The flags that describe the input rows, which several commands share."""

import argparse
from typing import TYPE_CHECKING, Any

from bigquant_spark.cli import argument_types
from bigquant_spark.errors import InputError
from bigquant_spark.storage import get_local_path, open_file

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

    from bigquant_spark.model import Model
    from bigquant_spark.spark.io.source import InputSource


def add_master_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--master", help="Spark's master (default: spark-submit's, or else local[*])")


def add_input_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--column",
        nargs="+",
        action=argument_types.AppendNames,
        metavar="NAME",
        help="the columns that the model reads, in order or as INPUT=NAME, which may repeat an INPUT "
        "(default: the columns that it was calibrated on, or else its input names, or `content` for images)",
    )
    parser.add_argument(
        "--format",
        choices=["parquet", "csv", "jsonl", "images", "table"],
        help="default: by the files' extensions; `table` reads a catalog table",
    )
    text = parser.add_argument_group(
        "text files", "All but --encoding are inferred from each file by default."
    )
    text.add_argument("--encoding", default="utf-8", help="such as cp1252 or utf-16 (default: utf-8)")
    text.add_argument(
        "--separator", type=argument_types.parse_separator, metavar="TEXT", help="of CSV values; \\t is a tab"
    )
    text.add_argument(
        "--quoting",
        choices=["double", "backslash", "escape", "none"],
        help='how a CSV value escapes a quote: "a""b", "a\\"b" as Spark writes it, a\\"b, or a"b',
    )
    text.add_argument("--decimal", choices=[".", ","], metavar="MARK", help="the decimal mark: . or ,")
    text.add_argument(
        "--header-line",
        type=argument_types.parse_positive_integer,
        metavar="NUMBER",
        help="the line of a CSV file's header",
    )
    add_master_argument(parser)


def get_input_columns(model: Model, options: argparse.Namespace) -> list[str] | dict[str, str | list[str]]:
    if options.column:
        pairs = [name.partition("=") for name in options.column]
        if all(separator and name in model.graph.inputs for name, separator, _ in pairs):
            groups = {name: [column for key, _, column in pairs if key == name] for name, _, _ in pairs}
            return {name: group[0] if len(group) == 1 else group for name, group in groups.items()}
        return options.column
    from bigquant_spark.spark.io.source import get_default_columns

    return get_default_columns(model)


def start_command_session(options: argparse.Namespace, writes_table: bool = False) -> SparkSession:
    from bigquant_spark.spark.session import start_session

    enable_catalog = writes_table or options.format == "table"
    return start_session(f"bigquant {options.command}", options.master, enable_catalog)


def open_source(name: str, model: Model, options: argparse.Namespace) -> InputSource:
    from bigquant_spark.spark.io.source import InputSource
    from bigquant_spark.spark.io.text.options import TextOptions

    text_options = TextOptions(
        options.encoding, options.separator, options.quoting, options.decimal, options.header_line
    )
    return InputSource.from_name(start_command_session(options), name, model, options.format, text_options)


def read_array(name: str | None, sample_size: int | None) -> Any:
    """The rows of a .npy file, or None for any other input."""
    if not name or not name.endswith(".npy"):
        return None
    import numpy as np

    try:
        if (path := get_local_path(name)) is not None:
            rows = np.atleast_1d(np.load(path, mmap_mode="r"))
        else:
            with open_file(name) as file:
                rows = np.atleast_1d(np.load(file))
    except (ValueError, EOFError) as error:
        raise InputError(f"{name} is not a NumPy array of numbers: {error}") from error
    return (
        rows if sample_size is None else rows[np.random.default_rng(0).permutation(len(rows))[:sample_size]]
    )


def read_sample(name: str, model: Model, options: argparse.Namespace, sample_size: int | None) -> Any:
    """Rows for `predict`: from a .npy file, or through Spark from anything that `score` reads."""
    if (rows := read_array(name, sample_size)) is not None:
        return rows
    columns = get_input_columns(model, options)
    return open_source(name, model, options).sample_rows(
        model, columns, sample_size or model.preprocessor.sample_size
    )
