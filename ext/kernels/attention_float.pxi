# One head of attention in float.
#
#     pack V
#     for each panel of queries:
#         scores[keys][queries] = K x Q' / sqrt(head_size)
#         scores = exp(scores + bias - max over the keys)
#         output = scores' x V / sum over the keys

cdef struct FloatAttention:
    Span keys  # that the current panel attends to
    float* query_panel  # [size, rounded up to whole vectors][FLOAT_TILE_COLUMNS], scaled
    float* value_panels  # [panels][token_count][FLOAT_TILE_COLUMNS]
    vf* scores  # [keys.length][FLOAT_TILE_VECTORS]
    float[FLOAT_TILE_COLUMNS] inverse_totals


cdef void pack_values(const AttentionHead* head, float* panels) noexcept nogil:
    cdef Py_ssize_t token_count = head.token_count, v, token
    cdef TokenVectors values = head.values
    cdef float* target
    for v in range(divide_up(head.size, LANES)):
        target = panels + v // FLOAT_TILE_VECTORS * token_count * FLOAT_TILE_COLUMNS
        target += v % FLOAT_TILE_VECTORS * LANES
        for token in range(token_count):
            vf_store(target + token * FLOAT_TILE_COLUMNS, load_channels(values, token, v * LANES))


cdef void pack_tokens(const AttentionHead* head, TokenVectors source, Span tokens, float* panel) noexcept nogil:
    """Divides by sqrt(head_size). The last token is repeated to pad the last vector."""
    cdef vf scale = vf_splat(<float>1 / sqrtf(head.size))
    cdef Py_ssize_t v, k, i, token
    cdef vf[LANES] block
    for v in range(divide_up(tokens.length, LANES)):
        for k in range(divide_up(head.size, LANES)):
            for i in range(LANES):
                token = tokens.first + min(v * LANES + i, tokens.length - 1)
                block[i] = load_channels(source, token, k * LANES) * scale
            transpose_vectors(block)
            for i in range(LANES):
                vf_store(panel + (k * LANES + i) * FLOAT_TILE_COLUMNS + v * LANES, block[i])


cdef void multiply_score_tile(const TileOperands* operands, vi* scores) noexcept nogil:
    multiply_tile(operands, scores, False, apply_mac_f32, WORD_BYTES, FLOAT_TILE_ROWS, FLOAT_TILE_VECTORS)


cdef void compute_scores(AttentionHead* head, FloatAttention* state, Py_ssize_t vector_count) noexcept nogil:
    cdef const float* keys = head.keys.data + state.keys.first * head.keys.stride
    cdef const uint8_t* rows[FLOAT_TILE_ROWS]
    cdef int64_t run_offset = 0
    cdef Py_ssize_t key_count = state.keys.length, key = 0, m
    cdef TileOperands operands
    init_tile_operands(&operands, rows, &run_offset)
    operands.run_words = head.size
    operands.rhs = <const uint8_t*>state.query_panel
    operands.vector_count = vector_count
    while key < key_count:
        operands.row_count = min(FLOAT_TILE_ROWS, key_count - key)
        for m in range(FLOAT_TILE_ROWS):
            rows[m] = <const uint8_t*>(keys + min(key + m, key_count - 1) * head.keys.stride)
        prefetch_next_head(head, FLOAT_TILE_ROWS)
        multiply_score_tile(&operands, <vi*>state.scores + key * FLOAT_TILE_VECTORS)
        key += FLOAT_TILE_ROWS


cdef inline void exponentiate_score_vectors(
    FloatAttention* state, Py_ssize_t first_vector, int vector_count
) noexcept nogil:
    cdef Py_ssize_t key_count = state.keys.length, v, key
    cdef vf* scores = state.scores + first_vector
    cdef vf[FLOAT_TILE_VECTORS] maximum, total
    cdef vf numerator
    for v in range(vector_count):
        maximum[v] = vf_splat(-INFINITY)
        total[v] = vf_splat(0)
    for key in range(key_count):
        for v in range(vector_count):
            maximum[v] = vf_max(maximum[v], scores[key * FLOAT_TILE_VECTORS + v])
    for key in range(key_count):
        for v in range(vector_count):
            numerator = compute_nonpositive_exp(scores[key * FLOAT_TILE_VECTORS + v] - maximum[v])
            scores[key * FLOAT_TILE_VECTORS + v] = numerator
            total[v] = total[v] + numerator
    for v in range(vector_count):
        vf_store(state.inverse_totals + (first_vector + v) * LANES, vf_splat(1) / total[v])


