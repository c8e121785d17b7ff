# Prepares a GEMM's input: converts each item (an image, a row or a token) to the GEMM's precision, in channels-last
# layout, and pads it.

cdef enum:
    INPUT_COPY, INPUT_DEQUANTIZE, INPUT_STATIC, INPUT_DYNAMIC_PER_IMAGE, INPUT_DYNAMIC_PER_ROW, INPUT_DYNAMIC_INT16

INPUT_MODES = {
    "copy": INPUT_COPY,
    "dequantize": INPUT_DEQUANTIZE,
    "static": INPUT_STATIC,
    "dynamic_per_image": INPUT_DYNAMIC_PER_IMAGE,
    "dynamic_per_row": INPUT_DYNAMIC_PER_ROW,
    "dynamic_int16": INPUT_DYNAMIC_INT16,
}

cdef enum:
    DYNAMIC_GROUP_FLOATS = 4096  # items that are measured together are still in the L1 cache when they are quantized


cdef struct QuantizeInputArgs:
    size_t source
    Py_ssize_t source_element_bytes
    bint is_channels_first
    size_t target
    size_t dynamic_params  # receives DynamicQuantParams [items] in the dynamic modes
    size_t min_max  # MinMax [images] from the producer's epilogue, or NULL
    int mode
    float scale  # the static parameters of the source or the target
    int zero_point
    float qmax
    float patch_size  # elements in one dot product
    size_t pad_values  # one padded image row to copy the padding from, or NULL to pad with the zero point
    Py_ssize_t height
    Py_ssize_t width
    Py_ssize_t channels
    Py_ssize_t pad_top
    Py_ssize_t pad_left
    Py_ssize_t pad_bottom
    Py_ssize_t pad_right


cdef inline vf quantize_vector(Quantizer quantizer, const float* x) noexcept nogil:
    """The store does the rounding, and the clamp at 0."""
    cdef vf shifted = vf_load(x) - vf_splat(quantizer.origin)
    cdef vf scaled = vf_fma(shifted, vf_splat(quantizer.inverse_scale), vf_splat(quantizer.zero_point))
    return vf_min(vf_splat(quantizer.qmax), scaled)


cdef inline void quantize_store_group(Quantizer quantizer, const float* x, uint8_t* target) noexcept nogil:
    cdef vf[STORE_GROUP_VECTORS] y
    cdef Py_ssize_t v
    for v in range(STORE_GROUP_VECTORS):
        y[v] = quantize_vector(quantizer, x + v * LANES)
    vf_store_u8_group(target, y)


