# Winograd's F(4 x 4, 3 x 3): an int8 3 x 3 convolution with 36 MACs for each 4 x 4 output tile, instead of 144.
#
# The operands are int16 and nothing is rounded, so the accumulators equal those of gemm.pxi, and each call takes the
# cheaper path. The filters are transformed on the fly from the same packed panels. A word of four input channels
# becomes two words of int16: its even bytes, and its odd bytes.
#
#     for each block of Winograd tiles:
#         transform the inputs
#         for each panel, and each chunk of 64 input channels:
#             transform the filters
#             for each *batch* of Winograd tiles, which are the rows of one micro-kernel call:
#                 for each of the 36 points: int16 micro-kernel
#                 after the last chunk: transform the outputs, then epilogue

include "prefetch.pxi"
include "winograd_transforms.pxi"

cdef enum:
    BATCH_TILES = FLOAT_TILE_ROWS
    BATCH_ACCUMULATORS = BATCH_TILES * PANEL_VECTORS  # vectors, for one point
    WINOGRAD_BLOCK_TILES = 10 * BATCH_TILES  # share one filter transform
    CHUNK_WORDS = 16  # 64 input channels, whose transformed filters stay in the cache
    # Sizes in vectors. A chunk's inputs are [batch][point][tile][even bytes, then odd bytes].
    TILE_INPUT_VECTORS = 2 * CHUNK_WORDS // LANES
    POINT_INPUT_VECTORS = BATCH_TILES * TILE_INPUT_VECTORS
    CHUNK_INPUT_VECTORS = WINOGRAD_BLOCK_TILES * WINOGRAD_POINTS * TILE_INPUT_VECTORS
    POINT_FILTER_VECTORS = (2 * CHUNK_WORDS + 1) * PANEL_VECTORS  # padded, to spread the points over the cache sets
    # The cost of transforming one vector, in instructions, including cache misses.
    INPUT_TRANSFORM_COST = 300
    FILTER_TRANSFORM_COST = 250
    OUTPUT_TRANSFORM_COST = 350


cdef struct WinogradArgs:
    GemmArgs gemm
    Py_ssize_t output_width
    bint is_forced  # skips the cost model


cdef struct WinogradTile:  # the position of its first output pixel
    Py_ssize_t image
    Py_ssize_t y
    Py_ssize_t x


cdef struct WinogradBlock:
    WinogradTile[2 * WINOGRAD_BLOCK_TILES] tiles  # followed by those of the next block, for prefetching
    Py_ssize_t tile_count
    Py_ssize_t next_tile_count
    Span panels
    bint reuses_filters  # the previous block left them transformed


include "winograd_prefetch.pxi"


cdef inline Py_ssize_t get_pixel_words(const WinogradArgs* args) noexcept nogil:
    return args.gemm.run_words // 3


cdef inline Py_ssize_t get_output_height(const WinogradArgs* args) noexcept nogil:
    return args.gemm.patches_per_item // args.output_width


cdef inline Span get_chunk_words(const WinogradArgs* args, Py_ssize_t chunk) noexcept nogil:
    cdef Span words
    words.first = chunk * CHUNK_WORDS
    words.length = min(CHUNK_WORDS, get_pixel_words(args) - words.first)
    return words


cdef inline const vi* get_packed_chunk(const WinogradArgs* args, Py_ssize_t panel, Py_ssize_t chunk) noexcept nogil:
    """The chunk's packed weights for the first of the filter's nine pixels."""
    cdef Py_ssize_t word = panel * get_depth_words(&args.gemm) + chunk * CHUNK_WORDS
    return <const vi*>args.gemm.packed_weights + word * PANEL_VECTORS


cdef inline bint has_single_filter_chunk(const WinogradArgs* args) noexcept nogil:
    """If so, the filters are transformed only once, and a block can be one batch, which stays in the L1 cache."""
    return get_pixel_words(args) <= CHUNK_WORDS and args.gemm.group_channels <= PANEL_CHANNELS


