"""Quantize a model, and save it as a .bq file."""

import argparse
from pathlib import Path

from bigquant_spark.cli import argument_types, import_options, input_options
from bigquant_spark.errors import InputError
from bigquant_spark.quantization.config import DEFAULT_TOLERANCE
from bigquant_spark.storage import get_file_info, get_local_path, location_exists


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--output", "-o", required=True, metavar="FILE.bq", help="a path or a URI")
    add("--overwrite", action="store_true", help="replace an existing file")
    rows = "representative rows, in a .npy file or anything that `score` reads"
    add("--calibration", metavar="INPUT", help=f"{rows}; they make the model faster, and check its accuracy")
    add(
        "--sample-size",
        type=argument_types.parse_positive_integer,
        metavar="ROWS",
        help="default: 4096, or 256 images or texts",
    )
    add(
        "--tolerance",
        type=float,
        default=DEFAULT_TOLERANCE,
        help="the maximum output error (default: %(default)s)",
    )
    input_options.add_input_arguments(parser)
    import_options.add_import_arguments(parser)


def run(options: argparse.Namespace) -> int:
    from bigquant_spark.quantization.quantizer import quantize_model
    from bigquant_spark.reports.inspection import describe_checked_rows

    output = options.output
    local_path = get_local_path(output)
    exists = location_exists(output)
    if exists and not options.overwrite:
        raise InputError(
            f"--output {output} already exists. Choose another name, or add --overwrite to replace it."
        )
    if exists and not output.endswith(".bq"):
        raise InputError(f"--output {output} is not a .bq file, so it is not replaced. Choose another name.")
    if local_path is not None and not Path(local_path).parent.is_dir():
        raise InputError(f"There is no directory {Path(local_path).parent} for --output {output}.")
    if not options.calibration and (options.column or options.sample_size):
        raise InputError("--column and --sample-size describe the rows of --calibration, which is missing.")
    rows = input_options.read_array(options.calibration, options.sample_size)
    float_model = import_options.import_source(options, rows)
    if options.calibration and rows is None:
        rows = input_options.read_sample(options.calibration, float_model, options, options.sample_size)
    model = quantize_model(float_model, rows, tolerance=options.tolerance)
    model.save(output)
    checked = "not checked, as there were no calibration rows"
    if model.report["checked"]:
        error = model.report["relative_error"]
        checked = f"checked on {describe_checked_rows(model.report)}: {error:.1%} error against float"
    print(f"Wrote {output}: {get_file_info(output).size / 1e6:.2f} MB, {checked}")
    return 0
