import pickle

import numpy as np
import pytest
from support.bigdl_files import GOLDEN_DIRECTORY

import bigquant_spark as bq
from bigquant_spark import nn


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.tobytes() == expected.tobytes()


@pytest.mark.parametrize("thread_count", [1, 2, 7])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("path", sorted(GOLDEN_DIRECTORY.glob("threshold_*")), ids=lambda path: path.stem)
def test_threshold_matches_bigdl(path, dtype, thread_count, monkeypatch):
    monkeypatch.setattr(bq.Engine.model, "pool_size", thread_count)
    # So that these small arrays are split over the threads.
    monkeypatch.setattr("bigquant_spark.native.threshold._MIN_BYTES_PER_THREAD", 4)
    golden = {
        key: array.astype(dtype) if array.size > 1 else array.item() for key, array in np.load(path).items()
    }
    layer = nn.Threshold(golden["threshold"], golden["value"], golden["inplace"])
    x = golden["input"]
    y = layer.forward(x)
    assert (y is x) == bool(golden["inplace"])
    assert_same_bits(y, golden["output"])
    assert_same_bits(x, golden["input_after_forward"])
    assert_same_bits(layer.backward(x, golden["grad_output"]), golden["grad_input"])


def test_forward_splits_large_array_over_thread_pool(monkeypatch, rng):
    monkeypatch.setattr(bq.Engine.model, "pool_size", 7)
    invoke_and_wait = bq.Engine.model.invoke_and_wait
    task_counts = []
    monkeypatch.setattr(
        bq.Engine.model, "invoke_and_wait", lambda tasks: task_counts.append(len(invoke_and_wait(tasks)))
    )
    x = rng.random(2_000_003, np.float32)
    assert_same_bits(nn.Threshold(0.5, -1).forward(x), np.where(x > 0.5, x, np.float32(-1)))
    assert task_counts == [7]


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize(
    "create_view", [np.transpose, lambda a: a[::-1, ::2], lambda a: a[:0], lambda a: a[2, 3, ...]]
)
def test_threshold_takes_any_strides(create_view, inplace, rng, kernel_set_name):
    layer = nn.Threshold(0.2, -1, inplace)
    x, grad_output = map(create_view, rng.normal(size=(2, 9, 70)))
    expected_output = np.where(x > 0.2, x, -1)
    expected_gradient = np.where(x > 0.2, grad_output, 0)
    assert_same_bits(layer.backward(x, np.broadcast_to(np.float32(2), x.shape)), np.where(x > 0.2, 2.0, 0))
    assert_same_bits(layer.forward(x), expected_output)
    assert_same_bits(layer.backward(x, grad_output), expected_gradient)
    assert (layer.output is x, layer.grad_input is grad_output) == (inplace, inplace)


def test_threshold_rejects_invalid_arguments():
    with pytest.raises(bq.ModelError, match="at most threshold"):
        nn.Threshold(0.5, 7, inplace=True)
    with pytest.raises(bq.InputError, match="writable"):
        nn.Threshold(inplace=True).forward(np.arange(3))
    with pytest.raises(bq.InputError, match="grad_output has shape"):
        nn.Threshold().backward(np.ones(6), np.ones((2, 3)))


def test_threshold_compares_by_arguments_and_ignores_state():
    layer = nn.Threshold()
    layer.backward(layer.forward([[1.0, -1.0]]), [[3.0, 4.0]])
    assert (layer.output.tolist(), layer.grad_input.tolist()) == ([[1, 0]], [[3, 0]])
    assert layer.output_shape((4, 5)) == (4, 5)
    other_layers = [nn.Threshold(0.1), nn.Threshold(value=-1), nn.Threshold(inplace=True), nn.ReLU()]
    assert len({layer, nn.Threshold(1e-6, 0), pickle.loads(pickle.dumps(layer)), *other_layers}) == 5
    assert repr(layer) == "Threshold(threshold=1e-06, value=0.0, inplace=False)"
    assert layer.clear_state().output is None and layer.grad_input is None


def test_threshold_fuses_into_linear_and_compares_in_float64():
    just_above = np.float32(0.1)  # 0.1 rounds up in float32
    x = np.array([[just_above, np.nextafter(just_above, np.float32(0)), 1]])
    network = nn.Sequential(nn.Linear(3, 3, False, weight=np.eye(3)), nn.Threshold(0.1, -2))
    model = bq.import_model(network)
    expected = [[just_above, -2, 1]]
    assert model.predict(x).tolist() == network.forward(x).tolist() == expected
    assert (
        [node.op for node in model.graph.nodes]
        == [node.op for node in network.quantize().graph.nodes]
        == ["linear"]
    )
