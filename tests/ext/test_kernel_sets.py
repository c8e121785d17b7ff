"""A saved model gives the same bits on every kernel set. `make hashes` adds aarch64, and prints them."""

import io
import json
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import kernel_sets, networks, output_hashes
from support.kernel_cases import UNARY_MATH_FUNCTIONS
from support.native_runs import list_numpy_nodes
from support.networks import RELU, make_dense_weights

import bigquant_spark as bq
from bigquant_spark.graph import TOKENS
from bigquant_spark.ops import GraphBuilder
from bigquant_spark.preprocessing.image.preprocessor import ImagePreprocessing

GRAVITON1 = "cortex-a72"  # has no dot product
GRAVITON2 = "neoverse-n1"


def build_resnet(rng):
    """Takes an encoded image. Its 3 x 3 layers are as wide and as large as a real network's."""
    builder = GraphBuilder()
    x = builder.add_node("cast", builder.add_input("image", "uint8", (60, 60, 3)), dtype="float32")
    x = builder.add_node("affine", x, weights={"scale": np.full(3, 1 / 58), "shift": np.full(3, -2.0)})
    x = builder.add_node(
        "conv",
        x,
        weights=make_dense_weights(rng, 128, 7, 7, 3),
        stride=(2, 2),
        padding=(3,) * 4,
        activation=RELU,
    )
    x = builder.add_node("pool", x, kind="max", kernel=(3, 3), stride=(2, 2), padding=(1,) * 4)
    y = builder.add_node(
        "conv", x, weights=make_dense_weights(rng, 128, 3, 3, 128), padding=(1,) * 4, activation=RELU
    )
    y = builder.add_node(
        "conv", y, x, weights=make_dense_weights(rng, 128, 3, 3, 128), padding=(1,) * 4, activation=RELU
    )
    y = builder.add_node(
        "linear", builder.add_node("global_pool", y, kind="mean"), weights=make_dense_weights(rng, 37, 128)
    )
    return bq.FloatModel(
        builder.build_graph({"y": y}), ImagePreprocessing(68, (60, 60), "bicubic"), labels=range(37)
    )


def make_jpeg_images(rng, count):
    files = [io.BytesIO() for _ in range(count)]
    for pixels, file in zip(networks.make_images(count), files, strict=True):
        Image.fromarray(pixels).resize(tuple(rng.integers(40, 200, 2).tolist())).save(file, "JPEG")
    return [file.getvalue() for file in files]


def build_transformer(rng, width=72):
    builder = GraphBuilder()
    x = builder.add_node(
        "embedding",
        builder.add_input("ids", "int32", (TOKENS,)),
        weights={"weight": rng.normal(size=(500, width))},
    )
    y = builder.add_node(
        "attention", builder.add_node("linear", x, weights=make_dense_weights(rng, 3 * width, width)), heads=2
    )
    y = builder.add_node("linear", y, x, weights=make_dense_weights(rng, width, width))
    x = builder.add_node(
        "layer_norm", y, weights={"scale": np.ones(width), "shift": np.zeros(width)}, epsilon=1e-12
    )
    y = builder.add_node("linear", x, weights=make_dense_weights(rng, 4 * width, width), activation=("gelu",))
    y = builder.add_node("linear", y, x, weights=make_dense_weights(rng, width, 4 * width))
    y = builder.add_node("unit_length", builder.add_node("global_pool", y, kind="mean"))
    return bq.FloatModel(builder.build_graph({"y": y}, max_tokens=32))


def build_lstm(rng, hidden=70):
    builder = GraphBuilder()
    x = builder.add_node(
        "linear", builder.add_input("x", "float32", (9, 48)), weights=make_dense_weights(rng, 4 * hidden, 48)
    )
    weights = make_dense_weights(rng, 4 * hidden, hidden)
    _, last, _ = builder.add_multi_output_node("recurrent", (x,), 3, weights=weights, attrs={"cell": "lstm"})
    return bq.FloatModel(builder.build_graph({"y": builder.add_node("softmax", last)}))


def build_math_model(rng):
    """Each transcendental function, reduction and product of computed matrices, between two linear layers."""
    builder = GraphBuilder()
    x = builder.add_node(
        "linear", builder.add_input("x", "float32", (48,)), weights=make_dense_weights(rng, 60, 48)
    )
    fraction = builder.add_node("activation", x, activation=("clip", 0.05, 0.95))
    above_one = builder.add_node("formula", fraction, function="exp")
    parts = [
        builder.add_node("formula", above_one if f == "arccosh" else fraction, function=f)
        for f in UNARY_MATH_FUNCTIONS
    ]
    parts += [
        builder.add_node("formula", above_one, x, function="power"),
        builder.add_node("running_sum", fraction),
    ]
    left, right = (builder.add_node("reshape", fraction, shape=shape) for shape in [(3, 20), (20, 3)])
    parts += [builder.add_node("reduce", left, kind=kind) for kind in ("sum", "mean", "prod", "max", "min")]
    parts.append(builder.add_node("reshape", builder.add_node("matmul", left, right), shape=(9,)))
    concatenated = builder.add_node("concat", *parts, axis=-1)
    graph = builder.build_graph(
        {
            "y": builder.add_node(
                "linear",
                concatenated,
                weights=make_dense_weights(rng, 20, *builder.types[concatenated].shape),
            )
        }
    )
    assert not list_numpy_nodes(graph)
    return bq.FloatModel(graph)


