"""Each shape rule's errors name the node, the parameter and the offending value."""

import numpy as np
import pytest

from bigquant_spark.errors import ModelError
from bigquant_spark.graph import TOKENS, TensorType
from bigquant_spark.ops import GraphBuilder

VECTOR, MATRIX, IMAGE, SEQUENCE = (
    TensorType("float32", shape) for shape in [(4,), (3, 4), (5, 5, 4), (TOKENS, 4)]
)
IDS = TensorType("int32", (2,))


def make_weights(**shapes):
    return {"weights": {key: np.ones(shape) for key, shape in shapes.items()}}


INVALID_NODES = [
    ("activation", [VECTOR], {"activation": ("swish",)}, "activation 'swish' is unknown"),
    ("activation", [VECTOR], {"activation": ("clip", 1)}, "parameters ['low', 'high'], not [1]"),
    ("activation", [VECTOR], {}, "attributes must be ['activation'], not []"),
    ("activation", [IDS], {"activation": ("relu",)}, "must be float32, not int32[2]"),
    ("affine", [VECTOR], make_weights(scale=4, shift=3), "'shift' must be float32[4], but is float32[3]"),
    ("affine", [VECTOR], make_weights(shift=4), "weight 'scale' is missing"),
    ("affine", [VECTOR], make_weights(scale=(2, 4), shift=(2, 4)), "(2, 4), which does not broadcast"),
    ("attention", [MATRIX], {"heads": 2}, "heads=2, the input must be [tokens, a multiple of 6]"),
    ("attention", [MATRIX], {"heads": 1.5}, "heads must be an integer from 1 to 12, not 1.5"),
    ("binary", [VECTOR], {"kind": "add"}, "number of inputs must be from 2 to 2, not 1"),
    ("binary", [VECTOR, MATRIX], {"kind": "add"}, "float32[4] and float32[3, 4] must have the same rank"),
    ("binary", [VECTOR, VECTOR], {"kind": "xor"}, "'sub'], not 'xor'"),
    ("cast", [VECTOR], {"dtype": "float16"}, "'uint8'], not 'float16'"),
    ("concat", [VECTOR, MATRIX], {"axis": -1}, "float32[4], float32[3, 4] may differ only on axis -1"),
    ("concat", [SEQUENCE] * 2, {"axis": -2}, "from -1 to -1 for input float32[tokens, 4], not -2"),
    ("conv", [IMAGE], make_weights(weight=(2, 1, 1, 3)), "must have 3 channels, not float32[5, 5, 4]"),
    ("conv", [IMAGE], make_weights(weight=(2, 4)), "with 4 non-empty axes, but is float32[2, 4]"),
    ("conv", [MATRIX], make_weights(weight=(2, 1, 1, 4)), "3 fixed axes, not float32[3, 4]"),
    ("conv_transpose", [IMAGE], make_weights(weight=(2, 1, 1, 4)) | {"stride": (0, 1)}, "1, not (0, 1)"),
    ("embedding", [VECTOR], make_weights(weight=(9, 3)), "ids must be int32 or int64, not float32[4]"),
    ("embedding", [IDS, VECTOR], make_weights(weight=(9, 3)), "must be float32[2, 3], not float32[4]"),
    ("expand", [MATRIX], {"shape": (6, 4)}, "float32[3, 4] does not broadcast to shape (6, 4)"),
    ("formula", [VECTOR, MATRIX], {"function": "add"}, "float32[4] must have the rank"),
    ("formula", [VECTOR], {"function": "power"}, "operands of power must be 2, not 1"),
    ("formula", [VECTOR], {"function": "add", **make_weights(**{"1": 3})}, "(4,), (3,) do not broadcast"),
    ("global_pool", [VECTOR], {"kind": "mean"}, "at least 2 axes, all fixed, not float32[4]"),
    ("guard", [VECTOR, SEQUENCE], {"ragged": (False, False)}, "ragged must be (False, True)"),
    ("linear", [VECTOR], make_weights(weight=(2, 3)), "must have 3 features, not float32[4]"),
    ("linear", [VECTOR] * 2, make_weights(weight=(2, 4)), "residual must be float32[2], not float32[4]"),
    ("lrn", [VECTOR], {"size": 3, "bias": 0}, "bias must be positive, not 0"),
    ("matmul", [MATRIX, MATRIX], {}, "float32[3, 4] differ: 4 and 3"),
    ("pad", [VECTOR], {"widths": [(0, -1)]}, "widths must not be negative, but are ((0, -1),)"),
    ("pad", [SEQUENCE], {"widths": [(1, 0), (0, 0)]}, "widths[0] must be (0, 0), not (1, 0)"),
    ("pool", [IMAGE], {"kind": "max", "kernel": (1, 1), "padding": (1, 0, 0, 0)}, "padding (1, 0, 0, 0), a"),
    ("positions", [IDS], {}, "must be int32[tokens], not int32[2]"),
    ("recurrent", [MATRIX], {"cell": "gru", **make_weights(weight=(4, 2))}, "shape (6, 2), not (4, 2)"),
    ("reshape", [MATRIX], {"shape": (5,)}, "input float32[3, 4], but gives float32[5]"),
    ("resize", [IMAGE], {"weights": {"rows_index": np.int32([[5]])}}, "from 5 to 5, for 5 rows"),
    ("running_sum", [SEQUENCE], {}, "over_tokens must be True for the input float32[tokens, 4], not False"),
    ("slice", [VECTOR], {"ranges": [(2, 2, 1)]}, "the output would have shape (0,)"),
    ("take", [VECTOR], {"axis": -1, "weights": {"indices": np.array([1, 4])}}, "from 1 to 4 are out of"),
    ("translate", [IDS], make_weights(keys=1, values=3), "must have 2 entries"),
    ("transpose", [MATRIX], {"axes": (1, 1)}, "axes must be a permutation, not (1, 1)"),
    ("unit_length", [VECTOR], {"epsilon": -1}, "epsilon must be a number from 0 to inf, not -1"),
]


@pytest.mark.parametrize(
    ("op", "input_types", "arguments", "expected"), INVALID_NODES, ids=[case[0] for case in INVALID_NODES]
)
def test_shape_rule_names_the_parameter_and_its_value(op, input_types, arguments, expected):
    builder = GraphBuilder()
    inputs = [builder.add_input(f"x{index}", x.dtype, x.shape) for index, x in enumerate(input_types)]
    with pytest.raises(ModelError) as error:
        builder.add_node(op, *inputs, name="layer", **arguments)
    assert str(error.value).startswith(f"Layer 'layer' ({op}): ")
    assert expected in str(error.value)


def test_malformed_attribute_raises_a_model_error_that_names_the_node():
    builder = GraphBuilder()
    with pytest.raises(ModelError, match=r"Layer 'layer' \(transpose\) is malformed"):
        builder.add_node("transpose", builder.add_input("x", "float32", (4,)), name="layer", axes=None)
