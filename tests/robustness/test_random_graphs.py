"""Random networks through import, quantization, saving and scoring, against ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest
from support import kernel_sets
from support.graphs import compute_relative_error
from support.random_onnx import RandomNetwork

import bigquant_spark as bq


def run_onnx_runtime(path, rows):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options).run(None, {"x": rows})[0]


@pytest.mark.usefixtures("guarded_buffers")
@pytest.mark.parametrize("seed", range(24))
def test_random_network_matches_onnx_runtime_and_is_bit_identical_across_kernel_sets(seed, tmp_path):
    network = RandomNetwork(seed)
    source = tmp_path / "model.onnx"
    onnx.save(network.build_model(), source)
    rows = network.make_rows(9)
    float_model = bq.import_model(source)
    expected = run_onnx_runtime(source, rows)
    calibrated = bq.quantize(float_model, network.make_rows(128))
    for model, tolerance in (float_model, 1e-5), (bq.quantize(float_model), 0.05), (calibrated, 0.05):
        actual = model.predict(rows, threads=1)
        assert compute_relative_error(actual, expected) < tolerance
        model.save(tmp_path / "model.bq")
        for name in bq.available_kernel_sets():
            with kernel_sets.use_kernel_set(name), bq.load(tmp_path / "model.bq") as loaded:
                np.testing.assert_array_equal(loaded.predict(rows[:0:-4], threads=2), actual[:0:-4])
