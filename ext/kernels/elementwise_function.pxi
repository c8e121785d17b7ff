# A mathematical function of one or two float32 operands, element by element.

cdef enum:
    FUNCTION_ABS, FUNCTION_ARCCOS, FUNCTION_ARCCOSH, FUNCTION_ARCSIN, FUNCTION_ARCSINH, FUNCTION_ARCTAN
    FUNCTION_ARCTANH, FUNCTION_COS, FUNCTION_COSH, FUNCTION_DIVIDE, FUNCTION_ERF, FUNCTION_EXP, FUNCTION_EXPM1
    FUNCTION_HALF_POWER, FUNCTION_LOG, FUNCTION_LOG1P, FUNCTION_MAXIMUM, FUNCTION_MINIMUM, FUNCTION_MULTIPLY
    FUNCTION_POWER, FUNCTION_RECIPROCAL, FUNCTION_SIN, FUNCTION_SINH, FUNCTION_SOFTPLUS, FUNCTION_SQRT, FUNCTION_TAN

ELEMENTWISE_FUNCTIONS = {
    "abs": FUNCTION_ABS, "arccos": FUNCTION_ARCCOS, "arccosh": FUNCTION_ARCCOSH, "arcsin": FUNCTION_ARCSIN,
    "arcsinh": FUNCTION_ARCSINH, "arctan": FUNCTION_ARCTAN, "arctanh": FUNCTION_ARCTANH, "cos": FUNCTION_COS,
    "cosh": FUNCTION_COSH, "divide": FUNCTION_DIVIDE, "erf": FUNCTION_ERF, "exp": FUNCTION_EXP,
    "expm1": FUNCTION_EXPM1, "half_power": FUNCTION_HALF_POWER, "log": FUNCTION_LOG, "log1p": FUNCTION_LOG1P,
    "maximum": FUNCTION_MAXIMUM, "minimum": FUNCTION_MINIMUM, "multiply": FUNCTION_MULTIPLY, "power": FUNCTION_POWER,
    "reciprocal": FUNCTION_RECIPROCAL, "sin": FUNCTION_SIN, "sinh": FUNCTION_SINH, "softplus": FUNCTION_SOFTPLUS,
    "sqrt": FUNCTION_SQRT, "tan": FUNCTION_TAN,
}


cdef struct FunctionOperand:
    size_t source
    Py_ssize_t stride  # 1, or 0 for a scalar, which is stored in every lane of one vector


cdef struct ElementwiseFunctionArgs:
    int function
    FunctionOperand left
    FunctionOperand right  # unused by a function of one operand
    size_t target


ctypedef vf (*UnaryFunction)(vf x) noexcept nogil


cdef inline vf compute_abs(vf x) noexcept nogil:
    return vf_abs(x)


cdef inline vf compute_sqrt(vf x) noexcept nogil:
    return vf_sqrt(x)


cdef inline vf compute_reciprocal(vf x) noexcept nogil:
    return vf_splat(1) / x


cdef inline void map_unary(
    const ElementwiseFunctionArgs* args, const Task* task, UnaryFunction function
) noexcept nogil:
    cdef const float* source = <const float*>args.left.source
    cdef float* target = <float*>args.target
    cdef Py_ssize_t index = task.begin, end = task.end
    while index < end:
        store_f32_partial(target + index, function(vf_load(source + index)), end - index)
        index += LANES


cdef inline vf load_function_operand(FunctionOperand operand, Py_ssize_t index) noexcept nogil:
    return vf_load(<const float*>operand.source + index * operand.stride)


cdef inline void map_binary(const ElementwiseFunctionArgs* args, const Task* task, int kind) noexcept nogil:
    """`kind` is one of BINARY_KINDS."""
    cdef FunctionOperand left = args.left, right = args.right
    cdef float* target = <float*>args.target
    cdef Py_ssize_t index = task.begin, end = task.end
    cdef vf y
    while index < end:
        y = compute_binary(kind, load_function_operand(left, index), load_function_operand(right, index))
        store_f32_partial(target + index, y, end - index)
        index += LANES


