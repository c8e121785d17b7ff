# The int8 backend for a CPU whose byte multiply produces 16-bit sums (vpmaddubsw). Widening each product to 32 bits
# is exact but slow, and never widening overflows. So each LHS block is packed first (acc16_pack.pxi), which proves
# how many words can be accumulated before widening. The data affects the speed, and never the result.
#
#     acc32 = zero point term + outliers
#     for each segment of 2, 4, 8 or 16 words:
#         acc16 = sum of vpmaddubsw(lhs word, rhs word)
#         acc32 += widen(acc16)
#
# In a thin layer, packing costs more than it saves. If no pair of its weights can saturate vpmaddubsw, it runs
# in place instead, and widens every product. backend.pxi specifies the interface.

cdef enum:
    IN_PLACE_TILE_ROWS = FLOAT_TILE_ROWS
    MAX_THIN_VECTORS = 6  # of output channels, among which the packing's cost is shared
    MAX_THIN_WORDS = LANES  # of depth, among which the cost of accumulators in memory is shared

include "acc16_pack.pxi"
include "in_place.pxi"

USES_ACC16 = True

# A *subtile* is the part of a tile that is in registers at one time: SUBTILE_ROWS rows of two vectors or, with fewer
# loads for each MAC, FULL_PANEL_ROWS rows of all the panel's vectors.
cdef enum:
    FULL_PANEL_ROWS = 2 * SUBTILE_ROWS // PANEL_VECTORS
    SUBTILE_COUNT = INT8_TILE_ROWS * PANEL_VECTORS // (2 * SUBTILE_ROWS)


cdef struct Trailer:  # follows the panels, and is followed by the OverflowLimits
    bint has_safe_pairs


cdef struct PackedLhsBlock:  # at the start of the scratch memory
    bint is_in_place  # nothing is packed
    PackedLhsTile[MAX_BLOCK_TILES] tiles
    bint needs_unsigned_panel  # a centered tile has several rows; a single row flips the signs as it loads them
    bint needs_widened_panel
    vi* unsigned_panel  # weight + 128
    vi16* widened_panel  # the even bytes of every word, then the odd bytes


cdef inline Py_ssize_t get_tile_capacity_words(Py_ssize_t depth_words) noexcept nogil:
    return depth_words + MAX_SEGMENT_WORDS  # also covers interleave_words, which writes several words at a time


cdef Py_ssize_t get_int8_trailer_bytes(Py_ssize_t depth_words) noexcept nogil:
    """It includes padding, because the last segment can read past the last panel."""
    cdef Py_ssize_t limits_bytes = divide_up(depth_words, MAX_SEGMENT_WORDS) * sizeof(OverflowLimits)
    return sizeof(Trailer) + limits_bytes + MAX_SEGMENT_WORDS * PANEL_STRIDE


cdef void write_int8_trailer(uint8_t* packed, Py_ssize_t panel_count, Py_ssize_t depth_words) noexcept nogil:
    cdef Trailer* trailer = <Trailer*>(packed + panel_count * depth_words * PANEL_STRIDE)
    trailer.has_safe_pairs = has_safe_pairs(<const vi*>packed, panel_count * depth_words * PANEL_VECTORS)
    compute_overflow_limits(<const vi*>packed, panel_count, depth_words, <OverflowLimits*>(trailer + 1))


cdef inline const Trailer* get_trailer(const GemmArgs* gemm) noexcept nogil:
    cdef Py_ssize_t panel_count = gemm.group_count * divide_up(gemm.group_channels, PANEL_CHANNELS)
    return <const Trailer*>(gemm.packed_weights + panel_count * get_depth_words(gemm) * PANEL_STRIDE)


cdef inline bint runs_in_place(const GemmArgs* gemm) noexcept nogil:
    cdef bint is_thin = gemm.group_channels <= MAX_THIN_VECTORS * LANES or get_depth_words(gemm) <= MAX_THIN_WORDS
    return is_thin and get_trailer(gemm).has_safe_pairs


