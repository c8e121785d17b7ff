# The interface of an int8 backend. The module's .pyx file includes one, acc32.pxi or acc16.pxi, which defines
# `get_int8_backend` and USES_ACC16. The record is a compile-time constant, so its functions are called directly.
# The instruction set's header sets the tile shape: INT8_TILE_ROWS and PANEL_VECTORS.

cdef struct Int8Backend:
    # When weights are packed: the size of the backend's data after the panels, and the function that writes it.
    Py_ssize_t (*get_trailer_bytes)(Py_ssize_t depth_words) noexcept nogil
    void (*write_trailer)(uint8_t* packed, Py_ssize_t panel_count, Py_ssize_t depth_words) noexcept nogil

    # The rows of a tile of this layer: at most MAX_TILE_ROWS.
    Py_ssize_t (*get_tile_rows)(const GemmArgs* gemm) noexcept nogil

    # When a step is bound: the size of `block.scratch`.
    Py_ssize_t (*get_scratch_bytes)(const GemmArgs* gemm) noexcept nogil

    # Once for each block, before it is multiplied by `panel_count` panels. It may pack the LHS into `block.scratch`.
    void (*prepare_block)(const GemmArgs* gemm, LhsBlock* block, Py_ssize_t panel_count) noexcept nogil

    # Once for each block and panel. The panel is `operands.rhs`.
    void (*prepare_panel)(const GemmArgs* gemm, LhsBlock* block, const TileOperands* operands) noexcept nogil

    # Computes the exact int32 sum((q - zero_point) * weight) for one or more tiles from `tile_index` on, applies the
    # epilogue, advances `tile` past them, and returns their number.
    Py_ssize_t (*multiply_tiles)(
        const GemmArgs* gemm, const LhsBlock* block, Py_ssize_t tile_index, const TileOperands* operands,
        OutputTile* tile,
    ) noexcept nogil
