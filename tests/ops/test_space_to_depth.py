from functools import partial

import numpy as np
import pytest
from support import arithmetic
from support.graphs import build_single_node_graph, quantize_weights_to_int8, sample_normal

from bigquant_spark.native import QuantParams, kernel_set
from bigquant_spark.native.plan_options import FastPath, PlanOptions
from bigquant_spark.runtime import Session

pytestmark = pytest.mark.usefixtures("kernel_set_name")


def run_stem(rng, mode, size, padding=(3, 3, 3, 3), stride=(2, 2), params=QuantParams()):  # noqa: B008
    """Checks an int8 7 x 7 convolution against the integer oracle. Returns whether it took the fast path."""
    x = sample_normal(rng, 2, *size, 3)
    weight, bias = sample_normal(rng, 40, 7, 7, 3), sample_normal(rng, 40)
    geometry = {"stride": stride, "padding": padding}
    graph, batch = build_single_node_graph("conv", x, weights={"weight": weight, "bias": bias}, **geometry)
    convolve = partial(arithmetic.convolve_image, **geometry)
    expected = arithmetic.compute_dynamic_layer(convolve, arithmetic.quantize_image, x, weight, bias, params)
    with Session(quantize_weights_to_int8(graph, params), PlanOptions(space_to_depth=mode)) as session:
        np.testing.assert_array_equal(session.run(batch)["y"], expected)
        plan = session.describe_plan()
    is_enabled = "space_to_depth" in plan.paths
    assert plan.kernels[1:] == (["copy", "winograd"] if is_enabled else ["gemm"])
    return is_enabled


@pytest.mark.parametrize("params", [QuantParams(), QuantParams.bigquant()], ids=["8-bit", "7-bit"])
@pytest.mark.parametrize(
    ("size", "padding"),
    [((32, 32), (3, 3, 3, 3)), ((41, 50), (0, 0, 0, 0)), ((37, 35), (2, 3, 1, 0)), ((7, 8), (0, 0, 0, 0))],
)
def test_forced_transform_runs_and_changes_no_bit(rng, size, padding, params):
    assert run_stem(rng, FastPath.FORCED, size, padding, params=params)


def test_disabled_transform_does_not_run(rng):
    assert not run_stem(rng, FastPath.DISABLED, (32, 32))


def test_forced_transform_skips_another_stride(rng):
    assert not run_stem(rng, FastPath.FORCED, (16, 16), stride=(2, 1))


def test_automatic_transform_needs_acc16_kernels_and_a_large_image(rng):
    assert run_stem(rng, FastPath.AUTO, (32, 32)) == bool(kernel_set().module.USES_ACC16)
    assert not run_stem(rng, FastPath.AUTO, (30, 32))