cdef Py_ssize_t get_int8_tile_rows(const GemmArgs* gemm) noexcept nogil:
    return <Py_ssize_t>IN_PLACE_TILE_ROWS if runs_in_place(gemm) else <Py_ssize_t>INT8_TILE_ROWS


cdef Py_ssize_t get_int8_scratch_bytes(const GemmArgs* gemm) noexcept nogil:
    """In order: PackedLhsBlock, tile words, auxiliary words, unsigned and widened panel, outliers, unsafe lanes."""
    cdef Py_ssize_t tile_bytes_per_word = 2 * sizeof(vi) + MAX_OUTLIERS_PER_WORD * sizeof(Outlier)
    cdef Py_ssize_t bytes_per_word = (
        get_block_tile_count(gemm) * tile_bytes_per_word + 3 * PANEL_STRIDE + sizeof(UnsafeLanes)
    )
    cdef Py_ssize_t header_bytes = round_up(sizeof(PackedLhsBlock), CACHE_LINE_BYTES)
    if runs_in_place(gemm):
        return header_bytes
    return header_bytes + get_tile_capacity_words(get_depth_words(gemm)) * bytes_per_word


cdef inline void interleave_patches(const GemmArgs* gemm, const uint8_t** patches, vi* words) noexcept nogil:
    cdef const uint8_t* rows[INT8_TILE_ROWS]
    cdef Py_ssize_t run_words = gemm.run_words, run, word, offset
    memcpy(rows, patches, sizeof(rows))
    for run in range(gemm.run_count):
        offset = (<const int64_t*>gemm.run_offsets)[run]
        word = 0
        while word < run_words:
            interleave_words(rows, offset + word * WORD_BYTES, words + word)
            word += INTERLEAVED_WORDS
        words += run_words


cdef inline Py_ssize_t choose_max_segment_words(Py_ssize_t depth_words) noexcept nogil:
    """The longest segment that pads the depth by at most an eighth."""
    cdef Py_ssize_t segment_words = MAX_SEGMENT_WORDS
    while segment_words > 2 and round_up(depth_words, segment_words) > depth_words + depth_words // 8:
        segment_words //= 2
    return segment_words


cdef void pack_lhs_block(const GemmArgs* gemm, LhsBlock* block, Py_ssize_t panel_count) noexcept nogil:
    cdef PackedLhsBlock* packed = <PackedLhsBlock*>block.scratch
    cdef Py_ssize_t depth_words = get_depth_words(gemm), capacity = get_tile_capacity_words(depth_words)
    cdef Py_ssize_t block_capacity = get_block_tile_count(gemm) * capacity
    cdef vi* words = <vi*>(block.scratch + round_up(sizeof(PackedLhsBlock), CACHE_LINE_BYTES))
    cdef vi* auxiliary = words + block_capacity
    cdef vi* panels = auxiliary + block_capacity
    cdef Outlier* outliers = <Outlier*>(panels + 3 * PANEL_VECTORS * capacity)
    cdef Py_ssize_t max_segment_words = choose_max_segment_words(depth_words), segment_words = max_segment_words
    cdef Py_ssize_t vector_count = min(panel_count * PANEL_VECTORS, divide_up(gemm.group_channels, LANES))
    cdef Py_ssize_t tile_index, row
    cdef bint prefers_centered = False
    cdef PackedLhsTile* tile
    cdef PackingContext context
    packed.unsigned_panel = panels
    packed.widened_panel = <vi16*>(panels + PANEL_VECTORS * capacity)
    context.depth_words = depth_words
    context.padded_words = round_up(depth_words, max_segment_words)
    context.max_saturating_pairs = MAX_SATURATING_PAIRS_PER_WORD * depth_words * vector_count // (vector_count + 16)
    context.zero_points = vi_splat(0)
    context.unsafe_lanes = <UnsafeLanes*>(outliers + block_capacity * MAX_OUTLIERS_PER_WORD)
    context.limits = <const OverflowLimits*>(get_trailer(gemm) + 1)
    for tile_index in range(divide_up(block.row_count, INT8_TILE_ROWS)):
        row = tile_index * INT8_TILE_ROWS
        context.valid_mask = (<uint64_t>1 << (MASK_BITS_PER_WORD * min(INT8_TILE_ROWS, block.row_count - row))) - 1
        context.row_params = &block.row_params[row]
        interleave_patches(gemm, &block.patches[row], words)
        if tile_index == 0 and block.has_zero_points:
            context.zero_points = broadcast_zero_points(context.row_params)
            prefers_centered = should_center(words, &context)
        elif prefers_centered and gemm.dynamic_params:
            context.zero_points = broadcast_zero_points(context.row_params)
        tile = &packed.tiles[tile_index]
        tile.words = words
        tile.auxiliary = auxiliary
        tile.outliers = outliers
        tile.segment_words = segment_words
        tile.is_centered = prefers_centered
        pack_lhs_tile(tile, &context, vector_count)
        # Adjacent tiles have similar data, so the next search starts near this result.
        segment_words = 2 if tile.is_widened else min(2 * tile.segment_words, max_segment_words)
        words += context.padded_words
        outliers += tile.outlier_count
        if tile.outlier_count:
            block.paths |= PATH_ACC16_OUTLIERS
        if tile.is_widened:
            auxiliary += depth_words
            packed.needs_widened_panel = True
            block.paths |= PATH_ACC16_WIDENED
        elif tile.is_centered:
            auxiliary += context.padded_words >> count_trailing_zeros(tile.segment_words)
            packed.needs_unsigned_panel |= row + 1 < block.row_count
            block.paths |= PATH_ACC16_CENTERED
        else:
            block.paths |= PATH_ACC16_UNSIGNED


