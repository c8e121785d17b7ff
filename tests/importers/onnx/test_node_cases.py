"""The `onnx` package's backend node tests, for every operator that the importer supports."""

import re
import warnings
from collections import defaultdict

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests
from support.onnx_oracle import predict_outputs

from bigquant_spark.errors import BigQuantError
from bigquant_spark.importers.common.options import ImportOptions
from bigquant_spark.importers.onnx.conversion import convert_model
from bigquant_spark.importers.onnx.graph_converter import SUPPORTED_OPS
from bigquant_spark.ops.elementwise import DTYPES

NUMERIC_DTYPES = DTYPES | {"float16"}
# No node test applies to the others. The tests of exported files cover the majority of those.
TESTED_OPS = sorted(
    {op for op in SUPPORTED_OPS if "." not in op and "Sequence" not in op}
    - {"Constant", "If", "IsInf", "IsNaN", "Loop"}
    | {
        "ReverseSequence",
        "ai.onnx.ml.ArrayFeatureExtractor",
        "ai.onnx.ml.Binarizer",
        "ai.onnx.ml.LabelEncoder",
    }
)
# These are also run with every input as a column, not only the first.
MULTI_COLUMN_OPS = """
    Add And Clip Concat Div Einsum Equal Gemm Greater Less MatMul Max Mean Min Mod Mul Or Pow PRelu Sub Sum Where
""".split()  # noqa: SIM905
# Patterns for the names of the cases that fail at import or make their row invalid, by reason.
REJECTED_CASES = {
    "training mode": "training_mode|training_dropout(?!_zero)",
    "LSTM peepholes": "peepholes",
    "3-D transposed convolution": "convtranspose_3d",
    "an L3 norm": "globallppool_1d_p3",
    "onnx cannot infer the output's shape": "attention_(4d_with|2.(_.*)?)_qk_matmul|gqa_rank4_mask|unpool_export_with_",
    "the minimum integer is the error sentinel": "bitshift_left_int32_overflow",
    "the branch or the trip count depends on the row": "test_(if|loop)",
    "the result overflows float32": "log1p_near_negative_one_float64",
    "the model has no input": "test_constant$",
}


def convert_to_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def read_arrays(case):
    """Returns the inputs and the expected outputs. Every Cast case has non-finite values, which become 0."""
    inputs, outputs = (list(map(convert_to_array, values)) for values in case.data_sets[0])
    if case.name.startswith("test_cast") and {inputs[0].dtype.name, outputs[0].dtype.name} <= NUMERIC_DTYPES:
        is_finite = np.isfinite(inputs[0]) & np.isfinite(outputs[0])
        inputs[0] = np.where(is_finite, inputs[0], 0)
        outputs[0] = np.where(is_finite, outputs[0], 0)
    return inputs, outputs


def is_applicable(case):
    """Whether columns can represent the case's inputs and outputs, and its expected result is right."""
    graph = case.model.graph
    if not all(value.type.HasField("tensor_type") for value in (*graph.input, *graph.output)):
        return False
    inputs, outputs = read_arrays(case)
    if not all(array.dtype.name in NUMERIC_DTYPES or array.dtype.kind in "OU" for array in inputs):
        return False
    if not all(array.dtype.name in NUMERIC_DTYPES for array in outputs):
        return False
    columns = [*inputs[:1], *outputs]
    if not all(array.size for array in columns) or "pad_negative_pads" in case.name:  # a tensor is empty
        return False
    if any(array.dtype.kind == "f" and not np.isfinite(array).all() for array in columns):
        return False
    # onnx counts ceil_mode's overhang in this 3-D mean, and ONNX Runtime does not.
    return not case.name.endswith("large_count_include_pad_is_1_ceil_mode_is_True")


@pytest.fixture(scope="module")
def cases():
    """The supported cases by operator, and the others by their key in REJECTED_CASES."""
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        all_cases = load_model_tests(kind="node")
    grouped = defaultdict(list)
    for case in all_cases:
        ops = {f"{node.domain}.{node.op_type}".lstrip(".") for node in case.model.graph.node}
        if ops <= SUPPORTED_OPS and "_expanded" not in case.name and is_applicable(case):
            reasons = [reason for reason, pattern in REJECTED_CASES.items() if re.search(pattern, case.name)]
            for key in reasons or ops:
                grouped[key].append(case)
    return grouped


def assert_case_passes(case, columns):
    """`columns` is the slice of the inputs that are columns. The others are bound as constants."""
    input_arrays, output_arrays = read_arrays(case)
    inputs = dict(zip((value.name for value in case.model.graph.input), input_arrays, strict=True))
    constants = {name: array for name, array in inputs.items() if name not in list(inputs)[columns]}
    model = convert_model(case.model, ImportOptions(batch_axis=None, constants=constants))
    outputs = predict_outputs(model, {name: np.stack([inputs[name]] * 2) for name in model.graph.inputs})
    for value, expected in zip(case.model.graph.output, output_arrays, strict=True):
        # The importer computes float16 in float32.
        has_float16 = any(array.dtype == np.float16 for array in (*input_arrays, expected))
        rtol, atol = (5e-3, 1e-3) if has_float16 else (case.rtol, max(case.atol, 1e-5))
        for actual in outputs[value.name]:
            assert actual.shape == expected.shape, case.name
            if expected.dtype.kind == "f":
                np.testing.assert_allclose(actual, expected, rtol, atol, err_msg=case.name)
            else:
                np.testing.assert_array_equal(actual, expected, err_msg=case.name, strict=True)


@pytest.mark.parametrize("op", TESTED_OPS)
def test_operator_passes_its_node_cases(op, cases):
    if not cases[op]:
        pytest.skip(f"onnx {onnx.__version__} has no applicable node test for {op}")
    for case in cases[op]:
        assert_case_passes(case, columns=slice(1))
        if op in MULTI_COLUMN_OPS and "string" not in case.name:
            assert_case_passes(case, columns=slice(None))
        if op == "Gather" and "negative" not in case.name:
            assert_case_passes(case, columns=slice(1, 2))


@pytest.mark.parametrize("reason", REJECTED_CASES)
def test_unsupported_case_raises_instead_of_scoring_wrongly(reason, cases):
    assert cases[reason]
    for case in cases[reason]:
        with pytest.raises(BigQuantError):
            assert_case_passes(case, columns=slice(1))


def test_docs_list_every_supported_operator(pytestconfig):
    documented = set(re.findall(r"`(\w+)`", (pytestconfig.rootpath / "docs" / "onnx.md").read_text()))
    assert {op.rpartition(".")[2] for op in SUPPORTED_OPS} <= documented
