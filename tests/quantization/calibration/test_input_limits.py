import numpy as np
import pyarrow as pa
import pytest
from support import networks
from support.networks import make_features, make_images
from support.quantization_oracles import measure_l2_error

import bigquant_spark as bq


def test_features_far_beyond_their_calibrated_range_are_scored_accurately():
    float_model = networks.build_mlp()
    calibration = make_features(200)
    calibration[:, 7] = np.arange(200) == 0  # too sparse to have shown its magnitude
    rows = calibration[:50].copy()
    rows[:25, 3] = 40 * np.abs(calibration[:, 3]).max()
    rows[25:, 7] = 100
    assert measure_l2_error(float_model, bq.quantize(float_model, calibration), rows) < 0.05


def test_inputs_that_static_quantization_would_clip_are_invalid():
    float_model = networks.build_cnn(has_uint8_input=False)
    calibration = (make_images(32).astype(np.float32) - 128) / 64
    model = bq.quantize(float_model, calibration)
    rows = calibration[:8] * 1.2
    assert measure_l2_error(float_model, model, rows) < 0.05
    with pytest.raises(bq.InputError, match="Row 0: outside the calibrated range"):
        model.predict(rows * 3)

    rows[1] *= 3
    rows[2, 0] = np.nan
    results = model.score_arrow([pa.array(rows[:4].tolist())]).result.to_pylist()
    causes = [(result["prediction_error"] or "").partition(":")[0] for result in results]
    assert causes == ["", "outside the calibrated range", "non-finite input", ""]
    assert results[3]["prediction"] == model.predict(rows[3:4])[0].tolist()


def test_dynamic_quantization_accepts_inputs_of_any_magnitude():
    float_model = networks.build_cnn(has_uint8_input=False)
    rows = (make_images(8).astype(np.float32) - 128) / 64 * 100
    assert measure_l2_error(float_model, bq.quantize(float_model), rows) < 0.05


def test_ids_and_pixels_have_no_limits():
    assert not bq.quantize(networks.build_encoder(), networks.make_token_rows(16)).limits
    assert not bq.quantize(networks.build_cnn(), make_images(16)).limits
