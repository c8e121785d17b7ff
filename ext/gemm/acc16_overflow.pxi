# Proves that a 16-bit accumulator cannot overflow, for the weights of any output channel.
#
# An int16 lane accumulates two bytes of every word in a *segment*, a power-of-two number of consecutive words. The
# lane cannot overflow if:
# - unsigned form: its activations sum to at most 256, since 256 * 128 = 2^15; or their L2 norm times the L2 norm of
#   any channel's weights of one sign is below 2^15 (Cauchy-Schwarz);
# - centered form, where the zero point is subtracted: the norm bound holds for the weights of both signs, each
#   activation is in the int8 range, and no pair saturates vpmaddubsw, whose unsigned operand is weight + 128.
#
# The weights' side of the bounds is computed when they are packed, and the activations' side for each tile.

cdef enum:
    MAX_SEGMENT_WORDS = 16
    MAX_SAFE_ACTIVATION_SUM = 256
    MAX_ACC16 = 32767
    SIGN_FLIP_MASK = -0x7F7F7F80  # 0x80 in every byte: XOR with it adds 128 to an int8


cdef struct OverflowLimits:  # for MAX_SEGMENT_WORDS words of depth
    # Half of the largest safe sum of squared activations, as [is_centered][segment][int16 lane in the word]. The
    # segments form a binary heap, with the longest at index 1.
    uint16_t[2][MAX_SEGMENT_WORDS][2] half_squared_norms
    # Two pairs of unsigned weights, one of which bounds the product with any pair of activations: [word][pair][byte].
    uint8_t[MAX_SEGMENT_WORDS][2][WORD_BYTES] max_weight_pairs


cdef struct WeightMaxima:  # over the channels so far, not yet reduced across lanes
    vf[2][MAX_SEGMENT_WORDS][2][REDUCTION_VECTORS] squared_norms  # indexed as half_squared_norms
    vi16[MAX_SEGMENT_WORDS][3] unsigned_weights  # of the even bytes, the odd bytes, and their sums


cdef extern from * nogil:
    int count_set_bits "__builtin_popcount"(uint32_t)
    int count_trailing_zeros "__builtin_ctz"(uint32_t)


