"""The machine under test, and the environment variables that restrict every engine to AVX2."""

import functools
import os
import platform
from pathlib import Path

# ONNX Runtime has no such switch. OpenVINO obeys oneDNN's; CTranslate2 has its own kernels, oneDNN and MKL.
_AVX2_ENVIRONMENT = {
    "BIGQUANT_ISA": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "CT2_FORCE_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


def restrict_to_avx2() -> None:
    """Call it before any engine runs. Spark's workers and other child processes inherit it."""
    os.environ.update(_AVX2_ENVIRONMENT)


def is_restricted_to_avx2() -> bool:
    """Whether the engines are restricted to AVX2 on a CPU that has wider instructions."""
    wider_features = {"avx512f", "avx_vnni"} & set(_read_cpu_info("flags").split())
    return bool(wider_features) and _AVX2_ENVIRONMENT.items() <= os.environ.items()


def get_cpu_name() -> str:
    """Part of the cache key of CPU-dependent results: the baselines' outputs, batch sizes and ranking."""
    name = _read_cpu_info("model name") or platform.machine()
    return f"{name} restricted to AVX2" if is_restricted_to_avx2() else name


@functools.cache
def _read_cpu_info(field: str) -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.split(": ")[1] for line in lines if line.startswith(field)), "")
