# Packs one LHS tile for 16-bit accumulation. It selects the longest segment in which few int16 lanes may overflow,
# and extracts the largest activations of those lanes as *outliers*, which are multiplied one at a time in 32 bits.
# A tile that is dense with large activations is *widened* instead: its even and odd bytes become int16.

include "acc16_overflow.pxi"

cdef enum:
    MAX_OVERFLOW_OUTLIERS_PER_WORD = 2 * INT8_TILE_ROWS // 3
    MAX_SATURATING_PAIRS_PER_WORD = (INT8_TILE_ROWS + 5) // 6
    MAX_OUTLIERS_PER_WORD = MAX_OVERFLOW_OUTLIERS_PER_WORD + 2 * MAX_SATURATING_PAIRS_PER_WORD


cdef struct Outlier:
    uint32_t rhs_offset  # of its word in a panel, in bytes
    uint32_t acc_offset  # of its row in the tile's accumulators, in bytes
    int32_t byte_selector  # a word that is 1 at the outlier's byte and 0 elsewhere
    int32_t value_pair  # its value, in both int16 lanes


cdef struct PackedLhsTile:
    vi* words  # lane m of words[i] is word i of row m
    Py_ssize_t segment_words
    bint is_centered
    bint is_widened
    vi* auxiliary  # if centered, the initial accumulators of each segment; if widened, the odd bytes
    Outlier* outliers
    Py_ssize_t outlier_count


cdef struct UnsafeLanes:  # the int16 lanes that may overflow in one segment, or saturate in one word
    uint32_t first_word
    uint32_t mask


cdef struct PackingContext:
    Py_ssize_t depth_words
    Py_ssize_t padded_words  # the depth in whole segments of the longest length
    Py_ssize_t max_saturating_pairs  # in a centered tile
    const DynamicQuantParams* row_params
    vi zero_points  # each row's, in every byte of its lane
    const OverflowLimits* limits
    uint32_t valid_mask  # excludes the rows that only pad the tile
    UnsafeLanes* unsafe_lanes  # a list that ends with a mask of 0


cdef inline vi broadcast_zero_points(const DynamicQuantParams* row_params) noexcept nogil:
    cdef int32_t[LANES] lanes
    cdef Py_ssize_t m
    for m in range(LANES):
        lanes[m] = row_params[m].zero_point if m < INT8_TILE_ROWS else 0
    return vi_load(lanes) * vi_splat(0x01010101)


cdef bint should_center(const vi* words, const PackingContext* context) noexcept nogil:
    """Whether the activations are, on average, more than twice as far from 0 as from their zero points."""
    cdef vi gain = vi_splat(0), distance
    cdef int32_t[LANES] lanes
    cdef Py_ssize_t i
    cdef int64_t total = 0
    for i in range(context.depth_words):
        distance = compute_u8_abs_difference(words[i], context.zero_points)
        gain = gain + multiply_add_i16(add_u8_pairs(words[i]), vi_splat(0x00010001))
        gain = gain - multiply_add_i16(add_u8_pairs(distance), vi_splat(0x00020002))
    memcpy(lanes, &gain, sizeof(lanes))
    for i in range(INT8_TILE_ROWS):
        total += lanes[i]
    return total > 0


cdef inline bint list_unsafe_lanes(
    const vi* words, Py_ssize_t segment_words, const PackingContext* context, bint is_centered, Py_ssize_t max_lanes
) noexcept nogil:
    """Fills `context.unsafe_lanes`. Returns False, with an incomplete list, if there are more than `max_lanes`.

    With `segment_words` = 1 it lists the centered pairs that may saturate.
    """
    cdef UnsafeLanes* entry = context.unsafe_lanes
    cdef const OverflowLimits* limits = context.limits
    cdef uint32_t mask, valid_mask = context.valid_mask
    cdef Py_ssize_t word = 0, depth_words = context.depth_words
    cdef vi zero_points = context.zero_points
    while word < depth_words and max_lanes >= 0:
        if segment_words == 1:
            mask = get_saturation_mask(words[word], zero_points, get_max_weight_pairs(limits, word)) & valid_mask
        elif is_centered:
            mask = get_centered_overflow_mask(words, word, segment_words, limits, zero_points) & valid_mask
        else:
            mask = get_unsigned_overflow_mask(words, word, segment_words, limits) & valid_mask
        entry.first_word = word
        entry.mask = mask
        entry += mask != 0  # a branch here would be unpredictable
        word += segment_words
        max_lanes -= count_set_bits(mask)
    entry.mask = 0
    return max_lanes >= 0


