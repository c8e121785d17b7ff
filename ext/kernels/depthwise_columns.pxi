# The 3 x 3 depthwise convolution whose epilogue is only a clamp. A *column* is COLUMN_WIDTH output pixels of one vector
# of channels. It moves down the image with its nine weights and its partial sums in registers, so it loads and converts
# each input row once, with no buffer. The products are added in the weights' order, as in depthwise_strips.pxi.

cdef enum:
    COLUMN_WIDTH = 4
    MAX_COLUMN_HEIGHT = 16  # output rows; the next vector of channels then finds the input in the L1 cache
    MAX_COLUMN_INPUTS = 2 * COLUMN_WIDTH + 1


cdef struct Column:
    Py_ssize_t height
    bint has_top_padding
    bint has_bottom_padding
    size_t center  # the second input pixel of the first input row, which is never horizontal padding
    size_t left  # that row's first and last input pixels, which may be `padding`
    size_t right
    Py_ssize_t pixel_bytes
    Py_ssize_t row_bytes
    Py_ssize_t left_step  # from one row to the next: `row_bytes`, or 0 for padding
    Py_ssize_t right_step
    Py_ssize_t channel
    uint8_t* results
    Py_ssize_t result_pixel_bytes
    Py_ssize_t result_row_bytes


cdef struct ColumnEpilogue:
    vf scale
    vf bias
    vf clamp_min
    vf clamp_max
    bint is_u8
    Py_ssize_t channel_count


ctypedef void (*DepthwiseColumnKernel)(const DepthwiseArgs* args, const Column* column) noexcept nogil


cdef inline Py_ssize_t get_trailing_padding(const WindowParams* window, int axis) noexcept nogil:
    cdef Py_ssize_t end = (window.output_size[axis] - 1) * window.stride[axis] + window.kernel_size[axis]
    return end - window.leading_padding[axis] - window.input_size[axis]


cdef bint can_use_columns(const DepthwiseArgs* args) noexcept nogil:
    cdef const WindowParams* window = &args.window
    cdef int axis
    for axis in range(2):
        if window.kernel_size[axis] != 3 or args.dilation[axis] != 1 or window.stride[axis] != window.stride[0]:
            return False
        if max(window.leading_padding[axis], get_trailing_padding(window, axis)) > 1:
            return False
    return (
        window.stride[0] <= 2
        and window.output_size[1] >= COLUMN_WIDTH
        and not has_channel_multiplier(args)
        and not (args.epilogue.output.activation.function or args.epilogue.residual)
        and not needs_u8_lower_clamp(&args.epilogue.output)
    )


cdef inline vf load_column_input(
    const Column* column, int index, int stride, vf zero_point, bint is_u8, bint has_zero_point
) noexcept nogil:
    cdef size_t address = column.center + (index - 1) * column.pixel_bytes
    if index == 0:
        address = column.left
    elif index == (COLUMN_WIDTH - 1) * stride + 2:
        address = column.right
    if not is_u8:
        return vf_load_volatile(<const void*>address)
    if has_zero_point:
        return vf_load_u8(<const uint8_t*>address) - zero_point
    return vf_load_u8(<const uint8_t*>address)


cdef inline void advance_column(Column* column) noexcept nogil:
    column.center = <size_t>make_opaque(<const float*>(column.center + column.row_bytes))
    column.left += column.left_step
    column.right += column.right_step


cdef inline vf add_taps(vf acc, const vf* inputs, const vf* weights, int tap_count) noexcept nogil:
    cdef vi total = to_bits(acc)
    cdef int i
    for i in range(tap_count):
        total = accumulate_product(total, inputs[i], weights[i])
    return from_bits(total)


cdef inline void accumulate_column_row(
    Column* column, const vf* weights, vf* first, vf* second, vf* third, int stride, vf zero_point, bint is_u8,
    bint has_zero_point, bint updates_first, bint updates_second, bint updates_third,
) noexcept nogil:
    """Consumes one input row. `first`, `second` and `third` are the sums of one, two and three kernel rows.

    `first` starts with a product instead of an FMA on zero. Only the sign of a zero differs, which the bias erases.
    """
    cdef vf[MAX_COLUMN_INPUTS] inputs
    cdef const vf* window
    cdef int m, i
    for m in range(COLUMN_WIDTH):
        for i in range(3):
            if m == 0 or i >= 3 - stride:
                inputs[m * stride + i] = load_column_input(
                    column, m * stride + i, stride, zero_point, is_u8, has_zero_point
                )
        window = inputs + m * stride
        if updates_third:
            third[m] = add_taps(second[m], window, weights + 6, 3)
        if updates_second:
            second[m] = add_taps(first[m], window, weights + 3, 3)
        if updates_first:
            first[m] = add_taps(window[0] * weights[0], window + 1, weights + 1, 2)
    advance_column(column)


