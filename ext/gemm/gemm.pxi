# The GEMM driver, for linear layers and convolutions in float32, int16 or int8. An LHS row is a *patch*: the input of
# one output pixel, or a linear layer's input row. An offset table locates each patch in the padded input, so there is
# no im2col matrix.
#
#     for each block of patches:            stays in the L2 cache
#         for each group:
#             for each panel of weights:    the next one is prefetched meanwhile
#                 for each tile of the block:
#                     micro-kernel, then epilogue

include "min_max.pxi"
include "dynamic_quantization.pxi"
include "pack_weights.pxi"
include "microkernel.pxi"
include "epilogue.pxi"

GEMM_TILE_ROWS = INT8_TILE_ROWS

cdef enum:
    MAX_BLOCK_TILES = 64
    MAX_BLOCK_ROWS = 384
    MIN_WEIGHT_REUSE_ROWS = 288  # a wide output does not shrink a block below this
    BLOCK_BYTES = 192 * 1024
    MAX_MEMORY_BOUND_WORDS = 64  # up to this depth, an output has too few MACs to hide its cache miss
    MAX_CACHED_OUTPUT_FLOATS = 128 * 1024  # an output up to this size is already in the L2 cache


cdef enum:
    PRECISION_FLOAT32, PRECISION_INT8, PRECISION_INT16

PRECISIONS = {"float32": PRECISION_FLOAT32, "int8": PRECISION_INT8, "int16": PRECISION_INT16}


# Splits a layer's rows between two steps: a float32 step computes those whose dynamic scale exceeds `max_scale`,
# and an int16 step the others.
cdef struct RowSplitParams:
    size_t dynamic_params  # NULL if the step computes every row
    float max_scale


cdef struct GemmArgs:  # the task's items are patches; an `item` here is an image or a linear layer's row
    int precision
    size_t source
    Py_ssize_t item_bytes
    Py_ssize_t patches_per_item
    size_t patch_offsets  # int64 [patches_per_item], in bytes from the item
    Py_ssize_t run_count  # contiguous runs in a patch
    size_t run_offsets  # int64 [run_count], in bytes from the patch
    Py_ssize_t run_words
    Py_ssize_t group_count
    Py_ssize_t group_bytes  # from one group's input channels to the next group's
    int zero_point  # for static quantization
    size_t dynamic_params  # DynamicQuantParams [items], or NULL
    size_t packed_weights
    Py_ssize_t group_channels  # output channels of one group
    size_t weight_sums  # int32 [channels]: each channel's sum of int8 weights
    RowSplitParams row_split
    EpilogueParams epilogue


cdef struct LhsBlock:
    Py_ssize_t row_count
    bint has_zero_points
    bint prefetches_output
    uint32_t paths
    const uint8_t* patches[MAX_BLOCK_ROWS]
    DynamicQuantParams[MAX_BLOCK_ROWS] row_params  # only for int8; static quantization sets only the zero points
    uint8_t* scratch


cdef struct GemmPartition:
    Span rows
    Span panels


include "backend.pxi"
include "macrokernel.pxi"
include "float32.pxi"
include "int16.pxi"


cdef inline Py_ssize_t get_depth_words(const GemmArgs* gemm) noexcept nogil:
    return gemm.run_count * gemm.run_words


cdef inline Py_ssize_t get_tile_rows(const GemmArgs* gemm) noexcept nogil:
    return get_int8_backend().get_tile_rows(gemm) if gemm.precision == PRECISION_INT8 else <Py_ssize_t>FLOAT_TILE_ROWS


