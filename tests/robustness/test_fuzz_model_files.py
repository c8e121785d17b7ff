"""A model file with a valid checksum and arbitrary content is either rejected with a cause or runs safely."""

import collections
import random

import numpy as np
import onnx
import pytest
from support import file_mutation, kernel_cases, small_models
from support.fuzzing import generate_seeds, limit_memory, score_sample_rows
from support.graphs import build_single_node_graph, quantize_weights_to_int8
from support.guard_pages import use_guard_pages
from support.random_onnx import RandomNetwork

import bigquant_spark as bq
from bigquant_spark.errors import BigQuantError, ModelError


def generate_valid_models(directory):
    for make, _ in small_models.KINDS.values():
        yield from (make(False), make(True)) * 4
    for graph, _ in kernel_cases.generate_kernel_cases():
        yield bq.FloatModel(graph)
    for seed in range(16):
        network = RandomNetwork(seed)
        onnx.save(network.build_model(), directory / "model.onnx")
        yield from [bq.quantize(directory / "model.onnx", network.make_rows(32) if seed % 2 else None)] * 6


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_mutated_model_file_is_rejected_or_runs(tmp_path, request):
    path = tmp_path / "model.bq"
    files = []
    outcomes = collections.Counter()
    for model in generate_valid_models(tmp_path):
        model.save(path)
        files.append(path.read_bytes())
    for seed in generate_seeds(request.config, 600):
        generator = random.Random(seed)
        path.write_bytes(generator.choice(files))
        file_mutation.mutate_file(path, generator)
        try:
            with use_guard_pages(), limit_memory(2 << 30), bq.load(path) as model:
                score_sample_rows(model)
            outcomes["ran"] += 1
        except BigQuantError:
            outcomes["rejected"] += 1
    assert min(outcomes["ran"], outcomes["rejected"]) > 60


def build_depthwise():
    weights = {"weight": np.ones((2, 1, 1, 1))}
    return build_single_node_graph("conv", np.ones((1, 2, 2, 2), "f4"), weights=weights, groups=2)


def build_conv_transpose():
    return build_single_node_graph(
        "conv_transpose", np.ones((1, 2, 2, 1), "f4"), weights={"weight": np.ones((1, 1, 1, 1))}
    )


def build_pool():
    return build_single_node_graph("pool", np.ones((1, 1, 1, 8), "f4"), kind="max", kernel=(1, 1))


def build_attention():
    return build_single_node_graph("attention", np.ones((1, 2, 3), "f4"), heads=1)


def build_positions():
    return build_single_node_graph("positions", np.int32([1]), token_offsets=[0, 1])


def build_l2_normalize():
    return build_single_node_graph("unit_length", np.ones((1, 2), "f4"))


def save_mutated_model(make, directory, shape=None, **attrs):
    def mutate_contents(header, tensors):
        graph = header["model"]["graph"]
        graph["nodes"][0]["attrs"] |= attrs
        graph["inputs"]["x0"]["shape"] = shape or graph["inputs"]["x0"]["shape"]
        graph["max_tokens"] = 1

    bq.FloatModel(make()[0]).save(directory / "model.bq")
    file_mutation.rewrite_file(directory / "model.bq", mutate_contents)
    return directory / "model.bq"


@pytest.mark.parametrize(
    ("make", "changes", "cause"),
    [
        (build_depthwise, {"stride": [1, 2**61]}, "stride must be"),  # its scratch size would wrap around
        (build_depthwise, {"stride": [2**20, 2**20]}, "its workspace has"),
        (build_depthwise, {"groups": 2.0}, "groups must be"),
        (
            build_conv_transpose,
            {"padding": [3, 0, 0, 0]},
            r"shape \(-1,",
        ),  # which would be read as a token axis
        (build_pool, {"padding": [4096] * 4, "kernel": [4097] * 2}, "its workspace has"),
        (build_pool, {"shape": [2**14, 2**14, 1], "padding": [0, 0, 0, 1]}, "entirely outside the input"),
        (build_attention, {"shape": [2**26, 3]}, "its workspace has"),
        (build_attention, {"heads": 1.0}, "heads must be"),
        (build_positions, {"padding_id": 2**31}, "padding_id must be"),
        (build_l2_normalize, {"epsilon": [1]}, "epsilon must be"),
        (build_l2_normalize, {"shape": [True]}, "has shape"),
    ],
)
def test_load_rejects_attributes_that_violate_kernel_preconditions(make, changes, cause, tmp_path):
    path = save_mutated_model(make, tmp_path, **changes)
    with limit_memory(64 << 20), pytest.raises(ModelError, match=cause):
        bq.load(path)


def test_wide_padding_makes_micro_batches_smaller(tmp_path):
    path = save_mutated_model(build_depthwise, tmp_path, padding=[500] * 4, stride=[500, 500])
    expected = np.zeros((3, 3, 3, 2))
    expected[:, 1, 1] = 1
    with limit_memory(256 << 20):
        model = bq.FloatModel(quantize_weights_to_int8(bq.load(path).graph))
        np.testing.assert_allclose(model.predict(np.ones((3, 2, 2, 2)), threads=1), expected, atol=1e-6)