cdef void prepare_int8_block(const GemmArgs* gemm, LhsBlock* block, Py_ssize_t panel_count) noexcept nogil:
    cdef PackedLhsBlock* packed = <PackedLhsBlock*>block.scratch
    packed.needs_unsigned_panel = packed.needs_widened_panel = False
    packed.is_in_place = runs_in_place(gemm)
    if packed.is_in_place:
        block.paths |= PATH_ACC16_IN_PLACE
    else:
        pack_lhs_block(gemm, block, panel_count)


cdef void prepare_int8_panel(const GemmArgs* gemm, LhsBlock* block, const TileOperands* operands) noexcept nogil:
    cdef PackedLhsBlock* packed = <PackedLhsBlock*>block.scratch
    cdef vi* unsigned_panel = packed.unsigned_panel
    cdef const vi* panel = <const vi*>operands.rhs
    cdef vi16* widened_panel = packed.widened_panel
    cdef Py_ssize_t vector_count = get_depth_words(gemm) * PANEL_VECTORS, i
    if packed.needs_unsigned_panel:
        for i in range(vector_count):
            unsigned_panel[i] = panel[i] ^ vi_splat(SIGN_FLIP_MASK)
    if packed.needs_widened_panel:
        for i in range(vector_count):
            widened_panel[i] = widen_s8(panel[i], False)
            widened_panel[vector_count + i] = widen_s8(panel[i], True)


cdef inline Py_ssize_t get_subtiled_rows(const TileOperands* operands) noexcept nogil:
    """The rows that the subtiles must cover. With one subtile it is a constant, which removes the loop over them."""
    return <Py_ssize_t>INT8_TILE_ROWS if SUBTILE_COUNT == 1 else operands.row_count


cdef inline Py_ssize_t get_subtiled_vectors(const TileOperands* operands) noexcept nogil:
    """Likewise for the panel's vectors."""
    return <Py_ssize_t>PANEL_VECTORS if SUBTILE_COUNT == 1 else operands.vector_count