cdef inline void quantize_to_u8(Quantizer quantizer, const float* x, uint8_t* target, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t offset = 0
    if count >= STORE_GROUP_LANES:
        while offset + STORE_GROUP_LANES < count:
            quantize_store_group(quantizer, x + offset, target + offset)
            offset += STORE_GROUP_LANES
        offset = count - STORE_GROUP_LANES  # may overlap the previous group
        quantize_store_group(quantizer, x + offset, target + offset)
        return
    while offset < count:
        store_u8_partial(target + offset, quantize_vector(quantizer, x + offset), count - offset)
        offset += LANES


cdef inline vf round_to_int16(const float* x, vf inverse_scale) noexcept nogil:
    """2 * LANES elements. Adding 1.5 * 2^23 rounds to the nearest even integer, and leaves it in the low bits."""
    cdef vf magic_bias = vf_splat(12582912.0)
    return pack_to_i16(
        to_bits(vf_fma(vf_load(x), inverse_scale, magic_bias)),
        to_bits(vf_fma(vf_load(x + LANES), inverse_scale, magic_bias)),
    )


cdef inline void quantize_to_int16(
    const float* x, float inverse_scale, uint8_t* target, Py_ssize_t count
) noexcept nogil:
    cdef Py_ssize_t offset = 0, line
    if count < 2 * LANES:
        store_first_bytes(target, round_to_int16(x, vf_splat(inverse_scale)), 2 * count)
        return
    while offset + 2 * LANES < count:
        vf_store(target + 2 * offset, round_to_int16(x + offset, vf_splat(inverse_scale)))
        for line in range(divide_up(2 * sizeof(vf), CACHE_LINE_BYTES)):
            prefetch(<const uint8_t*>(x + offset + PREFETCH_DISTANCE_FLOATS) + line * CACHE_LINE_BYTES)
        offset += 2 * LANES
    offset = count - 2 * LANES  # may overlap the previous vector
    vf_store(target + 2 * offset, round_to_int16(x + offset, vf_splat(inverse_scale)))


cdef inline void dequantize_u8(
    const QuantizeInputArgs* args, const uint8_t* source, float* target, Py_ssize_t count
) noexcept nogil:
    cdef vf zero_point = vf_splat(args.zero_point), scale = vf_splat(args.scale)
    cdef Py_ssize_t offset = 0
    while offset < count:
        store_f32_partial(target + offset, (vf_load_u8(source + offset) - zero_point) * scale, count - offset)
        offset += LANES


cdef inline void fill_padding(
    const QuantizeInputArgs* args, uint8_t* target, Py_ssize_t byte_count, int zero_point
) noexcept nogil:
    if byte_count and args.pad_values:
        memcpy(target, <const void*>args.pad_values, byte_count)
    elif byte_count:
        memset(target, zero_point, byte_count)


cdef inline void interleave_channels(
    const QuantizeInputArgs* args, const uint8_t* source, uint8_t* target, Py_ssize_t element_bytes
) noexcept nogil:
    """Converts one image row from channels-first to channels-last."""
    cdef Py_ssize_t width = args.width, channels = args.channels, plane_size = args.height * width, channel, x
    for channel in range(channels):
        for x in range(width):
            memcpy(
                target + (x * channels + channel) * element_bytes, source + (channel * plane_size + x) * element_bytes,
                element_bytes,
            )


cdef inline Py_ssize_t get_target_element_bytes(const QuantizeInputArgs* args) noexcept nogil:
    if args.mode == INPUT_COPY:
        return args.source_element_bytes
    if args.mode == INPUT_DEQUANTIZE:
        return 4
    return 2 if args.mode == INPUT_DYNAMIC_INT16 else 1


cdef void convert_and_pad_item(
    const QuantizeInputArgs* args, Py_ssize_t item, Quantizer quantizer, int zero_point, uint8_t* scratch
) noexcept nogil:
    cdef Py_ssize_t row_size = args.width * args.channels, source_row_bytes = row_size * args.source_element_bytes
    cdef Py_ssize_t pixel_bytes = args.channels * get_target_element_bytes(args)
    cdef Py_ssize_t padded_row_bytes = (args.pad_left + args.width + args.pad_right) * pixel_bytes
    cdef Py_ssize_t padded_height = args.pad_top + args.height + args.pad_bottom, y
    cdef uint8_t* target = <uint8_t*>args.target + item * padded_height * padded_row_bytes
    cdef const uint8_t* image = <const uint8_t*>args.source + item * args.height * source_row_bytes
    cdef const uint8_t* source
    cdef uint8_t* interior
    for y in range(-args.pad_top, args.height + args.pad_bottom):
        if 0 <= y < args.height:
            source = <const uint8_t*>scratch if args.is_channels_first else image + y * source_row_bytes
            if args.is_channels_first and args.source_element_bytes == 1:
                interleave_channels(args, image + y * args.width, scratch, 1)
            elif args.is_channels_first:
                interleave_channels(args, image + y * args.width * 4, scratch, 4)
            fill_padding(args, target, args.pad_left * pixel_bytes, zero_point)
            interior = target + args.pad_left * pixel_bytes
            if args.mode == INPUT_COPY:
                memcpy(interior, source, source_row_bytes)
            elif args.mode == INPUT_DEQUANTIZE:
                dequantize_u8(args, source, <float*>interior, row_size)
            elif args.mode == INPUT_DYNAMIC_INT16:
                quantize_to_int16(<const float*>source, quantizer.inverse_scale, interior, row_size)
            else:
                quantize_to_u8(quantizer, <const float*>source, interior, row_size)
            fill_padding(args, interior + args.width * pixel_bytes, args.pad_right * pixel_bytes, zero_point)
        else:
            fill_padding(args, target, padded_row_bytes, zero_point)
        target += padded_row_bytes


cdef void quantize_dynamic_int16(const QuantizeInputArgs* args, const Task* task, bint keeps_layout) noexcept nogil:
    cdef float[LANES] scales, inverse_scales
    cdef Py_ssize_t size = args.height * args.width * args.channels, first = task.begin, count, item
    cdef const float* source = <const float*>args.source
    cdef float inverse_scale
    while first < task.end:
        count = min(divide_up(DYNAMIC_GROUP_FLOATS, size), LANES, task.end - first)
        compute_int16_scales(source + first * size, size, count, args.patch_size, scales, inverse_scales)
        for item in range(first, first + count):
            (<DynamicQuantParams*>args.dynamic_params)[item] = DynamicQuantParams(scales[item - first], 0, 0)
            inverse_scale = inverse_scales[item - first]
            if keeps_layout:
                quantize_to_int16(source + item * size, inverse_scale, <uint8_t*>args.target + 2 * item * size, size)
            else:
                convert_and_pad_item(args, item, Quantizer(0, inverse_scale, 0, 0), 0, task.scratch)
        first += count


cdef void quantize_dynamic_u8(const QuantizeInputArgs* args, const Task* task, bint keeps_layout) noexcept nogil:
    cdef Quantizer[LANES] quantizers
    cdef Py_ssize_t size = args.height * args.width * args.channels, first = task.begin, count, item
    cdef const float* source = <const float*>args.source
    cdef uint8_t* target = <uint8_t*>args.target
    cdef DynamicQuantParams* params = <DynamicQuantParams*>args.dynamic_params
    cdef MinMax* min_max = get_fused_min_max(args.min_max, task)
    cdef bint is_per_row = args.mode == INPUT_DYNAMIC_PER_ROW
    if not is_per_row:
        record_paths(task, PATH_FUSED_MIN_MAX if min_max else PATH_MIN_MAX_SCAN)
    while first < task.end:
        count = min(divide_up(DYNAMIC_GROUP_FLOATS, size), LANES, task.end - first)
        compute_u8_params(
            source + first * size, size, count, args.qmax, is_per_row, min_max + first if min_max else NULL,
            params + first, quantizers,
        )
        for item in range(first, first + count):
            if keeps_layout:
                quantize_to_u8(quantizers[item - first], source + item * size, target + item * size, size)
            else:
                convert_and_pad_item(args, item, quantizers[item - first], params[item].zero_point, task.scratch)
        first += count


cdef void run_quantize_input(const QuantizeInputArgs* args, const Task* task) noexcept nogil:
    cdef Quantizer quantizer = Quantizer(0, <float>1 / args.scale, args.zero_point, args.qmax)
    cdef Py_ssize_t size = args.height * args.width * args.channels, offset = task.begin * size, item
    cdef int padding_byte = 0 if args.mode == INPUT_DEQUANTIZE else args.zero_point
    cdef bint keeps_layout = not (
        args.is_channels_first or args.pad_top or args.pad_left or args.pad_bottom or args.pad_right
    )
    if args.mode == INPUT_DYNAMIC_INT16:
        quantize_dynamic_int16(args, task, keeps_layout)
    elif args.mode == INPUT_DYNAMIC_PER_IMAGE or args.mode == INPUT_DYNAMIC_PER_ROW:
        quantize_dynamic_u8(args, task, keeps_layout)
    elif args.mode == INPUT_STATIC and keeps_layout:
        quantize_to_u8(
            quantizer, <const float*>args.source + offset, <uint8_t*>args.target + offset, task.end * size - offset
        )
    else:
        for item in range(task.begin, task.end):
            convert_and_pad_item(args, item, quantizer, padding_byte, task.scratch)


def bind_quantize_input(fields):
    cdef QuantizeInputArgs args = fields
    cdef Py_ssize_t row_bytes = args.width * args.channels * args.source_element_bytes
    cdef Py_ssize_t scratch_bytes = row_bytes if args.is_channels_first else 0
    return bind_kernel(<KernelFunction>run_quantize_input, &args, sizeof(args), scratch_bytes)
