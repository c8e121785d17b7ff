# The int8 GEMM with 32-bit accumulators, whose micro-kernel reads the patches in place. The including backend defines
# IN_PLACE_TILE_ROWS.

cdef inline vi apply_mac_i8(vi acc, vi lhs, int word, vi rhs) noexcept nogil:
    return mac_i8(acc, lhs, word, rhs)


cdef void multiply_int8_column(TileColumn* column) noexcept nogil:
    dispatch_macrokernel(column, apply_mac_i8, PRECISION_INT8, IN_PLACE_TILE_ROWS)


cdef void multiply_int8_edge_tile(
    const GemmArgs* gemm, const LhsBlock* block, Py_ssize_t tile_index, const TileOperands* operands, OutputTile* tile
) noexcept nogil:
    cdef vi[IN_PLACE_TILE_ROWS * PANEL_VECTORS] acc
    cdef const DynamicQuantParams* row_params = &block.row_params[tile_index * IN_PLACE_TILE_ROWS]
    cdef bint has_initial_values = block.has_zero_points or INT8_INPUT_OFFSET != 0
    if has_initial_values:
        init_int8_accumulators(gemm, row_params, tile.channel, acc, IN_PLACE_TILE_ROWS, gemm.dynamic_params != 0)
    multiply_tile(operands, acc, has_initial_values, apply_mac_i8, WORD_BYTES, IN_PLACE_TILE_ROWS, PANEL_VECTORS)
    apply_epilogue_and_advance(gemm, tile, operands.row_count, acc)


cdef Py_ssize_t multiply_tiles_in_place(
    const GemmArgs* gemm, const LhsBlock* block, Py_ssize_t tile_index, const TileOperands* operands, OutputTile* tile
) noexcept nogil:
    return multiply_column_or_edge_tile(
        gemm, block, tile_index, operands, tile, IN_PLACE_TILE_ROWS, multiply_int8_column, multiply_int8_edge_tile
    )
