# The int16 GEMM, which is the same on every kernel set. Its input is always dynamically quantized, with no zero point.

cdef void multiply_int16_image_column(TileColumn* column) noexcept nogil:
    dispatch_macrokernel(column, apply_mac_i16, PRECISION_INT16, FLOAT_TILE_ROWS)


cdef void multiply_int16_column(TileColumn* column) noexcept nogil:
    if column.gemm.epilogue.output.activation.function:
        run_macrokernel(
            column, apply_mac_i16, PRECISION_INT16, FLOAT_TILE_ROWS, PANEL_VECTORS, True, OUTPUT_WITH_ACTIVATION
        )
    else:
        run_macrokernel(column, apply_mac_i16, PRECISION_INT16, FLOAT_TILE_ROWS, PANEL_VECTORS, True, OUTPUT_FLOAT)


cdef void multiply_int16_tile(
    const GemmArgs* gemm, const LhsBlock* _block, Py_ssize_t _tile_index, const TileOperands* operands, OutputTile* tile
) noexcept nogil:
    cdef vi[FLOAT_TILE_ROWS * PANEL_VECTORS] acc
    multiply_tile(operands, acc, False, apply_mac_i16, WORD_BYTES, FLOAT_TILE_ROWS, PANEL_VECTORS)
    apply_epilogue_and_advance(gemm, tile, operands.row_count, acc)


cdef inline Py_ssize_t multiply_int16_tiles(
    const GemmArgs* gemm, const LhsBlock* block, Py_ssize_t tile_index, const TileOperands* operands, OutputTile* tile
) noexcept nogil:
    """A linear layer uses the macro-kernel only for full panels with a float output, which limits the code size."""
    if not tile.is_per_row:
        return multiply_column_or_edge_tile(
            gemm, block, tile_index, operands, tile, FLOAT_TILE_ROWS, multiply_int16_image_column, multiply_int16_tile
        )
    if operands.vector_count == PANEL_VECTORS and not gemm.epilogue.output.is_u8:
        return multiply_column_or_edge_tile(
            gemm, block, tile_index, operands, tile, FLOAT_TILE_ROWS, multiply_int16_column, multiply_int16_tile
        )
    multiply_int16_tile(gemm, block, tile_index, operands, tile)
    return 1
