import pyarrow as pa
import pytest
from support.scoring import score_rows
from support.small_models import build_identity_model


@pytest.mark.parametrize(
    ("dtype", "shape", "row", "expected"),
    [
        ("float32", (), 1.5, pa.float32()),
        ("int64", (1,), [2**62 + 1], pa.list_(pa.int64())),
        ("uint8", (2, 1), [[255], [0]], pa.list_(pa.list_(pa.int16()))),
        ("bool", (2,), [True, False], pa.list_(pa.bool_())),
    ],
)
def test_raw_outputs_have_the_output_shape_and_a_spark_type(dtype, shape, row, expected):
    model = build_identity_model(dtype, shape)
    assert model.result_type() == pa.struct({"prediction": expected, "prediction_error": pa.string()})
    assert score_rows(model, pa.array([None, row])) == ["null input", row]
