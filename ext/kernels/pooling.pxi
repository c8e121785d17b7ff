# Window pooling and global pooling. Lanes are channels, so each sum runs in pixel order on every CPU.

cdef enum:
    POOL_MEAN, POOL_SUM, POOL_SUM_OVER_SQRT, POOL_MAX, POOL_FIRST, POOL_LAST

POOL_KINDS = {
    "mean": POOL_MEAN, "sum": POOL_SUM, "sum_over_sqrt": POOL_SUM_OVER_SQRT, "max": POOL_MAX,
    "first": POOL_FIRST, "last": POOL_LAST,
}

cdef enum:  # the channels that are reduced together
    POOL_VECTORS = 4
    POOL_U8_CHANNELS = 64


cdef struct InputParams:  # a channels-last feature map, in float32 or statically quantized
    size_t source
    bint is_u8
    float scale
    float zero_point
    Py_ssize_t channels


cdef struct WindowParams:  # pairs are (height, width)
    Py_ssize_t[2] input_size
    Py_ssize_t[2] kernel_size
    Py_ssize_t[2] stride
    Py_ssize_t[2] leading_padding
    Py_ssize_t[2] output_size


cdef struct PoolArgs:  # the task's items are output image rows
    InputParams input
    WindowParams window
    size_t divisors  # float32 [output height, output width] for a mean; NULL for a max, which keeps the input's type
    size_t target


cdef struct GlobalPoolArgs:
    InputParams input
    int kind
    Py_ssize_t sequence_length  # pixels or tokens in a row; 0 if the input is ragged
    size_t target


cdef struct PoolRegion:  # the part of a window that is inside the image
    Py_ssize_t first_pixel
    Py_ssize_t height
    Py_ssize_t width
    Py_ssize_t row_stride  # in pixels


cdef inline void reduce_region(
    const InputParams* input, const PoolRegion* region, Py_ssize_t channel, bint is_max, bint is_u8, int vector_count,
    vf* acc,
) noexcept nogil:
    cdef Py_ssize_t pixel_bytes = input.channels * get_element_bytes(is_u8), _y, v
    cdef Py_ssize_t row_bytes = region.width * pixel_bytes, row_stride = region.row_stride * pixel_bytes
    cdef size_t row = input.source + region.first_pixel * pixel_bytes + channel * get_element_bytes(is_u8), pixel
    cdef vf x
    for v in range(vector_count):
        acc[v] = vf_splat(-INFINITY if is_max else 0)
    for _y in range(region.height):
        pixel = row
        while pixel < row + row_bytes:
            for v in range(vector_count):
                x = load_u8_or_f32(pixel, v * LANES, is_u8)
                if not is_max:
                    acc[v] = acc[v] + x
                else:
                    acc[v] = vf_max(acc[v], x) if is_u8 else compute_binary(BINARY_MAXIMUM, acc[v], x)
            pixel += pixel_bytes
        row += row_stride


cdef inline void pool_vectors(
    const InputParams* input, const PoolRegion* region, Py_ssize_t channel, bint is_max, float divisor, float* target,
    int vector_count,
) noexcept nogil:
    cdef vf[POOL_VECTORS] acc
    cdef float zero_point_term = input.zero_point * (1 if is_max else region.height * region.width)
    cdef Py_ssize_t channels = input.channels, v
    if input.is_u8:
        reduce_region(input, region, channel, is_max, True, vector_count, acc)
    else:
        reduce_region(input, region, channel, is_max, False, vector_count, acc)
    for v in range(vector_count):
        acc[v] = (acc[v] - vf_splat(zero_point_term)) * vf_splat(input.scale / divisor)
    for v in range(vector_count):
        if channel < channels:
            store_f32_partial(target + channel, acc[v], channels - channel)
        channel += LANES


cdef inline void pool_to_float(
    const InputParams* input, const PoolRegion* region, bint is_max, float divisor, float* target
) noexcept nogil:
    cdef Py_ssize_t channel = 0
    while channel + 2 * LANES < input.channels:
        pool_vectors(input, region, channel, is_max, divisor, target, POOL_VECTORS)
        channel += POOL_VECTORS * LANES
    if channel + LANES < input.channels:
        pool_vectors(input, region, channel, is_max, divisor, target, 2)
    elif channel < input.channels:
        pool_vectors(input, region, channel, is_max, divisor, target, 1)