cdef inline void accumulate_segment(
    const int32_t* lhs_words, const int32_t* initial_acc, const vi* rhs, const vi* ones, vi* acc32,
    const uint8_t** prefetch_address, Py_ssize_t prefetch_stride, int segment_words, int row_count, int vector_count,
    bint is_centered,
) noexcept nogil:
    """Adds one segment of a subtile to `acc32`. `vector_count` is 1, 2 or PANEL_VECTORS.

    Each pass over the registers does one kind of operation, so that no instruction depends on the one before it.
    """
    cdef vi[SUBTILE_ROWS][PANEL_VECTORS] acc16
    cdef vi[PANEL_VECTORS] weights
    cdef vi lhs, product, i16_ones
    cdef Py_ssize_t i, m, v
    for i in range(segment_words):
        for v in range(vector_count):
            weights[v] = rhs[i * PANEL_VECTORS + v]
            if is_centered and row_count == 1:
                weights[v] = weights[v] ^ vi_splat(SIGN_FLIP_MASK)
        for m in range(row_count):
            lhs = broadcast_word(lhs_words + i * LANES + m)
            for v in range(vector_count):
                if i == 0:
                    init_acc16(&acc16[m][v], lhs, weights[v], is_centered)
                elif vector_count != 2:
                    init_acc16(&product, lhs, weights[v], is_centered)
                    add_to_acc16(&acc16[m][v], product)
            if i and vector_count == 2:  # overwrites `lhs`, because AVX2 has no register for a second product
                mac_acc16_pair(&acc16[m][0], &acc16[m][1], lhs, weights[0], weights[1], is_centered)
        if is_centered and i == 0:
            for m in range(row_count):
                if vector_count == 2:
                    add_to_acc16_pair(&acc16[m][0], &acc16[m][1], initial_acc + m)
                else:
                    lhs = broadcast_word(initial_acc + m)
                    for v in range(vector_count):
                        add_to_acc16(&acc16[m][v], lhs)
        if i % 4 == 0 and row_count > 1:
            prefetch(prefetch_address[0])
            prefetch_address[0] += prefetch_stride
    i16_ones = vi_load_volatile(ones)
    for m in range(row_count):
        for v in range(vector_count):
            widen_acc16(&acc16[m][v], i16_ones)
    if row_count == 1:
        for v in range(vector_count):
            acc32[v] = acc32[v] + acc16[0][v]
        return
    for m in range(row_count):
        for v in range(vector_count):
            add_from_memory(&acc16[m][v], acc32 + m * PANEL_VECTORS + v)
    for m in range(row_count):
        for v in range(vector_count):
            vi_store_volatile(acc32 + m * PANEL_VECTORS + v, acc16[m][v])


cdef inline void run_acc16_microkernel(
    const TileOperands* operands, const vi* words, const vi* initial_acc, const vi* rhs, const vi* ones, vi* acc32,
    int segment_words, bint is_single_row, bint is_centered,
) noexcept nogil:
    """The 16-bit accumulators fill the registers, so the 32-bit ones are in memory, except for a single row.

    The subtiles take turns after each segment, so they share its operands while those are in the L1 cache.
    """
    cdef const vi* end = words + operands.run_count * operands.run_words
    cdef const uint8_t* prefetch_address = operands.prefetch_address
    cdef Py_ssize_t prefetch_stride = divide_up(operands.prefetch_stride * min(segment_words, 4), SUBTILE_COUNT)
    cdef Py_ssize_t row_count = get_subtiled_rows(operands), vector_count = get_subtiled_vectors(operands), row, v
    cdef vi[PANEL_VECTORS] single_row_acc
    for v in range(PANEL_VECTORS):
        single_row_acc[v] = acc32[v]
    while words < end:
        if is_single_row:
            accumulate_segment(
                <const int32_t*>words, <const int32_t*>initial_acc, rhs, ones, single_row_acc, &prefetch_address, 0,
                segment_words, 1, PANEL_VECTORS, is_centered,
            )
        elif vector_count == PANEL_VECTORS:
            row = 0
            while row < row_count:
                accumulate_segment(
                    <const int32_t*>words + row, <const int32_t*>initial_acc + row, rhs, ones,
                    acc32 + row * PANEL_VECTORS, &prefetch_address, prefetch_stride, segment_words, FULL_PANEL_ROWS,
                    PANEL_VECTORS, is_centered,
                )
                row += FULL_PANEL_ROWS
        else:
            row = 0
            while row < row_count:
                v = 0
                while v + 1 < vector_count:
                    accumulate_segment(
                        <const int32_t*>words + row, <const int32_t*>initial_acc + row, rhs + v, ones,
                        acc32 + row * PANEL_VECTORS + v, &prefetch_address, prefetch_stride, segment_words,
                        SUBTILE_ROWS, 2, is_centered,
                    )
                    v += 2
                if v < vector_count:
                    accumulate_segment(
                        <const int32_t*>words + row, <const int32_t*>initial_acc + row, rhs + v, ones,
                        acc32 + row * PANEL_VECTORS + v, &prefetch_address, prefetch_stride, segment_words,
                        SUBTILE_ROWS, 1, is_centered,
                    )
                row += SUBTILE_ROWS
        words += segment_words
        rhs += segment_words * PANEL_VECTORS
        initial_acc += 1
    if is_single_row:
        for v in range(PANEL_VECTORS):
            acc32[v] = single_row_acc[v]


