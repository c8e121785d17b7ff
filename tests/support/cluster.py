"""spark-submit, and a standalone master with two workers on loopback."""

import contextlib
import os
import subprocess
import sys
import time
import venv
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pyspark
from support.spark_sessions import find_free_port

from bigquant_spark.cli import main

PROJECT = Path(__file__).parents[2]
SPARK = Path(pyspark.__file__).parent
ENVIRONMENT = {"SPARK_LOCAL_IP": "127.0.0.1", "SPARK_HOME": str(SPARK), "PYSPARK_PYTHON": sys.executable}


def wait_until(condition, description):
    deadline = time.monotonic() + 600
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {description}"
        time.sleep(0.05)
    return result


def submit_job(directory, spark_options, job, *options):
    command = [SPARK / "bin/spark-submit", *spark_options, PROJECT / "jobs" / job, *options]
    with open(directory / "job.log", "w") as log:
        environment = os.environ | ENVIRONMENT | {"TMPDIR": str(directory)}
        return subprocess.Popen(command, stdout=log, stderr=log, cwd=directory, env=environment)


def wait_for_job(process, directory, status=0):
    try:
        process.wait(600)
    finally:
        process.kill()
    log = (directory / "job.log").read_text()
    assert process.returncode == status, log[-5000:]
    return log


def prepare_job(directory, model, count):
    """Writes the model and its input, and returns the job's options and the expected output."""
    model.save(directory / "model.bq")
    rows = np.random.default_rng(0).standard_normal((16, *model.graph.inputs["features"].shape), np.float32)
    features = pa.array(list(rows)).take(np.arange(count) % 16)
    pq.write_table(pa.table({"id": np.arange(count), "features": features}), directory / "in.parquet")
    options = ["--model", "model.bq", "--input", "in.parquet", "--output", "out"]
    return options, model.predict(rows)[np.arange(count) % 16]


def kill_driver(process):
    """SIGKILL for spark-submit's JVM and its children. The executors of a cluster live on."""
    processes = [psutil.Process(process.pid)] if process.poll() is None else []
    for member in [*processes, *(child for parent in processes for child in parent.children(recursive=True))]:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()


class Cluster:
    """Its Python has no package at all: whatever the workers need must come in the archive."""

    def __init__(self, directory):
        self.directory = directory
        self.processes = []
        self.master = f"spark://127.0.0.1:{(port := find_free_port())}"
        self.port = port

    def start_daemons(self):
        venv.create(self.directory / "bare")
        assert main(["package", "--output", str(self.directory / "bigquant.tar")]) == 0
        self._start_daemon("master.Master", "--port", str(self.port))
        wait_until(lambda: "ALIVE" in self._read_log(0), "the master")
        for index in 1, 2:
            work = self.directory / f"work{index}"
            self._start_daemon(
                "worker.Worker", "--cores", "1", "--memory", "1g", "--work-dir", work, self.master
            )
        wait_until(lambda: self._read_log(0).count("Registering worker") >= 2, "the workers")

    def _read_log(self, index):
        return (self.directory / f"{index}.log").read_text()

    def _start_daemon(self, name, *options):
        environment = {"JAVA_HOME": os.environ.get("JAVA_HOME", ""), **ENVIRONMENT}
        environment |= {
            "PATH": os.environ["PATH"],
            "TMPDIR": str(self.directory),
            "SPARK_LOCAL_DIRS": str(self.directory),
        }
        environment["SPARK_DAEMON_JAVA_OPTS"] = "-XX:TieredStopAtLevel=1 -Dspark.master.rest.enabled=false"
        command = [SPARK / "bin/spark-class", f"org.apache.spark.deploy.{name}", "--host", "127.0.0.1"]
        with open(self.directory / f"{len(self.processes)}.log", "w") as log:
            command += ["--webui-port", str(find_free_port()), *options]
            self.processes.append(subprocess.Popen(command, stdout=log, stderr=log, env=environment))

    def get_submit_flags(self, archive=True):
        settings = {
            "spark.pyspark.python": self.directory / "bare/bin/python",
            "spark.pyspark.driver.python": sys.executable,
            "spark.driver.host": "127.0.0.1",
            "spark.ui.enabled": "false",
            "spark.executor.cores": 1,
            "spark.executor.memory": "1g",
            "spark.cores.max": 2,
            "spark.archives": f"{self.directory}/bigquant.tar#bigquant" if archive else "",
        }
        flags = [flag for key, value in settings.items() for flag in ("--conf", f"{key}={value}")]
        return ["--properties-file", PROJECT / "conf/standalone.conf", "--master", self.master, *flags]

    def find_descendants(self, worker, word):
        result = []
        for process in psutil.Process(self.processes[worker].pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                if word in " ".join(process.cmdline()):
                    result.append(process)
        return result

    def get_worker_cpu_times(self, worker):
        """Maps each Python worker process to its user CPU seconds."""
        daemons = self.find_descendants(worker, "pyspark.daemon")
        result = {}
        for process in daemons:
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.parent() in daemons:
                    result[process] = process.cpu_times().user
        return result

    def stop_daemons(self):
        for process in reversed(self.processes):
            process.terminate()
            process.wait()
