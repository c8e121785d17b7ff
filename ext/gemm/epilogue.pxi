# The GEMM epilogue turns a tile of accumulators into the layer's output:
#
#     y = accumulator * (scale * input_scale) + (input_offset * float_weight_sum + bias)
#     y += residual * residual_scale
#     y = activation(y), then requantized for a u8 target, clamped and stored
#
# input_scale and input_offset come from dynamic quantization. Static parameters are folded into scale and bias.

cdef enum:
    EPILOGUE_ROWS = 3  # rows that are processed together, since one row is a single dependency chain
    EPILOGUE_VECTORS = EPILOGUE_ROWS * PANEL_VECTORS


cdef struct EpilogueParams:
    size_t scale  # float32 [channels], like the next two
    size_t bias
    size_t float_weight_sums
    size_t residual  # in the layout of the target, or NULL
    bint residual_is_u8
    float residual_scale
    OutputParams output  # without an activation function, its requantization is folded into scale and bias
    Py_ssize_t row_stride  # of the target, in elements
    size_t min_max  # MinMax [images] if the next layer quantizes the output dynamically, or NULL


cdef struct OutputTile
ctypedef void (*EpilogueFunction)(const EpilogueParams* epilogue, const OutputTile* tile, vi* acc) noexcept nogil


cdef struct OutputTile:  # a tile's position in the output
    Py_ssize_t row
    Py_ssize_t row_count
    Py_ssize_t channel
    Py_ssize_t channel_count
    Py_ssize_t item  # the image that all the rows belong to, unless `is_per_row`
    Py_ssize_t item_end_row
    const DynamicQuantParams* dynamic_params  # [items], or NULL for a static or float input
    bint is_per_row  # each row is an item, with its own dynamic_params
    MinMax* min_max  # [items], or NULL
    bint is_quantized  # the accumulators are int32, not float32
    EpilogueFunction apply_epilogue  # the specialization for the fields above


cdef struct EpilogueState:  # a local copy of the parameters, which no store to the target aliases
    vf[PANEL_VECTORS] scale
    vf[PANEL_VECTORS] bias
    const float* float_weight_sums
    const DynamicQuantParams* dynamic_params  # of the next row
    size_t residual
    bint residual_is_u8
    float residual_scale
    float clamp_min
    float clamp_max
    size_t target
    Py_ssize_t offset  # of the next row in the target and in the residual, in elements
    Py_ssize_t row_stride
    MinMax* min_max


cdef inline void prefetch_next_output_tile(
    const EpilogueParams* epilogue, Py_ssize_t offset, int tile_rows, int vector_count
) noexcept nogil:
    """For a float target. A tile's rows are too far apart for the hardware prefetcher."""
    cdef bint prefetches_residual = (
        epilogue.residual and epilogue.residual != epilogue.output.target and not epilogue.residual_is_u8
    )
    cdef Py_ssize_t m, line, byte_offset
    for m in range(tile_rows, 2 * tile_rows):
        for line in range(divide_up(vector_count * sizeof(vf), CACHE_LINE_BYTES)):
            byte_offset = (offset + m * epilogue.row_stride) * sizeof(float) + line * CACHE_LINE_BYTES
            prefetch(<const uint8_t*>epilogue.output.target + byte_offset)
            if prefetches_residual:
                prefetch(<const uint8_t*>epilogue.residual + byte_offset)


cdef inline Py_ssize_t bound_channel_count(const OutputTile* tile, int vector_count) noexcept nogil:
    """The count needs exactly `vector_count` vectors. Stating that lets the compiler remove the code for the others."""
    return min(max(tile.channel_count, (vector_count - 1) * LANES + 1), vector_count * LANES)


cdef inline void fold_dynamic_params(
    const DynamicQuantParams* params, const float* float_weight_sums, vf* scale, vf* bias
) noexcept nogil:
    scale[0] = scale[0] * vf_splat(params.scale)
    bias[0] = vf_fma(vf_splat(params.offset), vf_load(float_weight_sums), bias[0])