cdef inline int extract_outlier(PackedLhsTile* tile, Py_ssize_t offset, int zero_point) noexcept nogil:
    """Moves the byte at `offset` in `tile.words` to the outlier list, and returns its value less `zero_point`."""
    cdef uint8_t* activation = <uint8_t*>tile.words + offset
    cdef Outlier* outlier = tile.outliers + tile.outlier_count
    cdef int value = activation[0] - zero_point
    activation[0] = zero_point
    outlier.rhs_offset = offset // sizeof(vi) * PANEL_STRIDE
    outlier.acc_offset = offset % sizeof(vi) // WORD_BYTES * PANEL_STRIDE
    outlier.byte_selector = 1 << (8 * (offset & 3))
    outlier.value_pair = <int32_t>((<uint32_t>value & 0xFFFF) * 0x00010001)
    tile.outlier_count += 1
    return value


cdef inline void extract_pair_outliers(
    PackedLhsTile* tile, Py_ssize_t word, Py_ssize_t lane_offset, int zero_point
) noexcept nogil:
    """A pair cannot saturate if one activation is zero and the other is in the int8 range."""
    cdef Py_ssize_t offset = word * sizeof(vi) + lane_offset
    cdef const uint8_t* pair = <const uint8_t*>tile.words + offset
    cdef int first = abs(pair[0] - zero_point), second = abs(pair[1] - zero_point)
    cdef int larger_index = 1 if second > first else 0
    extract_outlier(tile, offset + larger_index, zero_point)
    if min(first, second) > 127:
        extract_outlier(tile, offset + 1 - larger_index, zero_point)