cdef inline void dispatch_acc16_microkernel(
    const PackedLhsTile* lhs, const TileOperands* operands, const vi* words, const vi* rhs, const vi* ones, vi* acc,
    bint is_single_row, bint is_centered,
) noexcept nogil:
    """Each segment length has a fully unrolled specialization."""
    if lhs.segment_words == 16:
        run_acc16_microkernel(operands, words, lhs.auxiliary, rhs, ones, acc, 16, is_single_row, is_centered)
    elif lhs.segment_words == 8:
        run_acc16_microkernel(operands, words, lhs.auxiliary, rhs, ones, acc, 8, is_single_row, is_centered)
    elif lhs.segment_words == 4:
        run_acc16_microkernel(operands, words, lhs.auxiliary, rhs, ones, acc, 4, is_single_row, is_centered)
    else:
        run_acc16_microkernel(operands, words, lhs.auxiliary, rhs, ones, acc, 2, is_single_row, is_centered)


cdef void accumulate_widened_tile(
    const PackedLhsTile* lhs, const TileOperands* operands, const vi16* rhs, vi* acc
) noexcept nogil:
    """An int16 product of two runs: the even bytes, and the odd bytes."""
    cdef const uint8_t* rows[INT8_TILE_ROWS]
    cdef int64_t[2] run_offsets
    cdef TileOperands widened = operands[0]
    cdef vi* subtile_acc
    cdef Py_ssize_t m, row, v
    for m in range(INT8_TILE_ROWS):
        rows[m] = <const uint8_t*>lhs.words + m * WORD_BYTES
    run_offsets[0] = 0
    run_offsets[1] = <uint8_t*>lhs.auxiliary - <uint8_t*>lhs.words
    widened.run_count = 2
    widened.run_offsets = run_offsets
    widened.run_words = operands.run_count * operands.run_words
    widened.prefetch_stride = operands.prefetch_stride // 2
    row = 0
    while row < operands.row_count:
        widened.lhs_rows = rows + row
        v = 0
        while v < operands.vector_count:
            widened.rhs = <const uint8_t*>(rhs + v)
            subtile_acc = acc + row * PANEL_VECTORS + v
            if row + 1 == operands.row_count:
                run_microkernel(&widened, subtile_acc, True, apply_mac_i16, sizeof(vi), 1, 2, PANEL_VECTORS)
            elif v + 1 == operands.vector_count:
                run_microkernel(&widened, subtile_acc, True, apply_mac_i16, sizeof(vi), SUBTILE_ROWS, 1, PANEL_VECTORS)
            else:
                run_microkernel(&widened, subtile_acc, True, apply_mac_i16, sizeof(vi), SUBTILE_ROWS, 2, PANEL_VECTORS)
            v += 2
        row += SUBTILE_ROWS


cdef inline void accumulate_outliers(const PackedLhsTile* lhs, const uint8_t* panel, vi* acc) noexcept nogil:
    cdef const Outlier* outlier = lhs.outliers
    cdef const Outlier* end = outlier + lhs.outlier_count
    cdef const vi* rhs
    cdef vi* row_acc
    cdef vi byte_selector, value_pair
    cdef Py_ssize_t v
    while outlier < end:
        rhs = <const vi*>(panel + outlier.rhs_offset)
        row_acc = <vi*>(<uint8_t*>acc + outlier.acc_offset)
        byte_selector = broadcast_word(&outlier.byte_selector)
        value_pair = broadcast_word(&outlier.value_pair)
        for v in range(PANEL_VECTORS):
            row_acc[v] = row_acc[v] + multiply_add_i16(multiply_add_u8s8(byte_selector, rhs[v]), value_pair)
        outlier += 1