cdef inline void init_epilogue_state(
    EpilogueState* state, const EpilogueParams* epilogue, const OutputTile* tile, bint is_quantized, bint is_per_row
) noexcept nogil:
    cdef Py_ssize_t v
    state.float_weight_sums = <const float*>epilogue.float_weight_sums + tile.channel
    state.dynamic_params = tile.dynamic_params + tile.row
    state.residual = epilogue.residual
    state.residual_is_u8 = epilogue.residual_is_u8
    state.residual_scale = epilogue.residual_scale
    state.clamp_min = epilogue.output.activation.clamp_min
    state.clamp_max = epilogue.output.activation.clamp_max
    state.target = epilogue.output.target
    state.offset = tile.row * epilogue.row_stride + tile.channel
    state.row_stride = epilogue.row_stride
    state.min_max = tile.min_max + tile.item if tile.min_max and not is_per_row else NULL
    for v in range(PANEL_VECTORS):
        state.scale[v] = vf_load(<const float*>epilogue.scale + tile.channel + v * LANES)
        state.bias[v] = vf_load(<const float*>epilogue.bias + tile.channel + v * LANES)
    if is_quantized and not is_per_row and tile.dynamic_params:
        for v in range(PANEL_VECTORS):
            fold_dynamic_params(
                tile.dynamic_params + tile.item, state.float_weight_sums + v * LANES, &state.scale[v], &state.bias[v]
            )


cdef inline void add_residual(const EpilogueState* state, vf* y, int row_count, bint is_u8) noexcept nogil:
    cdef Py_ssize_t i, offset
    for i in range(row_count * PANEL_VECTORS):
        offset = state.offset + i // PANEL_VECTORS * state.row_stride + i % PANEL_VECTORS * LANES
        y[i] = vf_fma(load_u8_or_f32(state.residual, offset, is_u8), vf_splat(state.residual_scale), y[i])


cdef inline void scale_rows(
    EpilogueState* state, const vi* acc, vf* y, int row_count, bint is_quantized, bint is_per_row
) noexcept nogil:
    """y = acc * scale + bias + residual."""
    cdef Py_ssize_t i, v
    cdef vf scale, bias
    for i in range(row_count * PANEL_VECTORS):
        y[i] = to_floats(acc[i]) if is_quantized else from_bits(acc[i])
    for i in range(row_count * PANEL_VECTORS):
        v = i % PANEL_VECTORS
        scale = state.scale[v]
        bias = state.bias[v]
        if is_per_row:
            fold_dynamic_params(
                state.dynamic_params + i // PANEL_VECTORS, state.float_weight_sums + v * LANES, &scale, &bias
            )
        y[i] = vf_fma(y[i], scale, bias)
    if state.residual and state.residual_is_u8:
        add_residual(state, y, row_count, True)
    elif state.residual:
        add_residual(state, y, row_count, False)
    state.dynamic_params += row_count


cdef inline void store_partial_u8_group(uint8_t* target, const vf* y, Py_ssize_t channel_count) noexcept nogil:
    """One pack and one store, for a panel whose bytes fit in a vector."""
    cdef vf[STORE_GROUP_VECTORS] group
    cdef vf packed = vf_splat(0)
    cdef Py_ssize_t v
    for v in range(STORE_GROUP_VECTORS):
        group[v] = y[v] if v * LANES < channel_count else y[v % 2]  # a repeated pair is packed only once
    vf_store_u8_group(<uint8_t*>&packed, group)
    store_first_bytes(target, packed, channel_count & (STORE_GROUP_LANES - 1))  # the mask is an upper bound


