# Depth-first fusion of a depthwise convolution or a pool with its producer GEMM, its 1 x 1 consumer GEMM, or both.
# They run on one *row tile*, a few image rows, at a time. So the wide feature maps between them exist only in scratch
# memory, and stay in the L2 cache. The task's items are the output image rows of the windowed layer.

cdef struct FusedBlockArgs:
    Py_ssize_t tile_height  # output rows of the windowed layer in a row tile
    Py_ssize_t window_height  # including dilation
    Py_ssize_t input_row_bytes  # of the windowed layer
    Py_ssize_t output_row_bytes
    bint has_producer
    bint has_consumer
    bint is_pool  # selects `pool` or `depthwise`
    GemmArgs producer
    DepthwiseArgs depthwise
    PoolArgs pool
    GemmArgs consumer


cdef inline const WindowParams* get_block_window(const FusedBlockArgs* args) noexcept nogil:
    return &args.pool.window if args.is_pool else &args.depthwise.window


cdef inline Py_ssize_t get_input_buffer_bytes(const FusedBlockArgs* args) noexcept nogil:
    cdef const WindowParams* window = get_block_window(args)
    cdef Py_ssize_t height = min((args.tile_height - 1) * window.stride[0] + args.window_height, window.input_size[0])
    return round_up(height * args.input_row_bytes, CACHE_LINE_BYTES) if args.has_producer else 0


cdef inline Py_ssize_t get_output_buffer_bytes(const FusedBlockArgs* args) noexcept nogil:
    return round_up(args.tile_height * args.output_row_bytes, CACHE_LINE_BYTES) if args.has_consumer else 0


cdef inline void multiply_image_rows(
    const GemmArgs* gemm, const Task* task, Py_ssize_t first_row, Py_ssize_t end_row, Py_ssize_t width
) noexcept nogil:
    multiply_rows(gemm, task, first_row * width, end_row * width, 0, gemm.group_channels)


cdef void run_fused_block(const FusedBlockArgs* args, const Task* task) noexcept nogil:
    """Each kernel gets a base address that is biased so that its usual offsets point into the row tile's buffer."""
    cdef FusedBlockArgs local = args[0]
    cdef const WindowParams* window = get_block_window(args)
    cdef Py_ssize_t input_height = window.input_size[0], output_height = window.output_size[0]
    cdef uint8_t* input_buffer = task.scratch
    cdef uint8_t* output_buffer = input_buffer + get_input_buffer_bytes(args)
    cdef Py_ssize_t buffered_first = 0, buffered_end = 0, image, top, bottom, first, end, reused_rows
    cdef size_t base
    cdef Task tile = task[0]
    tile.scratch = output_buffer + get_output_buffer_bytes(args)
    tile.end = task.begin
    while tile.end < task.end:
        tile.begin = tile.end
        image = tile.begin // output_height
        tile.end = min(tile.begin + args.tile_height, (image + 1) * output_height, task.end)
        if args.has_producer:
            top = (tile.begin - image * output_height) * window.stride[0] - window.leading_padding[0]
            bottom = top + (tile.end - tile.begin - 1) * window.stride[0] + args.window_height
            first = image * input_height + min(max(top, 0), input_height)
            end = image * input_height + min(max(bottom, 0), input_height)
            reused_rows = max(buffered_end - first, 0)  # the previous row tile computed these
            if reused_rows:
                memmove(
                    input_buffer, input_buffer + (first - buffered_first) * args.input_row_bytes,
                    reused_rows * args.input_row_bytes,
                )
            base = <size_t>input_buffer - first * args.input_row_bytes
            local.producer.epilogue.output.target = local.pool.input.source = local.depthwise.input.source = base
            multiply_image_rows(&local.producer, &tile, first + reused_rows, end, window.input_size[1])
            buffered_first = first
            buffered_end = end
        if args.has_consumer:
            base = <size_t>output_buffer - tile.begin * args.output_row_bytes
            local.consumer.source = local.pool.target = local.depthwise.epilogue.output.target = base
        if args.is_pool:
            run_pool(&local.pool, &tile)
        else:
            run_depthwise(&local.depthwise, &tile)
        if args.has_consumer:
            multiply_image_rows(&local.consumer, &tile, tile.begin, tile.end, window.output_size[1])


def bind_fused_block(fields):
    """`producer`, `consumer`, and one of `depthwise` and `pool` may be None or 0."""
    cdef FusedBlockArgs args
    cdef Py_ssize_t scratch_bytes = 0  # the kernels run in turn, so they share it
    memset(&args, 0, sizeof(args))
    args.tile_height = fields["tile_height"]
    args.window_height = fields["window_height"]
    args.input_row_bytes = fields["input_row_bytes"]
    args.output_row_bytes = fields["output_row_bytes"]
    depthwise = fields["depthwise"]
    pool = fields["pool"]
    if bool(depthwise) == bool(pool):
        raise TypeError("Exactly one of the kernel arguments fused_block.depthwise and fused_block.pool must be set.")
    if pool:
        args.is_pool = True
        args.pool = pool
    else:
        args.depthwise = depthwise
        scratch_bytes = get_depthwise_scratch_bytes(&args.depthwise)
    if producer := fields["producer"]:
        args.has_producer = True
        args.producer = producer
        scratch_bytes = max(scratch_bytes, get_gemm_scratch_bytes(&args.producer))
    if consumer := fields["consumer"]:
        args.has_consumer = True
        args.consumer = consumer
        scratch_bytes = max(scratch_bytes, get_gemm_scratch_bytes(&args.consumer))
    scratch_bytes += get_input_buffer_bytes(&args) + get_output_buffer_bytes(&args)
    return bind_kernel(<KernelFunction>run_fused_block, &args, sizeof(args), scratch_bytes)
