"""Gathers and scatters with constant indices are native copies, and match ONNX Runtime."""

import numpy as np
import pytest
from support.onnx_oracle import assert_matches_onnx_runtime, list_ops, make_random_rows, write_onnx_nodes

import bigquant_spark as bq
from bigquant_spark.runtime import Session

SHAPE = (1, 6, 5, 20)
_rng = np.random.default_rng(0)


def build_index_grid(*axis_indices):
    return np.stack(np.meshgrid(*axis_indices, indexing="ij"), axis=-1)


def import_natively(tmp_path, rng, nodes, indices, update_shape=(1,)):
    inputs = f"float{list(SHAPE)} x, float{list(update_shape)} updates"
    path = write_onnx_nodes(tmp_path, inputs, nodes, 18, indices=indices)
    model = bq.import_model(path)
    assert_matches_onnx_runtime(model, path, make_random_rows(model, 3, rng))
    with Session(model.graph) as session:
        assert not session.describe_plan().numpy_nodes
    return model


SCATTER_ND_INDICES = {
    "last_axis": build_index_grid([0], range(6), range(5), range(2)),
    "block": build_index_grid([0], range(1, 4), range(2, 5), range(3, 9)),
    "strided": build_index_grid([0], range(6), range(5), range(0, 20, 2)),
    "negative": build_index_grid([0], [-1, 2]),
    "whole": build_index_grid([0]),
    "scattered": np.stack(np.unravel_index(_rng.permutation(600)[:40], SHAPE), axis=-1)[None],
    "scattered_rows": np.array([[[0, 1, 1], [0, 4, 0], [0, 2, 3]]]),
}


@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max", "min"])
@pytest.mark.parametrize("indices", SCATTER_ND_INDICES.values(), ids=SCATTER_ND_INDICES)
def test_scatter_nd_is_native(tmp_path, rng, indices, reduction):
    update_shape = indices.shape[:-1] + SHAPE[indices.shape[-1] :]
    nodes = f'y = ScatterND<reduction = "{reduction}">(x, indices, updates)'
    import_natively(tmp_path, rng, nodes, indices, update_shape)


def test_slice_assignment_is_a_slice_and_a_concatenation(tmp_path, rng):
    indices = SCATTER_ND_INDICES["last_axis"]
    model = import_natively(tmp_path, rng, "y = ScatterND(x, indices, updates)", indices, indices.shape[:-1])
    assert list_ops(model) == ["slice", "concat"]


ELEMENT_INDICES = {
    "random": (3, _rng.integers(-20, 20, (1, 4, 5, 7))),
    "same_for_each_row": (-1, np.broadcast_to(_rng.permutation(20)[:12], (1, 6, 5, 12))),
    "inner_axis": (1, _rng.integers(6, size=(1, 2, 3, 20))),
}


@pytest.mark.parametrize(
    "node", ["GatherElements<{}>(x, indices)", "ScatterElements<{}>(x, indices, updates)"]
)
@pytest.mark.parametrize(("axis", "indices"), ELEMENT_INDICES.values(), ids=ELEMENT_INDICES)
def test_element_indices_are_native(tmp_path, rng, node, axis, indices):
    import_natively(tmp_path, rng, "y = " + node.format(f"axis = {axis}"), indices, indices.shape)


@pytest.mark.parametrize(
    ("node", "indices"),
    [
        ("Gather<axis = 3>", _rng.integers(-20, 20, (5, 6))),
        ("GatherND", SCATTER_ND_INDICES["scattered"]),
        ("GatherND<batch_dims = 1>", _rng.integers(5, size=(1, 9, 2))),
        ("GatherND<batch_dims = 2>", _rng.integers(-5, 5, (1, 6, 3, 1))),
    ],
)
def test_gather_is_native(tmp_path, rng, node, indices):
    import_natively(tmp_path, rng, f"y = {node}(x, indices)", indices)


def test_import_rejects_an_index_that_is_out_of_range(tmp_path):
    path = write_onnx_nodes(
        tmp_path, "float[1, 3] x", "y = ScatterElements<axis = 1>(x, i, x)", i=[[0, 1, 3]]
    )
    with pytest.raises(bq.ModelError, match="index 3 is out of bounds"):
        bq.import_model(path)
