# The packed layout of the GEMM's right-hand side, the weights, in any precision:
#
#     packed[group][panel][run][word][channel in the panel][WORD_BYTES]
#
# A panel has PANEL_CHANNELS output channels, so the micro-kernel reads it sequentially. A *run* is a part of a patch
# that is contiguous in the input, such as one row of a convolution's window. Each run is padded with zeros to whole
# words, and the last panel with zero channels. The int8 backend may append its own data.

cdef enum:
    PANEL_STRIDE = PANEL_CHANNELS * WORD_BYTES  # bytes from one word of a channel to its next


def get_run_words(Py_ssize_t run_bytes):
    return divide_up(run_bytes, WORD_BYTES)


def get_packed_bytes(Py_ssize_t group_count, Py_ssize_t group_channels, Py_ssize_t depth_words):
    cdef Py_ssize_t panel_count = group_count * divide_up(group_channels, PANEL_CHANNELS)
    cdef Py_ssize_t trailer_bytes = get_int8_backend().get_trailer_bytes(depth_words)
    return panel_count * depth_words * PANEL_STRIDE + round_up(trailer_bytes, CACHE_LINE_BYTES)


cdef inline void copy_weight_bytes(uint8_t* unpacked, uint8_t* packed, size_t size, bint is_packing) noexcept nogil:
    if is_packing:
        memcpy(packed, unpacked, size)
    else:
        memcpy(unpacked, packed, size)


cdef inline void convert_layout(
    uint8_t* unpacked, uint8_t* packed, Py_ssize_t group_count, Py_ssize_t group_channels, Py_ssize_t run_count,
    Py_ssize_t run_bytes, bint is_packing,
) noexcept nogil:
    cdef Py_ssize_t run_words = divide_up(run_bytes, WORD_BYTES), full_words = run_bytes // WORD_BYTES
    cdef Py_ssize_t panel_bytes = run_count * run_words * PANEL_STRIDE
    cdef Py_ssize_t panels_per_group = divide_up(group_channels, PANEL_CHANNELS), group, channel, _run, word
    cdef uint8_t* column
    for group in range(group_count):
        for channel in range(group_channels):
            column = packed + (group * panels_per_group + channel // PANEL_CHANNELS) * panel_bytes
            column += channel % PANEL_CHANNELS * WORD_BYTES
            for _run in range(run_count):
                for word in range(full_words):
                    copy_weight_bytes(
                        unpacked + word * WORD_BYTES, column + word * PANEL_STRIDE, WORD_BYTES, is_packing
                    )
                if full_words < run_words:
                    copy_weight_bytes(
                        unpacked + full_words * WORD_BYTES, column + full_words * PANEL_STRIDE, run_bytes % WORD_BYTES,
                        is_packing,
                    )
                unpacked += run_bytes
                column += run_words * PANEL_STRIDE


def pack_weights(
    size_t source, size_t packed, Py_ssize_t group_count, Py_ssize_t group_channels, Py_ssize_t run_count,
    Py_ssize_t run_bytes, bint is_int8,
):
    """Packs [group_count, group_channels, run_count, run_bytes] into zeroed memory of `get_packed_bytes`."""
    cdef Py_ssize_t panel_count = group_count * divide_up(group_channels, PANEL_CHANNELS)
    cdef Py_ssize_t depth_words = run_count * divide_up(run_bytes, WORD_BYTES)
    with nogil:
        convert_layout(<uint8_t*>source, <uint8_t*>packed, group_count, group_channels, run_count, run_bytes, True)
        if is_int8:
            get_int8_backend().write_trailer(<uint8_t*>packed, panel_count, depth_words)


def unpack_weights(
    size_t packed, size_t target, Py_ssize_t group_count, Py_ssize_t group_channels, Py_ssize_t run_count,
    Py_ssize_t run_bytes,
):
    """The inverse of `pack_weights`."""
    with nogil:
        convert_layout(<uint8_t*>target, <uint8_t*>packed, group_count, group_channels, run_count, run_bytes, False)


def sum_weight_rows(size_t source, size_t target, Py_ssize_t row_count, Py_ssize_t depth):
    """Writes int32 [row_count + 1]: each int8 row's sum, then the largest sum of one row's magnitudes of one sign."""
    cdef const int8_t* weights = <const int8_t*>source
    cdef int32_t* sums = <int32_t*>target
    cdef int32_t total, positive_total, max_one_sided_total = 0
    cdef Py_ssize_t row, k
    with nogil:
        for row in range(row_count):
            total = positive_total = 0
            for k in range(row * depth, (row + 1) * depth):
                total += weights[k]
                positive_total += max(weights[k], <int8_t>0)
            sums[row] = total
            max_one_sided_total = max(max_one_sided_total, positive_total, positive_total - total)
        sums[row_count] = max_one_sided_total
