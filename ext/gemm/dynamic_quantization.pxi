# Dynamic quantization: the parameters of each row, token or image are computed at run time from that item alone.
# docs/arithmetic.md has the formulas. Up to LANES items are processed together, one in each lane, because a single
# item is a chain of three dependent divisions.

cdef enum:
    MAX_INT16 = 32767

cpdef enum:
    # Rows of int16 activations and weights are scaled to at most this L2 norm. Rounding adds at most 128, and
    # sqrt(2^31) is 46,340, so by the Cauchy-Schwarz inequality their dot product fits in int32.
    MAX_INT16_NORM = 46000


cdef struct DynamicQuantParams:  # x = offset + (q - zero_point) * scale; a NaN scale marks a non-finite item
    float scale
    float offset
    int32_t zero_point

DYNAMIC_PARAMS_BYTES = sizeof(DynamicQuantParams)


cdef struct Quantizer:  # q = min(round((x - origin) * inverse_scale + zero_point), qmax)
    float origin
    float inverse_scale
    float zero_point
    float qmax


cdef struct ItemStatistics:  # lane i is for item i
    float[LANES] minimum
    float[LANES] maximum
    float[LANES] total


cdef inline vf round_and_clamp(vf x, vf qmax) noexcept nogil:
    cdef vf magic_bias = vf_splat(8388608.0)  # 2^23, whose ulp is 1
    return select_lt(vf_splat(0), x, vf_min((x + magic_bias) - magic_bias, qmax), vf_splat(0))


cdef inline vf invert_scale(vf scale) noexcept nogil:
    return select_le(vf_splat(1e-30), scale, vf_splat(1) / scale, vf_splat(0))


cdef inline Statistics compute_image_statistics(
    MinMax* fused_min_max, Py_ssize_t image, const float* x, Py_ssize_t size
) noexcept nogil:
    """Takes the range that the producer's epilogue recorded, and resets it for the next micro-batch, or scans `x`."""
    cdef MinMax min_max = make_empty_min_max()
    if fused_min_max:
        min_max = fused_min_max[image]
        fused_min_max[image] = make_empty_min_max()
    else:
        scan_min_max(&min_max, x, size)
    return reduce_min_max(min_max)


cdef inline void compute_row_statistics(
    const float* x, Py_ssize_t size, Py_ssize_t row_count, ItemStatistics* result
) noexcept nogil:
    """The rows share one reduction across lanes."""
    cdef vf[LANES] minimum, maximum, total
    cdef LaneStatistics lanes
    cdef Py_ssize_t i
    for i in range(row_count, LANES):
        minimum[i] = maximum[i] = total[i] = vf_splat(0)
    for i in range(row_count):
        lanes = compute_lane_statistics(x + i * size, size)
        minimum[i] = reduce_to_vector(lanes.minimum, combine_min)
        maximum[i] = reduce_to_vector(lanes.maximum, combine_max)
        total[i] = reduce_to_vector(lanes.total, combine_sum)
    vf_store(result.minimum, reduce_rows(minimum, combine_min))
    vf_store(result.maximum, reduce_rows(maximum, combine_max))
    vf_store(result.total, reduce_rows(total, combine_sum))


cdef inline void compute_item_statistics(
    const float* x, Py_ssize_t size, Py_ssize_t item_count, bint is_per_row, MinMax* fused_min_max,
    ItemStatistics* result,
) noexcept nogil:
    cdef Statistics item
    cdef Py_ssize_t i
    if is_per_row and item_count > LANES // 4:
        compute_row_statistics(x, size, item_count, result)
        return
    for i in range(LANES):
        result.minimum[i] = result.maximum[i] = result.total[i] = 0
    for i in range(item_count):
        item = compute_statistics(x, size) if is_per_row else compute_image_statistics(fused_min_max, i, x, size)
        result.minimum[i] = item.minimum
        result.maximum[i] = item.maximum
        result.total[i] = item.total
        x += size


