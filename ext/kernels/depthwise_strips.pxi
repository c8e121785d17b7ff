# The depthwise convolution of any window.
#
# A *tile* is 7 or 8 adjacent output pixels of one vector of channels, so each loaded input serves several of them.
# A *strip* is a row of tiles for a block of channels. It moves down the image, with its input in the L1 cache.
# A float input is read in place. A u8 input, or the input of an uncommon window, is converted and padded once, into
# a ring buffer of one window's height. A row of the ring buffer is [vector][pixel][LANES], so a tile reads it at
# constant offsets. With a channel multiplier, that conversion also repeats each input channel.

cdef enum:
    STRIP_CHANNELS = 64
    STRIP_FLOATS = 1024
    STRIP_VECTORS = STRIP_FLOATS / LANES
    MAX_TILE_WIDTH = 8  # pixels; the width is one less where that computes fewer unused pixels
    MAX_UNROLLED_KERNEL_WIDTH = 7

cdef float[LANES] ZERO_PADDING


cdef struct Strip:
    Py_ssize_t tile_width
    bint reads_in_place  # otherwise it reads the ring buffer
    Py_ssize_t vector_stride  # floats from one vector of an input pixel to the next
    Py_ssize_t x
    Py_ssize_t width
    Py_ssize_t channel
    Py_ssize_t channel_count
    Py_ssize_t first_kernel_row  # the kernel rows that are inside the image
    Py_ssize_t end_kernel_row
    const float** input_rows  # for each kernel row
    uint8_t* results
    bint has_u8_results
    Py_ssize_t result_stride  # in bytes
    Py_ssize_t result_channels
    float clamp_min
    float clamp_max


cdef inline bint has_unrolled_kernel(const DepthwiseArgs* args) noexcept nogil:
    cdef Py_ssize_t width = args.window.kernel_size[1], stride = args.window.stride[1]
    return args.dilation[1] == 1 and ((width in (3, 5) and stride <= 2) or (width == 7 and stride == 1))


cdef inline Py_ssize_t get_input_width(const DepthwiseArgs* args, Py_ssize_t output_width) noexcept nogil:
    return (output_width - 1) * args.window.stride[1] + (args.window.kernel_size[1] - 1) * args.dilation[1] + 1


cdef inline bint can_read_in_place(const DepthwiseArgs* args, Py_ssize_t tile_width) noexcept nogil:
    """A tile can treat up to half a kernel of pixels at either end as padding."""
    cdef const WindowParams* window = &args.window
    cdef Py_ssize_t left_padding = window.leading_padding[1]
    cdef Py_ssize_t right_padding = get_input_width(args, window.output_size[1]) - left_padding - window.input_size[1]
    return (
        has_unrolled_kernel(args)
        and not args.input.is_u8
        and not has_channel_multiplier(args)
        and window.output_size[1] >= tile_width
        and max(left_padding, right_padding) <= window.kernel_size[1] // 2
    )


cdef inline Py_ssize_t get_ring_pixel_floats(const DepthwiseArgs* args) noexcept nogil:
    return min(round_up(get_depthwise_channels(args), LANES), STRIP_CHANNELS)


cdef inline Py_ssize_t get_strip_tile_count(const DepthwiseArgs* args) noexcept nogil:
    cdef Py_ssize_t max_tiles = STRIP_FLOATS // (MAX_TILE_WIDTH * get_ring_pixel_floats(args))
    return min(max_tiles, divide_up(args.window.output_size[1], MAX_TILE_WIDTH - 1))


cdef inline Py_ssize_t get_ring_height(const DepthwiseArgs* args) noexcept nogil:
    return (args.window.kernel_size[0] - 1) * args.dilation[0] + 1


cdef inline Py_ssize_t get_ring_width(const DepthwiseArgs* args) noexcept nogil:
    return get_input_width(args, get_strip_tile_count(args) * MAX_TILE_WIDTH)


