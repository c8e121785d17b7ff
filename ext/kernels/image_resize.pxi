# One pass of a separable resize of an RGB image. It uses Pillow's fixed-point arithmetic, so that it gives Pillow's
# pixels. A vector holds LANES pixels along the other axis, which are resized together: a *strip*.

cpdef enum:
    IMAGE_RESIZE_WEIGHT_BITS = 22

cdef enum:
    RGB_BYTES = 3


cdef struct PixelGrid:  # strides are in bytes
    size_t address
    Py_ssize_t size  # of the resized axis
    Py_ssize_t stride
    Py_ssize_t other_stride


cdef struct ResizeFilter:
    size_t first_taps  # int32 [outputs], like the next
    size_t tap_counts
    size_t weights  # int32 [outputs][max_tap_count]
    Py_ssize_t max_tap_count


cdef struct ChannelRing:  # the latest inputs of a strip, as one int32 vector for each channel
    vi* vectors
    Py_ssize_t index_mask


cdef inline bint is_transposed_grid(const PixelGrid* grid) noexcept nogil:
    """Whether the pixels are adjacent along the resized axis."""
    return abs(grid.stride) < abs(grid.other_stride)


cdef inline vf load_pixels(size_t source, Py_ssize_t stride, Py_ssize_t count) noexcept nogil:
    """Loads `count` RGBX pixels."""
    cdef int32_t[LANES] words
    cdef Py_ssize_t i
    if count == LANES and stride == WORD_BYTES:
        return vf_load(<const void*>source)
    if count == LANES and stride == -WORD_BYTES:
        for i in range(LANES):
            words[i] = LANES - 1 - i
        return vf_permute(vf_load(<const void*>(source + (LANES - 1) * stride)), vi_load(words))
    for i in range(LANES):
        memcpy(&words[i], <const void*>(source + min(i, count - 1) * stride), WORD_BYTES)
    return vf_load(words)


cdef inline vf pack_rgb_pixels(vf pixels) noexcept nogil:
    """Removes the fourth byte of each pixel, which must be zero. Each word then has parts of two pixels."""
    cdef int32_t[LANES] first, second, shift
    cdef int i
    for i in range(LANES):
        first[i] = i * WORD_BYTES // RGB_BYTES % LANES
        second[i] = (first[i] + 1) % LANES
        shift[i] = i * WORD_BYTES % RGB_BYTES * 8
    return from_bits(
        to_bits(vf_permute(pixels, vi_load(first))) >> vi_load(shift)
        | to_bits(vf_permute(pixels, vi_load(second))) << (vi_splat(8 * RGB_BYTES) - vi_load(shift))
    )


cdef inline void store_pixels(size_t target, vf pixels, Py_ssize_t count, Py_ssize_t pixel_bytes) noexcept nogil:
    if pixel_bytes == RGB_BYTES:
        store_first_bytes(<void*>target, pack_rgb_pixels(pixels), count * RGB_BYTES)
    else:
        store_f32_partial(<float*>target, pixels, count)


cdef void load_strip_inputs(
    const PixelGrid* source, Py_ssize_t strip_width, Py_ssize_t first, ChannelRing ring
) noexcept nogil:
    """Puts LANES inputs in the ring, from `first` on."""
    cdef Py_ssize_t count = min(source.size - first, LANES), i, channel
    cdef size_t address = source.address + first * source.stride
    cdef vf[LANES] pixels
    cdef vi* channels
    if is_transposed_grid(source):
        for i in range(LANES):
            pixels[i] = load_pixels(address + min(i, strip_width - 1) * source.other_stride, source.stride, count)
        transpose_vectors(pixels)
    else:
        for i in range(LANES):
            pixels[i] = load_pixels(address + min(i, count - 1) * source.stride, source.other_stride, strip_width)
    for i in range(LANES):
        channels = ring.vectors + ((first + i) & ring.index_mask) * RGB_BYTES
        for channel in range(RGB_BYTES):
            channels[channel] = to_bits(pixels[i]) >> <int>(8 * channel) & 255