cdef void map_power(const ElementwiseFunctionArgs* args, const Task* task) noexcept nogil:
    """In two passes over each chunk, since one dependency chain would be too long for iterations to overlap."""
    cdef vf[CHUNK_VECTORS] log_high, log_low
    cdef FunctionOperand left = args.left, right = args.right
    cdef float* target = <float*>args.target
    cdef Py_ssize_t index = task.begin, end = task.end, vector_count, v
    cdef vf y
    while index < end:
        vector_count = min(CHUNK_VECTORS, divide_up(end - index, LANES))
        for v in range(vector_count):
            log_high[v] = compute_base_log(load_function_operand(left, index + v * LANES), &log_low[v])
        for v in range(vector_count):
            y = compute_power(
                load_function_operand(left, index), load_function_operand(right, index), log_high[v], log_low[v]
            )
            store_f32_partial(target + index, y, end - index)
            index += LANES


cdef void run_elementwise_function(const ElementwiseFunctionArgs* args, const Task* task) noexcept nogil:
    """Each function is inlined in a separate loop."""
    if args.function == FUNCTION_ABS:
        map_unary(args, task, compute_abs)
    elif args.function == FUNCTION_ARCCOS:
        map_unary(args, task, compute_arccos)
    elif args.function == FUNCTION_ARCCOSH:
        map_unary(args, task, compute_arccosh)
    elif args.function == FUNCTION_ARCSIN:
        map_unary(args, task, compute_arcsin)
    elif args.function == FUNCTION_ARCSINH:
        map_unary(args, task, compute_arcsinh)
    elif args.function == FUNCTION_ARCTAN:
        map_unary(args, task, compute_arctan)
    elif args.function == FUNCTION_ARCTANH:
        map_unary(args, task, compute_arctanh)
    elif args.function == FUNCTION_COS:
        map_unary(args, task, compute_cos)
    elif args.function == FUNCTION_COSH:
        map_unary(args, task, compute_cosh)
    elif args.function == FUNCTION_ERF:
        map_unary(args, task, compute_erf)
    elif args.function == FUNCTION_EXP:
        map_unary(args, task, compute_exp)
    elif args.function == FUNCTION_EXPM1:
        map_unary(args, task, compute_expm1)
    elif args.function == FUNCTION_HALF_POWER:
        map_unary(args, task, compute_half_power)
    elif args.function == FUNCTION_LOG:
        map_unary(args, task, compute_log)
    elif args.function == FUNCTION_LOG1P:
        map_unary(args, task, compute_log1p)
    elif args.function == FUNCTION_RECIPROCAL:
        map_unary(args, task, compute_reciprocal)
    elif args.function == FUNCTION_SIN:
        map_unary(args, task, compute_sin)
    elif args.function == FUNCTION_SINH:
        map_unary(args, task, compute_sinh)
    elif args.function == FUNCTION_SOFTPLUS:
        map_unary(args, task, compute_softplus)
    elif args.function == FUNCTION_SQRT:
        map_unary(args, task, compute_sqrt)
    elif args.function == FUNCTION_TAN:
        map_unary(args, task, compute_tan)
    elif args.function == FUNCTION_DIVIDE:
        map_binary(args, task, BINARY_DIVIDE)
    elif args.function == FUNCTION_MAXIMUM:
        map_binary(args, task, BINARY_MAXIMUM)
    elif args.function == FUNCTION_MINIMUM:
        map_binary(args, task, BINARY_MINIMUM)
    elif args.function == FUNCTION_MULTIPLY:
        map_binary(args, task, BINARY_MULTIPLY)
    else:
        map_power(args, task)


def bind_elementwise_function(fields):
    cdef ElementwiseFunctionArgs args = fields
    return bind_kernel(<KernelFunction>run_elementwise_function, &args, sizeof(args), 0)
