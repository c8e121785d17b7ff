# DeBERTa's disentangled attention adds two terms to each score: the query times a position key, and the key times a
# position query. The distance between the two tokens selects the position vector from a table.
#
# Both terms have one form, in which an *own* token is multiplied by the table's entry for each *other* token.
# Consecutive distances that share an entry are a *run*, and each product of a token and a run is computed once:
#
#     products[own][run] = dot(table[entries[run]], own vector / sqrt(head_size))
#     term[own][other] = products[own][runs[other - own]]
#
# A vector of consecutive other tokens spans at most LANES runs, so its terms are one load and one permutation.

cdef enum:
    RUN_CHUNK = FLOAT_TILE_ROWS * LANES  # a whole number of tiles, and of transposed blocks


cdef inline Py_ssize_t get_product_stride(const PositionTable* table, Py_ssize_t token_count) noexcept nogil:
    """An odd number of vectors, so that consecutive rows map to different cache sets."""
    if not table.vectors:
        return 0
    return (divide_up(min(table.run_count, token_count + FLOAT_TILE_COLUMNS), LANES) | 1) * LANES


cdef Py_ssize_t assign_position_buffers(
    PositionState* state, vf* scratch, const AttentionArgs* args, Py_ssize_t token_count
) noexcept nogil:
    """Divides `scratch`, which may be NULL, among the buffers of `state`. Returns their size in bytes."""
    cdef Py_ssize_t query_stride = get_product_stride(&args.position_keys, token_count)
    cdef Py_ssize_t key_stride = get_product_stride(&args.position_queries, token_count), used = 0
    if not query_stride and not key_stride:
        memset(state, 0, sizeof(PositionState))
        return 0
    state.token_panel = <float*>allocate_vectors(scratch, &used, round_up(args.head_size, LANES) * FLOAT_TILE_VECTORS)
    state.chunk = allocate_vectors(scratch, &used, RUN_CHUNK * FLOAT_TILE_VECTORS)
    state.query_products.rows = <float*>allocate_vectors(scratch, &used, FLOAT_TILE_VECTORS * query_stride)
    state.query_products.stride = query_stride
    state.key_products.rows = <float*>allocate_vectors(scratch, &used, divide_up(token_count, LANES) * key_stride)
    state.key_products.stride = key_stride
    allocate_vectors(scratch, &used, 1)  # for a load that starts at the end of the last row
    return used * sizeof(vf)


cdef inline const int32_t* get_runs(const AttentionHead* head, const PositionTable* table) noexcept nogil:
    """Returns a pointer to the run of distance 0."""
    return <const int32_t*>table.runs + (head.args.max_sequence_length - 1)


cdef inline Py_ssize_t get_first_run(const int32_t* runs, Span own_tokens) noexcept nogil:
    """The run from the last of `own_tokens` to token 0."""
    return runs[1 - own_tokens.first - own_tokens.length]


cdef void store_position_products(
    const vf* chunk, Py_ssize_t run_count, Py_ssize_t vector_count, float* rows, Py_ssize_t stride
) noexcept nogil:
    """Transposes [runs][own tokens] into `rows`, in whole blocks."""
    cdef vf[LANES] block
    cdef Py_ssize_t v, run_vector, i
    for v in range(vector_count):
        for run_vector in range(divide_up(run_count, LANES)):
            for i in range(LANES):
                block[i] = chunk[(run_vector * LANES + i) * FLOAT_TILE_VECTORS + v]
            transpose_vectors(block)
            for i in range(LANES):
                vf_store(rows + (v * LANES + i) * stride + run_vector * LANES, block[i])


cdef void multiply_by_positions(
    const AttentionHead* head, const PositionTable* table, TokenVectors source, Span own_tokens,
    Py_ssize_t other_count, float* rows, Py_ssize_t stride,
) noexcept nogil:
    """Fills `rows` for a panel of `own_tokens`, with the runs that reach the first `other_count` tokens."""
    cdef const int32_t* runs = get_runs(head, table)
    cdef const int32_t* entries = <const int32_t*>table.entries
    cdef const float* vectors = <const float*>table.vectors + head.index * table.entry_count * head.size
    cdef Py_ssize_t run = get_first_run(runs, own_tokens), end_run = runs[other_count - 1 - own_tokens.first] + 1
    cdef Py_ssize_t run_count, offset, m
    cdef const uint8_t* lhs_rows[FLOAT_TILE_ROWS]
    cdef int64_t run_offset = 0
    cdef TileOperands operands
    pack_tokens(head, source, own_tokens, head.positions.token_panel)
    init_tile_operands(&operands, lhs_rows, &run_offset)
    operands.run_words = head.size
    operands.rhs = <const uint8_t*>head.positions.token_panel
    operands.vector_count = divide_up(own_tokens.length, LANES)
    while run < end_run:
        run_count = min(RUN_CHUNK, end_run - run)
        offset = 0
        while offset < run_count:
            operands.row_count = min(FLOAT_TILE_ROWS, run_count - offset)
            for m in range(FLOAT_TILE_ROWS):
                lhs_rows[m] = <const uint8_t*>(vectors + entries[min(run + offset + m, end_run - 1)] * head.size)
            multiply_score_tile(&operands, <vi*>head.positions.chunk + offset * FLOAT_TILE_VECTORS)
            offset += FLOAT_TILE_ROWS
        store_position_products(head.positions.chunk, run_count, operands.vector_count, rows, stride)
        rows += round_up(run_count, LANES)
        run += run_count