cdef inline void fill_acc_column(vi* acc, vi value) noexcept nogil:
    cdef Py_ssize_t m
    for m in range(INT8_TILE_ROWS):
        acc[m * PANEL_VECTORS] = value


cdef Py_ssize_t multiply_packed_tile(
    const GemmArgs* gemm, const LhsBlock* block, Py_ssize_t tile_index, const TileOperands* operands, OutputTile* tile
) noexcept nogil:
    cdef const PackedLhsBlock* packed = <const PackedLhsBlock*>block.scratch
    cdef const PackedLhsTile* lhs = &packed.tiles[tile_index]
    cdef vi[INT8_TILE_ROWS * PANEL_VECTORS] acc
    cdef vi ones = vi_splat(0x00010001)
    cdef const vi* words = lhs.words
    cdef const DynamicQuantParams* row_params = &block.row_params[tile_index * INT8_TILE_ROWS]
    cdef bint spans_items = tile.is_per_row or tile.row + operands.row_count > tile.item_end_row
    cdef vi weight_sums
    cdef Py_ssize_t v
    if block.prefetches_output and (tile_index + 1) * INT8_TILE_ROWS < block.row_count:
        prefetch_next_output_tile(
            &gemm.epilogue, tile.row * gemm.epilogue.row_stride + tile.channel, INT8_TILE_ROWS,
            get_subtiled_vectors(operands),
        )
    if not block.has_zero_points or lhs.is_centered:
        for v in range(get_subtiled_vectors(operands)):
            fill_acc_column(acc + v, vi_splat(0))
    elif gemm.dynamic_params and spans_items:
        init_int8_accumulators(gemm, row_params, tile.channel, acc, INT8_TILE_ROWS, True)
    else:
        for v in range(get_subtiled_vectors(operands)):
            weight_sums = vi_load(<const int32_t*>gemm.weight_sums + tile.channel + v * LANES)
            fill_acc_column(acc + v, vi_splat(-row_params.zero_point) * weight_sums)
    accumulate_outliers(lhs, operands.rhs, acc)
    if lhs.is_centered and operands.row_count == 1:
        dispatch_acc16_microkernel(lhs, operands, words, <const vi*>operands.rhs, &ones, acc, True, True)
    elif lhs.is_centered:
        dispatch_acc16_microkernel(lhs, operands, words, packed.unsigned_panel, &ones, acc, False, True)
    elif lhs.is_widened:
        accumulate_widened_tile(lhs, operands, packed.widened_panel, acc)
    elif operands.row_count == 1:
        dispatch_acc16_microkernel(lhs, operands, words, <const vi*>operands.rhs, &ones, acc, True, False)
    else:
        dispatch_acc16_microkernel(lhs, operands, words, <const vi*>operands.rhs, &ones, acc, False, False)
    apply_epilogue_and_advance(gemm, tile, operands.row_count, acc)
    return 1


cdef Py_ssize_t multiply_int8_tiles(
    const GemmArgs* gemm, const LhsBlock* block, Py_ssize_t tile_index, const TileOperands* operands, OutputTile* tile
) noexcept nogil:
    if (<const PackedLhsBlock*>block.scratch).is_in_place:
        return multiply_tiles_in_place(gemm, block, tile_index, operands, tile)
    return multiply_packed_tile(gemm, block, tile_index, operands, tile)


cdef inline Int8Backend get_int8_backend() noexcept nogil:
    cdef Int8Backend backend
    backend.get_trailer_bytes = get_int8_trailer_bytes
    backend.write_trailer = write_int8_trailer
    backend.get_tile_rows = get_int8_tile_rows
    backend.get_scratch_bytes = get_int8_scratch_bytes
    backend.prepare_block = prepare_int8_block
    backend.prepare_panel = prepare_int8_panel
    backend.multiply_tiles = multiply_int8_tiles
    return backend