cdef inline void store_column_row(Column* column, const ColumnEpilogue* epilogue, vf* y) noexcept nogil:
    cdef uint8_t[COLUMN_WIDTH * LANES] packed
    cdef Py_ssize_t step = column.result_pixel_bytes
    cdef int m
    for m in range(COLUMN_WIDTH):
        y[m] = vf_fma(y[m], epilogue.scale, epilogue.bias)
    if not epilogue.is_u8:
        for m in range(COLUMN_WIDTH):
            y[m] = vf_min(epilogue.clamp_max, vf_max(epilogue.clamp_min, y[m]))
        if epilogue.channel_count >= LANES:
            for m in range(COLUMN_WIDTH):
                vf_store(column.results + m * step, y[m])
        else:
            for m in range(COLUMN_WIDTH):
                store_first_bytes(column.results + m * step, y[m], epilogue.channel_count * sizeof(float))
    else:
        for m in range(COLUMN_WIDTH):
            y[m] = vf_min(epilogue.clamp_max, y[m])
        if epilogue.channel_count >= LANES:
            for m in range(COLUMN_WIDTH // STORE_GROUP_VECTORS):
                vf_store_u8_group(packed + m * STORE_GROUP_LANES, y + m * STORE_GROUP_VECTORS)
            for m in range(COLUMN_WIDTH):
                memcpy(column.results + m * step, packed + m * LANES, LANES)
        else:
            for m in range(COLUMN_WIDTH):
                store_u8_partial(column.results + m * step, y[m], epilogue.channel_count & (LANES - 1))
    column.results += column.result_row_bytes


cdef inline void move_column_down(
    const DepthwiseArgs* args, const Column* start, int stride, bint is_u8, bint has_zero_point, bint has_u8_results,
    Py_ssize_t channel_count,
) noexcept nogil:
    cdef Column column = start[0]
    cdef vf[9] weights
    cdef vf[COLUMN_WIDTH] first, second, third
    cdef vf zero_point = vf_splat(args.input.zero_point)
    cdef ColumnEpilogue epilogue
    cdef Py_ssize_t remaining_rows = column.height
    cdef int i
    for i in range(9):
        weights[i] = vf_load(<const float*>args.weights + 9 * column.channel + i * LANES)
    epilogue.scale = vf_load(<const float*>args.epilogue.scale + column.channel)
    epilogue.bias = vf_load(<const float*>args.epilogue.bias + column.channel)
    epilogue.clamp_min = vf_splat(args.epilogue.output.activation.clamp_min)
    epilogue.clamp_max = vf_splat(args.epilogue.output.activation.clamp_max)
    epilogue.is_u8 = has_u8_results
    epilogue.channel_count = channel_count
    if column.has_top_padding:
        for i in range(COLUMN_WIDTH):
            first[i] = vf_splat(0)
        advance_column(&column)
    else:
        accumulate_column_row(
            &column, weights, first, second, third, stride, zero_point, is_u8, has_zero_point, True, False, False
        )
    accumulate_column_row(
        &column, weights, first, second, third, stride, zero_point, is_u8, has_zero_point, stride == 1, True, False
    )
    while remaining_rows > 1:
        accumulate_column_row(
            &column, weights, first, second, third, stride, zero_point, is_u8, has_zero_point, True, stride == 1, True
        )
        store_column_row(&column, &epilogue, third)
        if stride == 2:
            accumulate_column_row(
                &column, weights, first, second, third, stride, zero_point, is_u8, has_zero_point, False, True, False
            )
        remaining_rows -= 1
    if not column.has_bottom_padding:
        accumulate_column_row(
            &column, weights, first, second, second, stride, zero_point, is_u8, has_zero_point, False, False, True
        )
    store_column_row(&column, &epilogue, second)


cdef inline void convolve_column(
    const DepthwiseArgs* args, const Column* column, int stride, bint is_u8, bint has_zero_point
) noexcept nogil:
    """Restates the kind of store as constants, which keeps its branches out of the loop."""
    cdef Py_ssize_t channel_count = args.input.channels - column.channel
    if channel_count < LANES:
        move_column_down(args, column, stride, is_u8, has_zero_point, args.epilogue.output.is_u8, channel_count)
    elif args.epilogue.output.is_u8:
        move_column_down(args, column, stride, is_u8, has_zero_point, True, LANES)
    else:
        move_column_down(args, column, stride, is_u8, has_zero_point, False, LANES)


# Each specialization is a separate function, because the compiler would spill registers in one large function.
cdef void convolve_float_column_stride1(const DepthwiseArgs* args, const Column* column) noexcept nogil:
    convolve_column(args, column, 1, False, False)


cdef void convolve_float_column_stride2(const DepthwiseArgs* args, const Column* column) noexcept nogil:
    convolve_column(args, column, 2, False, False)


cdef void convolve_u8_column_stride1(const DepthwiseArgs* args, const Column* column) noexcept nogil:
    convolve_column(args, column, 1, True, False)


cdef void convolve_u8_column_stride2(const DepthwiseArgs* args, const Column* column) noexcept nogil:
    convolve_column(args, column, 2, True, False)


cdef void convolve_offset_u8_column_stride1(const DepthwiseArgs* args, const Column* column) noexcept nogil:
    convolve_column(args, column, 1, True, True)


cdef void convolve_offset_u8_column_stride2(const DepthwiseArgs* args, const Column* column) noexcept nogil:
    convolve_column(args, column, 2, True, True)


cdef inline DepthwiseColumnKernel select_column_kernel(const DepthwiseArgs* args) noexcept nogil:
    cdef bint is_strided = args.window.stride[0] == 2
    if not args.input.is_u8:
        return convolve_float_column_stride2 if is_strided else convolve_float_column_stride1
    if args.input.zero_point:
        return convolve_offset_u8_column_stride2 if is_strided else convolve_offset_u8_column_stride1
    return convolve_u8_column_stride2 if is_strided else convolve_u8_column_stride1


cdef void convolve_column_rows(
    const DepthwiseArgs* args, Py_ssize_t image, Py_ssize_t first_row, Py_ssize_t row_count
) noexcept nogil:
    """Computes `row_count` output rows of one image."""
    cdef const WindowParams* window = &args.window
    cdef DepthwiseColumnKernel convolve = select_column_kernel(args)
    cdef Py_ssize_t stride = window.stride[0], width = window.output_size[1], channels = args.input.channels
    cdef Py_ssize_t input_bytes = get_element_bytes(args.input.is_u8)
    cdef Py_ssize_t output_bytes = get_element_bytes(args.epilogue.output.is_u8)
    cdef Py_ssize_t top = first_row * stride - window.leading_padding[0], x = 0, left, pixel
    cdef Py_ssize_t last_input = (COLUMN_WIDTH - 1) * stride + 2
    cdef uint8_t[LANES * WORD_BYTES] padding
    cdef Column column
    memset(padding, <int>args.input.zero_point, sizeof(padding))
    column.height = row_count
    column.has_top_padding = top < 0
    column.has_bottom_padding = top + (row_count - 1) * stride + 2 >= window.input_size[0]
    column.pixel_bytes = channels * input_bytes
    column.row_bytes = window.input_size[1] * column.pixel_bytes
    column.result_pixel_bytes = channels * output_bytes
    column.result_row_bytes = width * column.result_pixel_bytes
    while x < width:
        x = min(x, width - COLUMN_WIDTH)  # the last column overlaps the previous one, so that it is full
        left = x * stride - window.leading_padding[1]
        pixel = (image * window.input_size[0] + top) * window.input_size[1] + left + 1
        column.center = args.input.source + pixel * column.pixel_bytes
        column.left_step = column.row_bytes if left >= 0 else 0
        column.right_step = column.row_bytes if left + last_input < window.input_size[1] else 0
        pixel = (image * window.output_size[0] + first_row) * width + x
        column.results = <uint8_t*>(args.epilogue.output.target + pixel * column.result_pixel_bytes)
        column.channel = 0
        while column.channel < channels:
            column.left = column.center - column.pixel_bytes if column.left_step else <size_t>padding
            column.right = column.center + (last_input - 1) * column.pixel_bytes
            if not column.right_step:
                column.right = <size_t>padding
            convolve(args, &column)
            column.center += LANES * input_bytes
            column.results += LANES * output_bytes
            column.channel += LANES
        x += COLUMN_WIDTH


cdef void run_depthwise_columns(const DepthwiseArgs* args, const Task* task) noexcept nogil:
    cdef Py_ssize_t height = args.window.output_size[0], row = task.begin, remaining_rows, row_count
    record_paths(task, PATH_DEPTHWISE_COLUMNS)
    while row < task.end:
        remaining_rows = min(height - row % height, task.end - row)
        row_count = divide_up(remaining_rows, divide_up(remaining_rows, MAX_COLUMN_HEIGHT))
        convolve_column_rows(args, row // height, row % height, row_count)
        row += row_count