cdef inline vf apply_filter_taps(
    ChannelRing ring, Py_ssize_t first_tap, Py_ssize_t tap_count, const int32_t* weights
) noexcept nogil:
    cdef vi[RGB_BYTES] acc
    cdef vi complement = vi_splat(0), weight
    cdef const vi* channels
    cdef Py_ssize_t tap
    cdef int channel
    for channel in range(RGB_BYTES):
        acc[channel] = vi_splat(1 << (IMAGE_RESIZE_WEIGHT_BITS - 1))
    for tap in range(tap_count):
        weight = broadcast_word(weights + tap)
        channels = ring.vectors + ((first_tap + tap) & ring.index_mask) * RGB_BYTES
        for channel in range(RGB_BYTES):
            acc[channel] += channels[channel] * weight
    for channel in range(RGB_BYTES):  # the upper clamp is a lower clamp of the complement
        acc[channel] = vi_splat(255) - vi_max(acc[channel] >> <int>IMAGE_RESIZE_WEIGHT_BITS, vi_splat(0))
        complement |= vi_max(acc[channel], vi_splat(0)) << 8 * channel
    return from_bits(complement ^ vi_splat(0xFFFFFF))


cdef void resize_strip(
    const PixelGrid* source, const PixelGrid* target, Py_ssize_t strip_width, Py_ssize_t pixel_bytes,
    const ResizeFilter* resize_filter, ChannelRing ring,
) noexcept nogil:
    cdef Py_ssize_t loaded_end = 0, first = 0, count, i, first_tap, tap_count
    cdef const int32_t* weights = <const int32_t*>resize_filter.weights
    cdef vf[LANES] pixels
    cdef size_t address
    memset(pixels, 0, sizeof(pixels))
    while first < target.size:
        count = min(target.size - first, LANES)
        for i in range(count):
            first_tap = (<const int32_t*>resize_filter.first_taps)[first + i]
            tap_count = (<const int32_t*>resize_filter.tap_counts)[first + i]
            while loaded_end < first_tap + tap_count:
                load_strip_inputs(source, strip_width, loaded_end, ring)
                loaded_end += LANES
            pixels[i] = apply_filter_taps(ring, first_tap, tap_count, weights)
            weights += resize_filter.max_tap_count
        address = target.address + first * target.stride
        if target.other_stride == pixel_bytes:
            for i in range(count):
                store_pixels(address + i * target.stride, pixels[i], strip_width, pixel_bytes)
        else:
            transpose_vectors(pixels)
            for i in range(strip_width):
                store_pixels(address + i * target.other_stride, pixels[i], count, pixel_bytes)
        first += LANES


def resize_image_axis(
    PixelGrid source, PixelGrid target, Py_ssize_t other_size, Py_ssize_t pixel_bytes, ResizeFilter resize_filter
):
    """Resizes [source.size, other_size] RGBX pixels to [target.size, other_size].

    Output i is the sum of `tap_counts[i]` inputs from `first_taps[i]` on, times `weights[i]`. Neither end of the taps
    may decrease. The target's pixels have `pixel_bytes` bytes, 3 or 4, and are adjacent along one axis.
    """
    cdef Py_ssize_t ring_size = LANES, first = 0
    while ring_size < resize_filter.max_tap_count + LANES:
        ring_size *= 2
    cdef void* memory = PyMem_Calloc(ring_size * RGB_BYTES + 1, sizeof(vi))
    if not memory:
        raise MemoryError()
    cdef ChannelRing ring = ChannelRing(<vi*>round_up(<Py_ssize_t>memory, sizeof(vi)), ring_size - 1)
    with nogil:
        while first < other_size:
            resize_strip(&source, &target, min(other_size - first, LANES), pixel_bytes, &resize_filter, ring)
            source.address += LANES * source.other_stride
            target.address += LANES * target.other_stride
            first += LANES
    PyMem_Free(memory)
