"""The int8 attention of docs/arithmetic.md in NumPy, for one head. It shares no code with the package."""

import numpy as np
from support.arithmetic import compute_fma, f32

SLOPE = f32(0.04856212)
INTERCEPT = f32(0.9025839)
FLOOR = f32(0.59899472)
MIN_RANGE = f32(1e-30)
KEY_BLOCK = 64


def compute_exp(x):
    """The kernels' exponential of x <= 0."""
    clamped = np.maximum(x, f32(-61))
    power = np.rint(clamped.astype(np.float64) * f32(1.44269504)).astype(f32)
    r = compute_fma(power, f32(1.90465430e-9), compute_fma(power, f32(-0.693147182), clamped))
    polynomial = f32(8.3125082e-3)
    for coefficient in f32([4.1890274e-2, 0.16667115, 0.49999231]):
        polynomial = compute_fma(polynomial, r, coefficient)
    scale = np.ldexp(f32(1), power.astype(int))
    return np.where(x < -60, f32(0), compute_fma(scale, compute_fma(polynomial, r * r, r), scale))


def rotate_channels(x, table):
    cosines, sines = table[: len(x)].swapaxes(0, 1)
    first, second, rest = np.split(x, [table.shape[-1], 2 * table.shape[-1]], axis=1)
    return np.hstack(
        [compute_fma(first, cosines, -(second * sines)), compute_fma(second, cosines, first * sines), rest]
    )


def center_channels(x):
    mean = x.cumsum(axis=0, dtype=f32)[-1] / f32(len(x))
    return x - mean, mean


def quantize_rows(x, by_pairs):
    """Returns the integers, and a column of scales."""
    magnitudes = np.abs(x)
    if by_pairs:
        padded = np.pad(magnitudes, ((0, 0), (0, x.shape[1] % 2)))
        magnitudes = padded[:, ::2] + padded[:, 1::2]
    bound = np.maximum(magnitudes.max(axis=1, keepdims=True), MIN_RANGE)
    return np.rint(x.astype(np.float64) * (f32(127) / bound)).astype(np.int64), bound / f32(127)


def compute_scores(queries, keys):
    """Returns [queries, keys], times SLOPE."""
    queries, query_mean = center_channels(queries)
    keys, _ = center_channels(keys)
    query_range, key_range = (np.maximum(np.abs(x).max(axis=0), MIN_RANGE) for x in (queries, keys))
    factors = np.sqrt(key_range) / np.sqrt(query_range)
    queries = queries * factors
    keys = keys * (f32(1) / factors)
    gain = SLOPE / np.sqrt(f32(keys.shape[1]))
    mean_scores = f32(0)
    for column, weight in zip(keys.T, query_mean * factors, strict=True):
        mean_scores = compute_fma(column, weight, mean_scores)
    query_integers, query_scales = quantize_rows(queries, by_pairs=True)
    key_integers, key_scales = quantize_rows(keys, by_pairs=False)
    products = (query_integers @ key_integers.T).astype(f32)
    return compute_fma(products * key_scales.T, query_scales * gain, mean_scores * gain)


def compute_position_term(tokens, position_vectors):
    """The dot products along the last axis of two arrays that broadcast."""
    scaled = tokens * (f32(1) / np.sqrt(f32(tokens.shape[-1])))
    term = f32(0)
    for channel in range(tokens.shape[-1]):
        term = compute_fma(position_vectors[..., channel], scaled[..., channel], term)
    return term


def compute_int8_attention(queries, keys, values, biases, is_attended):
    """`is_attended` and each of `biases` are [queries, keys]."""
    scores = compute_scores(queries, keys)
    for bias in biases:
        scores = compute_fma(bias, SLOPE, scores)
    scores[~is_attended] = -np.inf
    values, value_mean = center_channels(values)
    value_integers, value_scales = quantize_rows(values.T, by_pairs=True)

    outputs = np.zeros_like(values)
    total = np.zeros((len(queries), 1), f32)
    min_shift = np.full_like(total, 1e35)
    for start in range(0, len(keys), KEY_BLOCK):
        block = slice(start, start + KEY_BLOCK)
        maximum = np.maximum(scores[:, block].max(axis=1, keepdims=True), f32(-1e30))
        shift = compute_fma(np.abs(maximum), -(2.0**-22), INTERCEPT - maximum)
        root = np.maximum(scores[:, block] + shift, f32(0))
        root = compute_fma(root, root, FLOOR)
        for _ in range(3):
            root = root * root
        probabilities = np.rint(np.square(root, dtype=np.float64)).astype(np.int64)
        sums = [f32(2**14), f32(2**14)]
        for key, column in enumerate(root.T):
            sums[key % 2] = compute_fma(column, column, sums[key % 2])
        block_total = (sums[0] - f32(2**14)) + (sums[1] - f32(2**14))

        new_shift = np.minimum(min_shift, shift)
        carry = compute_exp((new_shift - min_shift) * (f32(1) / SLOPE))
        weight = compute_exp((new_shift - shift) * (f32(1) / SLOPE))
        min_shift = new_shift
        total = compute_fma(block_total[:, None], weight, total * carry)
        products = (probabilities @ value_integers.T[block]).astype(f32)
        outputs = compute_fma(products, weight, outputs * carry)
    return compute_fma(outputs * (f32(1) / total), value_scales.T, value_mean)