cdef inline void extract_segment_outliers(
    PackedLhsTile* tile, const OverflowLimits* limits, Py_ssize_t first_word, Py_ssize_t lane_offset, int zero_point
) noexcept nogil:
    """Extracts the largest activations of one int16 lane of a segment, until the lane cannot overflow."""
    cdef Py_ssize_t start = first_word * sizeof(vi) + lane_offset, i
    cdef const uint8_t* activations = <const uint8_t*>tile.words + start
    cdef const uint16_t* norm_limits = get_norm_limits(limits, first_word, tile.segment_words, tile.is_centered)
    cdef int max_squares = 2 * norm_limits[lane_offset // 2 % 2]
    cdef int max_total = -1 if tile.is_centered else MAX_SAFE_ACTIVATION_SUM
    cdef int total = max_total + 1, squares = max_squares + 1
    cdef int largest  # magnitude << 16 | offset
    cdef int offset, a, b
    while squares > max_squares and total > max_total:
        total = squares = largest = 0
        for i in range(tile.segment_words):
            offset = i * sizeof(vi)
            a = abs(activations[offset] - zero_point)
            b = abs(activations[offset + 1] - zero_point)
            total = total + a + b
            squares = squares + a * a + b * b
            largest = max(largest, a << 16 | offset, b << 16 | (offset + 1))
        if squares > max_squares and total > max_total:
            a = extract_outlier(tile, start + (largest & 0xFFFF), zero_point)
            total -= abs(a)
            squares -= a * a


cdef inline void extract_outliers(PackedLhsTile* tile, const PackingContext* context, bint from_pairs) noexcept nogil:
    cdef const UnsafeLanes* entry = context.unsafe_lanes
    cdef Py_ssize_t lane_offset  # in bytes
    cdef uint32_t mask
    cdef int zero_point
    while entry.mask:
        mask = entry.mask
        while mask:
            lane_offset = count_trailing_zeros(mask) * (WORD_BYTES // MASK_BITS_PER_WORD)
            mask &= mask - 1
            zero_point = context.row_params[lane_offset // WORD_BYTES].zero_point if tile.is_centered else 0
            if from_pairs:
                extract_pair_outliers(tile, entry.first_word, lane_offset, zero_point)
            else:
                extract_segment_outliers(tile, context.limits, entry.first_word, lane_offset, zero_point)
        entry += 1


cdef inline void center_lhs_tile(PackedLhsTile* tile, const PackingContext* context) noexcept nogil:
    """Subtracts the zero points. The weights get 128 added, so a segment starts at -128 * sum(activations)."""
    cdef vi* words = tile.words
    cdef vi* initial_acc = tile.auxiliary
    cdef vi* end = words + context.depth_words
    cdef Py_ssize_t segment_words = tile.segment_words, i
    cdef vi total, zero_points = context.zero_points
    while words < end:
        total = vi_splat(0)
        for i in range(segment_words):
            words[i] = u8_subtract(words[i], zero_points)
            total = i16_subtract(total, multiply_add_u8s8(vi_splat(SIGN_FLIP_MASK), words[i]))
        initial_acc[0] = total
        initial_acc += 1
        words += segment_words


cdef inline void widen_lhs_tile(PackedLhsTile* tile, Py_ssize_t depth_words) noexcept nogil:
    cdef vi* words = tile.words
    cdef vi16* odd_bytes = <vi16*>tile.auxiliary
    cdef Py_ssize_t i
    for i in range(depth_words):
        odd_bytes[i] = widen_u8(words[i], True)
        (<vi16*>words)[i] = widen_u8(words[i], False)


cdef inline Py_ssize_t get_max_unsafe_lanes(
    Py_ssize_t depth_words, Py_ssize_t segment_words, Py_ssize_t vector_count, bint is_centered
) noexcept nogil:
    """The number of unsafe lanes that cost as much as halving the segment or, for the shortest, as widening.

    Ending a segment takes about 0.5 cycles for each accumulator, or 0.75 if centered. An unsafe lane takes 60 cycles
    to extract, and 3.5 for each of the `vector_count` vectors of output channels.
    """
    cdef float segment_end_cycles = (0.75 if is_centered else 0.5) * (INT8_TILE_ROWS * vector_count)
    cdef float extra_cycles = segment_end_cycles * depth_words / segment_words
    cdef Py_ssize_t capacity = depth_words * MAX_OVERFLOW_OUTLIERS_PER_WORD >> count_trailing_zeros(2 * segment_words)
    return min(<Py_ssize_t>(extra_cycles / (7 * vector_count // 2 + 60)), capacity)


cdef void pack_lhs_tile(PackedLhsTile* tile, const PackingContext* context, Py_ssize_t vector_count) noexcept nogil:
    """On entry, `tile.segment_words` is the longest segment to try, and `tile.is_centered` the preferred form."""
    cdef Py_ssize_t depth_words = context.depth_words, max_lanes, i
    cdef bint has_few_unsafe_lanes
    for i in range(depth_words, context.padded_words):
        tile.words[i] = context.zero_points if tile.is_centered else vi_splat(0)
    tile.outlier_count = 0
    tile.is_widened = False
    if tile.is_centered:
        if list_unsafe_lanes(tile.words, 1, context, True, context.max_saturating_pairs):
            extract_outliers(tile, context, True)
        else:
            tile.segment_words = 1
    while tile.segment_words > 1:
        max_lanes = get_max_unsafe_lanes(depth_words, tile.segment_words, vector_count, tile.is_centered)
        if tile.is_centered:
            has_few_unsafe_lanes = list_unsafe_lanes(tile.words, tile.segment_words, context, True, max_lanes)
        else:
            has_few_unsafe_lanes = list_unsafe_lanes(tile.words, tile.segment_words, context, False, max_lanes)
        if has_few_unsafe_lanes:
            extract_outliers(tile, context, False)
            if tile.is_centered:
                center_lhs_tile(tile, context)
            return
        tile.segment_words //= 2
    tile.is_centered = False
    tile.is_widened = True
    widen_lhs_tile(tile, depth_words)
