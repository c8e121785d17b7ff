# The macro-kernel runs the micro-kernel and the epilogue over a column of full tiles in one panel. The accumulators
# stay in registers from one to the other, and the epilogue's constants are loaded once for the column.

cdef enum:
    MAX_TILE_ACCUMULATORS = MAX_TILE_ROWS * PANEL_VECTORS

cdef enum:  # the epilogue's specializations
    OUTPUT_U8, OUTPUT_FLOAT, OUTPUT_WITH_ACTIVATION


cdef struct TileColumn:
    const GemmArgs* gemm
    const LhsBlock* block
    OutputTile* tile
    TileOperands operands  # of the next tile
    Py_ssize_t remaining_tiles
    Py_ssize_t prefetch_bytes_per_tile
    vi[PANEL_VECTORS] initial_acc
    EpilogueState epilogue_state


ctypedef void (*ColumnKernel)(TileColumn* column) noexcept nogil
ctypedef void (*EdgeTileKernel)(
    const GemmArgs* gemm, const LhsBlock* block, Py_ssize_t tile_index, const TileOperands* operands, OutputTile* tile
) noexcept nogil


cdef inline void run_macrokernel(
    TileColumn* column, MacFunction mac, int precision, int tile_rows, int vector_count, bint is_per_row,
    int output_kind,
) noexcept nogil:
    """All state that outlives a tile stays in `column`, in memory, which leaves every register to the micro-kernel."""
    cdef bint is_quantized = precision != PRECISION_FLOAT32
    cdef bint has_initial_acc = precision == PRECISION_INT8 and not is_per_row
    cdef vi[MAX_TILE_ACCUMULATORS] acc
    cdef vf[MAX_TILE_ACCUMULATORS] y
    cdef Py_ssize_t channel_count, m, v
    cdef EpilogueState state
    init_epilogue_state(&column.epilogue_state, &column.gemm.epilogue, column.tile, is_quantized, is_per_row)
    while column.remaining_tiles:
        for m in range(tile_rows * PANEL_VECTORS):
            acc[m] = column.initial_acc[m % PANEL_VECTORS] if has_initial_acc else vi_splat(0)
        if is_per_row and precision == PRECISION_INT8:
            init_int8_accumulators(
                column.gemm, column.epilogue_state.dynamic_params, column.tile.channel, acc, tile_rows, True
            )
        if output_kind != OUTPUT_U8 and column.block.prefetches_output:
            prefetch_next_output_tile(&column.gemm.epilogue, column.epilogue_state.offset, tile_rows, vector_count)
        run_microkernel(&column.operands, acc, True, mac, WORD_BYTES, tile_rows, vector_count, PANEL_VECTORS)
        insert_compiler_barrier()
        state = column.epilogue_state
        channel_count = bound_channel_count(column.tile, vector_count)
        for m in range(tile_rows):
            for v in range(PANEL_VECTORS):  # reloaded for each row, as the accumulators occupy the registers
                state.scale[v] = column.epilogue_state.scale[v]
                state.bias[v] = column.epilogue_state.bias[v]
            if output_kind == OUTPUT_WITH_ACTIVATION:
                scale_rows_to_buffer(
                    &state, acc + m * PANEL_VECTORS, y + m * vector_count, 1, vector_count, is_quantized, is_per_row
                )
            else:
                scale_rows(&state, acc + m * PANEL_VECTORS, y, 1, is_quantized, is_per_row)
                clamp_and_store_rows(&state, y, 1, output_kind == OUTPUT_U8, channel_count, output_kind != OUTPUT_U8)
            insert_compiler_barrier()
        if output_kind == OUTPUT_WITH_ACTIVATION:
            activate_and_store_tile(&column.gemm.epilogue, column.tile, y)
        column.epilogue_state.offset = state.offset
        column.epilogue_state.dynamic_params = state.dynamic_params
        column.remaining_tiles -= 1
        column.operands.lhs_rows += tile_rows
        column.operands.prefetch_address += column.prefetch_bytes_per_tile
        advance_output_tile(column.gemm, column.tile, tile_rows)


cdef inline void dispatch_on_epilogue(
    TileColumn* column, MacFunction mac, int precision, int tile_rows, int vector_count
) noexcept nogil:
    cdef const OutputParams* output = &column.gemm.epilogue.output
    cdef bint is_per_row = precision == PRECISION_INT8 and column.tile.is_per_row  # int16.pxi dispatches its own
    if vector_count > PANEL_VECTORS:  # unreachable; the test keeps that specialization from being compiled
        return
    if is_per_row and output.activation.function:
        run_macrokernel(column, mac, precision, tile_rows, vector_count, True, OUTPUT_WITH_ACTIVATION)
    elif is_per_row and output.is_u8:
        run_macrokernel(column, mac, precision, tile_rows, vector_count, True, OUTPUT_U8)
    elif is_per_row:
        run_macrokernel(column, mac, precision, tile_rows, vector_count, True, OUTPUT_FLOAT)
    elif output.activation.function:
        run_macrokernel(column, mac, precision, tile_rows, vector_count, False, OUTPUT_WITH_ACTIVATION)
    elif output.is_u8:
        run_macrokernel(column, mac, precision, tile_rows, vector_count, False, OUTPUT_U8)
    else:
        run_macrokernel(column, mac, precision, tile_rows, vector_count, False, OUTPUT_FLOAT)


cdef inline void dispatch_macrokernel(TileColumn* column, MacFunction mac, int precision, int tile_rows) noexcept nogil:
    """Selects the specialization for the panel's width and the kind of epilogue."""
    if column.operands.vector_count == 1:
        dispatch_on_epilogue(column, mac, precision, tile_rows, 1)
    elif column.operands.vector_count == 2:
        dispatch_on_epilogue(column, mac, precision, tile_rows, 2)
    elif column.operands.vector_count == 3:
        dispatch_on_epilogue(column, mac, precision, tile_rows, 3)
    else:
        dispatch_on_epilogue(column, mac, precision, tile_rows, 4)


cdef inline Py_ssize_t multiply_column_or_edge_tile(
    const GemmArgs* gemm, const LhsBlock* block, Py_ssize_t tile_index, const TileOperands* operands, OutputTile* tile,
    int tile_rows, ColumnKernel multiply_column, EdgeTileKernel multiply_edge_tile,
) noexcept nogil:
    """Computes the full tiles from `tile_index` on that lie in one image, or else one edge tile. Returns how many."""
    cdef Py_ssize_t first_row = tile_index * tile_rows
    cdef Py_ssize_t full_tiles = min(block.row_count - first_row, tile.item_end_row - tile.row) // tile_rows
    cdef TileColumn column
    cdef const OutputParams* output = &gemm.epilogue.output
    if not full_tiles or (needs_u8_lower_clamp(output) and not output.activation.function):
        multiply_edge_tile(gemm, block, tile_index, operands, tile)
        return 1
    column.gemm = gemm
    column.block = block
    column.tile = tile
    column.operands = operands[0]
    column.remaining_tiles = full_tiles
    column.prefetch_bytes_per_tile = operands.prefetch_stride * get_depth_words(gemm)
    tile.row_count = tile_rows
    if gemm.precision == PRECISION_INT8:
        init_int8_accumulators(gemm, &block.row_params[first_row], tile.channel, column.initial_acc, 1, False)
    multiply_column(&column)
    return full_tiles
