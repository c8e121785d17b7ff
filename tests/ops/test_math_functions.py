"""The element-wise function kernel against float64 oracles, over the whole float32 domain."""

import math

import numpy as np
import pytest
from support import kernel_sets
from support.graphs import build_single_node_graph
from support.kernel_cases import UNARY_MATH_FUNCTIONS
from support.native_runs import assert_within_ulps, run_natively

ORACLES = {
    "erf": np.vectorize(math.erf),
    "softplus": lambda x: np.logaddexp(0, x),
}
MAX_ULPS = dict.fromkeys(UNARY_MATH_FUNCTIONS, 2) | dict.fromkeys(["abs", "reciprocal", "sqrt"], 0.5)
MAX_ULPS |= {"arccosh": 3, "arcsin": 3, "arcsinh": 3, "arctanh": 3, "softplus": 3, "tan": 4}
MAX_POWER_ULPS = 4

_LIMITS = np.finfo(np.float32)
# Zeros, the ends of the subnormals, branch points, overflow and underflow thresholds, and the parity limits.
_MAGNITUDES = np.float32(
    [0, _LIMITS.smallest_subnormal, _LIMITS.tiny, 1e-8, 0.25, 0.5, 1, 1.5, 2, 3, 4, 17, 87.33655, 88.72284,
     89.41599, 103.97208, 65536, 2**23 - 0.5, 2**23 + 1, 2**24 - 1, 2**24, 1e9, _LIMITS.max, np.inf]
)  # fmt: skip
with np.errstate(over="ignore"):
    _NEIGHBORS = [np.nextafter(_MAGNITUDES, np.float32(direction)) for direction in (0, np.inf)]
SPECIAL_VALUES = np.float32([np.nan, *np.outer([1, -1], [_MAGNITUDES, *_NEIGHBORS]).ravel()])


def sample_bit_patterns(rng, count):
    return rng.integers(2**32, size=count, dtype=np.uint32).view(np.float32)


def sample_arguments(rng, count=20_000):
    """Shuffled, so that special values share vectors with ordinary ones, after a sorted, ordinary part."""
    ordinary = np.float32([rng.uniform(-limit, limit, count) for limit in (1, 5, 105, 70_000)]).ravel()
    multiples = np.float32(np.pi / 2 * rng.integers(1, 100_000, count))
    # Of all floats, 16367173 * 2^72 is the nearest to a multiple of pi / 2.
    mixed = [SPECIAL_VALUES, sample_bit_patterns(rng, count), ordinary, multiples, [16367173 * 2.0**72]]
    with np.errstate(invalid="ignore"):
        return np.concatenate([np.sort(ordinary), rng.permutation(np.concatenate(mixed))], dtype=np.float32)


def sample_power_arguments(rng, count=40_000):
    bases = np.float32([np.abs(sample_bit_patterns(rng, count)), rng.uniform(0.5, 2, count)]).ravel()
    with np.errstate(all="ignore"):  # the results cover float32, from underflow to overflow
        exponents = np.float32(rng.uniform(-106, 90, bases.size) / np.log(bases.astype(float)))
        pairs = [
            np.meshgrid(SPECIAL_VALUES, SPECIAL_VALUES),
            (bases, exponents),
            (-bases, np.rint(exponents)),
            (sample_bit_patterns(rng, count), sample_bit_patterns(rng, count)),
        ]
    return [np.concatenate(operand, axis=None) for operand in zip(*pairs, strict=True)]


def run_function(function, *operands, weights=None):
    rows = [x[None] for x in operands]
    graph, batch = build_single_node_graph("formula", *rows, weights=weights, function=function)
    return run_natively(graph, batch)[0]


def compute_expected(function, *operands):
    with np.errstate(all="ignore"):
        oracle = ORACLES.get(function) or getattr(np, function)
        return oracle(*(x.astype(np.float64) for x in operands))


@pytest.mark.parametrize("function", UNARY_MATH_FUNCTIONS)
def test_unary_function_is_accurate_on_all_of_float32(kernel_set_name, rng, function):
    x = sample_arguments(rng)
    assert_within_ulps(run_function(function, x), compute_expected(function, x), MAX_ULPS[function])


def test_power_is_accurate_on_all_of_float32(kernel_set_name, rng):
    x, y = sample_power_arguments(rng)
    assert_within_ulps(run_function("power", x, y), compute_expected("power", x, y), MAX_POWER_ULPS)


@pytest.mark.parametrize("exponent", [-2, -1, -0.5, 0, 0.5, 1, 2, 2.5, 5])
def test_power_with_a_constant_exponent_follows_ieee_754(kernel_set_name, rng, exponent):
    x = sample_arguments(rng, 1000)
    actual = run_function("power", x, weights={"1": np.float32(exponent)})
    expected = compute_expected("power", x, np.full(x.shape, exponent))  # NumPy takes a scalar 0.5 for sqrt
    assert_within_ulps(actual, expected, 0.5 if exponent in (-1, 0, 0.5, 2) else MAX_POWER_ULPS)


@pytest.mark.parametrize("function", ["divide", "maximum", "minimum"])
@pytest.mark.parametrize("position", ["0", "1"])
def test_arithmetic_with_a_constant_is_correctly_rounded(kernel_set_name, rng, function, position):
    x, constant = sample_arguments(rng, 1000), np.float32(-0.3)
    expected = compute_expected(function, *((constant, x) if position == "0" else (x, constant)))
    assert_within_ulps(run_function(function, x, weights={position: constant}), expected, 0.5)


@pytest.mark.parametrize("function", [*UNARY_MATH_FUNCTIONS, "power"])
def test_bits_depend_on_neither_kernel_set_nor_neighboring_elements(kernel_set_name, rng, function):
    operands = sample_power_arguments(rng, 5000) if function == "power" else [sample_arguments(rng, 5000)]
    order = rng.permutation(operands[0].size)
    actual = run_function(function, *(x[order] for x in operands))
    with kernel_sets.use_kernel_set("portable"):
        expected = run_function(function, *operands)[order]
    actual, expected = (np.where(np.isnan(y), np.float32(np.nan), y) for y in (actual, expected))
    np.testing.assert_array_equal(actual.view(np.uint32), expected.view(np.uint32))
