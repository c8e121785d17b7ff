# Evaluates a group of narrow layers with one row in each SIMD lane, so that no lane is idle however few the channels.
#
# A tile of rows is transposed into *columns* in scratch memory, each of which holds one float32 feature of every row.
# A list of instructions computes further columns, and the results are transposed back. ops/column_rules.py has the
# instructions, in the order of operations of the layers' own kernels, so both give the same bits.

cpdef enum:
    COLUMN_VECTORS = 8  # enough independent accumulators to hide the latency of an FMA

cdef enum:
    COLUMN_ROWS = COLUMN_VECTORS * LANES
    MAX_SCALAR_COLUMNS = 3  # up to this many, copying single elements is faster than a transpose

cdef enum:
    COLUMN_CONSTANT, COLUMN_DOT, COLUMN_AFFINE, COLUMN_ACTIVATION, COLUMN_EQUAL, COLUMN_ADD, COLUMN_SUBTRACT
    COLUMN_MULTIPLY, COLUMN_DIVIDE, COLUMN_MAXIMUM, COLUMN_MINIMUM, COLUMN_FMA, COLUMN_EXP, COLUMN_LOG, COLUMN_SQRT
    COLUMN_ABS, COLUMN_SELECT_LT, COLUMN_SELECT_LE

COLUMN_OPCODES = {
    "constant": COLUMN_CONSTANT, "dot": COLUMN_DOT, "affine": COLUMN_AFFINE, "activation": COLUMN_ACTIVATION,
    "equal": COLUMN_EQUAL, "add": COLUMN_ADD, "sub": COLUMN_SUBTRACT, "mul": COLUMN_MULTIPLY, "div": COLUMN_DIVIDE,
    "max": COLUMN_MAXIMUM, "min": COLUMN_MINIMUM, "fma": COLUMN_FMA, "nonpositive_exp": COLUMN_EXP, "log": COLUMN_LOG,
    "sqrt": COLUMN_SQRT, "abs": COLUMN_ABS, "select_lt": COLUMN_SELECT_LT, "select_le": COLUMN_SELECT_LE,
}

cdef enum:
    ELEMENT_FLOAT32, ELEMENT_FLOAT64, ELEMENT_INT32, ELEMENT_INT64, ELEMENT_BOOL

COLUMN_DTYPES = {
    "float32": ELEMENT_FLOAT32, "float64": ELEMENT_FLOAT64, "int32": ELEMENT_INT32, "int64": ELEMENT_INT64,
    "bool": ELEMENT_BOOL,
}


cdef struct ColumnInstruction:
    int32_t opcode
    int32_t target  # a column index
    int32_t first_operand  # an index into `operands` and `weights`
    int32_t operand_count
    float scale  # for "affine"
    float constant  # the value of "constant" and "equal", and the addend of "dot" and "affine"
    ActivationParams activation  # "dot" and "affine" apply only its clamp


cdef struct ColumnTransfer:  # between a [rows, width] buffer and `width` columns
    int64_t address
    int64_t dtype
    int64_t width
    int64_t first_operand


cdef struct ColumnarArgs:
    size_t loads  # ColumnTransfer [load_count]
    Py_ssize_t load_count
    size_t instructions  # ColumnInstruction [instruction_count]
    Py_ssize_t instruction_count
    size_t stores  # ColumnTransfer [store_count]
    Py_ssize_t store_count
    size_t operands  # int32 column indices
    size_t weights  # float32, one for each operand; only "dot" reads them
    Py_ssize_t column_count


cdef inline float* get_column(float* columns, int32_t index) noexcept nogil:
    return columns + <Py_ssize_t>index * COLUMN_ROWS


cdef inline void load_column_as(
    size_t source, int dtype, Py_ssize_t index, Py_ssize_t stride, float* column, Py_ssize_t row_count
) noexcept nogil:
    cdef Py_ssize_t row
    if dtype == ELEMENT_FLOAT32:
        for row in range(row_count):
            column[row] = (<const float*>source)[index + row * stride]
    elif dtype == ELEMENT_FLOAT64:
        for row in range(row_count):
            column[row] = <float>(<const double*>source)[index + row * stride]
    elif dtype == ELEMENT_INT32:
        for row in range(row_count):
            column[row] = <float>(<const int32_t*>source)[index + row * stride]
    elif dtype == ELEMENT_INT64:
        for row in range(row_count):
            column[row] = <float>(<const int64_t*>source)[index + row * stride]
    else:
        for row in range(row_count):
            column[row] = (<const uint8_t*>source)[index + row * stride] != 0


