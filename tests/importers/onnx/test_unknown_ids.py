"""An id outside its table makes the row invalid, even where the outputs cannot hold NaN."""

import pyarrow as pa
import pytest
from support.onnx_oracle import write_onnx_model, write_onnx_nodes

import bigquant_spark as bq


@pytest.mark.parametrize(("dtype", "head"), [("float", "y = Relu(c)"), ("int64", "y = ArgMax<axis = 1>(c)")])
@pytest.mark.parametrize("id_mapping", ["a = Identity(x)", "a = Gather(remap, x)"])
def test_unknown_id_invalidates_its_row_in_float_and_quantized_models(id_mapping, dtype, head, tmp_path, rng):
    text = f"""g (int64[N] x) => ({dtype}[N, ?] y) {{
        {id_mapping}
        b = Gather(table, a)
        h = MatMul(b, w)
        k = Relu(h)
        c = MatMul(k, w)
        {head}
    }}"""
    weights = {"remap": [2, 0, 1], "table": rng.normal(size=(3, 64)), "w": rng.normal(size=(64, 64))}
    float_model = bq.import_model(write_onnx_model(tmp_path, text, **weights))
    for model in float_model, bq.quantize(float_model):
        result = model.score_arrow([pa.array([0, 3, -1, 2, 1 << 40])]).result
        assert result.field("prediction").is_valid().to_pylist() == [True, False, False, True, False]


@pytest.mark.parametrize("head", ["y = Identity(b)", "y = ReduceMax<axes = [1]>(b)"])
def test_unknown_token_id_invalidates_only_its_own_row(head, tmp_path):
    nodes = f"a = Gather(remap, x); b = Gather(table, a); {head}"
    path = write_onnx_nodes(tmp_path, "int64[N, T] x", nodes, remap=[1, 0], table=[[1.0, 2], [3, 4]])
    result = bq.import_model(path, max_length=4).score_arrow([pa.array([[0], [1, 5, 0], [1]])]).result
    assert result.field("prediction").to_pylist() == [[[3, 4]], None, [[1, 2]]]


def test_unknown_id_is_detected_in_a_calibrated_classifier_that_returns_only_a_label(tmp_path, rng):
    text = """g (int64[N, 12] ids) => (int64[N] label) {
        words = Gather(table, ids)
        maps = Transpose <perm = [0, 2, 1]> (words)
        hidden = Conv(maps, first)
        active = Relu(hidden)
        scores = Conv(active, second)
        mean = ReduceMean <axes = [2], keepdims = 0> (scores)
        label = ArgMax <axis = 1, keepdims = 0> (mean)
    }"""
    first, second = rng.normal(size=(2, 64, 64, 3))
    path = write_onnx_model(tmp_path, text, table=rng.normal(size=(8, 64)), first=first, second=second)
    model = bq.quantize(path, rng.integers(0, 8, (200, 12)), tolerance=0.5)
    assert model.graph.static_qparams
    with pytest.raises(bq.InputError, match="Row 1"):
        model.predict([[1] * 12, [8] * 12])


@pytest.mark.parametrize(
    ("dtype", "head"),
    [
        ("bool", "y = Greater(score, zero)"),
        ("float", "above = Greater(score, zero) y = Cast <to = 1> (above)"),
        ("int16", "y = Cast <to = 5> (score)"),
    ],
)
def test_unknown_id_is_detected_after_a_comparison_or_a_cast(dtype, head, tmp_path):
    text = f"g (int64[N] ids) => ({dtype}[N, 1] y) {{ v = Gather(table, ids) score = MatMul(v, w) {head} }}"
    path = write_onnx_model(tmp_path, text, table=[[1.0, 0], [0, 0]], w=[[1.0], [1]], zero=0.0)
    model = bq.import_model(path)
    outputs = model.predict([0, 1])
    actual = outputs if dtype == "float" else outputs["y"]  # the others gain the output "checked"
    assert actual.tolist() == [[1], [0]]
    with pytest.raises(bq.InputError, match="Row 1"):
        model.predict([0, 2])
