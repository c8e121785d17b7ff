"""The split into calibration and held-out rows, and the column names that calibration records."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from support import networks
from support.networks import make_features

import bigquant_spark as bq
from bigquant_spark.quantization.calibration.dataset import Dataset

LAYER_WIDTHS = (6, 64, 64, 3)


@pytest.mark.parametrize(
    ("row_count", "max_holdout_rows", "expected_holdout_count"), [(7, 1, 7), (32, 32, 8), (400, 16, 16)]
)
def test_split_indices_partitions_the_rows(row_count, max_holdout_rows, expected_holdout_count):
    dataset = Dataset(networks.build_mlp(), make_features(row_count))
    calibration_indices, holdout_indices = dataset.split_indices(max_holdout_rows)
    assert sorted([*calibration_indices, *holdout_indices]) == list(range(row_count))
    assert len(holdout_indices) == expected_holdout_count


@pytest.fixture(scope="module")
def frame():
    return pd.DataFrame(make_features(200, 6), columns=["age", "income", "tenure", "visits", "score", "rank"])


@pytest.fixture(scope="module")
def model(frame, tmp_path_factory):
    """A model that was calibrated on named columns, then saved and loaded."""
    path = tmp_path_factory.mktemp("named_columns") / "model.bq"
    bq.quantize(networks.build_mlp(LAYER_WIDTHS), frame).save(path)
    return bq.load(path)


ROW_FORMATS = {
    "matrix": lambda frame: frame,
    "mixed-types": lambda frame: frame.astype({"age": "float64"}),
    "other-spelling": lambda frame: frame.rename(columns=lambda name: f" {name.upper()}"),
    "arrow": pa.Table.from_pandas,
    "dict": lambda frame: frame.to_dict("list"),
    "records": lambda frame: frame.to_records(index=False),
}


@pytest.mark.parametrize("convert_frame", ROW_FORMATS.values(), ids=ROW_FORMATS)
def test_predict_matches_calibrated_columns_by_name(model, frame, convert_frame):
    assert model.column_names == tuple(frame.columns)
    actual = model.predict(convert_frame(frame.iloc[:, [2, 0, 1, 5, 3, 4]]))
    np.testing.assert_array_equal(actual, model.predict(frame.to_numpy()))


def test_predict_matches_unknown_names_by_position_unless_a_known_column_has_moved(model, frame):
    expected = model.predict(frame.to_numpy())
    np.testing.assert_array_equal(model.predict(frame.set_axis(list("abcdef"), axis=1)), expected)
    renamed = frame.rename(columns={"rank": "grade"})
    np.testing.assert_array_equal(model.predict(renamed), expected)
    with pytest.raises(
        bq.InputError, match=r"'age' at index 0, but that column is at index 5.*no column 'rank'"
    ):
        model.predict(renamed.iloc[:, ::-1])


def test_compare_matches_calibrated_columns_by_name(model, frame):
    float_model = networks.build_mlp(LAYER_WIDTHS)
    assert bq.compare(float_model, model, frame.iloc[:, ::-1]) == bq.compare(float_model, model, frame)