cdef inline void store_column_as(
    size_t target, int dtype, Py_ssize_t index, Py_ssize_t stride, const float* column, Py_ssize_t row_count
) noexcept nogil:
    """A column that is stored as integers holds only integers below 2^24."""
    cdef Py_ssize_t row
    if dtype == ELEMENT_FLOAT32:
        for row in range(row_count):
            (<float*>target)[index + row * stride] = column[row]
    elif dtype == ELEMENT_FLOAT64:
        for row in range(row_count):
            (<double*>target)[index + row * stride] = column[row]
    elif dtype == ELEMENT_INT32:
        for row in range(row_count):
            (<int32_t*>target)[index + row * stride] = <int32_t>column[row]
    elif dtype == ELEMENT_INT64:
        for row in range(row_count):
            (<int64_t*>target)[index + row * stride] = <int32_t>column[row]
    else:
        for row in range(row_count):
            (<uint8_t*>target)[index + row * stride] = column[row] != 0


cdef inline Py_ssize_t count_transposed_columns(const ColumnTransfer* transfer) noexcept nogil:
    cdef Py_ssize_t remainder = transfer.width % LANES
    if transfer.dtype != ELEMENT_FLOAT32:
        return 0
    return transfer.width - remainder if remainder <= MAX_SCALAR_COLUMNS else transfer.width


cdef void load_columns(
    const ColumnTransfer* load, const int32_t* indices, float* columns, Py_ssize_t first_row, Py_ssize_t row_count,
    Py_ssize_t tile_rows,
) noexcept nogil:
    """The lanes from `row_count` to `tile_rows` get zeros or a copy of the last row, never a slow subnormal."""
    cdef Py_ssize_t width = load.width, transposed_count = count_transposed_columns(load), group, block, feature, i
    cdef Py_ssize_t first_element = first_row * width
    cdef const float* source
    cdef float* column
    cdef vf[LANES] vectors
    for block in range(divide_up(tile_rows, LANES) if transposed_count else 0):
        for group in range(divide_up(transposed_count, LANES)):
            source = <const float*>load.address + first_element + group * LANES
            if (block + 1) * LANES <= row_count:
                for i in range(LANES):
                    vectors[i] = vf_load(source + (block * LANES + i) * width)
            else:
                for i in range(LANES):
                    vectors[i] = vf_load(source + min(block * LANES + i, row_count - 1) * width)
            transpose_vectors(vectors)
            for i in range(LANES):
                if group * LANES + i < width:
                    vf_store(get_column(columns, indices[group * LANES + i]) + block * LANES, vectors[i])
    for feature in range(transposed_count, width):
        column = get_column(columns, indices[feature])
        if width == 1:  # a constant stride lets the compiler vectorize
            load_column_as(load.address, load.dtype, first_element, 1, column, row_count)
        else:
            load_column_as(load.address, load.dtype, first_element + feature, width, column, row_count)
        for i in range(row_count, tile_rows):
            column[i] = 0


cdef void store_columns(
    const ColumnTransfer* store, const int32_t* indices, float* columns, Py_ssize_t first_row, Py_ssize_t row_count
) noexcept nogil:
    """A row's last vector may extend into the following rows, so it is stored before anything that it overlaps."""
    cdef Py_ssize_t width = store.width, transposed_count = count_transposed_columns(store), block, feature, offset, i
    cdef Py_ssize_t first_element = first_row * width, element_count = row_count * width, group
    cdef float* target = <float*>store.address + first_element
    cdef const float* column
    cdef vf[LANES] vectors
    for block in range(divide_up(row_count, LANES) if transposed_count else 0):
        for group in reversed(range(divide_up(transposed_count, LANES))):
            for i in range(LANES):
                column = get_column(columns, indices[min(group * LANES + i, width - 1)])
                vectors[i] = vf_load(column + block * LANES)
            transpose_vectors(vectors)
            offset = block * LANES * width + group * LANES
            if offset + (LANES - 1) * width + LANES <= element_count:
                for i in range(LANES):
                    vf_store(target + offset + i * width, vectors[i])
            else:
                for i in range(LANES):
                    if offset + i * width < element_count:
                        store_f32_partial(target + offset + i * width, vectors[i], element_count - offset - i * width)
    for feature in range(transposed_count, width):
        column = get_column(columns, indices[feature])
        if width == 1:
            store_column_as(store.address, store.dtype, first_element, 1, column, row_count)
        else:
            store_column_as(store.address, store.dtype, first_element + feature, width, column, row_count)


