# The three transforms of Winograd's F(4, 3) along one axis, in integers. The filter transform is 24 times the
# textbook's, except at its last point: that point's remaining factor of 4 is in the output transform, so that every
# transformed weight fits in int16.

cdef enum:
    OUTPUT_TILE_SIZE = 4
    INPUT_TILE_SIZE = 6
    WINOGRAD_POINTS = INPUT_TILE_SIZE * INPUT_TILE_SIZE
    WINOGRAD_GAIN = 9 << 6  # 24^2: the two axes scale each accumulator by this
    INVERSE_OF_NINE = 0x38E38E39  # modulo 2^32

# The scaled accumulator wraps modulo 2^32, from which a magnitude below 2^25 can be recovered.
MAX_WINOGRAD_ACCUMULATOR = (1 << 25) - 1


cdef inline void transform_input_1d(const vi16* d, vi16* out, Py_ssize_t stride) noexcept nogil:
    # The even and odd parts for the points +-1 and +-2.
    cdef vi16 even2 = d[4] - d[2], odd2 = d[3] - d[1]
    cdef vi16 even1 = d[4] - (d[2] << 2), odd1 = d[3] - (d[1] << 2)
    out[0] = ((d[0] - d[2]) << 2) + even2
    out[stride] = even1 + odd1
    out[2 * stride] = even1 - odd1
    out[3 * stride] = even2 + (odd2 + odd2)
    out[4 * stride] = even2 - (odd2 + odd2)
    out[5 * stride] = d[5] - d[3] - (odd2 << 2)


cdef inline void transform_filter_1d(const vi16* g, vi16* out, Py_ssize_t stride) noexcept nogil:
    cdef vi16 even1 = g[0] + g[2], even2 = g[0] + (g[2] << 2)
    out[0] = g[0] * 6
    out[stride] = (even1 + g[1]) * -4
    out[2 * stride] = (g[1] - even1) << 2
    out[3 * stride] = even2 + (g[1] + g[1])
    out[4 * stride] = even2 - (g[1] + g[1])
    out[5 * stride] = g[2] * 6


cdef inline void transform_output_1d(const vi* m, Py_ssize_t stride, vi* out, Py_ssize_t out_stride) noexcept nogil:
    cdef vi even1 = m[stride] + m[2 * stride], odd1 = m[stride] - m[2 * stride]
    cdef vi even2 = m[3 * stride] + m[4 * stride], odd2 = (m[3 * stride] - m[4 * stride]) << 1
    out[0] = m[0] + even1 + even2
    out[out_stride] = odd1 + odd2
    out[2 * out_stride] = even1 + (even2 << 2)
    out[3 * out_stride] = odd1 + ((odd2 + m[5 * stride]) << 2)


cdef inline vi remove_winograd_gain(vi scaled) noexcept nogil:
    return (scaled * vi_splat(INVERSE_OF_NINE)) >> 6
