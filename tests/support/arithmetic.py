"""docs/arithmetic.md in NumPy, with int64 accumulators. It shares no code with the package.

A `multiply` argument is a function of one integer input item and the integer weights.
"""

import numpy as np

f32 = np.float32


def compute_fma(a, b, c):
    return (np.longdouble(a) * np.longdouble(b) + np.longdouble(c)).astype(f32)


def split_into_16_lanes(x):
    return np.pad(x.ravel(), (0, -x.size % 16)).reshape(-1, 16)


def sum_over_16_lanes(x):
    lanes = split_into_16_lanes(x).cumsum(axis=0, dtype=f32)[-1]
    while len(lanes) > 1:
        lanes = lanes[: len(lanes) // 2] + lanes[len(lanes) // 2 :]
    return lanes[0]


def round_and_clip(x, qmax):
    return np.clip(np.rint(x), 0, qmax).astype(np.int64)


def invert_scale(scale):
    return f32(1) / scale if scale >= 1e-30 else f32(0)


def quantize_row(x, qmax):
    """Returns the quantized values, scale, zero point and offset of one row of a linear layer's input."""
    minimum = x.min()
    scale = (x.max() - minimum) / f32(qmax)
    inverse_scale = invert_scale(scale)
    if minimum < 0 < x.max():
        minimum = -f32(round_and_clip(-minimum * inverse_scale, qmax)) * scale
    mean = sum_over_16_lanes(x) / f32(len(x))
    zero_point = round_and_clip((mean - minimum) * inverse_scale, qmax)
    return (
        round_and_clip((x - minimum) * inverse_scale, qmax),
        scale,
        zero_point,
        compute_fma(zero_point, scale, minimum),
    )


def quantize_image(x, qmax):
    """As `quantize_row`, for one image of a convolution's input."""
    minimum = min(x.min(), f32(0))
    scale = (max(x.max(), f32(0)) - minimum) / f32(qmax)
    inverse_scale = invert_scale(scale)
    zero_point = round_and_clip(-minimum * inverse_scale, qmax)
    return round_and_clip(compute_fma(x, inverse_scale, zero_point), qmax), scale, zero_point, f32(0)


def quantize_static(x, qparams, qmax):
    return round_and_clip(compute_fma(x, f32(1) / f32(qparams.scale), qparams.zero_point), qmax)


def quantize_weights(weight, qmax):
    """Returns the int8 values, and the scale and float sum of each output channel."""
    rows = weight.reshape(len(weight), -1)
    abs_max = np.abs(rows).max(axis=1)
    stored = np.floor(rows.astype(float) / np.where(abs_max, abs_max, 1)[:, None] * 127 + 0.5)
    values = np.sign(stored) * np.floor(np.abs(stored) * qmax / 127 + 0.5)
    return values.astype(np.int64).reshape(weight.shape), abs_max / f32(qmax), rows.cumsum(axis=1)[:, -1]


def quantize_int16_item(x, depth):
    """Returns the int16 values and the scale of one row or image, of which a dot product reads `depth` elements."""
    squares = np.zeros(16, f32)
    for lanes in split_into_16_lanes(x):
        squares = compute_fma(lanes, lanes, squares)
    abs_max = np.abs(x).max()
    norm_scale = abs_max * (np.sqrt(f32(depth)) / f32(46000))
    if abs_max > 1e-15:
        norm_scale = min(np.sqrt(sum_over_16_lanes(squares)) / f32(46000), norm_scale)
    scale = max(abs_max / f32(32767), norm_scale)
    return np.rint(x.astype(float) * float(invert_scale(scale))).astype(np.int64), scale


def quantize_int16_weights(weight):
    """Returns the int16 values, and the scale of each output channel."""
    rows = weight.reshape(len(weight), -1).astype(float)
    abs_max = np.abs(rows).max(axis=1)
    norms = np.sqrt(np.square(rows).cumsum(axis=1)[:, -1])
    ranges = f32(np.maximum(1, norms / np.where(abs_max, abs_max, 1) * (32767 / 46000))) * f32(abs_max)
    values = np.floor(rows / np.where(ranges, ranges, 1).astype(float)[:, None] * 32767 + 0.5)
    return values.astype(np.int64).reshape(weight.shape), ranges / f32(32767)


def multiply_row(row, weight):
    return weight @ row


def iterate_kernel_taps(image, kernel, stride, padding, dilation):
    """Yields, for each position in the kernel, its input at every output pixel."""
    top, left, bottom, right = padding
    image = np.pad(image, ((top, bottom), (left, right), (0, 0)))
    height = (image.shape[0] - dilation[0] * (kernel[0] - 1) - 1) // stride[0] + 1
    width = (image.shape[1] - dilation[1] * (kernel[1] - 1) - 1) // stride[1] + 1
    for y, x in np.ndindex(kernel):
        yield image[y * dilation[0] :: stride[0], x * dilation[1] :: stride[1]][:height, :width]


def convolve_image(image, weight, stride=(1, 1), padding=(0, 0, 0, 0), dilation=(1, 1), groups=1):
    """Convolves [height, width, in] with [out, height, width, in / groups]."""
    kernel = weight.shape[1:3]
    depth = weight.shape[3]
    taps = iterate_kernel_taps(image, kernel, stride, padding, dilation)
    total = 0
    for (y, x), pixels in zip(np.ndindex(kernel), taps, strict=True):
        total += np.einsum(
            "yxgc,goc->yxgo",
            pixels.reshape(*pixels.shape[:2], groups, depth),
            weight[:, y, x].reshape(groups, -1, depth),
        )
    return total.reshape(*total.shape[:2], len(weight))


def convolve_depthwise(image, weight, stride, padding, dilation):
    """In float32, as a chain of FMAs in the order of the weights."""
    taps = iterate_kernel_taps(image, weight.shape[1:3], stride, padding, dilation)
    total = f32(0)
    for pixels, tap_weights in zip(taps, weight.reshape(len(weight), -1).T, strict=True):
        total = compute_fma(pixels, tap_weights, total)
    return total


def compute_float_linear(x, weight, bias):
    total = f32(0)
    for inputs, weights in zip(x.T, weight.T, strict=True):
        total = compute_fma(inputs[:, None], weights, total)
    return total + bias


def compute_int16_layer(multiply, x, weight, bias):
    values, weight_scale = quantize_int16_weights(weight)
    items = (quantize_int16_item(item, weight[0].size) for item in x)
    return np.stack(
        [compute_fma(multiply(q, values).astype(f32), weight_scale * scale, bias) for q, scale in items]
    )


def compute_dynamic_layer(multiply, quantize, x, weight, bias, params):
    """An int8 layer whose input is quantized dynamically, by `quantize_row` or `quantize_image`."""
    values, weight_scale, float_sums = quantize_weights(weight, params.weight_threshold)
    outputs = []
    for item in x:
        q, scale, zero_point, offset = quantize(item, params.threshold)
        accumulators = multiply(q - zero_point, values).astype(f32)
        outputs.append(compute_fma(accumulators, weight_scale * scale, compute_fma(offset, float_sums, bias)))
    return np.stack(outputs)


def compute_static_layer(
    multiply, q, input_qparams, weight, bias, params, output_qparams, residual=None, residual_qparams=None
):
    """An int8 layer with a ReLU, whose input, residual and output are quantized statically."""
    values, weight_scale, _ = quantize_weights(weight, params.weight_threshold)
    inverse_scale = 1 / output_qparams.scale
    bias = bias.astype(float)
    if residual is not None:
        bias = bias - residual_qparams.scale * residual_qparams.zero_point
    accumulators = np.stack([multiply(item - input_qparams.zero_point, values) for item in q]).astype(f32)
    y = compute_fma(
        accumulators,
        f32(weight_scale.astype(float) * input_qparams.scale * inverse_scale),
        f32(bias * inverse_scale + output_qparams.zero_point),
    )
    if residual is not None:
        y = compute_fma(residual, f32(residual_qparams.scale * inverse_scale), y)
    return round_and_clip(np.maximum(y, output_qparams.zero_point), params.threshold)
