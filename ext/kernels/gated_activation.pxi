# The middle of a gated MLP: target = activation(gates) * values * scale + shift. An item of the source is
# [2, width]: the gates, then the values.

cdef struct GatedActivationArgs:
    size_t source
    size_t target
    Py_ssize_t width
    int function
    size_t scale
    size_t shift


cdef inline void apply_gated_activation(const GatedActivationArgs* args, const Task* task, int function) noexcept nogil:
    cdef Py_ssize_t width = args.width, item, v, i
    cdef const float* scale = <const float*>args.scale
    cdef const float* shift = <const float*>args.shift
    cdef const float* gates
    cdef float* target
    cdef vf y
    for item in range(task.begin, task.end):
        gates = <const float*>args.source + item * 2 * width
        target = <float*>args.target + item * width
        for v in range(divide_up(width, LANES)):
            i = v * LANES
            prefetch(gates + 2 * width + i)  # the next item
            prefetch(gates + 3 * width + i)
            y = compute_activation(function, vf_load(gates + i), 0, 0) * vf_load(gates + width + i)
            store_f32_partial(target + i, vf_fma(y, vf_load(scale + i), vf_load(shift + i)), width - i)


cdef void run_gated_activation(const GatedActivationArgs* args, const Task* task) noexcept nogil:
    if args.function == GELU:
        apply_gated_activation(args, task, GELU)
    elif args.function == GELU_TANH:
        apply_gated_activation(args, task, GELU_TANH)
    else:
        apply_gated_activation(args, task, SILU)


def bind_gated_activation(fields):
    cdef GatedActivationArgs args = fields
    return bind_kernel(<KernelFunction>run_gated_activation, &args, sizeof(args), 0)
