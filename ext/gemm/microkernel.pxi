# The micro-kernel multiplies a few LHS rows by one RHS panel, with the accumulators in registers. For each word of
# the depth, a 6 x 2 tile does:
#
#                          rhs[0]     rhs[1]      <- one load each
#                        +----------+----------+
#     broadcast lhs[0]   | acc[0]   | acc[1]   |     acc = mac(acc, lhs, rhs)
#     broadcast lhs[1]   | acc[2]   | acc[3]   |
#         ...            |   ...    |   ...    |
#     broadcast lhs[5]   | acc[10]  | acc[11]  |
#                        +----------+----------+
#
# The MAC and the tile shape are parameters that are constant after inlining, so the loops over the tile unroll.

ctypedef vi (*MacFunction)(vi acc, vi lhs, int word, vi rhs) noexcept nogil


cdef struct TileOperands:
    const uint8_t** lhs_rows  # valid pointers for a full tile, even if `row_count` is smaller
    Py_ssize_t row_count
    Py_ssize_t run_count  # each LHS row is `run_count` runs of `run_words` words
    const int64_t* run_offsets  # in bytes
    Py_ssize_t run_words
    const uint8_t* rhs
    Py_ssize_t vector_count  # the panel's vectors that are used
    const uint8_t* prefetch_address  # in a GEMM, this tile's part of the next panel
    Py_ssize_t prefetch_stride  # bytes to advance for each word


cdef inline void init_tile_operands(
    TileOperands* tile, const uint8_t** lhs_rows, const int64_t* run_offsets
) noexcept nogil:
    """For LHS rows of one run, without prefetching."""
    tile.lhs_rows = lhs_rows
    tile.run_count = 1
    tile.run_offsets = run_offsets
    tile.prefetch_address = <const uint8_t*>lhs_rows
    tile.prefetch_stride = 0


cdef inline vi apply_mac_f32(vi acc, vi lhs, int word, vi rhs) noexcept nogil:
    return mac_f32(acc, lhs, word, rhs)


cdef inline vi apply_mac_i16(vi acc, vi lhs, int word, vi rhs) noexcept nogil:
    return mac_i16(acc, lhs, word, rhs)


cdef inline void accumulate_words(
    vi* acc, const uint8_t** lhs_rows, Py_ssize_t lhs_offset, const uint8_t* rhs_words, MacFunction mac,
    int word_count, int row_count, int vector_count, int panel_vectors,
) noexcept nogil:
    cdef vi[MAX_TILE_ROWS] lhs
    cdef vi[MAX_TILE_VECTORS] rhs
    cdef int word, m, v
    for word in range(word_count):
        for v in range(vector_count):
            rhs[v] = vi_load(rhs_words + (word * panel_vectors + v) * LANES * WORD_BYTES)
        for m in range(row_count):
            if word == 0:
                lhs[m] = load_words(lhs_rows[m] + lhs_offset)
            for v in range(vector_count):
                acc[m * panel_vectors + v] = mac(acc[m * panel_vectors + v], lhs[m], word, rhs[v])


cdef inline void run_microkernel(
    const TileOperands* tile, vi* accumulators, bint accumulate, MacFunction mac, Py_ssize_t lhs_stride,
    int row_count, int vector_count, int panel_vectors,
) noexcept nogil:
    """accumulators[row_count][panel_vectors] = lhs x rhs, or += if `accumulate`.

    `lhs_stride` is the bytes between the words of an LHS row.
    """
    cdef vi[MAX_TILE_ROWS * MAX_TILE_VECTORS] acc
    cdef const uint8_t* lhs_rows[MAX_TILE_ROWS]
    cdef const uint8_t* rhs = tile.rhs
    cdef const uint8_t* prefetch_address = tile.prefetch_address
    cdef Py_ssize_t prefetch_stride = min(tile.prefetch_stride, 64)
    cdef Py_ssize_t rhs_stride = panel_vectors * LANES * WORD_BYTES, run, offset, end, m, v
    # A narrow tile is in a layer's last panel, and has too few MACs to hide a prefetch. A packed LHS has subtiles.
    cdef bint prefetches = 2 * vector_count > panel_vectors or lhs_stride != WORD_BYTES
    for m in range(row_count):
        lhs_rows[m] = tile.lhs_rows[m]
        for v in range(vector_count):
            acc[m * panel_vectors + v] = accumulators[m * panel_vectors + v] if accumulate else vi_splat(0)
    for run in range(tile.run_count):
        offset = tile.run_offsets[run]
        end = offset + tile.run_words * lhs_stride
        while WORDS_PER_LOAD > 1 and lhs_stride == WORD_BYTES and offset + WORDS_PER_LOAD * WORD_BYTES <= end:
            accumulate_words(acc, lhs_rows, offset, rhs, mac, WORDS_PER_LOAD, row_count, vector_count, panel_vectors)
            prefetch(prefetch_address)
            prefetch_address += WORDS_PER_LOAD * prefetch_stride
            rhs += WORDS_PER_LOAD * rhs_stride
            offset += WORDS_PER_LOAD * WORD_BYTES
        while offset < end:
            accumulate_words(acc, lhs_rows, offset, rhs, mac, 1, row_count, vector_count, panel_vectors)
            if prefetches:
                prefetch(prefetch_address)
                prefetch_address += prefetch_stride
            rhs += rhs_stride
            offset += lhs_stride
    for m in range(row_count):
        for v in range(vector_count):
            accumulators[m * panel_vectors + v] = acc[m * panel_vectors + v]


cdef inline void multiply_tile(
    const TileOperands* tile, vi* accumulators, bint accumulate, MacFunction mac, Py_ssize_t lhs_stride,
    int tile_rows, int panel_vectors,
) noexcept nogil:
    """Runs the smallest specialization of the micro-kernel that covers a full or partial tile."""
    if tile.row_count == 1:
        run_microkernel(tile, accumulators, accumulate, mac, lhs_stride, 1, panel_vectors, panel_vectors)
    elif tile.vector_count == 1:
        run_microkernel(tile, accumulators, accumulate, mac, lhs_stride, tile_rows, 1, panel_vectors)
    elif tile_rows > 3 and tile.row_count <= 3:
        run_microkernel(tile, accumulators, accumulate, mac, lhs_stride, 3, panel_vectors, panel_vectors)
    elif panel_vectors > 2 and tile.vector_count == 2:
        run_microkernel(tile, accumulators, accumulate, mac, lhs_stride, tile_rows, 2, panel_vectors)
    elif panel_vectors > 3 and tile.vector_count == 3:
        run_microkernel(tile, accumulators, accumulate, mac, lhs_stride, tile_rows, 3, panel_vectors)
    else:
        run_microkernel(tile, accumulators, accumulate, mac, lhs_stride, tile_rows, panel_vectors, panel_vectors)