def generate_small_cases():
    rng = np.random.default_rng(0)
    rows = networks.make_features(600)
    # (model, calibration rows, test rows). Some of the MLP's test rows saturate its static ranges.
    families = {
        "resnet": (build_resnet(rng), make_jpeg_images(rng, 16), make_jpeg_images(rng, 2)),
        "branches": (networks.build_cnn(), networks.make_images(16), networks.make_images(3, seed=2)),
        "depthwise": (
            networks.build_mobile_block(3),
            *np.split(np.float32(networks.make_images(19) / 128 - 1), [16]),
        ),
        "transformer": (
            build_transformer(rng),
            networks.make_token_rows(32),
            networks.make_token_rows(7, seed=2),
        ),
        "mlp": (networks.build_mlp(), rows, rows[:23] * np.geomspace(0.5, 8, 23, dtype="f4")[:, None]),
        "lstm": (
            build_lstm(rng),
            rows[:594].reshape(66, 9, 48),
            networks.make_features(63, seed=2).reshape(7, 9, 48),
        ),
        "math": (build_math_model(rng), rows, networks.make_features(23, seed=2)),
    }
    for name, (float_model, calibration, test_rows) in families.items():
        calibrated = bq.quantize(float_model, calibration)
        if name in ("resnet", "mlp"):
            checks = {qparams.has_saturation_check for qparams in calibrated.graph.static_qparams.values()}
            assert (name == "mlp") in checks
        yield f"{name} float", float_model, test_rows
        yield f"{name} no data", bq.quantize(float_model), test_rows
        yield f"{name} calibrated", calibrated, test_rows


def generate_pretrained_cases():
    directory = Path(pytest.importorskip("skimage.data").data_dir)
    names = "chelsea.png coffee.png rocket.jpg astronaut.png motorcycle_left.png ihc.png retina.jpg logo.png"
    images = [(directory / name).read_bytes() for name in names.split()]
    resnet18 = bq.import_model("timm/resnet18.a1_in1k")
    yield "ResNet-18 int8", bq.quantize(resnet18), images[:1]
    yield "ResNet-18 calibrated", bq.quantize(resnet18, images, tolerance=0.1), images[2:3]
    texts = ["Tea, or café?", "Spark picks the batches, and retries a failed task on another host."]
    yield "MiniLM int8", bq.quantize("sentence-transformers/all-MiniLM-L6-v2"), texts


@pytest.fixture(
    scope="module",
    params=[generate_small_cases, pytest.param(generate_pretrained_cases, marks=pytest.mark.hub)],
)
def saved_cases(request, tmp_path_factory):
    """A directory of models with their rows, and the hashes on this CPU's fastest set."""
    directory = tmp_path_factory.mktemp("models")
    for name, model, rows in request.param():
        output_hashes.save_case(directory, name, model, rows)
    hashes = output_hashes.compute_output_hashes(directory)
    print(f"\n{bq.kernel_set().name}: {hashes}")
    return directory, hashes


@pytest.fixture
def run_on_arm(request):
    python = request.config.getoption("--arm")
    if not python:
        pytest.skip("needs an aarch64 Python: run `make hashes`")

    def run_hash_script(directory, cpu, isa=""):
        command = [python.absolute(), output_hashes.__file__, directory]
        environment = os.environ | {"QEMU_CPU": cpu, "BIGQUANT_ISA": isa}
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    return run_hash_script


@pytest.mark.parametrize("name", sorted({*kernel_sets.KERNEL_SETS, "avx512bw"} - {bq.kernel_set().name}))
def test_every_kernel_set_gives_the_same_bits(saved_cases, name):
    directory, expected = saved_cases
    with kernel_sets.use_kernel_set(name):
        actual = output_hashes.compute_output_hashes(directory)
    print(f"\n{name}: {actual}")
    assert actual == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    "tile_shape", ["INT8_TILE_ROWS=9,PANEL_VECTORS=4", "INT8_TILE_ROWS=3,PANEL_VECTORS=2"]
)
def test_int8_tile_shape_is_independent_of_the_float_tile(saved_cases, tile_shape):
    directory, expected = saved_cases
    name = re.sub(r"\W", "_", tile_shape.lower())
    module = kernel_sets.build_kernel_module(name, "portable.h", f"-DINT8_TILE_SHAPE={tile_shape}")
    with kernel_sets.use_kernel_set(name, module):
        assert output_hashes.compute_output_hashes(directory) == expected


@pytest.mark.parametrize(("cpu", "name"), [(GRAVITON2, "neon"), (GRAVITON1, "portable")])
def test_arm_cpu_selects_its_kernel_set_and_gives_the_same_bits(run_on_arm, saved_cases, cpu, name):
    directory, expected = saved_cases
    process = run_on_arm(directory, cpu)
    assert process.returncode == 0, process.stderr
    selected_set, actual = json.loads(process.stdout)
    print(f"\n{selected_set} on {cpu}: {actual}")
    assert (selected_set, actual) == (name, expected)


def test_neon_without_dot_product_raises_setup_error(run_on_arm, tmp_path):
    message = run_on_arm(tmp_path, GRAVITON1, "neon").stderr.splitlines()[-1]
    assert "SetupError: BIGQUANT_ISA=neon" in message
    assert message.endswith("choose one of: portable.")