cdef void exponentiate_scores(FloatAttention* state, Py_ssize_t vector_count) noexcept nogil:
    """Turns the scores into the softmax's numerators."""
    if vector_count == FLOAT_TILE_VECTORS:
        exponentiate_score_vectors(state, 0, FLOAT_TILE_VECTORS)
        return
    if vector_count >= 2:  # and at most 3
        exponentiate_score_vectors(state, 0, 2)
    if vector_count % 2:
        exponentiate_score_vectors(state, vector_count - 1, 1)


cdef void multiply_scores_by_values(const AttentionHead* head, FloatAttention* state, Span queries) noexcept nogil:
    cdef vi[FLOAT_TILE_ROWS * FLOAT_TILE_VECTORS] acc
    cdef const uint8_t* rows[FLOAT_TILE_ROWS]
    cdef int64_t run_offset = 0
    cdef Py_ssize_t query_count = queries.length, target_stride = head.target_stride, panel, query, channel, m, v
    cdef float* target = head.target + queries.first * target_stride
    cdef const float* values = state.value_panels + state.keys.first * FLOAT_TILE_COLUMNS
    cdef vf y
    cdef TileOperands operands
    init_tile_operands(&operands, rows, &run_offset)
    operands.run_words = state.keys.length
    for panel in range(divide_up(head.size, FLOAT_TILE_COLUMNS)):
        operands.rhs = <const uint8_t*>values + panel * head.token_count * FLOAT_PANEL_STRIDE
        operands.vector_count = min(FLOAT_TILE_VECTORS, divide_up(head.size - panel * FLOAT_TILE_COLUMNS, LANES))
        query = 0
        while query < query_count:
            operands.row_count = min(FLOAT_TILE_ROWS, query_count - query)
            for m in range(FLOAT_TILE_ROWS):
                rows[m] = <const uint8_t*>state.scores + min(query + m, query_count - 1) * WORD_BYTES
            multiply_tile(&operands, acc, False, apply_mac_f32, FLOAT_PANEL_STRIDE, FLOAT_TILE_ROWS, FLOAT_TILE_VECTORS)
            for m in range(operands.row_count):
                for v in range(operands.vector_count):
                    channel = panel * FLOAT_TILE_COLUMNS + v * LANES
                    y = from_bits(acc[m * FLOAT_TILE_VECTORS + v]) * vf_splat(state.inverse_totals[query + m])
                    store_f32_partial(target + (query + m) * target_stride + channel, y, head.size - channel)
            query += FLOAT_TILE_ROWS


cdef void compute_float_attention(AttentionHead* head, uint8_t* scratch) noexcept nogil:
    cdef FloatAttention state
    cdef Py_ssize_t panel, vector_count
    cdef Span queries
    state.query_panel = <float*>scratch
    state.scores = <vf*>(state.query_panel + round_up(head.size, LANES) * FLOAT_TILE_COLUMNS)
    state.value_panels = <float*>(state.scores + (head.token_count + FLOAT_TILE_ROWS) * FLOAT_TILE_VECTORS)
    pack_values(head, state.value_panels)
    for panel in range(divide_up(head.query_count, FLOAT_TILE_COLUMNS)):
        queries = get_token_panel(head.query_count, panel)
        vector_count = divide_up(queries.length, LANES)
        state.keys = get_attended_keys(head, queries)
        compute_query_position_products(head, queries)
        pack_tokens(head, head.queries, queries, state.query_panel)
        compute_scores(head, &state, vector_count)
        apply_bias_and_mask(head, queries, state.keys, 1, state.scores)
        exponentiate_scores(&state, vector_count)
        multiply_scores_by_values(head, &state, queries)


cdef Py_ssize_t get_float_attention_scratch_bytes(const AttentionArgs* args) noexcept:
    cdef Py_ssize_t query_rows = round_up(args.head_size, LANES)
    cdef Py_ssize_t score_rows = args.max_sequence_length + FLOAT_TILE_ROWS
    cdef Py_ssize_t value_rows = divide_up(args.head_size, FLOAT_TILE_COLUMNS) * args.max_sequence_length
    return (query_rows + score_rows + value_rows) * FLOAT_PANEL_STRIDE
