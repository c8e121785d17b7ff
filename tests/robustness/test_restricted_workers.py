"""Restricted workers: one CPU, an old CPU, or a package without its kernels."""

import os
import pickle
import platform
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from support.small_models import KINDS

from bigquant_spark import errors


def run_in_subprocess(code, kinds=KINDS, launcher=(), flags=("-P",), **environment):
    """Runs code that has `cases`, a list of models with their rows, and sets `result`."""
    script = f"import os, pickle, sys, time\ncases = pickle.load(sys.stdin.buffer)\n{code}"
    return pickle.loads(
        subprocess.run(
            [*launcher, sys.executable, *flags, "-c", f"{script}\npickle.dump(result, sys.stdout.buffer)"],
            input=pickle.dumps([(KINDS[kind][0](), KINDS[kind][1](40)) for kind in kinds]),
            env=os.environ | environment,
            stdout=subprocess.PIPE,
            check=True,
        ).stdout
    )


def compute_expected(kinds=KINDS):
    return [KINDS[kind][0]().predict(KINDS[kind][1](40)) for kind in kinds]


def test_one_task_cpu_keeps_scoring_on_the_calling_thread():
    code = """
score = lambda: [model.predict(rows) for model, rows in cases]
score()
before = time.process_time(), time.thread_time()
for _ in range(10):
    score()
result = (time.process_time() - before[0]) / (time.thread_time() - before[1])
"""
    assert run_in_subprocess(code, OMP_NUM_THREADS="1") < 1.1


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_scoring_preserves_a_single_core_affinity_mask():
    core = max(os.sched_getaffinity(0))
    code = f"""
os.sched_setaffinity(0, [{core}])
result = [model.predict(rows, threads=3) for model, rows in cases], os.sched_getaffinity(0)
"""
    np.testing.assert_equal(run_in_subprocess(code), (compute_expected(), {core}))


@pytest.mark.slow
@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs x86 and qemu-user"
)
def test_a_cpu_without_avx_gives_the_same_bits():
    code = """
from bigquant_spark.native import available_kernel_sets
result = [model.predict(rows) for model, rows in cases], available_kernel_sets()
"""
    kinds = "table", "image"
    actual = run_in_subprocess(code, kinds, ("qemu-x86_64", "-cpu", "Nehalem"), BIGQUANT_ISA="")
    np.testing.assert_equal(actual, (compute_expected(kinds), ["portable"]))


def test_zipped_package_reports_its_missing_kernels(tmp_path):
    package = Path(errors.__file__).parent
    with zipfile.ZipFile(tmp_path / "package.zip", "w") as archive:
        for file in package.rglob("*.py"):
            archive.write(file, file.relative_to(package.parent))
    code = """
from bigquant_spark.native import kernel_set
try:
    kernel_set()
except RuntimeError as error:
    result = str(error)
"""
    # Without `site`, which would let an editable install supply the kernels.
    path = os.pathsep.join([str(tmp_path / "package.zip"), str(Path(np.__file__).parents[1])])
    assert "--py-files zip" in run_in_subprocess(code, (), flags=("-P", "-S"), PYTHONPATH=path)