cdef inline const uint16_t* get_norm_limits(
    const OverflowLimits* limits, size_t first_word, Py_ssize_t segment_words, bint is_centered
) noexcept nogil:
    cdef size_t heap_index = (MAX_SEGMENT_WORDS + first_word % MAX_SEGMENT_WORDS) >> count_trailing_zeros(segment_words)
    return limits[first_word // MAX_SEGMENT_WORDS].half_squared_norms[is_centered][heap_index]


cdef inline const uint8_t* get_max_weight_pairs(const OverflowLimits* limits, size_t word) noexcept nogil:
    return limits[word // MAX_SEGMENT_WORDS].max_weight_pairs[word % MAX_SEGMENT_WORDS][0]


cdef inline void update_weight_maxima(const vi* words, WeightMaxima* maxima) noexcept nogil:
    cdef vf[2 * MAX_SEGMENT_WORDS][2][2] squares  # [heap index][int16 lane in the word][is_negative]
    cdef vi[2] magnitudes  # of the positive weights, and of the negative ones
    cdef vi unsigned_weights, pairs
    cdef vi16 even, odd
    cdef vf positive, negative
    cdef Py_ssize_t i, lane, sign
    for i in range(MAX_SEGMENT_WORDS):
        unsigned_weights = words[i] ^ vi_splat(SIGN_FLIP_MASK)
        even = widen_u8(unsigned_weights, False)
        odd = widen_u8(unsigned_weights, True)
        maxima.unsigned_weights[i][0] = i16_max(maxima.unsigned_weights[i][0], even)
        maxima.unsigned_weights[i][1] = i16_max(maxima.unsigned_weights[i][1], odd)
        maxima.unsigned_weights[i][2] = i16_max(maxima.unsigned_weights[i][2], even + odd)
        magnitudes[0] = u8_subtract_saturating(unsigned_weights, vi_splat(SIGN_FLIP_MASK))
        magnitudes[1] = u8_subtract_saturating(vi_splat(SIGN_FLIP_MASK), unsigned_weights)
        for sign in range(2):  # the squares are negated, because int16 holds -2 * 128^2 but not 2 * 128^2
            pairs = multiply_add_u8s8(magnitudes[sign], u8_subtract(vi_splat(0), magnitudes[sign]))
            squares[MAX_SEGMENT_WORDS + i][0][sign] = to_floats(multiply_add_i16(pairs, vi_splat(0xFFFF)))
            squares[MAX_SEGMENT_WORDS + i][1][sign] = to_floats(-(pairs >> 16))
    for i in range(MAX_SEGMENT_WORDS - 1, 0, -1):
        for lane in range(2):
            positive = squares[i][lane][0] = squares[2 * i][lane][0] + squares[2 * i + 1][lane][0]
            negative = squares[i][lane][1] = squares[2 * i][lane][1] + squares[2 * i + 1][lane][1]
            update_maximum(maxima.squared_norms[0][i][lane], vf_max(positive, negative))
            update_maximum(maxima.squared_norms[1][i][lane], positive + negative)


cdef inline void update_maximum(vf* maximum, vf x) noexcept nogil:
    maximum[0] = vf_max(maximum[0], x)


cdef void derive_overflow_limits(const WeightMaxima* maxima, OverflowLimits* limits) noexcept nogil:
    cdef int16_t[3][LANES][2] unsigned_weights
    cdef int[3] largest  # even byte, odd byte, sum of both
    cdef int squared_norm
    cdef Py_ssize_t i, lane, form, k, channel
    cdef uint8_t* pairs
    for i in range(MAX_SEGMENT_WORDS):
        memcpy(unsigned_weights, maxima.unsigned_weights[i], sizeof(unsigned_weights))
        for lane in range(2):
            for form in range(2):
                squared_norm = max(<int>vf_reduce_max(maxima.squared_norms[form][i][lane]), 1)
                limits.half_squared_norms[form][i][lane] = min(
                    MAX_ACC16 * MAX_ACC16 // 2 // squared_norm, MAX_ACC16 - 1
                )
            for k in range(3):
                largest[k] = 0
                for channel in range(LANES):
                    largest[k] = max(largest[k], unsigned_weights[k][channel][lane])
            pairs = &limits.max_weight_pairs[i][0][2 * lane]
            pairs[0] = largest[0]
            pairs[1] = largest[2] - largest[0]
            pairs[WORD_BYTES] = largest[2] - largest[1]
            pairs[WORD_BYTES + 1] = largest[1]


cdef void compute_overflow_limits(
    const vi* panels, Py_ssize_t panel_count, Py_ssize_t depth_words, OverflowLimits* limits
) noexcept nogil:
    cdef vi[MAX_SEGMENT_WORDS] words
    cdef Py_ssize_t index, panel, v, i, word
    cdef WeightMaxima maxima
    for index in range(divide_up(depth_words, MAX_SEGMENT_WORDS)):
        memset(&maxima, 0, sizeof(maxima))
        for panel in range(panel_count):
            for v in range(PANEL_VECTORS):
                for i in range(MAX_SEGMENT_WORDS):
                    word = index * MAX_SEGMENT_WORDS + i
                    if word < depth_words:
                        words[i] = panels[(panel * depth_words + word) * PANEL_VECTORS + v]
                    else:
                        words[i] = vi_splat(0)
                update_weight_maxima(words, &maxima)
        derive_overflow_limits(&maxima, limits + index)


cdef bint has_safe_pairs(const vi* weights, Py_ssize_t vector_count) noexcept nogil:
    """Whether no activations can saturate vpmaddubsw: each pair's weights sum to at most 128 in magnitude."""
    cdef vi largest = vi_splat(0)
    cdef Py_ssize_t i
    for i in range(vector_count):
        largest = i16_max_abs(largest, multiply_add_u8s8(vi_splat(0x01010101), weights[i]))
    return not i16_mask_greater(largest, vi_splat(MAX_ACC16 // 255 * 0x00010001))


cdef inline vi add_u8_pairs(vi x) noexcept nogil:
    return multiply_add_u8s8(x, vi_splat(0x01010101))


cdef inline vi compute_u8_abs_difference(vi a, vi b) noexcept nogil:
    return u8_subtract_saturating(a, b) | u8_subtract_saturating(b, a)


cdef inline uint32_t get_unsigned_overflow_mask(
    const vi* words, Py_ssize_t first_word, Py_ssize_t segment_words, const OverflowLimits* limits
) noexcept nogil:
    """The int16 lanes that may overflow. half_squares + total is an upper bound on half the sum of squares."""
    cdef vi total = vi_splat(0), half_squares = vi_splat(0), limit
    cdef Py_ssize_t i
    for i in range(first_word, first_word + segment_words):
        total = i16_add_saturating(total, add_u8_pairs(words[i]))
        half_squares = i16_add_saturating(half_squares, multiply_add_u8s8(words[i], u8_halve_down(words[i])))
    limit = broadcast_word(get_norm_limits(limits, first_word, segment_words, False))
    return (
        i16_mask_greater(total, vi_splat(MAX_SAFE_ACTIVATION_SUM * 0x00010001))
        & i16_mask_greater(i16_add_saturating(half_squares, total), limit)
    )


cdef inline uint32_t get_centered_overflow_mask(
    const vi* words, Py_ssize_t first_word, Py_ssize_t segment_words, const OverflowLimits* limits, vi zero_points
) noexcept nogil:
    """The int16 lanes that may overflow in the centered form, provided that no pair saturates."""
    cdef vi half_squares = vi_splat(0), magnitude
    cdef Py_ssize_t i
    for i in range(first_word, first_word + segment_words):
        magnitude = compute_u8_abs_difference(words[i], zero_points)
        half_squares = i16_add_saturating(half_squares, multiply_add_u8s8(magnitude, u8_halve_up(magnitude)))
    return i16_mask_greater(half_squares, broadcast_word(get_norm_limits(limits, first_word, segment_words, True)))


cdef inline uint32_t get_saturation_mask(vi word, vi zero_points, const uint8_t* max_weight_pairs) noexcept nogil:
    """The int16 lanes whose centered pair may saturate vpmaddubsw, or is outside the int8 range."""
    cdef vi centered = u8_subtract(word, zero_points)
    cdef vi first = multiply_add_u8s8(broadcast_word(max_weight_pairs), centered)
    cdef vi second = multiply_add_u8s8(broadcast_word(max_weight_pairs + WORD_BYTES), centered)
    cdef vi high_bits = compute_u8_abs_difference(word, zero_points) & vi_splat(SIGN_FLIP_MASK)
    # Both of these are negative where their condition holds.
    cdef vi is_out_of_range = multiply_add_u8s8(high_bits, vi_splat(SIGN_FLIP_MASK))
    cdef vi is_saturated = <vi>(<vi16>i16_max_abs(first, second) + 1)
    return i16_mask_negative(is_saturated | is_out_of_range)
