# target = activation(left op right), with broadcasting. An item of the target is [outer_size, inner_size], and the
# task's items are its outer indices.

cdef enum:
    BINARY_ADD, BINARY_SUBTRACT, BINARY_MULTIPLY, BINARY_DIVIDE, BINARY_MAXIMUM, BINARY_MINIMUM

BINARY_KINDS = {
    "add": BINARY_ADD, "sub": BINARY_SUBTRACT, "mul": BINARY_MULTIPLY, "div": BINARY_DIVIDE, "max": BINARY_MAXIMUM,
    "min": BINARY_MINIMUM,
}


cdef struct BinaryOperand:
    size_t source
    bint is_u8
    float scale
    float zero_point
    Py_ssize_t item_stride  # in elements
    Py_ssize_t outer_stride
    bint is_vector  # otherwise one element is broadcast along the inner axis


cdef struct BinaryArgs:
    int kind
    BinaryOperand left
    BinaryOperand right
    Py_ssize_t outer_size
    Py_ssize_t inner_size
    OutputParams output


cdef inline vf compute_binary(int kind, vf a, vf b) noexcept nogil:
    if kind == BINARY_ADD:
        return a + b
    if kind == BINARY_MULTIPLY:
        return a * b
    if kind == BINARY_SUBTRACT:
        return a - b
    if kind == BINARY_DIVIDE:
        return a / b
    # vf_max and vf_min propagate a NaN in b, and the selection propagates one in a.
    return select_le(a, a, vf_max(a, b) if kind == BINARY_MAXIMUM else vf_min(a, b), a)


cdef inline vf load_binary_operand(const BinaryOperand* operand, Py_ssize_t base, Py_ssize_t index) noexcept nogil:
    cdef vf x
    if operand.is_vector:
        x = load_u8_or_f32(operand.source, base + index, operand.is_u8)
    else:
        x = vf_splat((<const uint8_t*>operand.source)[base] if operand.is_u8 else (<const float*>operand.source)[base])
    return (x - vf_splat(operand.zero_point)) * vf_splat(operand.scale) if operand.is_u8 else x


cdef inline void apply_binary(
    const BinaryArgs* args, const Task* task, int kind, const BinaryOperand* left, const BinaryOperand* right
) noexcept nogil:
    """Short inner axes share a chunk. Results that need no activation, clamp or requantization bypass the chunk."""
    cdef vf[CHUNK_VECTORS] chunk
    cdef Py_ssize_t outer_size = args.outer_size, inner_size = args.inner_size
    cdef Py_ssize_t item = task.begin // outer_size, outer = task.begin % outer_size
    cdef Py_ssize_t chunk_offset = task.begin * inner_size, result_count = 0, _index, inner, end, left_base, right_base
    cdef const ActivationParams* activation = &args.output.activation
    cdef bint writes_directly = (
        not (args.output.is_u8 or activation.function) and -activation.clamp_min == activation.clamp_max == INFINITY
    )
    cdef float* results = <float*>args.output.target + chunk_offset if writes_directly else <float*>chunk
    cdef vf y
    for _index in range(task.begin, task.end):
        left_base = item * left.item_stride + outer * left.outer_stride
        right_base = item * right.item_stride + outer * right.outer_stride
        inner = 0
        while inner < inner_size:
            end = inner_size if writes_directly else min(inner_size, inner + CHUNK_FLOATS - result_count)
            while inner + LANES <= end:
                y = compute_binary(
                    kind, load_binary_operand(left, left_base, inner), load_binary_operand(right, right_base, inner)
                )
                vf_store(results + result_count, y)
                inner += LANES
                result_count += LANES
            if inner < end:
                y = compute_binary(
                    kind, load_binary_operand(left, left_base, inner), load_binary_operand(right, right_base, inner)
                )
                store_f32_partial(results + result_count, y, end - inner)
                result_count += end - inner
                inner = end
            if result_count == CHUNK_FLOATS and not writes_directly:
                activate_and_store(&args.output, chunk, chunk_offset, result_count)
                chunk_offset += result_count
                result_count = 0
        outer += 1
        if outer == outer_size:
            item += 1
            outer = 0
    if not writes_directly:
        activate_and_store(&args.output, chunk, chunk_offset, result_count)


cdef inline void apply_binary_to_vectors(
    const BinaryArgs* args, const Task* task, int kind, bint is_left_u8
) noexcept nogil:
    """Restates the operands' flags as constants, so that the compiler removes their branches."""
    cdef BinaryOperand left = args.left, right = args.right
    left.is_vector = right.is_vector = True
    left.is_u8 = is_left_u8
    right.is_u8 = False
    apply_binary(args, task, kind, &left, &right)


cdef void run_binary(const BinaryArgs* args, const Task* task) noexcept nogil:
    """Residual additions and multiplicative gates have specialized loops."""
    cdef BinaryOperand left = args.left, right = args.right
    if not (left.is_vector and right.is_vector) or right.is_u8 or args.kind not in (BINARY_ADD, BINARY_MULTIPLY):
        apply_binary(args, task, args.kind, &left, &right)
    elif args.kind == BINARY_ADD:
        apply_binary_to_vectors(args, task, BINARY_ADD, left.is_u8)
    elif left.is_u8:
        apply_binary_to_vectors(args, task, BINARY_MULTIPLY, True)
    else:
        apply_binary_to_vectors(args, task, BINARY_MULTIPLY, False)


def bind_binary(fields):
    cdef BinaryArgs args = fields
    return bind_kernel(<KernelFunction>run_binary, &args, sizeof(args), 0)
