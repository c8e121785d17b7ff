import pytest

from bigquant_spark.errors import ModelError
from bigquant_spark.native import ConvDataParams, ConvWeightParams, QuantParams, StaticQuantParams


@pytest.mark.parametrize(
    ("create_params", "message"),
    [
        (lambda: ConvWeightParams(4, 5, (1, 1), groups=2), "groups=2 .* in_channels=5"),
        (lambda: ConvDataParams(1, 1, (2, 2), (3, 3)), r"kernel=\(3, 3\) .* padded input, \(2, 2\)"),
        (lambda: ConvDataParams(1, 1, (2, 2), (1, 1), stride=(0, 1)), r"stride=\(0, 1\).* must be positive"),
        (lambda: QuantParams(weight_threshold=128), "weight_threshold=128.* out of range"),
        (lambda: StaticQuantParams(0.0, 0), "scale=0.0.* must be positive"),
    ],
)
def test_invalid_params_raise_with_the_parameter_and_its_value(create_params, message):
    with pytest.raises(ModelError, match=message):
        create_params()