cdef inline void compute_dot_column(
    const ColumnInstruction* instruction, const int32_t* operands, const float* weights, float* columns,
    int vector_count,
) noexcept nogil:
    cdef vf[COLUMN_VECTORS] acc
    cdef vf weight, bias = vf_splat(instruction.constant)
    cdef float clamp_min = instruction.activation.clamp_min, clamp_max = instruction.activation.clamp_max
    cdef float* target = get_column(columns, instruction.target)
    cdef const float* column
    cdef int k, v
    for v in range(vector_count):
        acc[v] = vf_splat(0)
    for k in range(instruction.operand_count):
        column = make_opaque(get_column(columns, operands[k]))
        weight = vf_splat(weights[k])
        for v in range(vector_count):
            acc[v] = vf_fma(vf_load(column + v * LANES), weight, acc[v])
    for v in range(vector_count):
        vf_store(target + v * LANES, clamp(acc[v] + bias, clamp_min, clamp_max))


cdef inline vf compute_column_vector(
    int opcode, const ColumnInstruction* instruction, const int32_t* operands, float* columns
) noexcept nogil:
    """`columns` is offset to the vector."""
    cdef vf a, b, c, constant = vf_splat(instruction.constant)
    if opcode == COLUMN_CONSTANT:
        return constant
    a = vf_load(get_column(columns, operands[0]))
    if opcode == COLUMN_AFFINE:
        a = vf_fma(a, vf_splat(instruction.scale), constant)
        return clamp(a, instruction.activation.clamp_min, instruction.activation.clamp_max)
    if opcode == COLUMN_EQUAL:
        return select_le(a, constant, select_le(constant, a, vf_splat(1), vf_splat(0)), vf_splat(0))
    if opcode == COLUMN_EXP:
        return compute_nonpositive_exp(a)
    if opcode == COLUMN_LOG:
        return compute_fast_log(a)
    if opcode == COLUMN_SQRT:
        return vf_sqrt(a)
    if opcode == COLUMN_ABS:
        return vf_abs(a)
    b = vf_load(get_column(columns, operands[1]))
    if opcode == COLUMN_ADD:
        return a + b
    if opcode == COLUMN_SUBTRACT:
        return a - b
    if opcode == COLUMN_MULTIPLY:
        return a * b
    if opcode == COLUMN_DIVIDE:
        return a / b
    if opcode == COLUMN_MAXIMUM:  # propagates a NaN in either operand
        return select_le(a, a, vf_max(a, b), a)
    if opcode == COLUMN_MINIMUM:
        return select_le(a, a, vf_min(a, b), a)
    c = vf_load(get_column(columns, operands[2]))
    if opcode == COLUMN_FMA:
        return vf_fma(a, b, c)
    if opcode == COLUMN_SELECT_LT:
        return select_lt(a, b, c, vf_load(get_column(columns, operands[3])))
    return select_le(a, b, c, vf_load(get_column(columns, operands[3])))


cdef inline void map_column(
    int opcode, const ColumnInstruction* instruction, const int32_t* operands, float* columns, int vector_count
) noexcept nogil:
    """All loads precede the stores, which the compiler must assume to alias the instruction."""
    cdef vf[COLUMN_VECTORS] results
    cdef float* target = get_column(columns, instruction.target)
    cdef int v
    for v in range(vector_count):
        results[v] = compute_column_vector(opcode, instruction, operands, columns + v * LANES)
    for v in range(vector_count):
        vf_store(target + v * LANES, results[v])


cdef inline void apply_column_activation(
    const ColumnInstruction* instruction, const int32_t* operands, float* columns, int vector_count
) noexcept nogil:
    cdef ActivationParams activation = instruction.activation
    cdef vf[COLUMN_VECTORS] results
    cdef float* target = get_column(columns, instruction.target)
    cdef int v
    for v in range(vector_count):
        results[v] = vf_load(get_column(columns, operands[0]) + v * LANES)
    apply_activation(&activation, results, vector_count)
    for v in range(vector_count):
        vf_store(target + v * LANES, clamp(results[v], activation.clamp_min, activation.clamp_max))


