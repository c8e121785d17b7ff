# The last operations of every kernel that can write u8: activation, requantization, clamp and store.

cdef enum:
    # Element-wise kernels buffer this many vectors, so that the activation runs as a separate, tight loop.
    CHUNK_VECTORS = 32
    CHUNK_FLOATS = CHUNK_VECTORS * LANES


cdef struct OutputParams:
    ActivationParams activation  # for a u8 target, the clamp's bounds are quantized values
    float inverse_scale
    float zero_point
    size_t target
    bint is_u8


cdef inline bint needs_u8_lower_clamp(const OutputParams* output) noexcept nogil:
    """The u8 store itself clamps at 0, so the fastest loops omit the lower bound."""
    return output.is_u8 and output.activation.clamp_min > 0


cdef inline vf requantize_and_clamp(const OutputParams* output, vf x, bint requantize) noexcept nogil:
    if requantize:
        x = vf_fma(x, vf_splat(output.inverse_scale), vf_splat(output.zero_point))
    return clamp(x, output.activation.clamp_min, output.activation.clamp_max)


cdef inline void store_output(
    const OutputParams* output, const vf* x, Py_ssize_t offset, Py_ssize_t count, bint is_u8, bint requantize
) noexcept nogil:
    """Clamps `count` elements and stores them at `offset`. `output` should be a local copy, which no store aliases."""
    cdef vf[STORE_GROUP_VECTORS] y
    cdef Py_ssize_t end = offset + count, v
    while offset + STORE_GROUP_LANES <= end:
        for v in range(STORE_GROUP_VECTORS):
            y[v] = requantize_and_clamp(output, x[v], requantize)
            if not is_u8:
                vf_store(<float*>output.target + offset + v * LANES, y[v])
        if is_u8:
            vf_store_u8_group(<uint8_t*>output.target + offset, y)
        offset += STORE_GROUP_LANES
        x += STORE_GROUP_VECTORS
    while offset < end:
        y[0] = requantize_and_clamp(output, x[0], requantize)
        if is_u8:
            store_u8_partial(<uint8_t*>output.target + offset, y[0], end - offset)
        else:
            store_f32_partial(<float*>output.target + offset, y[0], end - offset)
        offset += LANES
        x += 1


cdef void activate_and_store(const OutputParams* output, vf* x, Py_ssize_t offset, Py_ssize_t count) noexcept nogil:
    cdef OutputParams local = output[0]
    if local.activation.function:
        apply_activation(&output.activation, x, divide_up(count, LANES))
    if local.is_u8:
        store_output(&local, x, offset, count, True, True)
    else:
        store_output(&local, x, offset, count, False, False)
