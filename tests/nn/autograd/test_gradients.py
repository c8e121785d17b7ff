"""Gradients against central differences, in float64."""

import pickle

import numpy as np
import pytest
from support.bigdl_files import GOLDEN_DIRECTORY, compute_relative_error

import bigquant_spark as bq
from bigquant_spark import nn

PARAMETER_NAMES = ("weight", "bias", "input_weight", "hidden_weight", "hidden_bias")
DEFAULT_CONSTRUCTIBLE_LAYERS = """
    Abs ELU HardSigmoid HardTanh LeakyReLU LogSigmoid LogSoftMax ReLU ReLU6 Sigmoid SoftMax SoftPlus SoftSign Tanh
"""
IMAGE = (2, 4, 7, 6)
SEQUENCE = (2, 4, 3)
VECTOR = (3, 5)


def create_residual_graph():
    x = nn.Input()
    shared = nn.Linear(5, 5)
    hidden = nn.Tanh()(shared(x))
    return nn.Graph(x, [nn.CAddTable()(shared(hidden), x), hidden])


def prepend_positive_input(layer):
    return nn.Sequential(nn.Square(), nn.AddConstant(1), layer)


def prepend_two_branches(merge):
    return nn.Sequential(nn.ConcatTable(nn.Linear(5, 5), nn.Exp()), merge)


CASES = [
    *((getattr(nn, name)(), VECTOR) for name in DEFAULT_CONSTRUCTIBLE_LAYERS.split()),
    *((prepend_positive_input(layer), VECTOR) for layer in (nn.Log(), nn.Sqrt(), nn.Power(1.7, 0.3, 0.1))),
    (nn.Sequential(nn.MulConstant(0.3), nn.Threshold(0.1, -1, inplace=True), nn.Dropout(0.2, False)), VECTOR),
    (nn.Sequential(nn.CMul(weight=np.ones((4, 1, 6))), nn.CAdd(bias=np.ones((7, 1)))), IMAGE),
    (nn.PReLU(weight=np.ones(4)), IMAGE),
    (nn.Linear(5, 1), VECTOR),
    (nn.Linear(5, 4, with_bias=False), (5,)),
    (nn.SpatialConvolution(4, 6, (3, 2), (2, 1), (1, 0), groups=2), IMAGE),
    (nn.SpatialConvolution(6, 1, 3, 2, "same", format="NHWC"), IMAGE),
    (nn.SpatialDilatedConvolution(4, 3, 2, (1, 2), 1, (3, 2)), IMAGE[1:]),
    (nn.SpatialMaxPooling(3, 2, 1, ceil_mode=True), IMAGE),
    (nn.SpatialMaxPooling(None), IMAGE),
    (nn.SpatialAveragePooling(3, 2, 1, ceil_mode=True), IMAGE),
    (nn.SpatialAveragePooling(3, 2, "same", format="NHWC", count_include_pad=False, divide=False), IMAGE),
    (nn.SpatialCrossMapLRN(3), IMAGE),
    (nn.SpatialCrossMapLRN(4, format="NHWC"), IMAGE),
    (nn.SpatialBatchNormalization(4, running_mean=np.arange(4.0), running_var=np.arange(4.0) + 2), IMAGE),
    (nn.BatchNormalization(5), VECTOR),
    (nn.SoftMax(), IMAGE),
    (nn.RNN(3, 4, hidden_bias=np.zeros(4)), SEQUENCE),
    (nn.RNN(3, 4, "relu"), SEQUENCE),
    (nn.LSTM(3, 4), SEQUENCE),
    (nn.GRU(3, 4, hidden_bias=np.zeros(12)), SEQUENCE),
    (nn.Sequential(nn.BiRecurrent(nn.GRU(3, 1), nn.LSTM(3, 2), nn.JoinTable(2)), nn.Select(1, -1)), SEQUENCE),
    (nn.TimeDistributed(nn.SpatialConvolution(2, 3, 2)), (2, 3, 2, 3, 3)),
    (
        nn.Sequential(
            nn.Reorder(), nn.Transpose([(1, 2)]), nn.Narrow(2, 1, 3), nn.Padding(1, 2, 1), nn.View(-1)
        ),
        IMAGE,
    ),
    (nn.Concat(1, nn.Sum(2), nn.Mean(2), nn.Max(2), nn.Min(2)), IMAGE),
    *(
        (prepend_two_branches(getattr(nn, name)()), VECTOR)
        for name in ("CSubTable", "CMulTable", "CDivTable", "CMaxTable", "CMinTable", "DotProduct")
    ),
    (nn.Sequential(nn.ParallelTable(nn.Linear(5, 1), nn.Tanh()), nn.CMulTable()), [VECTOR, VECTOR]),
    (create_residual_graph(), VECTOR),
]
CASE_IDS = [repr(layer)[:60] for layer, _ in CASES]


