"""Speed comparisons with other inference engines, and accuracy checks. See docs/benchmarks.md."""

import os
import sys

# An installed package has its bytecode. Without it, start-up times would measure Python's compiler.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

# Each library reads these when it is first imported, here or in a Spark worker.
os.environ.update(
    HF_HUB_DISABLE_TELEMETRY="1",
    NNCF_CI="1",
    OPENVINO_TELEMETRY_OPTOUT="1",
    ORT_DISABLE_TELEMETRY="1",
    OMP_NUM_THREADS="1",
    OPENBLAS_NUM_THREADS="1",
    TOKENIZERS_PARALLELISM="false",
)
