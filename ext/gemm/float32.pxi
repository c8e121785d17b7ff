# The float32 GEMM, which is the same on every kernel set.

cdef void multiply_float_column(TileColumn* column) noexcept nogil:
    dispatch_macrokernel(column, apply_mac_f32, PRECISION_FLOAT32, FLOAT_TILE_ROWS)


cdef void multiply_float_edge_tile(
    const GemmArgs* gemm, const LhsBlock* _block, Py_ssize_t _tile_index, const TileOperands* operands, OutputTile* tile
) noexcept nogil:
    cdef vi[FLOAT_TILE_ROWS * PANEL_VECTORS] acc
    multiply_tile(operands, acc, False, apply_mac_f32, WORD_BYTES, FLOAT_TILE_ROWS, PANEL_VECTORS)
    apply_epilogue_and_advance(gemm, tile, operands.row_count, acc)


cdef inline Py_ssize_t multiply_float_tiles(
    const GemmArgs* gemm, const LhsBlock* block, Py_ssize_t tile_index, const TileOperands* operands, OutputTile* tile
) noexcept nogil:
    return multiply_column_or_edge_tile(
        gemm, block, tile_index, operands, tile, FLOAT_TILE_ROWS, multiply_float_column, multiply_float_edge_tile
    )
