"""Check Java and, on the driver and each executor, Python, the package, its kernels and a self-test."""

import argparse

from bigquant_spark.cli import input_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    input_options.add_master_argument(parser)


def run(options: argparse.Namespace) -> int:
    from bigquant_spark.spark.doctor import run_checks

    all_passed = True
    for check in run_checks(options.master):
        print(f"{'ok' if check.passed else 'FAILED':6}  {check.subject}: {check.detail}", flush=True)
        all_passed &= check.passed
    return 0 if all_passed else 1
