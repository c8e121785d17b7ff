# Lists the memory that the next Winograd transforms will access. They compute too little to hide a cache miss.

cdef inline void enqueue_filter_prefetches(
    const WinogradArgs* args, const vi* packed_chunk, Py_ssize_t batch, Py_ssize_t batch_count, PrefetchQueue* queue
) noexcept nogil:
    """Enqueues one batch's partition of the chunk."""
    cdef Py_ssize_t pixel_words = get_pixel_words(args)
    cdef Span lines = get_partition(
        min(CHUNK_WORDS, pixel_words) * PANEL_STRIDE // CACHE_LINE_BYTES, batch, batch_count
    )
    cdef size_t address = <size_t>packed_chunk + lines.first * CACHE_LINE_BYTES
    enqueue_prefetches(queue, address, lines.length * CACHE_LINE_BYTES, 9, pixel_words * PANEL_STRIDE)


cdef inline void enqueue_output_prefetches(
    const WinogradArgs* args, const WinogradTile* tile, Py_ssize_t height, Py_ssize_t panel, size_t address, bint is_u8,
    PrefetchQueue* queue,
) noexcept nogil:
    cdef Py_ssize_t channel_offset = panel * PANEL_CHANNELS * get_element_bytes(is_u8)
    cdef Py_ssize_t pixel_bytes = args.gemm.epilogue.row_stride * get_element_bytes(is_u8), y
    cdef size_t row_address
    if channel_offset % CACHE_LINE_BYTES:  # a narrow panel shares its cache lines with the previous one
        return
    address += (tile.image * args.gemm.patches_per_item + tile.x) * pixel_bytes + channel_offset
    for y in range(tile.y, min(tile.y + OUTPUT_TILE_SIZE, height)):
        row_address = address + y * args.output_width * pixel_bytes
        if is_u8:
            enqueue_prefetches(queue, row_address, PANEL_CHANNELS, OUTPUT_TILE_SIZE, pixel_bytes)
        else:
            enqueue_prefetches(queue, row_address, PANEL_CHANNELS * sizeof(float), OUTPUT_TILE_SIZE, pixel_bytes)


cdef inline void enqueue_input_prefetches(
    const WinogradArgs* args, const WinogradTile* tile, Py_ssize_t height, PrefetchQueue* queue
) noexcept nogil:
    """Omits the tile's last two columns, which are the next tile's first."""
    cdef Py_ssize_t pixel_bytes = get_pixel_words(args) * WORD_BYTES, row_bytes = (args.output_width + 2) * pixel_bytes
    cdef size_t image = args.gemm.source + tile.image * args.gemm.item_bytes
    enqueue_prefetches(
        queue, image + tile.y * row_bytes + tile.x * pixel_bytes, OUTPUT_TILE_SIZE * pixel_bytes,
        min(INPUT_TILE_SIZE, height + 2 - tile.y), row_bytes,
    )


cdef void fill_winograd_prefetch_queue(
    const WinogradArgs* args, const WinogradBlock* block, Py_ssize_t panel, Py_ssize_t chunk, Py_ssize_t first_tile,
    PrefetchQueue* queue,
) noexcept nogil:
    """For the batch that begins with `first_tile`."""
    cdef const EpilogueParams* epilogue = &args.gemm.epilogue
    cdef bint is_last_chunk = (chunk + 1) * CHUNK_WORDS >= get_pixel_words(args)
    cdef bint is_last_panel = panel + 1 == block.panels.first + block.panels.length
    cdef const vi* next_chunk = get_packed_chunk(args, panel, chunk + 1)
    cdef Py_ssize_t height = get_output_height(args), m
    cdef const WinogradTile* tile
    queue.count = 0
    if is_last_chunk:
        next_chunk = get_packed_chunk(args, block.panels.first if is_last_panel else panel + 1, 0)
    if not has_single_filter_chunk(args):
        enqueue_filter_prefetches(
            args, next_chunk, first_tile // BATCH_TILES, divide_up(block.tile_count, BATCH_TILES), queue
        )
    if not is_last_chunk:
        return
    for m in range(first_tile, min(first_tile + BATCH_TILES, block.tile_count)):
        tile = &block.tiles[m]
        enqueue_output_prefetches(args, tile, height, panel, epilogue.output.target, epilogue.output.is_u8, queue)
        if epilogue.residual and epilogue.residual != epilogue.output.target:
            enqueue_output_prefetches(args, tile, height, panel, epilogue.residual, epilogue.residual_is_u8, queue)
        if is_last_panel and m < block.next_tile_count:
            enqueue_input_prefetches(args, &block.tiles[block.tile_count + m], height, queue)
