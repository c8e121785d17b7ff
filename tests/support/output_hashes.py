"""Hashes the outputs of the saved models in a directory. It also runs as a script, under another interpreter."""

import hashlib
import json
import pickle
import sys
from pathlib import Path

import bigquant_spark as bq


def save_case(directory, name, model, rows):
    model.save(directory / f"{name}.bq")
    (directory / f"{name}.rows").write_bytes(pickle.dumps(rows))


def compute_output_hashes(directory):
    hashes = {}
    for file in sorted(directory.glob("*.bq")):
        with bq.load(file) as model:
            outputs = model.predict(pickle.loads(file.with_suffix(".rows").read_bytes()))
        hashes[file.stem] = hashlib.sha256(outputs.tobytes()).hexdigest()[:16]
    return hashes


if __name__ == "__main__":
    json.dump([bq.kernel_set().name, compute_output_hashes(Path(sys.argv[1]))], sys.stdout)