cdef inline Py_ssize_t get_ring_row_floats(const DepthwiseArgs* args) noexcept nogil:
    return get_ring_width(args) * get_ring_pixel_floats(args)


cdef inline Py_ssize_t wrap_ring_index(Py_ssize_t index, Py_ssize_t ring_height) noexcept nogil:
    """For index < 2 * ring_height."""
    return index if index < ring_height else index - ring_height


cdef inline void convert_pixels(
    const DepthwiseArgs* args, const Strip* strip, Py_ssize_t first_pixel, Py_ssize_t pixel_count, float* target,
    Py_ssize_t vector_count, bint is_u8, bint has_zero_point,
) noexcept nogil:
    cdef Py_ssize_t pixel_bytes = args.input.channels * get_element_bytes(is_u8)
    cdef Py_ssize_t vector_stride = strip.vector_stride, _x, v
    cdef Py_ssize_t prefetch_distance = args.window.input_size[1] * args.window.stride[0] * pixel_bytes
    cdef size_t source = args.input.source + first_pixel * pixel_bytes + strip.channel * get_element_bytes(is_u8)
    cdef vf zero_point = vf_splat(args.input.zero_point), value
    for _x in range(pixel_count):
        prefetch(<const uint8_t*>source + prefetch_distance)
        for v in range(STRIP_CHANNELS // LANES):
            if v == vector_count:
                break
            value = load_u8_or_f32(source, v * LANES, is_u8)
            vf_store(target + v * vector_stride, value - zero_point if has_zero_point else value)
        source += pixel_bytes
        target += LANES


cdef void repeat_channels(
    const DepthwiseArgs* args, const Strip* strip, Py_ssize_t first_pixel, Py_ssize_t pixel_count, float* target
) noexcept nogil:
    """Converts pixels for a channel multiplier. A u8 input is also scaled, as in any grouped float convolution."""
    cdef InputParams input = args.input
    cdef Py_ssize_t multiplier = get_depthwise_channels(args) // input.channels
    cdef Py_ssize_t channel = strip.channel // multiplier, repeat = strip.channel % multiplier
    cdef Py_ssize_t first_channel, _v, lane, x
    cdef int32_t[LANES] indices
    cdef vf value
    for _v in range(divide_up(strip.channel_count, LANES)):
        first_channel = channel
        for lane in range(LANES):
            indices[lane] = channel - first_channel
            repeat += 1
            if repeat == multiplier:
                channel += 1
                repeat = 0
        for x in range(pixel_count):
            value = load_u8_or_f32(input.source, (first_pixel + x) * input.channels + first_channel, input.is_u8)
            value = (value - vf_splat(input.zero_point)) * vf_splat(input.scale)
            vf_store(target + x * LANES, vf_permute(value, vi_load(indices)))
        target += strip.vector_stride


cdef void fill_ring_row(
    const DepthwiseArgs* args, const Strip* strip, Py_ssize_t input_row, float* target
) noexcept nogil:
    """Does not write the padding, which is already zero."""
    cdef Py_ssize_t left = strip.x * args.window.stride[1] - args.window.leading_padding[1], first = max(left, 0)
    cdef Py_ssize_t pixel_count = min(left + get_input_width(args, strip.width), args.window.input_size[1]) - first
    cdef Py_ssize_t pixel = input_row * args.window.input_size[1] + first
    cdef Py_ssize_t vector_count = divide_up(strip.channel_count, LANES)
    target += (first - left) * LANES
    if has_channel_multiplier(args):
        repeat_channels(args, strip, pixel, pixel_count, target)
    elif not args.input.is_u8:
        convert_pixels(args, strip, pixel, pixel_count, target, vector_count, False, False)
    elif strip.channel_count < STRIP_CHANNELS:
        convert_pixels(args, strip, pixel, pixel_count, target, vector_count, True, True)
    elif args.input.zero_point:
        convert_pixels(args, strip, pixel, pixel_count, target, STRIP_CHANNELS // LANES, True, True)
    else:
        convert_pixels(args, strip, pixel, pixel_count, target, STRIP_CHANNELS // LANES, True, False)


cdef inline const void* select_pixel_or_padding(const float* pixel, bint is_padding) noexcept nogil:
    """Uses a mask, because the compiler would turn a conditional into a branch."""
    cdef size_t pixel_mask = <size_t>is_padding - 1
    return <void*>(<size_t>ZERO_PADDING + ((<size_t>pixel - <size_t>ZERO_PADDING) & pixel_mask))


cdef inline void accumulate_unrolled_row(
    const float* pixel, Py_ssize_t input_stride, Py_ssize_t first_valid, Py_ssize_t end_valid, const float* weights,
    vi* acc, int tile_width, int kernel_width, int stride, bint reads_in_place,
) noexcept nogil:
    """Adds one kernel row's products in the weights' order.

    In place, pixels are `input_stride` floats apart, and those outside [first_valid, end_valid) are padding.
    """
    cdef vf[MAX_UNROLLED_KERNEL_WIDTH] weight
    cdef vf value
    cdef bint is_padding
    cdef int input_width = (tile_width - 1) * stride + kernel_width, max_padding = kernel_width // 2, x, j, m
    for j in range(kernel_width):
        weight[j] = vf_load(weights + j * LANES)
    for x in range(input_width):
        # The tests against max_padding are constant, so the interior pixels have no run-time test.
        is_padding = ((x < max_padding) & (x < first_valid)) | ((x >= input_width - max_padding) & (x >= end_valid))
        if reads_in_place:
            value = vf_load_volatile(select_pixel_or_padding(pixel, is_padding))
            pixel = make_opaque(pixel + input_stride)
        else:
            value = vf_load(pixel + x * LANES)
        for j in range(kernel_width):
            if 0 <= x - j < tile_width * stride and (x - j) % stride == 0:
                m = (x - j) // stride
                acc[m] = accumulate_product(acc[m], value, weight[j])


cdef inline void accumulate_generic_row(
    const DepthwiseArgs* args, const float* pixel, const float* weights, vi* acc
) noexcept nogil:
    cdef Py_ssize_t window_stride = args.window.stride[1] * LANES, j, m
    for j in range(args.window.kernel_size[1]):
        for m in range(MAX_TILE_WIDTH):
            acc[m] = accumulate_product(acc[m], vf_load(pixel + m * window_stride), vf_load(weights + j * LANES))
        pixel += args.dilation[1] * LANES


cdef void store_partial_tile(
    const Strip* strip, const vf* y, uint8_t* result, Py_ssize_t channel_count
) noexcept nogil:
    cdef Py_ssize_t result_stride = strip.result_stride, tile_width = strip.tile_width, m
    if strip.has_u8_results:
        for m in range(tile_width):
            store_u8_partial(result + m * result_stride, y[m], channel_count)
    else:
        for m in range(tile_width):
            store_f32_partial(<float*>(result + m * result_stride), y[m], channel_count)


cdef inline void store_tile(
    const Strip* strip, const vf* y, uint8_t* result, Py_ssize_t channel_count, int tile_width
) noexcept nogil:
    """`channel_count` may exceed LANES. For u8, the vectors of several pixels are packed together."""
    cdef vf[MAX_TILE_WIDTH] partial_vectors  # a copy, so that `y` can stay in registers
    cdef vf[STORE_GROUP_VECTORS] group
    cdef uint8_t[STORE_GROUP_LANES] packed
    cdef Py_ssize_t result_stride = strip.result_stride, m, i
    if channel_count < LANES:
        for m in range(tile_width):
            partial_vectors[m] = y[m]
        store_partial_tile(strip, partial_vectors, result, channel_count)
    elif strip.has_u8_results:
        for m in range(tile_width):
            if m % STORE_GROUP_VECTORS == 0:
                for i in range(STORE_GROUP_VECTORS):
                    group[i] = y[min(m + i, tile_width - 1)]
                vf_store_u8_group(packed, group)
            memcpy(result + m * result_stride, packed + m % STORE_GROUP_VECTORS * LANES, LANES)
    else:
        for m in range(tile_width):
            vf_store(result, y[m])
            result = <uint8_t*>make_opaque(<float*>(result + result_stride))


cdef inline void convolve_tiles(
    const DepthwiseArgs* args, const Strip* strip, int tile_width, int kernel_width, int stride, bint reads_in_place
) noexcept nogil:
    """results = clamp(acc * scale + bias). A `kernel_width` and `stride` of 0 select the generic loop."""
    cdef vi[MAX_TILE_WIDTH] acc
    cdef vf[MAX_TILE_WIDTH] y
    cdef Py_ssize_t weight_row_floats = (kernel_width or args.window.kernel_size[1]) * LANES
    cdef Py_ssize_t input_stride = args.input.channels if reads_in_place else <Py_ssize_t>LANES
    cdef Py_ssize_t first_row = strip.first_kernel_row, end_row = strip.end_kernel_row
    cdef Py_ssize_t element_bytes = get_element_bytes(strip.has_u8_results)
    cdef Py_ssize_t x = 0, first_valid, end_valid, offset, channel, i, m
    cdef float clamp_min = strip.clamp_min, clamp_max = strip.clamp_max
    cdef const float* weights
    cdef uint8_t* result
    cdef vf scale, bias
    while x < strip.width:
        x = max(min(x, strip.width - tile_width), 0)  # the last tile overlaps the previous one, so that it is full
        first_valid = args.window.leading_padding[1] - (strip.x + x) * stride
        end_valid = first_valid + args.window.input_size[1]
        weights = <const float*>args.weights + strip.channel // LANES * args.window.kernel_size[0] * weight_row_floats
        offset = x * (stride or args.window.stride[1]) * input_stride
        result = strip.results + x * strip.result_stride
        channel = 0
        while channel < strip.channel_count:
            for m in range(tile_width):
                acc[m] = vi_splat(0)
            for i in range(first_row, end_row):
                if kernel_width:
                    accumulate_unrolled_row(
                        make_opaque(strip.input_rows[i] + offset), input_stride, first_valid, end_valid,
                        weights + i * weight_row_floats, acc, tile_width, kernel_width, stride, reads_in_place,
                    )
                else:
                    accumulate_generic_row(args, strip.input_rows[i] + offset, weights + i * weight_row_floats, acc)
            scale = vf_load(<const float*>args.epilogue.scale + strip.channel + channel)
            bias = vf_load(<const float*>args.epilogue.bias + strip.channel + channel)
            for m in range(tile_width):
                y[m] = clamp(vf_fma(from_bits(acc[m]), scale, bias), clamp_min, clamp_max)
            store_tile(strip, y, result + channel * element_bytes, strip.result_channels - channel, tile_width)
            weights += args.window.kernel_size[0] * weight_row_floats
            offset += strip.vector_stride
            channel += LANES
        x += tile_width


cdef inline void convolve_unrolled(
    const DepthwiseArgs* args, const Strip* strip, int kernel_width, int stride
) noexcept nogil:
    if strip.tile_width == MAX_TILE_WIDTH and strip.reads_in_place:
        convolve_tiles(args, strip, MAX_TILE_WIDTH, kernel_width, stride, True)
    elif strip.tile_width == MAX_TILE_WIDTH:
        convolve_tiles(args, strip, MAX_TILE_WIDTH, kernel_width, stride, False)
    elif strip.reads_in_place:
        convolve_tiles(args, strip, MAX_TILE_WIDTH - 1, kernel_width, stride, True)
    else:
        convolve_tiles(args, strip, MAX_TILE_WIDTH - 1, kernel_width, stride, False)


# Each specialization is a separate function, because the compiler would spill the accumulators in one large function.
cdef void convolve_width3_stride1(const DepthwiseArgs* args, const Strip* strip) noexcept nogil:
    convolve_unrolled(args, strip, 3, 1)


cdef void convolve_width3_stride2(const DepthwiseArgs* args, const Strip* strip) noexcept nogil:
    convolve_unrolled(args, strip, 3, 2)


cdef void convolve_width5_stride1(const DepthwiseArgs* args, const Strip* strip) noexcept nogil:
    convolve_unrolled(args, strip, 5, 1)


cdef void convolve_width5_stride2(const DepthwiseArgs* args, const Strip* strip) noexcept nogil:
    convolve_unrolled(args, strip, 5, 2)


cdef void convolve_width7_stride1(const DepthwiseArgs* args, const Strip* strip) noexcept nogil:
    convolve_unrolled(args, strip, 7, 1)


cdef void convolve_strip(const DepthwiseArgs* args, const Strip* strip) noexcept nogil:
    cdef Py_ssize_t width = args.window.kernel_size[1], stride = args.window.stride[1]
    if not has_unrolled_kernel(args):
        convolve_tiles(args, strip, MAX_TILE_WIDTH, 0, 0, False)
    elif width == 7:
        convolve_width7_stride1(args, strip)
    elif width == 3 and stride == 1:
        convolve_width3_stride1(args, strip)
    elif width == 3:
        convolve_width3_stride2(args, strip)
    elif stride == 1:
        convolve_width5_stride1(args, strip)
    else:
        convolve_width5_stride2(args, strip)


cdef void apply_strip_epilogue(const EpilogueParams* epilogue, const Strip* strip, Py_ssize_t offset) noexcept nogil:
    """The part of the epilogue that follows scale and bias."""
    cdef vf* y = <vf*>strip.results
    cdef Py_ssize_t vector_count = divide_up(strip.channel_count, LANES), x, v
    cdef OutputParams output = epilogue.output
    cdef Py_ssize_t stride = epilogue.row_stride, channel_count = strip.channel_count
    cdef vf residual
    if epilogue.residual:
        for x in range(strip.width):
            for v in range(vector_count):
                residual = load_u8_or_f32(epilogue.residual, offset + x * stride + v * LANES, epilogue.residual_is_u8)
                y[x * vector_count + v] = vf_fma(residual, vf_splat(epilogue.residual_scale), y[x * vector_count + v])
    if output.activation.function:
        apply_activation(&epilogue.output.activation, y, strip.width * vector_count)
    if not output.is_u8:
        for x in range(strip.width):
            store_output(&output, y + x * vector_count, offset + x * stride, channel_count, False, False)
    elif output.activation.function:
        for x in range(strip.width):
            store_output(&output, y + x * vector_count, offset + x * stride, channel_count, True, True)
    else:
        for x in range(strip.width):
            store_output(&output, y + x * vector_count, offset + x * stride, channel_count, True, False)


cdef inline void convolve_and_store_strip(const DepthwiseArgs* args, Strip* strip, Py_ssize_t offset) noexcept nogil:
    """Full tiles that need only a clamp are written directly to the target."""
    cdef const OutputParams* output = &args.epilogue.output
    cdef vf[STRIP_VECTORS] buffer
    if strip.width >= strip.tile_width and not (output.activation.function or args.epilogue.residual):
        strip.results = <uint8_t*>output.target + offset * get_element_bytes(output.is_u8)
        strip.has_u8_results = output.is_u8
        strip.result_stride = args.epilogue.row_stride * get_element_bytes(output.is_u8)
        strip.result_channels = strip.channel_count
        strip.clamp_min = output.activation.clamp_min
        strip.clamp_max = output.activation.clamp_max
        convolve_strip(args, strip)
    else:
        strip.results = <uint8_t*>buffer
        strip.has_u8_results = False
        strip.result_channels = round_up(strip.channel_count, LANES)
        strip.result_stride = strip.result_channels * sizeof(float)
        strip.clamp_min = -INFINITY
        strip.clamp_max = INFINITY
        convolve_strip(args, strip)
        apply_strip_epilogue(&args.epilogue, strip, offset)


cdef void convolve_strip_rows(
    const DepthwiseArgs* args, Strip* strip, Py_ssize_t image, Py_ssize_t first_row, Py_ssize_t end_row, float* ring
) noexcept nogil:
    """Moves the strip down the output rows [first_row, end_row) of one image."""
    cdef const WindowParams* window = &args.window
    cdef Py_ssize_t ring_height = get_ring_height(args), ring_row_floats = get_ring_row_floats(args)
    cdef Py_ssize_t left = strip.x * window.stride[1] - window.leading_padding[1]
    cdef Py_ssize_t top = first_row * window.stride[0] - window.leading_padding[0]
    cdef Py_ssize_t converted_end = top  # the input rows before this are in the ring buffer already
    cdef Py_ssize_t ring_top = 0, row, i, y, ring_index, pixel
    cdef const float* source = <const float*>args.input.source + strip.channel
    for row in range(first_row, end_row):
        strip.first_kernel_row = strip.end_kernel_row = 0
        for i in range(window.kernel_size[0]):
            y = top + i * args.dilation[0]
            if strip.reads_in_place:
                pixel = (image * window.input_size[0] + y) * window.input_size[1] + left
                strip.input_rows[i] = source + pixel * args.input.channels
            else:
                ring_index = wrap_ring_index(ring_top + i * args.dilation[0], ring_height)
                strip.input_rows[i] = ring + ring_index * ring_row_floats
            if y < 0:
                strip.first_kernel_row += 1
            if y < window.input_size[0]:
                strip.end_kernel_row += 1
        if not strip.reads_in_place:
            for y in range(max(converted_end, top, 0), min(top + ring_height, window.input_size[0])):
                ring_index = wrap_ring_index(ring_top + y - top, ring_height)
                fill_ring_row(args, strip, image * window.input_size[0] + y, ring + ring_index * ring_row_floats)
        pixel = (image * window.output_size[0] + row) * window.output_size[1] + strip.x
        convolve_and_store_strip(args, strip, pixel * args.epilogue.row_stride + strip.channel)
        converted_end = top + ring_height
        top += window.stride[0]
        ring_top = wrap_ring_index(ring_top + min(window.stride[0], ring_height), ring_height)


cdef void run_depthwise_strips(const DepthwiseArgs* args, const Task* task) noexcept nogil:
    cdef Py_ssize_t height = args.window.output_size[0], width = args.window.output_size[1]
    cdef Py_ssize_t ring_bytes = get_ring_height(args) * get_ring_row_floats(args) * sizeof(float)
    cdef Py_ssize_t channels = get_depthwise_channels(args), row = task.begin, row_count, max_strip_width
    cdef Strip strip
    strip.input_rows = <const float**>(task.scratch + ring_bytes)
    strip.tile_width = MAX_TILE_WIDTH
    if has_unrolled_kernel(args) and round_up(width, MAX_TILE_WIDTH - 1) < round_up(width, MAX_TILE_WIDTH):
        strip.tile_width = MAX_TILE_WIDTH - 1
    max_strip_width = get_strip_tile_count(args) * strip.tile_width
    strip.reads_in_place = can_read_in_place(args, strip.tile_width)
    strip.vector_stride = LANES * (1 if strip.reads_in_place else get_ring_width(args))
    while row < task.end:
        row_count = min(height - row % height, task.end - row)
        strip.x = 0
        while strip.x < width:
            strip.x = max(min(strip.x, width - strip.tile_width), 0)  # the last strip has at least one full tile
            strip.width = min(max_strip_width, width - strip.x)
            if not strip.reads_in_place:
                memset(task.scratch, 0, ring_bytes)
            strip.channel = 0
            while strip.channel < channels:
                strip.channel_count = min(STRIP_CHANNELS, channels - strip.channel)
                convolve_strip_rows(
                    args, &strip, row // height, row % height, row % height + row_count, <float*>task.scratch
                )
                strip.channel += STRIP_CHANNELS
            strip.x += strip.width
        row += row_count