def wrap_in_list(x):
    return x if isinstance(x, list) else [x]


def assert_gradients_match_differences(layer, x, rng, checks_input=True):
    parameters = [
        (owner, name)
        for owner in layer.walk()
        for name in PARAMETER_NAMES
        if getattr(owner, name, None) is not None
    ]
    for owner, name in parameters:
        setattr(owner, name, rng.normal(size=getattr(owner, name).shape) / 2)
    y = layer.forward(x)
    grad_outputs = [rng.normal(size=output.shape) for output in wrap_in_list(y)]
    grad_input = layer.backward(x, grad_outputs if isinstance(y, list) else grad_outputs[0])
    gradients = [(getattr(owner, name), getattr(owner, f"grad_{name}")) for owner, name in parameters]
    if checks_input:
        gradients += zip(wrap_in_list(x), wrap_in_list(grad_input), strict=True)

    def compute_loss(array, perturbation):
        original = array.copy()
        array += perturbation
        loss = sum(map(np.vdot, wrap_in_list(layer.forward(x)), grad_outputs, strict=True))
        array[:] = original
        return loss

    for array, gradient in gradients:
        assert (gradient.shape, gradient.dtype) == (array.shape, np.float64)
        for direction in rng.normal(size=(3, *array.shape)):
            expected = (compute_loss(array, 1e-6 * direction) - compute_loss(array, -1e-6 * direction)) / 2e-6
            assert np.vdot(gradient, direction) == pytest.approx(expected, rel=1e-6, abs=1e-7)


@pytest.mark.parametrize(("layer", "shape"), CASES, ids=CASE_IDS)
def test_backward_matches_central_differences(layer, shape, rng):
    inputs = [rng.normal(size=input_shape) for input_shape in wrap_in_list(shape)]
    assert_gradients_match_differences(layer, inputs if len(inputs) > 1 else inputs[0], rng)


@pytest.mark.parametrize(("layer", "shape"), CASES, ids=CASE_IDS)
def test_forward_matches_native_kernels(layer, shape, rng):
    inputs = [rng.normal(size=input_shape).astype(np.float32) for input_shape in wrap_in_list(shape)]
    forward_outputs = wrap_in_list(layer.forward(inputs if len(inputs) > 1 else inputs[0]))
    model = bq.import_model(layer)
    rows = {
        name: x.reshape(-1, *tensor_type.shape)
        for x, (name, tensor_type) in zip(inputs, model.graph.inputs.items(), strict=True)
    }
    prediction = model.predict(rows)
    model_outputs = prediction.values() if isinstance(prediction, dict) else [prediction]
    for actual, expected in zip(model_outputs, forward_outputs, strict=True):
        assert expected.dtype == np.float32
        np.testing.assert_allclose(actual.ravel(), expected.ravel(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("first_id", [0, 1])
def test_lookup_table_accumulates_gradients_of_repeated_ids(first_id, rng):
    ids = np.array([[0.0, 4, 0], [2, 2, 1]]) + first_id
    assert_gradients_match_differences(nn.LookupTable(5, 3, first_id), ids, rng, checks_input=False)


def test_max_pooling_routes_gradient_to_first_of_equal_maxima():
    actual = nn.SpatialMaxPooling(2).backward(np.ones((1, 1, 2, 4)), np.array([[[[3.0, 5.0]]]]))
    assert actual.tolist() == [[[[3, 0, 5, 0], [0, 0, 0, 0]]]]


@pytest.mark.parametrize("name", ["mlp", "lenet5", "resnet_graph", "inception_lrn", "lstm", "gru"])
def test_loaded_model_computes_input_gradient_after_pickling(name, rng):
    layer = pickle.loads(pickle.dumps(nn.load(GOLDEN_DIRECTORY / f"{name}.float.bigdl")))
    golden = np.load(GOLDEN_DIRECTORY / f"{name}.npz")
    x = golden["input"].astype(np.float64)
    grad_output = rng.normal(size=golden["float_output"].shape)
    assert compute_relative_error(layer.forward(x), golden["float_output"]) < 1e-5
    perturbation = 1e-7 * rng.normal(size=x.shape)
    expected = np.vdot(layer.forward(x + perturbation) - layer.forward(x - perturbation), grad_output) / 2
    assert np.vdot(layer.backward(x, grad_output), perturbation) == pytest.approx(expected, rel=1e-5, abs=0)
