"""Runs the programs in examples/."""

import runpy
from pathlib import Path

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"


def run_example(name, *arguments):
    """Calls the program's `main` in this process, so that it uses the tests' Spark session."""
    runpy.run_path(str(EXAMPLES_DIRECTORY / f"{name}.py"))["main"](list(map(str, arguments)))