cdef inline void transform_input_vector(
    const uint8_t** rows, const Py_ssize_t* column_offsets, Py_ssize_t offset, bint odd, vi16* target
) noexcept nogil:
    cdef vi16[INPUT_TILE_SIZE][INPUT_TILE_SIZE] transposed
    cdef vi16[INPUT_TILE_SIZE] pixels
    cdef Py_ssize_t y, x
    for y in range(INPUT_TILE_SIZE):
        for x in range(INPUT_TILE_SIZE):
            pixels[x] = widen_u8(vi_load(rows[y] + column_offsets[x] + offset), odd)
        transform_input_1d(pixels, &transposed[0][y], INPUT_TILE_SIZE)
    for x in range(INPUT_TILE_SIZE):
        transform_input_1d(transposed[x], target + x * POINT_INPUT_VECTORS, INPUT_TILE_SIZE * POINT_INPUT_VECTORS)


cdef void transform_input(const WinogradArgs* args, const WinogradTile* tile, Span words, vi16* target) noexcept nogil:
    """Past the image's edge it repeats the last pixel, which affects only outputs that are discarded."""
    cdef const uint8_t* image = <const uint8_t*>args.gemm.source + tile.image * args.gemm.item_bytes
    cdef const uint8_t* rows[INPUT_TILE_SIZE]
    cdef Py_ssize_t[INPUT_TILE_SIZE] column_offsets
    cdef Py_ssize_t pixel_bytes = get_pixel_words(args) * WORD_BYTES, last_row = get_output_height(args) + 1, i
    for i in range(INPUT_TILE_SIZE):
        rows[i] = image + min(tile.y + i, last_row) * (args.output_width + 2) * pixel_bytes + words.first * WORD_BYTES
        column_offsets[i] = min(tile.x + i, args.output_width + 1) * pixel_bytes
    for i in range(divide_up(words.length, LANES)):
        transform_input_vector(rows, column_offsets, i * sizeof(vi), False, target + i)
        transform_input_vector(rows, column_offsets, i * sizeof(vi), True, target + i + TILE_INPUT_VECTORS // 2)


cdef inline void transform_filter_vector(
    const vi* weights, Py_ssize_t pixel_stride, bint odd, vi16* target
) noexcept nogil:
    cdef vi16[INPUT_TILE_SIZE][3] transposed
    cdef vi16[3] row
    cdef Py_ssize_t y, x
    for y in range(3):
        for x in range(3):
            row[x] = widen_s8(weights[(3 * y + x) * pixel_stride], odd)
        transform_filter_1d(row, &transposed[0][y], 3)
    for x in range(INPUT_TILE_SIZE):
        transform_filter_1d(transposed[x], target + x * POINT_FILTER_VECTORS, INPUT_TILE_SIZE * POINT_FILTER_VECTORS)


cdef void transform_filter(
    const WinogradArgs* args, const vi* weights, Py_ssize_t word_count, vi16* target
) noexcept nogil:
    cdef Py_ssize_t pixel_stride = get_pixel_words(args) * PANEL_VECTORS, vector_count = word_count * PANEL_VECTORS, i
    for i in range(vector_count):
        transform_filter_vector(weights + i, pixel_stride, False, target + i)
        transform_filter_vector(weights + i, pixel_stride, True, target + vector_count + i)


cdef inline void multiply_points(
    const vi16* inputs, const vi16* filters, Py_ssize_t word_count, Py_ssize_t point_count, vi* acc, bint accumulate,
    int row_count, const PrefetchQueue* queue,
) noexcept nogil:
    cdef const uint8_t* rows[BATCH_TILES]
    cdef int64_t[2] run_offsets = [0, CHUNK_WORDS * WORD_BYTES]
    cdef Py_ssize_t prefetches_per_point = divide_up(queue.count, point_count), point, m
    cdef TileOperands operands
    init_tile_operands(&operands, rows, run_offsets)
    operands.run_count = 1 if word_count == CHUNK_WORDS else 2  # a short chunk has a gap before its odd bytes
    operands.run_words = 2 * word_count // operands.run_count
    operands.prefetch_stride = BATCH_TILES * WORD_BYTES
    for point in range(point_count):
        issue_prefetches(queue, point * prefetches_per_point, prefetches_per_point)
        for m in range(row_count):
            rows[m] = <const uint8_t*>(inputs + m * TILE_INPUT_VECTORS)
        inputs += POINT_INPUT_VECTORS
        operands.rhs = <const uint8_t*>(filters + point * POINT_FILTER_VECTORS)
        operands.prefetch_address = <const uint8_t*>(inputs + POINT_INPUT_VECTORS)
        run_microkernel(
            &operands, acc + point * BATCH_ACCUMULATORS, accumulate, apply_mac_i16, WORD_BYTES, row_count,
            PANEL_VECTORS, PANEL_VECTORS,
        )


cdef void multiply_winograd_batch(
    const vi16* inputs, const vi16* filters, Py_ssize_t word_count, Py_ssize_t point_count, vi* acc, bint accumulate,
    Py_ssize_t tile_count, const PrefetchQueue* queue,
) noexcept nogil:
    if tile_count <= 2:
        multiply_points(inputs, filters, word_count, point_count, acc, accumulate, 2, queue)
    elif tile_count <= 4:
        multiply_points(inputs, filters, word_count, point_count, acc, accumulate, 4, queue)
    else:
        multiply_points(inputs, filters, word_count, point_count, acc, accumulate, BATCH_TILES, queue)


cdef inline void transform_output_vector(vi* points, vi zero_point_term, vi* output_rows) noexcept nogil:
    cdef vi[OUTPUT_TILE_SIZE][INPUT_TILE_SIZE] partial
    cdef vi[OUTPUT_TILE_SIZE] pixels
    cdef Py_ssize_t y, x
    # Point (1, 1) has the coefficient 1 in every output.
    points[(INPUT_TILE_SIZE + 1) * BATCH_ACCUMULATORS] -= zero_point_term * vi_splat(WINOGRAD_GAIN)
    for x in range(INPUT_TILE_SIZE):
        transform_output_1d(
            points + x * BATCH_ACCUMULATORS, INPUT_TILE_SIZE * BATCH_ACCUMULATORS, &partial[0][x], INPUT_TILE_SIZE
        )
    for y in range(OUTPUT_TILE_SIZE):
        transform_output_1d(partial[y], 1, pixels, 1)
        for x in range(OUTPUT_TILE_SIZE):
            output_rows[(y * OUTPUT_TILE_SIZE * BATCH_TILES + x) * PANEL_VECTORS] = remove_winograd_gain(pixels[x])


cdef void transform_and_store_outputs(
    const WinogradArgs* args, const WinogradTile* tiles, Py_ssize_t tile_count, vi* acc, OutputTile* output
) noexcept nogil:
    """Horizontally adjacent tiles go through the epilogue together, one image row at a time."""
    cdef const GemmArgs* gemm = &args.gemm
    cdef const int32_t* weight_sums = <const int32_t*>gemm.weight_sums + output.channel
    cdef vi[OUTPUT_TILE_SIZE][OUTPUT_TILE_SIZE * BATCH_ACCUMULATORS] output_rows
    cdef Py_ssize_t first = 0, m, v, y
    cdef EpilogueFunction apply_epilogue = select_epilogue(&gemm.epilogue, output)
    cdef vi zero_point
    for m in range(tile_count):
        output.item = tiles[m].image
        zero_point = vi_splat(
            output.dynamic_params[output.item].zero_point if output.dynamic_params else gemm.zero_point
        )
        for v in range(PANEL_VECTORS):
            transform_output_vector(
                acc + m * PANEL_VECTORS + v, zero_point * vi_load(weight_sums + v * LANES),
                &output_rows[0][(m - first) * OUTPUT_TILE_SIZE * PANEL_VECTORS + v],
            )
        if m + 1 == tile_count or tiles[m + 1].x == 0:
            output.row_count = min(tiles[m].x + OUTPUT_TILE_SIZE, args.output_width) - tiles[first].x
            output.row = output.item * gemm.patches_per_item + tiles[m].y * args.output_width + tiles[first].x
            for y in range(min(OUTPUT_TILE_SIZE, get_output_height(args) - tiles[m].y)):
                apply_epilogue(&gemm.epilogue, output, output_rows[y])
                output.row += args.output_width
            first = m + 1


cdef inline Py_ssize_t count_needed_points(const WinogradArgs* args, const WinogradTile* first_tile) noexcept nogil:
    """The last row of points affects only a tile's last output row. No tile of a batch lies above its first."""
    if first_tile.y + OUTPUT_TILE_SIZE <= get_output_height(args):
        return WINOGRAD_POINTS
    return WINOGRAD_POINTS - INPUT_TILE_SIZE


cdef void multiply_winograd_block(
    const WinogradArgs* args, const WinogradBlock* block, const Task* task
) noexcept nogil:
    cdef vi16* filters = <vi16*>task.scratch
    cdef vi* block_acc = <vi*>(filters + WINOGRAD_POINTS * POINT_FILTER_VECTORS)
    cdef vi16* inputs = <vi16*>(block_acc + WINOGRAD_BLOCK_TILES * WINOGRAD_POINTS * PANEL_VECTORS)
    cdef Py_ssize_t chunk_count = divide_up(get_pixel_words(args), CHUNK_WORDS), chunk, panel, m, offset, tile_count
    cdef vi* acc
    cdef OutputTile output = make_output_tile(&args.gemm, task)
    cdef PrefetchQueue queue
    for m in range(block.tile_count):
        offset = ((m - m % BATCH_TILES) * WINOGRAD_POINTS + m % BATCH_TILES) * TILE_INPUT_VECTORS
        for chunk in range(chunk_count):
            transform_input(
                args, &block.tiles[m], get_chunk_words(args, chunk), inputs + chunk * CHUNK_INPUT_VECTORS + offset
            )
    for panel in range(block.panels.first, block.panels.first + block.panels.length):
        output.channel = panel * PANEL_CHANNELS
        output.channel_count = min(PANEL_CHANNELS, args.gemm.group_channels - output.channel)
        for chunk in range(chunk_count):
            if not block.reuses_filters:
                transform_filter(
                    args, get_packed_chunk(args, panel, chunk), get_chunk_words(args, chunk).length, filters
                )
            m = 0
            while m < block.tile_count:
                tile_count = min(BATCH_TILES, block.tile_count - m)
                acc = block_acc + (m * WINOGRAD_POINTS * PANEL_VECTORS if chunk_count > 1 else 0)
                fill_winograd_prefetch_queue(args, block, panel, chunk, m, &queue)
                multiply_winograd_batch(
                    inputs + chunk * CHUNK_INPUT_VECTORS + m * WINOGRAD_POINTS * TILE_INPUT_VECTORS, filters,
                    get_chunk_words(args, chunk).length, count_needed_points(args, &block.tiles[m]), acc, chunk > 0,
                    tile_count, &queue,
                )
                if chunk + 1 == chunk_count:
                    transform_and_store_outputs(args, &block.tiles[m], tile_count, acc, &output)
                m += BATCH_TILES


cdef bint is_winograd_faster(const WinogradArgs* args, Py_ssize_t pixel_count, Py_ssize_t tile_count) noexcept nogil:
    """Compares the instruction counts for one vector of output channels."""
    cdef Py_ssize_t pixel_words = get_pixel_words(args), channels = args.gemm.group_channels
    cdef Py_ssize_t int16_words = 2 * pixel_words
    cdef Py_ssize_t input_cost = 2 * round_up(pixel_words, LANES) * INPUT_TRANSFORM_COST // channels
    cdef Py_ssize_t tile_cost = input_cost + int16_words * WINOGRAD_POINTS * MAC_I16_COST + OUTPUT_TRANSFORM_COST
    cdef Py_ssize_t filter_passes = 1 if has_single_filter_chunk(args) else divide_up(tile_count, WINOGRAD_BLOCK_TILES)
    cdef Py_ssize_t winograd_cost = tile_count * tile_cost + filter_passes * int16_words * FILTER_TRANSFORM_COST
    cdef Py_ssize_t direct_cost = pixel_count * 9 * pixel_words * MAC_I8_COST
    # Only the direct path skips a panel's unused vectors.
    return winograd_cost * round_up(channels, PANEL_CHANNELS) < direct_cost * round_up(channels, LANES)


cdef void list_winograd_tiles(
    const WinogradArgs* args, Py_ssize_t image_count, Py_ssize_t first, Py_ssize_t count, WinogradTile* tiles
) noexcept nogil:
    """The order is [y][image][x], so that the tiles at the bottom edge of all images share batches."""
    cdef Py_ssize_t tiles_per_row = divide_up(args.output_width, OUTPUT_TILE_SIZE), m
    cdef WinogradTile tile
    tile.image = first // tiles_per_row % image_count
    tile.y = first // tiles_per_row // image_count * OUTPUT_TILE_SIZE
    tile.x = first % tiles_per_row * OUTPUT_TILE_SIZE
    for m in range(count):
        tiles[m] = tile
        tile.x += OUTPUT_TILE_SIZE
        if tile.x >= args.output_width:
            tile.x = 0
            tile.image += 1
        if tile.image == image_count:
            tile.image = 0
            tile.y += OUTPUT_TILE_SIZE


cdef void run_winograd(const WinogradArgs* args, const Task* task) noexcept nogil:
    cdef Py_ssize_t image_count = task.item_count // args.gemm.patches_per_item
    cdef Py_ssize_t tile_count = (
        image_count
        * divide_up(args.output_width, OUTPUT_TILE_SIZE)
        * divide_up(get_output_height(args), OUTPUT_TILE_SIZE)
    )
    cdef GemmPartition partition = partition_gemm(&args.gemm, task, tile_count)
    cdef Py_ssize_t first = partition.rows.first, end = first + partition.rows.length
    cdef Py_ssize_t max_block_tiles = BATCH_TILES if has_single_filter_chunk(args) else WINOGRAD_BLOCK_TILES
    cdef Py_ssize_t remaining_blocks = divide_up(partition.rows.length, max_block_tiles)
    cdef WinogradBlock block
    if not (args.is_forced or is_winograd_faster(args, task.item_count, tile_count)):
        run_gemm(&args.gemm, task)
        return
    record_paths(task, PATH_WINOGRAD)
    block.panels = partition.panels
    block.reuses_filters = False
    while first < end:
        block.tile_count = get_next_block_size(end - first, remaining_blocks, BATCH_TILES)
        block.next_tile_count = min(block.tile_count, end - first - block.tile_count)
        list_winograd_tiles(args, image_count, first, block.tile_count + block.next_tile_count, block.tiles)
        multiply_winograd_block(args, &block, task)
        block.reuses_filters = has_single_filter_chunk(args)
        first += block.tile_count
        remaining_blocks -= 1


cdef Py_ssize_t get_winograd_scratch_bytes(const WinogradArgs* args) noexcept:
    cdef Py_ssize_t filter_vectors = WINOGRAD_POINTS * POINT_FILTER_VECTORS
    cdef Py_ssize_t acc_vectors = WINOGRAD_POINTS * WINOGRAD_BLOCK_TILES * PANEL_VECTORS
    cdef Py_ssize_t input_vectors = divide_up(get_pixel_words(args), CHUNK_WORDS) * CHUNK_INPUT_VECTORS
    cdef Py_ssize_t winograd_bytes = (filter_vectors + acc_vectors + input_vectors) * sizeof(vi)
    return max(winograd_bytes, get_gemm_scratch_bytes(&args.gemm))


def bind_winograd(fields):
    cdef WinogradArgs args = fields
    return bind_kernel(<KernelFunction>run_winograd, &args, sizeof(args), get_winograd_scratch_bytes(&args))
