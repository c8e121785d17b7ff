# One head of attention with 8-bit products. docs/arithmetic.md specifies the result.
#
#     center Q, K and V over the tokens, and quantize K and V
#     for each panel of queries:
#         quantize the queries
#         for each block of KEY_BLOCK keys:
#             scores[keys][queries] = K x Q', dequantized, + bias
#             P = u8(exp(scores - max over the block))
#             outputs = outputs * carry + P' x V * block weight
#
# Each block has its own maximum, so one dominant key does not round the others' probabilities to 0, and a block stays
# in the L1 cache. In the signed operands, Q and V, the magnitudes of each pair of bytes sum to at most 128. So a pair
# of products fits in int16, and mac_i8 is exact on every instruction set.

cdef enum:
    KEY_BLOCK = 64
    ROUNDING_BIAS = 1 << 23  # adding it to a float from 0 to 255 leaves the rounded value in the low byte
    BYTE_SIGN_BITS = -0x7F7F7F80  # 0x80808080

cdef extern from *:
    """
    enum {
      VALUE_TILE_VECTORS = LANES >= 8 ? 2 : FLOAT_TILE_VECTORS,
      VALUE_TILE_ROWS = 4 * FLOAT_TILE_VECTORS / VALUE_TILE_VECTORS,
      VALUE_TILE_COLUMNS = VALUE_TILE_VECTORS * LANES,
    };
    #define EXP_SLOPE 0.04856212f
    #define EXP_INTERCEPT 0.9025839f
    #define EXP_FLOOR 0.59899472f
    #define MIN_ATTENTION_RANGE 1e-30f
    """
    # The tile of P' x V. It has as many accumulators as that of K x Q', which is WORD_BYTES keys by a panel.
    enum: VALUE_TILE_VECTORS, VALUE_TILE_ROWS, VALUE_TILE_COLUMNS

    # 254.4 * exp(x) is about (max(EXP_SLOPE * x + EXP_INTERCEPT, 0)^2 + EXP_FLOOR)^16 for x <= 0. Scores are stored
    # times EXP_SLOPE, so that takes 7 instructions, including the subtraction of the maximum and the rounding.
    const float EXP_SLOPE, EXP_INTERCEPT, EXP_FLOOR
    const float MIN_ATTENTION_RANGE  # keeps the scales of constant channels and tokens finite


cdef struct ChannelTransform:  # (x - mean) * factor
    vf* means
    vf* factors


cdef struct Int8Attention:
    # For each channel:
    ChannelTransform query_transform
    ChannelTransform key_transform
    vf* value_means
    vf* value_scales
    vf* columns  # LANES transformed tokens, one in each lane
    # For each key:
    vi* key_words  # [token_count / LANES][word_count], u8; a lane is a key
    vf* key_scales
    vf* key_biases  # the score of the mean query
    vi* value_words  # [panels][token_count / WORD_BYTES][VALUE_TILE_VECTORS], s8; a lane is a channel
    # For each query of the panel:
    vi* query_words  # [word_count][FLOAT_TILE_VECTORS], s8
    vf* scores  # [KEY_BLOCK][FLOAT_TILE_VECTORS]
    vi* probabilities  # [KEY_BLOCK / WORD_BYTES][FLOAT_TILE_VECTORS], u8
    vf* outputs  # [panels][FLOAT_TILE_COLUMNS][VALUE_TILE_VECTORS]
    vi[FLOAT_TILE_VECTORS] initial_accumulators  # cancel the keys' zero point
    vf[FLOAT_TILE_VECTORS] query_scales
    vf[FLOAT_TILE_VECTORS] block_maxima
    vf[FLOAT_TILE_VECTORS] min_shifts  # of the blocks so far
    vf[FLOAT_TILE_VECTORS] totals  # the softmax's denominator
    vf[FLOAT_TILE_VECTORS] carries  # the weight of the earlier blocks
    vf[FLOAT_TILE_VECTORS] block_weights


cdef inline vf* allocate_vectors(vf* scratch, Py_ssize_t* used_count, Py_ssize_t count) noexcept nogil:
    used_count[0] += count
    return scratch + used_count[0] - count if scratch else NULL


