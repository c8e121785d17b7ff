"""A BigDL file with arbitrary field values is either rejected with a cause or runs safely."""

import collections
import random

import numpy as np
import pytest
from support.bigdl_files import GOLDEN_DIRECTORY
from support.fuzzing import generate_seeds, limit_memory, score_sample_rows
from support.guard_pages import use_guard_pages

import bigquant_spark as bq
from bigquant_spark.importers.bigdl import schema
from bigquant_spark.importers.bigdl.registry import READERS

EDGE_VALUES = {
    bool: (False, True),
    int: (0, 1, -1, -2, 2, 3, 5, 64, 4097, 65_537, 2**31 - 1, -(2**31)),
    float: (0.0, -1.0, 1e-40, 3e38, float("inf"), float("nan")),
    bytes: (b"", b"\x80"),
    str: ("", "x", "weight", "kW", "dimension", "Input"),
}


def iterate_fields(message):
    for field, value in message.ListFields():
        yield message, field.name
        if field.message_type:
            for inner in [value] if hasattr(value, "ListFields") else value:
                yield from iterate_fields(inner)


def mutate_field(root, generator):
    message, name = generator.choice(list(iterate_fields(root)))
    old = getattr(message, name)
    if name == "class_name":
        message.class_name = f"com.intel.analytics.bigdl.nn.{generator.choice(sorted(READERS))}"
    elif hasattr(old, "ListFields") or generator.random() < 0.1:
        message.ClearField(name)
    elif type(old) in EDGE_VALUES:
        setattr(message, name, generator.choice(EDGE_VALUES[type(old)]))
    elif type(old[index := generator.randrange(len(old))]) in EDGE_VALUES and generator.random() < 0.7:
        old[index] = generator.choice(EDGE_VALUES[type(old[index])])
    elif generator.random() < 0.5:
        del old[index]
    else:
        old.append(old[index])


def run_mutated_file(seed, path):
    generator = random.Random(seed)
    source = generator.choice(sorted(GOLDEN_DIRECTORY.glob("*.bigdl")))
    name, kind = source.stem.split(".")
    options = {"weights": source.with_suffix(".bin")} if kind == "split" else {}
    if generator.random() < 0.9:
        options["input_shape"] = np.load(GOLDEN_DIRECTORY / f"{name}.npz")["input"].shape[1:]
    root = schema.Module.FromString(source.read_bytes())
    for _ in range(generator.choice((1, 2, 4))):
        mutate_field(root, generator)
    path.write_bytes(root.SerializeToString())
    try:
        with use_guard_pages(), limit_memory(2 << 30), bq.import_model(path, **options) as model:
            score_sample_rows(model)
    except bq.BigQuantError:
        return "rejected"
    return "ran"


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_mutated_bigdl_file_is_rejected_or_runs(tmp_path, request):
    outcomes = collections.Counter(
        run_mutated_file(n, tmp_path / "model.bigdl") for n in generate_seeds(request.config, 150)
    )
    assert min(outcomes["ran"], outcomes["rejected"]) > 15
