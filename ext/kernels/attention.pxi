# Self-attention within each sequence: a row, or one window of an image. The task's items are (sequence, head) pairs.
#
# This file has what the float and the int8 algorithm share. Both take a panel of FLOAT_TILE_COLUMNS queries at a time,
# and store scores as [keys][queries]. Lanes are queries, so the softmax adds the keys in one order on every CPU, and
# needs no reduction across lanes. A masked key adds exactly 0, so it does not matter whether a panel skips it.

cdef enum:
    FLOAT_PANEL_STRIDE = FLOAT_TILE_COLUMNS * WORD_BYTES
    CACHE_LINE_FLOATS = CACHE_LINE_BYTES // WORD_BYTES


cdef struct AttentionBias:  # entry [item % table_count][key][query], where the stride of a query is 1
    size_t tables  # or NULL
    Py_ssize_t table_count
    Py_ssize_t table_stride  # in floats, like the next two
    Py_ssize_t key_stride
    Py_ssize_t origin  # the index in a table of the entry for key 0 and query 0


cdef struct PositionTable:  # see attention_positions.pxi
    size_t vectors  # [head_count, entry_count, head_size], or NULL
    Py_ssize_t entry_count
    size_t runs  # int32: for each distance from 1 - max_sequence_length, the last run plus 0 or 1; then LANES more
    size_t entries  # int32[run_count]
    Py_ssize_t run_count


cdef struct AttentionArgs:
    size_t source  # [tokens, head_count + 2 * key_value_head_count, head_size]: Q, K and V
    size_t target
    AttentionBias bias
    PositionTable position_keys
    PositionTable position_queries
    size_t rotary  # [max_sequence_length, 2, rotary_pair_count]: cosines and sines, or NULL
    Py_ssize_t rotary_pair_count
    Py_ssize_t head_count
    Py_ssize_t key_value_head_count
    Py_ssize_t head_size
    Py_ssize_t sequence_length  # 0 if the input is ragged
    Py_ssize_t max_sequence_length
    Py_ssize_t keys_before  # a query attends to the keys from query - keys_before to query + keys_after
    Py_ssize_t keys_after
    Py_ssize_t min_int8_tokens  # a shorter sequence runs in float
    bint first_token_only


cdef struct TokenVectors:  # the Q, K or V of one head
    const float* data
    Py_ssize_t stride  # floats from one token to the next


cdef struct PositionProducts:
    float* rows  # [tokens, rounded up to whole vectors][stride]; a panel's rows start at its first run
    Py_ssize_t stride


cdef struct PositionState:
    float* token_panel  # [head_size, rounded up to whole vectors][FLOAT_TILE_COLUMNS]
    vf* chunk  # [RUN_CHUNK][FLOAT_TILE_VECTORS]
    PositionProducts query_products  # for the current panel of queries
    PositionProducts key_products  # for all keys


cdef struct AttentionHead:  # one head of one sequence
    const AttentionArgs* args
    Py_ssize_t index
    Py_ssize_t size
    Py_ssize_t token_count
    Py_ssize_t query_count
    TokenVectors queries
    TokenVectors keys
    TokenVectors values
    const float* bias  # the entry for key 0 and query 0, or NULL
    PositionState positions
    float* target
    Py_ssize_t target_stride
    const float* next_head[3]  # its Q, K and V for token 0
    Py_ssize_t prefetched_tokens


cdef inline vf load_channels(TokenVectors vectors, Py_ssize_t token, Py_ssize_t channel) noexcept nogil:
    return vf_load(vectors.data + token * vectors.stride + channel)


cdef inline void prefetch_next_head(AttentionHead* head, Py_ssize_t token_count) noexcept nogil:
    """Prefetches `token_count` more tokens. A head's tokens are too far apart for the hardware prefetcher."""
    cdef Py_ssize_t end = min(head.prefetched_tokens + token_count, head.token_count), token, projection, line
    for token in range(head.prefetched_tokens, end):
        for line in range(divide_up(head.size, CACHE_LINE_FLOATS)):
            for projection in range(3):
                prefetch(head.next_head[projection] + token * head.values.stride + line * CACHE_LINE_FLOATS)
    head.prefetched_tokens = end


cdef TokenVectors apply_rotary_embedding(const AttentionHead* head, TokenVectors source, float* target) noexcept nogil:
    """Rotates channel i with channel i + rotary_pair_count. Returns the result, which is in `target`."""
    cdef Py_ssize_t size = head.size, pair_count = head.args.rotary_pair_count, stride = round_up(size, LANES)
    cdef Py_ssize_t token, v, i
    cdef const float* cosines = <const float*>head.args.rotary
    cdef float* y = target
    cdef vf first, second, cosine, sine
    for token in range(head.token_count):
        for v in range(divide_up(pair_count, LANES)):
            i = v * LANES
            first = load_channels(source, token, i)
            second = load_channels(source, token, pair_count + i)
            cosine = vf_load(cosines + i)
            sine = vf_load(cosines + pair_count + i)
            store_f32_partial(y + i, vf_fma(first, cosine, -(second * sine)), pair_count - i)
            store_f32_partial(y + pair_count + i, vf_fma(second, cosine, first * sine), pair_count - i)
        i = 2 * pair_count
        while i < size:
            store_f32_partial(y + i, load_channels(source, token, i), size - i)
            i += LANES
        cosines += 2 * pair_count
        y += stride
    return TokenVectors(target, stride)


cdef inline Span get_token_panel(Py_ssize_t token_count, Py_ssize_t panel) noexcept nogil:
    return Span(panel * FLOAT_TILE_COLUMNS, min(FLOAT_TILE_COLUMNS, token_count - panel * FLOAT_TILE_COLUMNS))