cdef inline void max_pool_u8(const InputParams* input, const PoolRegion* region, uint8_t* target) noexcept nogil:
    cdef uint8_t[POOL_U8_CHANNELS] maxima
    cdef Py_ssize_t channels = input.channels, channel = 0, y, x, i
    cdef const uint8_t* pixel
    while channel < channels:
        memset(maxima, 0, POOL_U8_CHANNELS)
        for y in range(region.height):
            for x in range(region.width):
                pixel = <const uint8_t*>input.source + (region.first_pixel + y * region.row_stride + x) * channels
                pixel += channel
                prefetch(pixel + PREFETCH_DISTANCE_FLOATS * sizeof(float))
                for i in range(POOL_U8_CHANNELS):
                    maxima[i] = max(maxima[i], pixel[i])
        if channel + POOL_U8_CHANNELS <= channels:  # a constant size needs no call
            memcpy(target + channel, maxima, POOL_U8_CHANNELS)
        else:
            memcpy(target + channel, maxima, channels - channel)
        channel += POOL_U8_CHANNELS


cdef void run_pool(const PoolArgs* args, const Task* task) noexcept nogil:
    cdef const WindowParams* window = &args.window
    cdef bint is_output_u8 = args.input.is_u8 and not args.divisors
    cdef Py_ssize_t pixel_bytes = args.input.channels * get_element_bytes(is_output_u8), row, y, x, top, left, first_row
    cdef uint8_t* target = <uint8_t*>args.target + task.begin * window.output_size[1] * pixel_bytes
    cdef const float* divisors = <const float*>args.divisors
    cdef PoolRegion region
    region.row_stride = window.input_size[1]
    for row in range(task.begin, task.end):
        y = row % window.output_size[0]
        top = y * window.stride[0] - window.leading_padding[0]
        region.height = max(min(top + window.kernel_size[0], window.input_size[0]) - max(top, 0), 0)
        first_row = row // window.output_size[0] * window.input_size[0] + max(top, 0)
        for x in range(window.output_size[1]):
            left = x * window.stride[1] - window.leading_padding[1]
            region.width = max(min(left + window.kernel_size[1], window.input_size[1]) - max(left, 0), 0)
            region.first_pixel = first_row * window.input_size[1] + max(left, 0)
            if divisors:
                pool_to_float(&args.input, &region, False, divisors[y * window.output_size[1] + x], <float*>target)
            elif is_output_u8:
                max_pool_u8(&args.input, &region, target)
            else:
                pool_to_float(&args.input, &region, True, 1, <float*>target)
            target += pixel_bytes


cdef void run_global_pool(const GlobalPoolArgs* args, const Task* task) noexcept nogil:
    cdef Py_ssize_t channels = args.input.channels, row
    cdef float* target
    cdef float divisor
    cdef Span tokens
    cdef PoolRegion region
    region.height = 1
    region.row_stride = 0
    for row in range(task.begin, task.end):
        tokens = get_token_span(task, row, args.sequence_length)
        target = <float*>args.target + row * channels
        region.first_pixel = tokens.first + (tokens.length - 1 if args.kind == POOL_LAST else 0)
        region.width = 1 if args.kind == POOL_FIRST or args.kind == POOL_LAST else tokens.length
        divisor = tokens.length if args.kind == POOL_MEAN else 1
        if args.kind == POOL_SUM_OVER_SQRT:
            divisor = sqrtf(tokens.length)
        if tokens.length:
            pool_to_float(&args.input, &region, args.kind == POOL_MAX, divisor, target)
        else:
            memset(target, 0, channels * sizeof(float))


def bind_pool(fields):
    cdef PoolArgs args = fields
    return bind_kernel(<KernelFunction>run_pool, &args, sizeof(args), 0)


def bind_global_pool(fields):
    cdef GlobalPoolArgs args = fields
    return bind_kernel(<KernelFunction>run_global_pool, &args, sizeof(args), 0)