cdef inline Py_ssize_t get_block_tile_count(const GemmArgs* gemm) noexcept nogil:
    """Keeps both a block's input and its output, which is written one panel at a time, in the cache."""
    cdef Py_ssize_t output_row_bytes = gemm.group_channels * get_element_bytes(gemm.epilogue.output.is_u8)
    cdef Py_ssize_t input_limit = BLOCK_BYTES // (get_depth_words(gemm) * WORD_BYTES)
    cdef Py_ssize_t output_limit = max(BLOCK_BYTES // output_row_bytes, MIN_WEIGHT_REUSE_ROWS)
    cdef Py_ssize_t row_limit = min(input_limit, output_limit, MAX_BLOCK_ROWS)
    return max(min(row_limit // get_tile_rows(gemm), MAX_BLOCK_TILES), 4)


cdef inline void locate_item_patches(
    const GemmArgs* gemm, LhsBlock* block, const uint8_t* source, Py_ssize_t item, Span patches, Py_ssize_t row
) noexcept nogil:
    """Fills the block, from `row` on, with some of one item's patches."""
    cdef const uint8_t* item_source = source + item * gemm.item_bytes
    cdef const int64_t* offsets = <const int64_t*>gemm.patch_offsets + patches.first
    cdef DynamicQuantParams params = DynamicQuantParams(0, 0, gemm.zero_point)
    cdef Py_ssize_t i
    for i in range(patches.length):
        block.patches[row + i] = item_source + offsets[i]
    if gemm.precision == PRECISION_INT8:
        if gemm.dynamic_params:
            params = (<const DynamicQuantParams*>gemm.dynamic_params)[item]
        block.has_zero_points |= params.zero_point != 0
        for i in range(patches.length):
            block.row_params[row + i] = params


cdef void locate_patches(const GemmArgs* gemm, LhsBlock* block, Py_ssize_t first_row, Py_ssize_t group) noexcept nogil:
    """Fills the block's pointers and int8 parameters. The last patch is repeated to pad the last tile."""
    cdef Py_ssize_t item = first_row // gemm.patches_per_item, row_count = block.row_count, row = 0
    cdef const uint8_t* source = <const uint8_t*>gemm.source + group * gemm.group_bytes
    cdef Span patches = Span(first_row % gemm.patches_per_item, 0)
    block.has_zero_points = False
    if gemm.patches_per_item == 1:  # a constant span removes the inner loops
        for row in range(row_count):
            locate_item_patches(gemm, block, source, item + row, Span(0, 1), row)
    else:
        while row < row_count:
            patches.length = min(gemm.patches_per_item - patches.first, row_count - row)
            locate_item_patches(gemm, block, source, item, patches, row)
            row += patches.length
            patches.first = 0
            item += 1
    for row in range(row_count, round_up(row_count, get_tile_rows(gemm))):
        block.patches[row] = block.patches[row_count - 1]
        if gemm.precision == PRECISION_INT8:
            block.row_params[row] = block.row_params[row_count - 1]


cdef inline void init_int8_accumulators(
    const GemmArgs* gemm, const DynamicQuantParams* row_params, Py_ssize_t channel, vi* acc, int row_count,
    bint do_rows_differ,
) noexcept nogil:
    """Starts each accumulator at -zero_point * sum(weights), which keeps the zero point out of the inner loop."""
    cdef const int32_t* weight_sums = <const int32_t*>gemm.weight_sums + channel
    cdef vi[PANEL_VECTORS] initial
    cdef Py_ssize_t m, v
    for m in range(row_count):
        for v in range(PANEL_VECTORS):
            if m == 0 or do_rows_differ:  # a 32-bit vector multiply is slow
                initial[v] = vi_splat(INT8_INPUT_OFFSET - row_params[m].zero_point) * vi_load(weight_sums + v * LANES)
            acc[m * PANEL_VECTORS + v] = initial[v]


cdef inline OutputTile make_output_tile(const GemmArgs* gemm, const Task* task) noexcept nogil:
    """Sets the fields that all of a layer's tiles share."""
    cdef OutputTile tile
    memset(&tile, 0, sizeof(tile))
    tile.is_quantized = gemm.precision != PRECISION_FLOAT32
    tile.dynamic_params = <const DynamicQuantParams*>gemm.dynamic_params
    tile.is_per_row = gemm.dynamic_params and gemm.patches_per_item == 1
    tile.min_max = get_fused_min_max(gemm.epilogue.min_max, task)
    return tile


cdef inline void advance_output_tile(const GemmArgs* gemm, OutputTile* tile, Py_ssize_t row_count) noexcept nogil:
    tile.row += row_count
    if tile.row == tile.item_end_row:
        tile.item += 1
        tile.item_end_row += gemm.patches_per_item


cdef inline void apply_epilogue_and_advance(
    const GemmArgs* gemm, OutputTile* tile, Py_ssize_t row_count, vi* acc
) noexcept nogil:
    """If the rows span several images, each image's rows get a separate call of the epilogue."""
    while row_count:
        tile.row_count = min(row_count, tile.item_end_row - tile.row)
        tile.apply_epilogue(&gemm.epilogue, tile, acc)
        advance_output_tile(gemm, tile, tile.row_count)
        acc += tile.row_count * PANEL_VECTORS
        row_count -= tile.row_count


cdef void multiply_block(
    const GemmArgs* gemm, LhsBlock* block, OutputTile* tile, Py_ssize_t first_row, Py_ssize_t group,
    Py_ssize_t first_panel, Py_ssize_t end_panel,
) noexcept nogil:
    cdef Py_ssize_t panel_bytes = get_depth_words(gemm) * PANEL_STRIDE
    cdef Py_ssize_t tile_rows = get_tile_rows(gemm), tile_count = divide_up(block.row_count, tile_rows)
    cdef Py_ssize_t first_item = first_row // gemm.patches_per_item, panel, next_panel, tile_index, computed_tiles
    cdef bint has_per_image_state = gemm.patches_per_item > 1 and (tile.dynamic_params or tile.min_max)
    cdef const uint8_t* weights = <const uint8_t*>gemm.packed_weights
    cdef TileOperands operands
    weights += group * divide_up(gemm.group_channels, PANEL_CHANNELS) * panel_bytes
    operands.run_count = gemm.run_count
    operands.run_offsets = <const int64_t*>gemm.run_offsets
    operands.run_words = gemm.run_words
    operands.prefetch_stride = divide_up(PANEL_STRIDE, tile_count)
    if gemm.precision == PRECISION_INT8:
        get_int8_backend().prepare_block(gemm, block, end_panel - first_panel)
    for panel in range(first_panel, end_panel):
        tile.row = first_row
        tile.item = first_item
        if has_per_image_state:
            tile.item_end_row = (first_item + 1) * gemm.patches_per_item
        else:
            tile.item_end_row = first_row + block.row_count
        tile.channel = group * gemm.group_channels + panel * PANEL_CHANNELS
        tile.channel_count = min(PANEL_CHANNELS, gemm.group_channels - panel * PANEL_CHANNELS)
        tile.apply_epilogue = select_epilogue(&gemm.epilogue, tile)
        next_panel = panel + 1 if panel + 1 < end_panel else first_panel
        operands.rhs = weights + panel * panel_bytes
        operands.vector_count = divide_up(tile.channel_count, LANES)
        operands.prefetch_address = weights + next_panel * panel_bytes
        if gemm.precision == PRECISION_INT8:
            get_int8_backend().prepare_panel(gemm, block, &operands)
        tile_index = 0
        while tile_index < tile_count:
            operands.lhs_rows = &block.patches[tile_index * tile_rows]
            operands.row_count = min(tile_rows, block.row_count - tile_index * tile_rows)
            if gemm.precision == PRECISION_INT8:
                computed_tiles = get_int8_backend().multiply_tiles(gemm, block, tile_index, &operands, tile)
            elif gemm.precision == PRECISION_INT16:
                computed_tiles = multiply_int16_tiles(gemm, block, tile_index, &operands, tile)
            else:
                computed_tiles = multiply_float_tiles(gemm, block, tile_index, &operands, tile)
            tile_index += computed_tiles
            operands.prefetch_address += computed_tiles * operands.prefetch_stride * get_depth_words(gemm)


cdef void multiply_rows(
    const GemmArgs* gemm, const Task* task, Py_ssize_t first_row, Py_ssize_t end_row, Py_ssize_t first_channel,
    Py_ssize_t end_channel,
) noexcept nogil:
    """Computes the given rows, in blocks of near-equal size, for all panels that overlap the given channels."""
    cdef Py_ssize_t first_panel = first_channel // PANEL_CHANNELS, end_panel = divide_up(end_channel, PANEL_CHANNELS)
    cdef Py_ssize_t tile_rows = get_tile_rows(gemm), group
    cdef Py_ssize_t remaining_blocks = divide_up(end_row - first_row, get_block_tile_count(gemm) * tile_rows)
    cdef OutputTile tile = make_output_tile(gemm, task)
    cdef LhsBlock block
    block.scratch = task.scratch
    block.paths = PATH_DIRECT_GEMM
    block.prefetches_output = (
        get_depth_words(gemm) <= MAX_MEMORY_BOUND_WORDS
        and not gemm.epilogue.output.is_u8
        and (end_row - first_row) * gemm.group_channels > MAX_CACHED_OUTPUT_FLOATS
    )
    while first_row < end_row:
        block.row_count = get_next_block_size(end_row - first_row, remaining_blocks, tile_rows)
        for group in range(gemm.group_count):
            locate_patches(gemm, &block, first_row, group)
            multiply_block(gemm, &block, &tile, first_row, group, first_panel, end_panel)
        first_row += block.row_count
        remaining_blocks -= 1
    record_paths(task, block.paths)


cdef inline Py_ssize_t get_next_block_size(
    Py_ssize_t remaining_rows, Py_ssize_t remaining_blocks, Py_ssize_t tile_rows
) noexcept nogil:
    return min(round_up(divide_up(remaining_rows, remaining_blocks), tile_rows), remaining_rows)


cdef inline GemmPartition partition_gemm(const GemmArgs* gemm, const Task* task, Py_ssize_t row_count) noexcept nogil:
    """Partitions the larger operand among the threads."""
    cdef Py_ssize_t panel_count = divide_up(gemm.group_channels, PANEL_CHANNELS)
    cdef GemmPartition partition
    if task.item_count < gemm.group_channels and panel_count >= task.partition_count:
        partition.rows = Span(0, row_count)
        partition.panels = get_partition(panel_count, task.partition_index, task.partition_count)
    else:
        partition.rows = get_partition(row_count, task.partition_index, task.partition_count)
        partition.panels = Span(0, panel_count)
    return partition


cdef inline Py_ssize_t skip_rows(
    const RowSplitParams* split, Py_ssize_t row, Py_ssize_t end_row, bint exceeds_max_scale
) noexcept nogil:
    """Returns the first row from `row` on for which `scale > max_scale` differs from `exceeds_max_scale`."""
    cdef const DynamicQuantParams* params = <const DynamicQuantParams*>split.dynamic_params
    while row < end_row and (params[row].scale > split.max_scale) == exceeds_max_scale:
        row += 1
    return row


cdef void run_gemm(const GemmArgs* gemm, const Task* task) noexcept nogil:
    cdef GemmPartition partition = partition_gemm(gemm, task, task.item_count)
    cdef Py_ssize_t row = partition.rows.first, end_row = row + partition.rows.length, range_end = end_row
    cdef Py_ssize_t first_channel = partition.panels.first * PANEL_CHANNELS
    cdef Py_ssize_t end_channel = first_channel + partition.panels.length * PANEL_CHANNELS
    while row < end_row:
        if gemm.row_split.dynamic_params and gemm.precision == PRECISION_FLOAT32:
            row = skip_rows(&gemm.row_split, row, end_row, False)
            range_end = skip_rows(&gemm.row_split, row, end_row, True)
        elif gemm.row_split.dynamic_params:
            # Full tiles are faster than short ranges, so this computes all later rows. The float32 step runs next
            # and overwrites its own.
            row = skip_rows(&gemm.row_split, row, end_row, True)
        multiply_rows(gemm, task, row, range_end, first_channel, end_channel)
        row = range_end


cdef Py_ssize_t get_gemm_scratch_bytes(const GemmArgs* gemm) noexcept:
    return get_int8_backend().get_scratch_bytes(gemm) if gemm.precision == PRECISION_INT8 else 0


def bind_gemm(fields):
    cdef GemmArgs args = fields
    return bind_kernel(<KernelFunction>run_gemm, &args, sizeof(args), get_gemm_scratch_bytes(&args))
