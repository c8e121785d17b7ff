# The int8 backend for a CPU with an exact byte dot product (vpdpbusd, sdot). The micro-kernel reads the patches in
# place, so there is nothing to prepare. backend.pxi specifies the interface.

USES_ACC16 = False

cdef enum:
    IN_PLACE_TILE_ROWS = INT8_TILE_ROWS

include "in_place.pxi"


cdef Py_ssize_t get_int8_tile_rows(const GemmArgs* _gemm) noexcept nogil:
    return INT8_TILE_ROWS


cdef Py_ssize_t get_int8_trailer_bytes(Py_ssize_t _depth_words) noexcept nogil:
    return 0


cdef void write_int8_trailer(uint8_t* _packed, Py_ssize_t _panel_count, Py_ssize_t _depth_words) noexcept nogil:
    pass


cdef Py_ssize_t get_int8_scratch_bytes(const GemmArgs* _gemm) noexcept nogil:
    return 0


cdef void prepare_int8_block(const GemmArgs* _gemm, LhsBlock* _block, Py_ssize_t _panel_count) noexcept nogil:
    pass


cdef void prepare_int8_panel(const GemmArgs* _gemm, LhsBlock* _block, const TileOperands* _operands) noexcept nogil:
    pass


cdef inline Int8Backend get_int8_backend() noexcept nogil:
    cdef Int8Backend backend
    backend.get_trailer_bytes = get_int8_trailer_bytes
    backend.write_trailer = write_int8_trailer
    backend.get_tile_rows = get_int8_tile_rows
    backend.get_scratch_bytes = get_int8_scratch_bytes
    backend.prepare_block = prepare_int8_block
    backend.prepare_panel = prepare_int8_panel
    backend.multiply_tiles = multiply_tiles_in_place
    return backend