cdef inline Span get_attended_keys(const AttentionHead* head, Span queries) noexcept nogil:
    """The keys that are in the window of at least one of `queries`."""
    cdef Py_ssize_t first = max(queries.first - head.args.keys_before, 0)
    cdef Py_ssize_t end = min(queries.first + queries.length + head.args.keys_after, head.token_count)
    return Span(first, end - first)


cdef bint apply_bias_and_mask(
    const AttentionHead* head, Span queries, Span keys, float bias_scale, vf* scores
) noexcept nogil:
    """Adds the position terms and the bias times `bias_scale`, and masks the keys outside a query's window.

    Returns whether any score may have changed.
    """
    cdef float[16] lane_indices = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15]
    cdef Py_ssize_t keys_before = head.args.keys_before, keys_after = head.args.keys_after
    cdef Py_ssize_t vector_count = divide_up(queries.length, LANES), key_stride = head.args.bias.key_stride
    cdef Py_ssize_t first_unmasked = queries.first + queries.length - 1 - keys_before
    cdef Py_ssize_t last_unmasked = queries.first + keys_after, key, v
    cdef const float* bias = head.bias
    cdef vf masked = vf_splat(-INFINITY), distance, bias_vector
    cdef vf* row
    cdef bint has_position_terms = add_position_terms(head, queries, keys, bias_scale, scores)
    if not bias and first_unmasked <= keys.first and keys.first + keys.length - 1 <= last_unmasked:
        return has_position_terms
    for key in range(keys.first, keys.first + keys.length):
        row = scores + (key - keys.first) * FLOAT_TILE_VECTORS
        if bias:
            for v in range(vector_count):
                bias_vector = vf_load(bias + key * key_stride + queries.first + v * LANES)
                row[v] = vf_fma(bias_vector, vf_splat(bias_scale), row[v])
        if not first_unmasked <= key <= last_unmasked:
            distance = vf_load(lane_indices) + vf_splat(queries.first - key)  # query minus key
            for v in range(vector_count):
                row[v] = select_lt(vf_splat(keys_before), distance, masked, row[v])
                row[v] = select_lt(distance, vf_splat(-keys_after), masked, row[v])
                distance = distance + vf_splat(LANES)
    return True


include "attention_float.pxi"
include "attention_int8.pxi"
include "attention_positions.pxi"


cdef inline Py_ssize_t get_rotated_floats(const AttentionArgs* args) noexcept nogil:
    """The scratch floats for a head's rotated Q, and again for its K. The extra token is for loads past the end."""
    return (args.max_sequence_length + 1) * round_up(args.head_size, LANES) if args.rotary else 0


cdef void run_attention(const AttentionArgs* args, const Task* task) noexcept nogil:
    cdef Py_ssize_t size = args.head_size, width = args.head_count * size
    cdef Py_ssize_t key_width = args.key_value_head_count * size, token_stride = width + 2 * key_width
    cdef Py_ssize_t group_size = args.head_count // args.key_value_head_count, rotated_floats = get_rotated_floats(args)
    cdef Py_ssize_t item, sequence, head_index
    cdef float* rotated = <float*>task.scratch
    cdef uint8_t* position_scratch = <uint8_t*>(rotated + 2 * rotated_floats)
    cdef uint8_t* scratch
    cdef const float* source
    cdef Span tokens
    cdef AttentionHead head
    head.args = args
    head.size = size
    head.target_stride = width
    head.bias = NULL
    for item in range(task.begin, task.end):
        sequence = item // args.head_count
        head_index = item % args.head_count
        tokens = get_token_span(task, sequence, args.sequence_length)
        head.index = head_index
        head.token_count = tokens.length
        if args.first_token_only:
            head.target = <float*>args.target + sequence * width + head_index * size
            head.query_count = min(tokens.length, 1)
            memset(head.target, 0, size * sizeof(float))  # for a row with no tokens
        else:
            head.target = <float*>args.target + tokens.first * width + head_index * size
            head.query_count = tokens.length
        source = <const float*>args.source + tokens.first * token_stride
        head.queries = TokenVectors(source + head_index * size, token_stride)
        head.keys = TokenVectors(source + width + head_index // group_size * size, token_stride)
        head.values = TokenVectors(head.keys.data + key_width, token_stride)
        head.next_head[0] = head.queries.data + size
        head.next_head[1] = head.keys.data + size
        head.next_head[2] = head.values.data + size
        head.prefetched_tokens = 0
        if args.bias.tables:
            head.bias = <const float*>args.bias.tables + item % args.bias.table_count * args.bias.table_stride
            head.bias += args.bias.origin
        if args.rotary:
            head.queries = apply_rotary_embedding(&head, head.queries, rotated)
            head.keys = apply_rotary_embedding(&head, head.keys, rotated + rotated_floats)
        scratch = position_scratch
        scratch += assign_position_buffers(&head.positions, <vf*>position_scratch, args, tokens.length)
        compute_key_position_products(&head)
        if tokens.length >= args.min_int8_tokens:
            compute_int8_attention(&head, scratch)
        else:
            compute_float_attention(&head, scratch)


def bind_attention(fields):
    cdef AttentionArgs args = fields
    cdef Py_ssize_t scratch_bytes = get_float_attention_scratch_bytes(&args)
    cdef PositionState positions
    if args.max_sequence_length >= args.min_int8_tokens:
        scratch_bytes = max(scratch_bytes, get_int8_attention_scratch_bytes(&args))
    scratch_bytes += 2 * get_rotated_floats(&args) * sizeof(float)
    scratch_bytes += assign_position_buffers(&positions, NULL, &args, args.max_sequence_length)
    return bind_kernel(<KernelFunction>run_attention, &args, sizeof(args), scratch_bytes)