cdef void compute_key_position_products(const AttentionHead* head) noexcept nogil:
    cdef const PositionTable* table = &head.args.position_queries
    cdef PositionProducts products = head.positions.key_products
    cdef Py_ssize_t panel
    cdef Span keys
    if not table.vectors:
        return
    for panel in range(divide_up(head.token_count, FLOAT_TILE_COLUMNS)):
        keys = get_token_panel(head.token_count, panel)
        multiply_by_positions(head, table, head.keys, keys, head.query_count, products.rows, products.stride)
        products.rows += round_up(keys.length, LANES) * products.stride


cdef void compute_query_position_products(const AttentionHead* head, Span queries) noexcept nogil:
    cdef const PositionTable* table = &head.args.position_keys
    cdef PositionProducts products = head.positions.query_products
    if table.vectors:
        multiply_by_positions(head, table, head.queries, queries, head.token_count, products.rows, products.stride)


cdef inline vf load_position_terms(const float* row, Py_ssize_t first_run, const int32_t* runs) noexcept nogil:
    """The terms for the LANES distances from that of `runs[0]`. Those beyond the sequence are unspecified."""
    return vf_permute(vf_load(row + (runs[0] - first_run)), vi_load(runs) - vi_splat(runs[0]))


cdef void add_query_position_terms(
    const AttentionHead* head, Span queries, Span keys, vf scale, vf* scores
) noexcept nogil:
    cdef const int32_t* runs = get_runs(head, &head.args.position_keys)
    cdef const float* rows = head.positions.query_products.rows
    cdef Py_ssize_t stride = head.positions.query_products.stride, first_run = get_first_run(runs, queries)
    cdef Py_ssize_t key_vector, v, i, query, distance
    cdef vf[LANES] block
    cdef vf* target
    for key_vector in range(divide_up(keys.length, LANES)):
        distance = keys.first + key_vector * LANES - queries.first
        for v in range(divide_up(queries.length, LANES)):
            for i in range(LANES):
                query = min(v * LANES + i, queries.length - 1)
                block[i] = load_position_terms(rows + query * stride, first_run, runs + (distance - query))
            transpose_vectors(block)
            target = scores + key_vector * LANES * FLOAT_TILE_VECTORS + v
            for i in range(LANES):
                if key_vector * LANES + i < keys.length:
                    target[i * FLOAT_TILE_VECTORS] = vf_fma(block[i], scale, target[i * FLOAT_TILE_VECTORS])


cdef void add_key_position_terms(
    const AttentionHead* head, Span queries, Span keys, vf scale, vf* scores
) noexcept nogil:
    cdef const int32_t* runs = get_runs(head, &head.args.position_queries)
    cdef const float* rows = head.positions.key_products.rows
    cdef Py_ssize_t stride = head.positions.key_products.stride, token_count = head.token_count, first_run, key, v
    cdef vf terms
    for key in range(keys.first, keys.first + keys.length):
        first_run = get_first_run(runs, get_token_panel(token_count, key // FLOAT_TILE_COLUMNS))
        for v in range(divide_up(queries.length, LANES)):
            terms = load_position_terms(rows + key * stride, first_run, runs + (queries.first + v * LANES - key))
            if (v + 1) * LANES > queries.length:  # stale scratch memory could be subnormal, which is slow
                terms = vf_mask_tail(terms, queries.length - v * LANES, vf_splat(0))
            scores[v] = vf_fma(terms, scale, scores[v])
        scores += FLOAT_TILE_VECTORS


cdef bint add_position_terms(
    const AttentionHead* head, Span queries, Span keys, float scale, vf* scores
) noexcept nogil:
    """Adds the terms times `scale`. Returns whether the attention has any."""
    if head.args.position_keys.vectors:
        add_query_position_terms(head, queries, keys, vf_splat(scale), scores)
    if head.args.position_queries.vectors:
        add_key_position_terms(head, queries, keys, vf_splat(scale), scores)
    return head.args.position_keys.vectors != 0 or head.args.position_queries.vectors != 0
