import inspect
import pickle

import numpy as np
import pytest
from support.bigdl_files import GOLDEN_DIRECTORY, compute_relative_error

import bigquant_spark as bq
from bigquant_spark import nn

LAYER_CLASSES = [
    value for value in vars(nn).values() if isinstance(value, type) and issubclass(value, nn.Module)
]


@pytest.fixture
def network(rng):
    convolution = nn.SpatialConvolution(
        3, 8, 3, padding="same", weight=rng.normal(size=(8, 3, 3, 3)), bias=np.ones(8)
    )
    head = nn.Linear(
        128, 5, with_bias=False, weight=rng.normal(size=(5, 128)).astype(np.float32), name="head"
    )
    return nn.Sequential(convolution, nn.ReLU()).add(nn.SpatialMaxPooling(2)).add(nn.View(-1)).add(head)


def test_layer_classes_are_exported_and_document_their_arguments():
    assert len(LAYER_CLASSES) > 70
    for layer_class in LAYER_CLASSES:
        assert layer_class.__name__ in nn.__all__
        # A dataclass with eq=True would compare weights, and not hash.
        assert layer_class.__hash__ is not None
        docstrings = "".join(base.__doc__ or "" for base in layer_class.__mro__ if base in LAYER_CLASSES)
        for name in inspect.signature(layer_class).parameters.keys() - {"kwargs"}:
            assert f"{name}:" in docstrings or f"`{name}`" in docstrings, (layer_class, name)


def test_load_returns_the_public_layer_classes():
    layers = nn.load(GOLDEN_DIRECTORY / "mlp.float.bigdl").walk()
    assert {type(layer) for layer in layers} >= {nn.Sequential, nn.Linear, nn.Threshold, nn.LogSoftMax}


def test_quantize_takes_input_shape_from_option_calibration_or_last_forward(network, rng):
    x = rng.normal(size=(32, 3, 8, 8)).astype(np.float32)
    with pytest.raises(bq.InputError, match=r"input_shape=\(3, height, width\)"):
        network.quantize()
    models = [bq.quantize(network, input_shape=(3, 8, 8)), bq.quantize(network, x), network.quantize(x)]
    expected = network.forward(x)
    assert network.output_shape(x.shape) == expected.shape
    for model in *models, network.quantize():
        assert isinstance(model, bq.QuantizedModel)
        assert compute_relative_error(model.predict(x), expected) < 0.03


def test_forward_treats_vector_of_ids_as_batch():
    users = nn.LookupTable(4, 2)
    items = nn.LookupTable(5, 3)
    layer = nn.Sequential(nn.ParallelTable(users, items), nn.JoinTable(1))
    actual = layer.forward([np.array([3, 0]), np.array([1, 4])])
    assert np.array_equal(actual, np.hstack([users.weight[[3, 0]], items.weight[[1, 4]]]))


def test_pickled_layer_computes_same_output(network, rng):
    x = rng.normal(size=(2, 3, 8, 8))
    assert np.array_equal(pickle.loads(pickle.dumps(network))(x), network(x))


def test_repr_shows_arguments_without_weights(network):
    assert repr(network).endswith("View(shape=-1), Linear(input_size=128, output_size=5, with_bias=False))")


def test_clear_state_deletes_outputs_and_gradients(network, rng):
    x = rng.normal(size=(2, 3, 8, 8))
    network.backward(x, np.ones_like(network.forward(x)))
    assert network[-1].grad_weight.any()
    assert network.clear_state().output is None
    assert not hasattr(network[-1], "grad_weight")


@pytest.mark.parametrize(
    ("layer", "x", "message"),
    [
        (
            nn.Linear(4, 2, name="head"),
            np.ones((2, 3)),
            r"Linear 'head' cannot take rows of shape \(3,\): expected input_size=4",
        ),
        (
            nn.Linear(4, 2, weight=np.ones((4, 2))),
            np.ones((2, 4)),
            r"weight has shape \(4, 2\), expected \(2, 4\)",
        ),
        (nn.Tanh(), [np.ones((2, 3))] * 2, "expected a tensor"),
        (nn.CAddTable(), [np.ones((2, 3)), np.ones((3, 3))], "differ in batch size"),
        (nn.Sum(0), np.ones((2, 3)), "batch axis"),
        (nn.Narrow(1, 3), np.ones((2, 3)), "offset=3 and length=1 are out of bounds"),
        (nn.SpatialMaxPooling(2, format="nhwc"), np.ones((1, 2, 2, 2)), "NCHW or NHWC"),
        (nn.LookupTable(3, 2), [[0, 3]], "id 3 is outside"),
        (nn.LookupTable(3, 2, first_id=1), [[0, 3]], "below the first_id"),
        (nn.LookupTable(3, 2), [[0, 1.5]], "id 1.5 for a LookupTable is not an integer"),
        (nn.Tanh(), "text", "arrays of numbers"),
        (nn.Tanh(), [[1, 2], [3]], "differ in length"),
        (nn.Tanh(), np.ones((0, 2)), "is empty"),
    ],
)
def test_forward_rejects_invalid_input(layer, x, message):
    with pytest.raises(bq.BigQuantError, match=message):
        layer.forward(x)


def test_linear_rejects_bias_without_with_bias():
    with pytest.raises(bq.ModelError, match="with_bias=False"):
        nn.Linear(2, 1, with_bias=False, bias=np.ones(1))
