"""Checks that the driver and each executor can score, so that a misconfiguration fails before a long job."""

import functools
import pickle
import platform
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from pyspark.sql import SparkSession
from pyspark.sql import functions as F

import bigquant_spark
from bigquant_spark.errors import SetupError
from bigquant_spark.model import FloatModel, Model
from bigquant_spark.native import kernel_set
from bigquant_spark.ops import GraphBuilder
from bigquant_spark.quantization.config import DEFAULT_TOLERANCE
from bigquant_spark.quantization.quantizer import quantize_model
from bigquant_spark.runtime import Batch, evaluate
from bigquant_spark.spark.errors import SPARK_ERRORS, get_error_message
from bigquant_spark.spark.session import MIN_JAVA_VERSION, count_task_slots, find_java, start_session

_PROBES_PER_SLOT = 3


class CheckResult(NamedTuple):
    subject: str
    passed: bool
    detail: str


class _SelfTest(NamedTuple):
    float_model: Model
    quantized_model: Model
    rows: np.ndarray


def run_checks(master: str | None) -> Iterator[CheckResult]:
    """Checks Java, the driver and, if Java is usable, the executors of a session on `master`."""
    java_result = check_java()
    yield java_result
    yield check_driver()
    if java_result.passed:
        yield from check_executors(start_session("bigquant doctor", master))


def check_java() -> CheckResult:
    try:
        process = subprocess.run([find_java(), "-version"], capture_output=True, text=True, check=False)
    except SetupError as error:
        return CheckResult("Java", False, str(error))
    match = re.search(r'version "(?P<version>(?:1\.)?(?P<major>\d+)[^"]*)"', process.stderr)
    if match and int(match["major"]) >= MIN_JAVA_VERSION:
        return CheckResult("Java", True, match["version"])
    version = match["version"] if match else process.stderr.strip()
    detail = f"{version}: Spark needs Java {MIN_JAVA_VERSION} or newer. Set JAVA_HOME to one."
    return CheckResult("Java", False, detail)


def check_driver() -> CheckResult:
    """Compares a small quantized model with its NumPy reference."""
    float_model, quantized_model, rows = _create_self_test()
    expected = evaluate(float_model.graph, Batch({"x": rows}))["y"]
    error = np.linalg.norm(quantized_model.predict(rows) - expected) / np.linalg.norm(expected)
    passed = bool(error < DEFAULT_TOLERANCE)
    return CheckResult("driver", passed, _format_detail(platform.python_version(), kernel_set().name, passed))


def check_executors(spark: SparkSession) -> Iterator[CheckResult]:
    """Compares each running executor's versions and output bits with the driver's."""
    _, model, rows = _create_self_test()
    probe = F.udf(_create_probe(pickle.dumps(model), rows.tolist()), "map<string, string>", useArrow=False)
    task_count = _PROBES_PER_SLOT * count_task_slots(spark)
    try:
        reports = [row[0] for row in spark.range(0, task_count, 1, task_count).select(probe("id")).collect()]
    except SPARK_ERRORS as error:
        yield CheckResult("executors", False, _diagnose_worker_failure(error))
        return
    expected_output = model.predict(rows).tobytes().hex()
    for name, report in sorted({report["executor"]: report for report in reports}.items()):
        yield CheckResult(f"executor {name}", *_evaluate_report(report, expected_output))


def _evaluate_report(report: dict[str, str], expected_output: str) -> tuple[bool, str]:
    if "error" in report:
        advice = "Install bigquant_spark there, or ship it with `bigquant package` and --archives."
        return False, f"{report['python']}: {report['error']}. {advice}"
    if report["version"] != bigquant_spark.__version__:
        versions = f"bigquant_spark is {report['version']}, and {bigquant_spark.__version__} on the driver"
        return False, f"{versions}. Install the same version on both."
    passed = report["output"] == expected_output
    return passed, _format_detail(report["python_version"], report["kernel_set"], passed)


def _format_detail(python_version: str, kernel_set_name: str, passed: bool) -> str:
    outcome = "passed" if passed else "FAILED; try another kernel set through BIGQUANT_ISA"
    return (
        f"Python {python_version.rpartition('.')[0]}, bigquant_spark {bigquant_spark.__version__}, "
        f"kernels {kernel_set_name}, self-test {outcome}"
    )


def _diagnose_worker_failure(error: Exception) -> str:
    driver_version = f"{sys.version_info.major}.{sys.version_info.minor}"
    advice = f"Point spark.pyspark.python (PYSPARK_PYTHON) at the executors' Python {driver_version}."
    if match := re.search(r"different version:? \(?(\d+)[., ]+(\d+)", str(error)):
        return f"they run Python {match[1]}.{match[2]}, and the driver runs {driver_version}. {advice}"
    return f"no Python worker ran: {get_error_message(error)} {advice}"


@functools.cache
def _create_self_test() -> _SelfTest:
    rng = np.random.default_rng(0)
    builder = GraphBuilder()
    features = builder.add_input("x", "float32", (70,))
    hidden = builder.add_node(
        "linear", features, weights={"weight": rng.normal(size=(50, 70))}, activation=("relu",)
    )
    output = builder.add_node("linear", hidden, weights={"weight": rng.normal(size=(9, 50))})
    float_model = FloatModel(builder.build_graph({"y": output}))
    return _SelfTest(float_model, quantize_model(float_model), rng.normal(size=(7, 70)).astype(np.float32))


def _create_probe(pickled_model: bytes, rows: list[list[float]]) -> Callable[[int], dict[str, str]]:
    def probe_executor(_: int) -> dict[str, str]:
        # A nested function is pickled by value, so it also runs where the package is not installed.
        import os
        import platform
        import time

        time.sleep(0.3)  # occupies this slot, so that Spark schedules the other tasks on the other executors
        executor_id = os.path.basename(os.environ.get("SPARK_LOCAL_DIRS", ""))[-8:]
        report = {"executor": f"{platform.node()}/{executor_id}", "python": sys.executable}
        try:
            import pandas  # noqa: F401

            package = __import__("bigquant_spark")
            report["python_version"] = platform.python_version()
            report["version"] = package.__version__
            report["kernel_set"] = package.kernel_set().name
            report["output"] = pickle.loads(pickled_model).predict(rows).tobytes().hex()
        except Exception as error:
            report["error"] = f"{type(error).__name__}: {error}"
        return report

    return probe_executor