cdef Py_ssize_t assign_int8_buffers(
    Int8Attention* state, vf* scratch, Py_ssize_t size, Py_ssize_t token_count
) noexcept nogil:
    """Divides `scratch`, which may be NULL, among the buffers of `state`. Returns their size in bytes."""
    cdef Py_ssize_t channel_vectors = round_up(size, VALUE_TILE_COLUMNS) // LANES, used = 0
    cdef Py_ssize_t word_count = divide_up(size, WORD_BYTES), key_vectors = divide_up(token_count, LANES)
    state.query_transform.means = allocate_vectors(scratch, &used, channel_vectors)
    state.query_transform.factors = allocate_vectors(scratch, &used, channel_vectors)
    state.key_transform.means = allocate_vectors(scratch, &used, channel_vectors)
    state.key_transform.factors = allocate_vectors(scratch, &used, channel_vectors)
    state.value_means = allocate_vectors(scratch, &used, channel_vectors)
    state.value_scales = allocate_vectors(scratch, &used, channel_vectors)
    state.columns = allocate_vectors(scratch, &used, channel_vectors * LANES)
    state.key_words = <vi*>allocate_vectors(scratch, &used, key_vectors * word_count)
    state.key_scales = allocate_vectors(scratch, &used, key_vectors)
    state.key_biases = allocate_vectors(scratch, &used, key_vectors)
    state.value_words = <vi*>allocate_vectors(scratch, &used, divide_up(token_count, WORD_BYTES) * channel_vectors)
    state.query_words = <vi*>allocate_vectors(scratch, &used, word_count * FLOAT_TILE_VECTORS)
    state.scores = allocate_vectors(scratch, &used, KEY_BLOCK * FLOAT_TILE_VECTORS)
    state.probabilities = <vi*>allocate_vectors(scratch, &used, KEY_BLOCK // WORD_BYTES * FLOAT_TILE_VECTORS)
    state.outputs = allocate_vectors(scratch, &used, FLOAT_TILE_COLUMNS * channel_vectors)
    return used * sizeof(vf)


cdef inline vi pack_low_bytes(const vf* x) noexcept nogil:
    """Makes words from four vectors to which ROUNDING_BIAS was added."""
    return (to_bits(x[0]) & vi_splat(255)) | to_bits(x[1]) << 8 | to_bits(x[2]) << 16 | to_bits(x[3]) << 24


cdef inline vi quantize_words(const vf* x, vf inverse_scale) noexcept nogil:
    """Quantizes four vectors to u8 with a zero point of 128."""
    cdef vf[WORD_BYTES] rounded
    cdef int i
    for i in range(WORD_BYTES):
        rounded[i] = vf_fma(x[i], inverse_scale, vf_splat(ROUNDING_BIAS + 128))
    return pack_low_bytes(rounded)


cdef inline vf get_max_pair_magnitude(const vf* x) noexcept nogil:
    return vf_max(vf_abs(x[0]) + vf_abs(x[1]), vf_abs(x[2]) + vf_abs(x[3]))


cdef void compute_channel_statistics(const AttentionHead* head, Int8Attention* state) noexcept nogil:
    """Finds the means, and the factors that give each channel the same range in Q as in K."""
    cdef TokenVectors queries = head.queries, keys = head.keys, values = head.values
    cdef vf token_count = vf_splat(head.token_count), value_total, factor
    cdef vf[2] x, total, minimum, maximum, mean, deviation  # of Q and K
    cdef Py_ssize_t v, token, i
    for v in range(divide_up(head.size, LANES)):
        value_total = vf_splat(0)
        for i in range(2):
            total[i] = vf_splat(0)
            minimum[i] = vf_splat(INFINITY)
            maximum[i] = vf_splat(-INFINITY)
        for token in range(head.token_count):
            x[0] = load_channels(queries, token, v * LANES)
            x[1] = load_channels(keys, token, v * LANES)
            value_total = value_total + load_channels(values, token, v * LANES)
            for i in range(2):
                total[i] = total[i] + x[i]
                minimum[i] = vf_min(minimum[i], x[i])
                maximum[i] = vf_max(maximum[i], x[i])
        for i in range(2):
            mean[i] = total[i] / token_count
            deviation[i] = vf_max(maximum[i] - mean[i], mean[i] - minimum[i])
            deviation[i] = vf_max(vf_splat(MIN_ATTENTION_RANGE), deviation[i])
        factor = vf_sqrt(deviation[1]) / vf_sqrt(deviation[0])
        state.query_transform.means[v] = mean[0]
        state.query_transform.factors[v] = factor
        state.key_transform.means[v] = mean[1]
        state.key_transform.factors[v] = vf_splat(1) / factor
        state.value_means[v] = value_total / token_count


cdef void transpose_tokens(
    const AttentionHead* head, TokenVectors source, Py_ssize_t first_token, ChannelTransform transform, vf* columns
) noexcept nogil:
    """Transforms LANES tokens into a vector for each channel, with zeros up to a whole word.

    The last token is repeated to fill the lanes.
    """
    cdef Py_ssize_t last_token = head.token_count - 1, v, i
    cdef vf[LANES] block
    for v in range(divide_up(head.size, LANES)):
        for i in range(LANES):
            block[i] = load_channels(source, min(first_token + i, last_token), v * LANES)
            block[i] = (block[i] - transform.means[v]) * transform.factors[v]
        transpose_vectors(block)
        for i in range(LANES):
            columns[v * LANES + i] = block[i]
    for i in range(head.size, round_up(head.size, WORD_BYTES)):
        columns[i] = vf_splat(0)


cdef void quantize_keys(const AttentionHead* head, Int8Attention* state) noexcept nogil:
    cdef Py_ssize_t size = head.size, word_count = divide_up(size, WORD_BYTES), v, i
    cdef const float* query_means = <const float*>state.query_transform.means
    cdef const float* query_factors = <const float*>state.query_transform.factors
    cdef vf* columns = state.columns
    cdef vf magnitude, bias, inverse_scale
    for v in range(divide_up(head.token_count, LANES)):
        transpose_tokens(head, head.keys, v * LANES, state.key_transform, columns)
        magnitude = vf_splat(MIN_ATTENTION_RANGE)
        bias = vf_splat(0)
        for i in range(size):
            magnitude = vf_max(magnitude, vf_abs(columns[i]))
            bias = vf_fma(columns[i], vf_splat(query_means[i] * query_factors[i]), bias)
        inverse_scale = vf_splat(127) / magnitude
        for i in range(word_count):
            state.key_words[v * word_count + i] = quantize_words(columns + i * WORD_BYTES, inverse_scale)
        state.key_scales[v] = magnitude / vf_splat(127)
        bias = bias * vf_splat(EXP_SLOPE / sqrtf(size))
        state.key_biases[v] = vf_mask_tail(bias, head.token_count - v * LANES, vf_splat(-INFINITY))


cdef void quantize_queries(const AttentionHead* head, Int8Attention* state, Span queries) noexcept nogil:
    cdef Py_ssize_t word_count = divide_up(head.size, WORD_BYTES), v, word
    cdef vf* columns = state.columns
    cdef vf magnitude, inverse_scale
    cdef vi words, zero_point_products
    for v in range(divide_up(queries.length, LANES)):
        transpose_tokens(head, head.queries, queries.first + v * LANES, state.query_transform, columns)
        magnitude = vf_splat(MIN_ATTENTION_RANGE)
        for word in range(word_count):
            magnitude = vf_max(magnitude, get_max_pair_magnitude(columns + word * WORD_BYTES))
        inverse_scale = vf_splat(127) / magnitude
        zero_point_products = vi_splat(0)
        for word in range(word_count):
            words = quantize_words(columns + word * WORD_BYTES, inverse_scale) ^ vi_splat(BYTE_SIGN_BITS)
            state.query_words[word * FLOAT_TILE_VECTORS + v] = words
            zero_point_products = mac_i8(zero_point_products, vi_splat(BYTE_SIGN_BITS), 0, words)
        state.initial_accumulators[v] = -zero_point_products
        state.query_scales[v] = magnitude / vf_splat(127) * vf_splat(EXP_SLOPE / sqrtf(head.size))


cdef inline void load_centered_values(
    TokenVectors values, Py_ssize_t token_count, Py_ssize_t word, Py_ssize_t channel, vf mean, vf* centered
) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(WORD_BYTES):
        centered[i] = vf_splat(0)
        if word * WORD_BYTES + i < token_count:
            centered[i] = load_channels(values, word * WORD_BYTES + i, channel) - mean


cdef void quantize_values(const AttentionHead* head, Int8Attention* state) noexcept nogil:
    cdef Py_ssize_t token_count = head.token_count, word_count = divide_up(token_count, WORD_BYTES), v, word
    cdef TokenVectors values = head.values
    cdef vf[WORD_BYTES] centered
    cdef vf mean, magnitude, inverse_scale
    cdef vi* target
    for v in range(round_up(head.size, VALUE_TILE_COLUMNS) // LANES):
        target = state.value_words + v // VALUE_TILE_VECTORS * word_count * VALUE_TILE_VECTORS + v % VALUE_TILE_VECTORS
        if v * LANES >= head.size:
            for word in range(word_count):
                target[word * VALUE_TILE_VECTORS] = vi_splat(0)
            continue
        mean = state.value_means[v]
        magnitude = vf_splat(MIN_ATTENTION_RANGE)
        for word in range(word_count):
            load_centered_values(values, token_count, word, v * LANES, mean, centered)
            magnitude = vf_max(magnitude, get_max_pair_magnitude(centered))
        inverse_scale = vf_splat(127) / magnitude
        for word in range(word_count):
            load_centered_values(values, token_count, word, v * LANES, mean, centered)
            target[word * VALUE_TILE_VECTORS] = quantize_words(centered, inverse_scale) ^ vi_splat(BYTE_SIGN_BITS)
        state.value_scales[v] = magnitude / vf_splat(127)


cdef inline void compute_int8_score_vectors(
    AttentionHead* head, Int8Attention* state, Span keys, Py_ssize_t first_vector, int vector_count
) noexcept nogil:
    cdef Py_ssize_t word_count = divide_up(head.size, WORD_BYTES), word, m, v
    cdef size_t key = keys.first
    cdef const vi* query_words = state.query_words + first_vector
    cdef const int32_t* key_words
    cdef const float* key_scales = <const float*>state.key_scales
    cdef const float* key_biases = <const float*>state.key_biases
    cdef vf* scores = state.scores + first_vector
    cdef vi[WORD_BYTES * FLOAT_TILE_VECTORS] acc
    cdef vi[FLOAT_TILE_VECTORS] rhs
    cdef vi lhs
    cdef vf[FLOAT_TILE_VECTORS] maxima
    cdef vf score, key_scale, key_bias
    while key < <size_t>(keys.first + keys.length):
        key_words = <const int32_t*>(state.key_words + key // LANES * word_count) + key % LANES
        for m in range(WORD_BYTES):
            for v in range(vector_count):
                acc[m * FLOAT_TILE_VECTORS + v] = state.initial_accumulators[first_vector + v]
        word = 0
        while True:  # there is at least one word
            for v in range(vector_count):
                rhs[v] = query_words[word * FLOAT_TILE_VECTORS + v]
            for m in range(WORD_BYTES):
                lhs = broadcast_word(key_words + word * LANES + m)
                for v in range(vector_count):
                    acc[m * FLOAT_TILE_VECTORS + v] = mac_i8(acc[m * FLOAT_TILE_VECTORS + v], lhs, 0, rhs[v])
            word += 1
            if word == word_count:
                break
        for v in range(vector_count):
            maxima[v] = state.block_maxima[first_vector + v]
        for m in range(WORD_BYTES):
            key_scale = vf_splat(key_scales[key + m])
            key_bias = vf_splat(key_biases[key + m])
            for v in range(vector_count):
                score = to_floats(acc[m * FLOAT_TILE_VECTORS + v]) * key_scale
                score = vf_fma(score, state.query_scales[first_vector + v], key_bias)
                scores[m * FLOAT_TILE_VECTORS + v] = score
                maxima[v] = vf_max(maxima[v], score)
        for v in range(vector_count):
            state.block_maxima[first_vector + v] = maxima[v]
        if head.prefetched_tokens < head.token_count:
            prefetch_next_head(head, 2)
        scores += WORD_BYTES * FLOAT_TILE_VECTORS
        key += WORD_BYTES


cdef void compute_int8_scores(AttentionHead* head, Int8Attention* state, Span queries, Span keys) noexcept nogil:
    """Fills `scores` and `block_maxima`. `keys` is a whole number of words, so it may include padding."""
    cdef Py_ssize_t vector_count = divide_up(queries.length, LANES), key, v
    cdef Span real_keys = Span(keys.first, min(keys.length, head.token_count - keys.first))
    cdef vf lowest = vf_splat(-1e30)  # finite, so that a block whose keys are all masked gives no NaN
    cdef vf[WORD_BYTES] maxima
    cdef int i
    for v in range(vector_count):
        state.block_maxima[v] = lowest
    if vector_count == FLOAT_TILE_VECTORS:
        compute_int8_score_vectors(head, state, keys, 0, FLOAT_TILE_VECTORS)
    else:
        if FLOAT_TILE_VECTORS > 2 and vector_count >= 2:  # and at most 3
            compute_int8_score_vectors(head, state, keys, 0, 2)
        if vector_count % 2:
            compute_int8_score_vectors(head, state, keys, vector_count - 1, 1)
    if not apply_bias_and_mask(head, queries, real_keys, EXP_SLOPE, state.scores):
        return
    for v in range(vector_count):
        for i in range(WORD_BYTES):
            maxima[i] = lowest
        for key in range(0, keys.length, 4):
            for i in range(WORD_BYTES):
                maxima[i] = vf_max(maxima[i], state.scores[(key + i) * FLOAT_TILE_VECTORS + v])
        state.block_maxima[v] = vf_max(vf_max(maxima[0], maxima[1]), vf_max(maxima[2], maxima[3]))


cdef void compute_probabilities(Int8Attention* state, Py_ssize_t v, Py_ssize_t word_count) noexcept nogil:
    """Quantizes a block's softmax numerators for vector `v` of the panel, and updates the running softmax."""
    cdef const vf* scores = state.scores + v
    cdef vi* probabilities = state.probabilities + v
    cdef vf maximum = state.block_maxima[v], root, min_shift, block_total
    # The margin exceeds the rounding error of a large maximum, so no numerator exceeds 255.
    cdef vf shift = vf_fma(vf_abs(maximum), vf_splat(-1.0 / (1 << 22)), vf_splat(EXP_INTERCEPT) - maximum)
    # Sums that start here have a resolution of 2^-9, so a masked key's numerator, EXP_FLOOR^16, adds exactly 0.
    cdef vf initial_total = vf_splat(1 << 14)
    cdef vf[2] totals = [initial_total, initial_total]
    cdef vf[WORD_BYTES] rounded
    cdef Py_ssize_t word, i
    for word in range(word_count):
        for i in range(WORD_BYTES):
            root = vf_max(scores[(word * WORD_BYTES + i) * FLOAT_TILE_VECTORS] + shift, vf_splat(0))
            root = vf_fma(root, root, vf_splat(EXP_FLOOR))
            root = root * root
            root = root * root
            root = root * root
            rounded[i] = vf_fma(root, root, vf_splat(ROUNDING_BIAS))
            totals[i % 2] = vf_fma(root, root, totals[i % 2])
        probabilities[word * FLOAT_TILE_VECTORS] = pack_low_bytes(rounded)
    block_total = (totals[0] - initial_total) + (totals[1] - initial_total)
    min_shift = vf_min(state.min_shifts[v], shift)
    state.carries[v] = compute_nonpositive_exp((min_shift - state.min_shifts[v]) * vf_splat(<float>1 / EXP_SLOPE))
    state.block_weights[v] = compute_nonpositive_exp((min_shift - shift) * vf_splat(<float>1 / EXP_SLOPE))
    state.totals[v] = vf_fma(block_total, state.block_weights[v], state.totals[v] * state.carries[v])
    state.min_shifts[v] = min_shift


cdef void accumulate_value_panel(
    const Int8Attention* state, Py_ssize_t query_count, const vi* value_words, Py_ssize_t word_count, vf* outputs
) noexcept nogil:
    cdef const int32_t* probabilities = <const int32_t*>state.probabilities
    cdef const float* carries = <const float*>state.carries
    cdef const float* block_weights = <const float*>state.block_weights
    cdef vi[VALUE_TILE_ROWS * VALUE_TILE_VECTORS] acc
    cdef vi[VALUE_TILE_VECTORS] initial, rhs
    cdef vi lhs
    cdef vf carry, block_weight
    cdef Py_ssize_t query = 0, word, m, v, i
    for v in range(VALUE_TILE_VECTORS):
        initial[v] = vi_splat(0)
        if INT8_INPUT_OFFSET:
            for word in range(word_count):
                initial[v] = mac_i8(initial[v], vi_splat(0), 0, value_words[word * VALUE_TILE_VECTORS + v])
            initial[v] = -initial[v]
    while query < query_count:
        for m in range(VALUE_TILE_ROWS):
            for v in range(VALUE_TILE_VECTORS):
                acc[m * VALUE_TILE_VECTORS + v] = initial[v]
        word = 0
        while True:  # with a path that skips the loop, GCC copies the accumulators in each iteration
            for v in range(VALUE_TILE_VECTORS):
                rhs[v] = value_words[word * VALUE_TILE_VECTORS + v]
            for m in range(VALUE_TILE_ROWS):
                lhs = broadcast_word(probabilities + word * FLOAT_TILE_COLUMNS + query + m)
                for v in range(VALUE_TILE_VECTORS):
                    acc[m * VALUE_TILE_VECTORS + v] = mac_i8(acc[m * VALUE_TILE_VECTORS + v], lhs, 0, rhs[v])
            word += 1
            if word == word_count:
                break
        for m in range(VALUE_TILE_ROWS):
            carry = vf_splat(carries[query + m])
            block_weight = vf_splat(block_weights[query + m])
            for v in range(VALUE_TILE_VECTORS):
                i = m * VALUE_TILE_VECTORS + v
                outputs[i] = vf_fma(to_floats(acc[i]), block_weight, outputs[i] * carry)
        outputs += VALUE_TILE_ROWS * VALUE_TILE_VECTORS
        query += VALUE_TILE_ROWS


cdef void store_int8_outputs(const AttentionHead* head, Int8Attention* state, Span queries) noexcept nogil:
    cdef const float* inverse_totals = <const float*>state.totals
    cdef Py_ssize_t size = head.size, target_stride = head.target_stride, query, v
    cdef const vf* outputs
    cdef float* target
    cdef vf scale, mean, y
    for v in range(divide_up(queries.length, LANES)):
        state.totals[v] = vf_splat(1) / state.totals[v]
    for v in range(divide_up(size, LANES)):
        outputs = state.outputs + v // VALUE_TILE_VECTORS * FLOAT_TILE_COLUMNS * VALUE_TILE_VECTORS
        outputs += v % VALUE_TILE_VECTORS
        target = head.target + queries.first * target_stride + v * LANES
        scale = state.value_scales[v]
        mean = state.value_means[v]
        for query in range(queries.length):
            y = outputs[query * VALUE_TILE_VECTORS] * vf_splat(inverse_totals[query])
            store_f32_partial(target + query * target_stride, vf_fma(y, scale, mean), size - v * LANES)


cdef void attend_query_panel(AttentionHead* head, Int8Attention* state, Span queries) noexcept nogil:
    cdef Py_ssize_t vector_count = divide_up(queries.length, LANES), word_count, panel, v
    cdef Py_ssize_t panel_count = divide_up(head.size, VALUE_TILE_COLUMNS)
    cdef Py_ssize_t panel_words = divide_up(head.token_count, WORD_BYTES)
    cdef Span attended = get_attended_keys(head, queries), keys
    cdef Py_ssize_t end = round_up(attended.first + attended.length, WORD_BYTES)
    compute_query_position_products(head, queries)
    quantize_queries(head, state, queries)
    memset(state.outputs, 0, panel_count * FLOAT_TILE_COLUMNS * VALUE_TILE_VECTORS * sizeof(vf))
    for v in range(vector_count):
        state.min_shifts[v] = vf_splat(FLT_MAX)
        state.totals[v] = vf_splat(0)
    keys.first = attended.first // WORD_BYTES * WORD_BYTES
    while keys.first < end:
        # Blocks end at multiples of KEY_BLOCK, so they do not depend on the width of a panel.
        keys.length = min(round_up(keys.first + 1, KEY_BLOCK), end) - keys.first
        word_count = keys.length // WORD_BYTES
        compute_int8_scores(head, state, queries, keys)
        for v in range(vector_count):
            compute_probabilities(state, v, word_count)
        for panel in range(panel_count):
            accumulate_value_panel(
                state,
                queries.length,
                state.value_words + (panel * panel_words + keys.first // WORD_BYTES) * VALUE_TILE_VECTORS,
                word_count,
                state.outputs + panel * FLOAT_TILE_COLUMNS * VALUE_TILE_VECTORS,
            )
        keys.first += keys.length
    store_int8_outputs(head, state, queries)


cdef void compute_int8_attention(AttentionHead* head, uint8_t* scratch) noexcept nogil:
    cdef Int8Attention state
    cdef Py_ssize_t panel
    assign_int8_buffers(&state, <vf*>scratch, head.size, head.token_count)
    compute_channel_statistics(head, &state)
    quantize_keys(head, &state)
    quantize_values(head, &state)
    for panel in range(divide_up(head.query_count, FLOAT_TILE_COLUMNS)):
        attend_query_panel(head, &state, get_token_panel(head.query_count, panel))


cdef Py_ssize_t get_int8_attention_scratch_bytes(const AttentionArgs* args) noexcept:
    cdef Int8Attention state
    return assign_int8_buffers(&state, NULL, args.head_size, args.max_sequence_length)
