import numpy as np
import pytest
from support.bigdl_files import compute_relative_error

import bigquant_spark as bq
from bigquant_spark import nn


def test_model_copies_the_weights(rng):
    layer = nn.Linear(4, 3)
    x = rng.normal(size=(2, 4))
    model = bq.import_model(layer)
    expected = layer.forward(x)
    layer.weight[:] = layer.bias[:] = 0
    assert compute_relative_error(model.predict(x), expected) < 1e-6
    assert not layer.forward(x).any()


@pytest.mark.parametrize(
    ("first_layer", "shape", "invalid_value"),
    [(nn.LookupTable(50, 16), (1, 12), 50), (nn.Sqrt(), (1, 12, 16), -1)],
)
def test_invalid_row_is_rejected_with_static_quantization(rng, first_layer, shape, invalid_value):
    network = nn.Sequential(
        first_layer,
        nn.SpatialConvolution(16, 32, (1, 3), format="NHWC"),
        nn.ReLU(),
        nn.SpatialConvolution(32, 32, (1, 3), format="NHWC"),
    )
    rows = rng.integers(0, 50, (64, *shape))
    model = network.quantize(rows)
    assert model.graph.static_qparams
    rows[5, 0, 3] = invalid_value
    with pytest.raises(bq.InputError, match="Row 5"):
        model.predict(rows)


def test_sizes_may_be_numpy_integers():
    network = nn.Sequential(nn.Reshape((1, 6)), nn.Squeeze(np.int64(1)), nn.View(np.prod((2, 3))))
    x = np.arange(12, dtype=np.float32).reshape(2, 6)
    assert np.array_equal(bq.import_model(network, input_shape=np.int64(6)).predict(x), x)


def test_input_that_holds_only_ids_becomes_int32():
    network = nn.Sequential(nn.Narrow(1, 1, 2), nn.LookupTable(3, 2))
    assert bq.import_model(network, input_shape=(3,)).graph.inputs["input"].dtype == "int32"


def test_fractional_id_is_rejected_in_input_that_also_holds_features():
    table = nn.LookupTable(3, 2)
    network = nn.Concat(1, nn.Sequential(nn.Select(1, 0), table), nn.Narrow(1, 1, 2))
    x = np.array([[2, 0.5, 0.25], [1.5, 0, 0]], np.float32)
    model = bq.import_model(network, input_shape=(3,))
    assert model.predict(x[:1]).tolist() == [[*table.weight[2], 0.5, 0.25]]
    for predict in model.predict, network.forward:
        with pytest.raises(bq.InputError, match="id"):
            predict(x)


def test_computed_id_is_truncated():
    table = nn.LookupTable(3, 2)
    network = nn.Sequential(nn.MulConstant(0.1), table)
    x = np.array([[25.0]], np.float32)
    for predict in bq.import_model(network, input_shape=(1,)).predict, network.forward:
        assert np.array_equal(predict(x), table.weight[[[2]]])