cdef inline void run_column_instructions(const ColumnarArgs* args, float* columns, int vector_count) noexcept nogil:
    """Each branch passes its opcode as a constant, which gives it a specialized loop."""
    cdef const ColumnInstruction* instruction
    cdef const int32_t* operands
    cdef const float* weights
    cdef Py_ssize_t index
    cdef int opcode
    for index in range(args.instruction_count):
        instruction = <const ColumnInstruction*>args.instructions + index
        operands = <const int32_t*>args.operands + instruction.first_operand
        opcode = instruction.opcode
        if opcode == COLUMN_DOT:
            weights = <const float*>args.weights + instruction.first_operand
            compute_dot_column(instruction, operands, weights, columns, vector_count)
        elif opcode == COLUMN_ACTIVATION:
            apply_column_activation(instruction, operands, columns, vector_count)
        elif opcode == COLUMN_CONSTANT:
            map_column(COLUMN_CONSTANT, instruction, operands, columns, vector_count)
        elif opcode == COLUMN_AFFINE:
            map_column(COLUMN_AFFINE, instruction, operands, columns, vector_count)
        elif opcode == COLUMN_EQUAL:
            map_column(COLUMN_EQUAL, instruction, operands, columns, vector_count)
        elif opcode == COLUMN_ADD:
            map_column(COLUMN_ADD, instruction, operands, columns, vector_count)
        elif opcode == COLUMN_SUBTRACT:
            map_column(COLUMN_SUBTRACT, instruction, operands, columns, vector_count)
        elif opcode == COLUMN_MULTIPLY:
            map_column(COLUMN_MULTIPLY, instruction, operands, columns, vector_count)
        elif opcode == COLUMN_DIVIDE:
            map_column(COLUMN_DIVIDE, instruction, operands, columns, vector_count)
        elif opcode == COLUMN_MAXIMUM:
            map_column(COLUMN_MAXIMUM, instruction, operands, columns, vector_count)
        elif opcode == COLUMN_MINIMUM:
            map_column(COLUMN_MINIMUM, instruction, operands, columns, vector_count)
        elif opcode == COLUMN_FMA:
            map_column(COLUMN_FMA, instruction, operands, columns, vector_count)
        elif opcode == COLUMN_EXP:
            map_column(COLUMN_EXP, instruction, operands, columns, vector_count)
        elif opcode == COLUMN_LOG:
            map_column(COLUMN_LOG, instruction, operands, columns, vector_count)
        elif opcode == COLUMN_SQRT:
            map_column(COLUMN_SQRT, instruction, operands, columns, vector_count)
        elif opcode == COLUMN_ABS:
            map_column(COLUMN_ABS, instruction, operands, columns, vector_count)
        elif opcode == COLUMN_SELECT_LT:
            map_column(COLUMN_SELECT_LT, instruction, operands, columns, vector_count)
        else:
            map_column(COLUMN_SELECT_LE, instruction, operands, columns, vector_count)


cdef void run_columnar(const ColumnarArgs* args, const Task* task) noexcept nogil:
    """A few rows take tiles of one vector, so that they do not cost as much as a full tile."""
    cdef float* columns = <float*>task.scratch
    cdef const int32_t* operands = <const int32_t*>args.operands
    cdef const ColumnTransfer* transfer
    cdef Py_ssize_t row = task.begin, tile_rows, row_count, i
    while row < task.end:
        tile_rows = COLUMN_ROWS if task.end - row > 2 * LANES else LANES
        row_count = min(tile_rows, task.end - row)
        for i in range(args.load_count):
            transfer = <const ColumnTransfer*>args.loads + i
            load_columns(transfer, operands + transfer.first_operand, columns, row, row_count, tile_rows)
        if tile_rows == COLUMN_ROWS:
            run_column_instructions(args, columns, COLUMN_VECTORS)
        else:
            run_column_instructions(args, columns, 1)
        for i in range(args.store_count):
            transfer = <const ColumnTransfer*>args.stores + i
            store_columns(transfer, operands + transfer.first_operand, columns, row, row_count)
        row += row_count


def bind_columnar(fields):
    cdef ColumnarArgs args = fields
    cdef Py_ssize_t scratch_bytes = args.column_count * COLUMN_ROWS * sizeof(float)
    return bind_kernel(<KernelFunction>run_columnar, &args, sizeof(args), scratch_bytes)