cdef void compute_u8_params(
    const float* x, Py_ssize_t size, Py_ssize_t item_count, float qmax, bint is_per_row, MinMax* fused_min_max,
    DynamicQuantParams* params, Quantizer* quantizers,
) noexcept nogil:
    """For at most LANES rows or images of `size` floats."""
    cdef float[LANES] scales, inverse_scales, origins, offsets, zero_points
    cdef vf zero = vf_splat(0), minimum, maximum, total, scale, inverse_scale, zero_point
    cdef ItemStatistics statistics
    cdef Py_ssize_t i
    compute_item_statistics(x, size, item_count, is_per_row, fused_min_max, &statistics)
    minimum = vf_load(statistics.minimum) + zero  # turns -0 into +0
    maximum = vf_load(statistics.maximum) + zero
    total = vf_load(statistics.total)
    scale = (maximum - minimum) / vf_splat(qmax)
    inverse_scale = invert_scale(scale)
    zero_point = round_and_clamp(-minimum * inverse_scale, vf_splat(qmax))
    if is_per_row:
        # A row with both signs represents 0 exactly. Otherwise all zeros of a sparse row would have the same error.
        minimum = select_lt(vf_max(minimum, -maximum), zero, -zero_point * scale, minimum)
        zero_point = round_and_clamp((total / vf_splat(size) - minimum) * inverse_scale, vf_splat(qmax))
    vf_store(scales, select_lt(scale + (total - total), vf_splat(INFINITY), scale, vf_splat(NAN)))
    vf_store(inverse_scales, inverse_scale)
    vf_store(origins, minimum)
    vf_store(zero_points, zero_point)
    vf_store(offsets, vf_fma(zero_point, scale, minimum))
    for i in range(item_count):
        if scales[i] != scales[i]:
            params[i] = DynamicQuantParams(NAN, 0, 0)
            quantizers[i] = Quantizer(0, 0, 0, qmax)
        elif is_per_row:
            params[i] = DynamicQuantParams(scales[i], offsets[i], <int32_t>zero_points[i])
            quantizers[i] = Quantizer(origins[i], inverse_scales[i], 0, qmax)
        else:
            params[i] = DynamicQuantParams(scales[i], 0, <int32_t>zero_points[i])
            quantizers[i] = Quantizer(0, inverse_scales[i], zero_points[i], qmax)


cdef inline void accumulate_magnitudes(vf x, vf* abs_max, vf* squares) noexcept nogil:
    abs_max[0] = vf_max(abs_max[0], vf_abs(x))
    squares[0] = vf_fma(x, x, squares[0])


cdef inline void measure_magnitudes(const float* x, Py_ssize_t size, vf* abs_max, vf* squares) noexcept nogil:
    """The largest magnitude and the sum of squares of `size` floats, not yet reduced across lanes."""
    cdef vf[REDUCTION_VECTORS] maxima, totals
    cdef vf tail
    cdef Py_ssize_t offset = 0, i
    for i in range(REDUCTION_VECTORS):
        maxima[i] = totals[i] = vf_splat(0)
    while offset + REDUCTION_LANES <= size:
        for i in range(REDUCTION_VECTORS):
            accumulate_magnitudes(vf_load(x + offset + i * LANES), &maxima[i], &totals[i])
        prefetch(x + offset + PREFETCH_DISTANCE_FLOATS)
        offset += REDUCTION_LANES
    for i in range(REDUCTION_VECTORS):
        if offset < size:
            tail = vf_mask_tail(vf_load(x + offset), size - offset, vf_splat(0))
            accumulate_magnitudes(tail, &maxima[i], &totals[i])
            offset += LANES
    abs_max[0] = reduce_to_vector(maxima, combine_max)
    squares[0] = reduce_to_vector(totals, combine_sum)


cdef inline void compute_int16_scales(
    const float* x, Py_ssize_t size, Py_ssize_t item_count, float patch_size, float* scales, float* inverse_scales
) noexcept nogil:
    """For at most LANES items of `size` floats. A dot product reads `patch_size` elements of one item."""
    cdef vf[LANES] maxima, totals
    cdef float[LANES] norms
    cdef vf zero = vf_splat(0), abs_max, squares, norm_scale, scale
    cdef Py_ssize_t i
    for i in range(item_count):
        measure_magnitudes(x + i * size, size, &maxima[i], &totals[i])
    for i in range(item_count, LANES):
        maxima[i] = totals[i] = zero
    abs_max = reduce_rows(maxima, combine_max)
    squares = reduce_rows(totals, combine_sum)
    vf_store(norms, squares)
    for i in range(LANES):
        norms[i] = sqrtf(norms[i])
    scale = abs_max / vf_splat(MAX_INT16)
    norm_scale = abs_max * vf_splat(sqrtf(patch_size) / <float>MAX_INT16_NORM)
    # The squares of elements below 1e-15 can underflow, which would understate the measured norm.
    norm_scale = select_lt(
        vf_splat(1e-15), abs_max, vf_min(vf_load(norms) / vf_splat(MAX_INT16_NORM), norm_scale), norm_scale
    )
    scale = vf_max(scale, norm_scale)
    scale = select_lt(scale, vf_splat(INFINITY), select_le(zero, squares, scale, vf_splat(NAN)), vf_splat(NAN))
    vf_store(scales, scale)
    vf_store(inverse_scales, invert_scale(scale))
