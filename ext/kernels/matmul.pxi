# The product of two computed float32 matrices. The order of the additions depends on the shapes alone, not on the
# tile or the lane count.

cdef enum:
    SMALL_TILE_ROWS = 4
    SINGLE_ROW_VECTORS = 4  # of a tile with one row
    MIN_ROWS_TO_PACK = 24  # with fewer rows, packing the right operand costs more than it saves


cdef struct MatMulArgs:
    size_t left  # [row_count, depth] matrices
    size_t right  # [depth, column_count] matrices
    size_t target
    Py_ssize_t row_count
    Py_ssize_t depth
    Py_ssize_t column_count
    Py_ssize_t matrix_count  # in an item of the target
    Py_ssize_t left_item_size
    Py_ssize_t right_item_size
    size_t offsets  # int64 [matrix_count, 2]: where each product's operands begin in their items


cdef struct MatrixProduct:
    const float* left
    const float* right
    float* target
    Py_ssize_t rows
    Py_ssize_t depth
    Py_ssize_t columns


cdef Py_ssize_t get_matmul_scratch_bytes(const MatMulArgs* args) noexcept nogil:
    cdef bint is_packed = args.row_count >= MIN_ROWS_TO_PACK and args.column_count > FLOAT_TILE_COLUMNS - LANES
    return args.depth * FLOAT_TILE_COLUMNS * sizeof(float) if is_packed else 0


cdef inline void multiply_matrix_panel(
    const MatrixProduct* product, Py_ssize_t column, const float* panel, Py_ssize_t panel_stride, int row_count,
    int vector_count,
) noexcept nogil:
    """Computes all rows of one panel of columns. The last tile may overlap the previous one.

    Each element is a sequential chain of FMAs along the depth.
    """
    cdef vf[FLOAT_TILE_ROWS * SINGLE_ROW_VECTORS] accumulators
    cdef Py_ssize_t depth = product.depth, columns = product.columns, tile, row, k, m, v
    cdef const float* left
    cdef float* target
    for tile in range(divide_up(product.rows, row_count)):
        row = min(tile * row_count, product.rows - row_count)
        left = product.left + row * depth
        target = product.target + row * columns + column
        for v in range(row_count * vector_count):
            accumulators[v] = vf_splat(0)
        for k in range(depth):
            for m in range(row_count):
                for v in range(vector_count):
                    accumulators[m * vector_count + v] = vf_fma(
                        vf_splat(left[m * depth + k]), vf_load(panel + k * panel_stride + v * LANES),
                        accumulators[m * vector_count + v],
                    )
        for m in range(row_count):
            for v in range(vector_count - 1):
                vf_store(target + v * LANES, accumulators[m * vector_count + v])
            v = vector_count - 1
            store_f32_partial(target + v * LANES, accumulators[m * vector_count + v], columns - column - v * LANES)
            target += columns


cdef inline void multiply_in_tiles(
    const MatrixProduct* product, int row_count, int vector_count, bint is_packed, float* scratch
) noexcept nogil:
    """Packing makes a panel contiguous, where a power-of-two stride would evict it from the cache."""
    cdef Py_ssize_t columns = product.columns, column = 0, k
    cdef const float* right = product.right
    while column + (vector_count - 1) * LANES < columns:
        if is_packed:
            for k in range(product.depth):
                memcpy(scratch + k * vector_count * LANES, right + k * columns + column, vector_count * sizeof(vf))
            multiply_matrix_panel(product, column, scratch, vector_count * LANES, row_count, vector_count)
        else:
            multiply_matrix_panel(product, column, right + column, columns, row_count, vector_count)
        column += vector_count * LANES
    while column < columns:
        multiply_matrix_panel(product, column, right + column, columns, row_count, 1)
        column += LANES


cdef inline float compute_dot_product(const float* x, const float* y, Py_ssize_t count) noexcept nogil:
    """Accumulates in 16 lanes, as simd/reductions.pxi does."""
    cdef vf[REDUCTION_VECTORS] total
    cdef vf zero = vf_splat(0)
    cdef Py_ssize_t index = 0, i
    for i in range(REDUCTION_VECTORS):
        total[i] = zero
    while index + REDUCTION_LANES <= count:
        for i in range(REDUCTION_VECTORS):
            total[i] = vf_fma(vf_load(x + index), vf_load(y + index), total[i])
            index += LANES
    if index < count:
        for i in range(REDUCTION_VECTORS):
            total[i] = vf_fma(
                vf_mask_tail(vf_load(x + index), count - index, zero),
                vf_mask_tail(vf_load(y + index), count - index, zero),
                total[i],
            )
            index += LANES
    return vf_reduce_add(total)


cdef void multiply_matrices(const MatrixProduct* product, float* scratch) noexcept nogil:
    cdef Py_ssize_t row
    if product.columns == 1:
        for row in range(product.rows):
            product.target[row] = compute_dot_product(product.left + row * product.depth, product.right, product.depth)
    elif product.rows >= MIN_ROWS_TO_PACK:
        multiply_in_tiles(product, FLOAT_TILE_ROWS, FLOAT_TILE_VECTORS, True, scratch)
    elif product.rows >= SMALL_TILE_ROWS:
        multiply_in_tiles(product, SMALL_TILE_ROWS, FLOAT_TILE_VECTORS, False, NULL)
    else:
        multiply_in_tiles(product, 1, SINGLE_ROW_VECTORS, False, NULL)


cdef void run_matmul(const MatMulArgs* args, const Task* task) noexcept nogil:
    cdef Py_ssize_t item = task.begin // args.matrix_count, matrix = task.begin % args.matrix_count, index
    cdef const int64_t* offsets = <const int64_t*>args.offsets
    cdef MatrixProduct product
    product.rows = args.row_count
    product.depth = args.depth
    product.columns = args.column_count
    for index in range(task.begin, task.end):
        product.left = <const float*>args.left + item * args.left_item_size + offsets[2 * matrix]
        product.right = <const float*>args.right + item * args.right_item_size + offsets[2 * matrix + 1]
        product.target = <float*>args.target + index * args.row_count * args.column_count
        multiply_matrices(&product, <float*>task.scratch)
        matrix += 1
        if matrix == args.matrix_count:
            item += 1
            matrix = 0


def bind_matmul(fields):
    cdef MatMulArgs args = fields
    return bind_kernel(<KernelFunction>run_matmul, &args, sizeof(args), get_matmul_scratch_bytes(&args))