cdef inline void store_panel_row(uint8_t* target, const vf* y, bint is_u8, Py_ssize_t channel_count) noexcept nogil:
    cdef Py_ssize_t v
    if is_u8 and channel_count == PANEL_CHANNELS:
        for v in range(PANEL_VECTORS // STORE_GROUP_VECTORS):
            vf_store_u8_group(target + v * STORE_GROUP_LANES, y + v * STORE_GROUP_VECTORS)
        return
    if is_u8 and PANEL_CHANNELS == sizeof(vf) and STORE_GROUP_LANES == sizeof(vf) and channel_count > LANES:
        store_partial_u8_group(target, y, channel_count)
        return
    for v in range(PANEL_VECTORS):
        if v * LANES < channel_count and is_u8:
            store_u8_partial(target + v * LANES, y[v], channel_count - v * LANES)
        elif v * LANES < channel_count:
            store_f32_partial(<float*>target + v * LANES, y[v], channel_count - v * LANES)


cdef inline void clamp_and_store_rows(
    EpilogueState* state, vf* y, int row_count, bint is_u8, Py_ssize_t channel_count, bint has_lower_bound
) noexcept nogil:
    cdef Py_ssize_t m, i, remaining
    cdef uint8_t* target
    cdef MinMax min_max
    for i in range(row_count * PANEL_VECTORS):
        if has_lower_bound:
            y[i] = vf_max(vf_splat(state.clamp_min), y[i])
        y[i] = vf_min(vf_splat(state.clamp_max), y[i])
    for m in range(row_count):
        target = <uint8_t*>state.target + state.offset * get_element_bytes(is_u8)
        store_panel_row(target, y + m * PANEL_VECTORS, is_u8, channel_count)
        state.offset += state.row_stride
    if not is_u8 and state.min_max:
        min_max = state.min_max[0]
        for i in range(row_count * PANEL_VECTORS):
            remaining = channel_count - i % PANEL_VECTORS * LANES
            if remaining > 0:
                update_min_max(&min_max, y[i] if remaining >= LANES else vf_mask_tail(y[i], remaining, vf_splat(0)))
        state.min_max[0] = min_max


cdef inline void apply_clamp_epilogue(
    const EpilogueParams* epilogue, const OutputTile* tile, const vi* acc, bint is_quantized, bint is_per_row,
    bint is_u8, bint is_full_panel, Py_ssize_t channel_count,
) noexcept nogil:
    """The epilogue of a layer without an activation function, in one pass."""
    cdef vf[EPILOGUE_VECTORS] y
    cdef Py_ssize_t remaining_rows = tile.row_count
    cdef EpilogueState state
    init_epilogue_state(&state, epilogue, tile, is_quantized, is_per_row)
    while remaining_rows >= EPILOGUE_ROWS and is_full_panel:
        scale_rows(&state, acc, y, EPILOGUE_ROWS, is_quantized, is_per_row)
        clamp_and_store_rows(&state, y, EPILOGUE_ROWS, is_u8, channel_count, True)
        acc += EPILOGUE_VECTORS
        remaining_rows -= EPILOGUE_ROWS
    while remaining_rows:
        scale_rows(&state, acc, y, 1, is_quantized, is_per_row)
        clamp_and_store_rows(&state, y, 1, is_u8, channel_count, True)
        acc += PANEL_VECTORS
        remaining_rows -= 1


cdef inline void scale_rows_to_buffer(
    EpilogueState* state, const vi* acc, vf* buffer, Py_ssize_t row_count, Py_ssize_t vector_count, bint is_quantized,
    bint is_per_row,
) noexcept nogil:
    """Fills buffer[row_count][vector_count]. It omits a panel's unused vectors, so the activation skips them."""
    cdef vf[PANEL_VECTORS] y
    cdef Py_ssize_t m, v
    for m in range(row_count):
        scale_rows(state, acc + m * PANEL_VECTORS, y, 1, is_quantized, is_per_row)
        for v in range(PANEL_VECTORS):
            if v < vector_count:
                buffer[m * vector_count + v] = y[v]
        state.offset += state.row_stride


cdef inline void scale_tile_in_place(
    const EpilogueParams* epilogue, const OutputTile* tile, vi* acc, bint is_quantized, bint is_per_row
) noexcept nogil:
    cdef EpilogueState state
    init_epilogue_state(&state, epilogue, tile, is_quantized, is_per_row)
    scale_rows_to_buffer(
        &state, acc, <vf*>acc, tile.row_count, divide_up(tile.channel_count, LANES), is_quantized, is_per_row
    )


cdef inline void requantize_and_store_tile(
    const EpilogueParams* epilogue, const OutputTile* tile, const vf* buffer, bint is_u8, Py_ssize_t channel_count
) noexcept nogil:
    cdef vf[PANEL_VECTORS] y
    cdef vf inverse_scale = vf_splat(epilogue.output.inverse_scale)
    cdef vf zero_point = vf_splat(epilogue.output.zero_point)
    cdef Py_ssize_t row_count = tile.row_count, m, v
    cdef EpilogueState state
    init_epilogue_state(&state, epilogue, tile, False, False)
    for m in range(row_count):
        for v in range(PANEL_VECTORS):
            y[v] = buffer[m * divide_up(channel_count, LANES) + v]
            if is_u8:
                y[v] = vf_fma(y[v], inverse_scale, zero_point)
        clamp_and_store_rows(&state, y, 1, is_u8, channel_count, True)


cdef void activate_and_store_tile(const EpilogueParams* epilogue, const OutputTile* tile, vf* buffer) noexcept nogil:
    apply_activation(&epilogue.output.activation, buffer, tile.row_count * divide_up(tile.channel_count, LANES))
    if tile.channel_count < PANEL_CHANNELS:
        requantize_and_store_tile(epilogue, tile, buffer, epilogue.output.is_u8, tile.channel_count)
    elif epilogue.output.is_u8:
        requantize_and_store_tile(epilogue, tile, buffer, True, PANEL_CHANNELS)
    else:
        requantize_and_store_tile(epilogue, tile, buffer, False, PANEL_CHANNELS)


cdef inline void apply_full_panel_epilogue(
    const EpilogueParams* epilogue, const OutputTile* tile, vi* acc, bint is_quantized, bint is_per_row
) noexcept nogil:
    if epilogue.output.is_u8:
        apply_clamp_epilogue(epilogue, tile, acc, is_quantized, is_per_row, True, True, PANEL_CHANNELS)
    else:
        apply_clamp_epilogue(epilogue, tile, acc, is_quantized, is_per_row, False, True, PANEL_CHANNELS)


# Each specialization is a separate function, because the compiler would spill registers in one large function.
cdef void apply_float_epilogue(const EpilogueParams* epilogue, const OutputTile* tile, vi* acc) noexcept nogil:
    apply_full_panel_epilogue(epilogue, tile, acc, False, False)


cdef void apply_quantized_epilogue(const EpilogueParams* epilogue, const OutputTile* tile, vi* acc) noexcept nogil:
    apply_full_panel_epilogue(epilogue, tile, acc, True, False)


cdef void apply_per_row_epilogue(const EpilogueParams* epilogue, const OutputTile* tile, vi* acc) noexcept nogil:
    apply_full_panel_epilogue(epilogue, tile, acc, True, True)


cdef inline void apply_epilogue_to_vectors(
    const EpilogueParams* epilogue, const OutputTile* tile, vi* acc, int vector_count
) noexcept nogil:
    cdef Py_ssize_t channel_count = bound_channel_count(tile, vector_count)
    if tile.is_per_row or not tile.is_quantized:
        apply_clamp_epilogue(
            epilogue, tile, acc, tile.is_quantized, tile.is_per_row, epilogue.output.is_u8, False, channel_count
        )
    elif epilogue.output.is_u8:
        apply_clamp_epilogue(epilogue, tile, acc, True, False, True, False, channel_count)
    else:
        apply_clamp_epilogue(epilogue, tile, acc, True, False, False, False, channel_count)


cdef void apply_partial_panel_epilogue(const EpilogueParams* epilogue, const OutputTile* tile, vi* acc) noexcept nogil:
    if tile.channel_count <= LANES:
        apply_epilogue_to_vectors(epilogue, tile, acc, 1)
    elif PANEL_VECTORS > 2 and tile.channel_count <= 2 * LANES:
        apply_epilogue_to_vectors(epilogue, tile, acc, 2)
    elif PANEL_VECTORS > 3 and tile.channel_count <= 3 * LANES:
        apply_epilogue_to_vectors(epilogue, tile, acc, 3)
    else:
        apply_epilogue_to_vectors(epilogue, tile, acc, PANEL_VECTORS)


cdef void apply_activation_epilogue(const EpilogueParams* epilogue, const OutputTile* tile, vi* acc) noexcept nogil:
    if tile.is_per_row:
        scale_tile_in_place(epilogue, tile, acc, True, True)
    elif tile.is_quantized:
        scale_tile_in_place(epilogue, tile, acc, True, False)
    else:
        scale_tile_in_place(epilogue, tile, acc, False, False)
    activate_and_store_tile(epilogue, tile, <vf*>acc)


cdef inline EpilogueFunction select_epilogue(const EpilogueParams* epilogue, const OutputTile* tile) noexcept nogil:
    if epilogue.output.activation.function != NO_FUNCTION:
        return apply_activation_epilogue
    if tile.channel_count < PANEL_CHANNELS:
        return apply_partial_panel_epilogue
    if tile.is_per_row:
        return apply_per_row_epilogue
    return apply_quantized_epilogue if tile.is_quantized else apply_float_epilogue
