# Normalization along the last axis. The source and the target are float32 [items, width].

cdef enum:
    LAYER_NORM_ROWS = 4  # rows that are processed together, since one row is a single dependency chain


cdef struct SoftmaxArgs:
    size_t source
    size_t target
    Py_ssize_t width
    bint is_log


cdef struct LayerNormArgs:
    size_t source
    size_t target
    Py_ssize_t width
    float epsilon
    size_t scale
    size_t shift
    bint is_rms  # the mean is not subtracted


cdef struct L2NormalizeArgs:
    size_t source
    size_t target
    Py_ssize_t width
    float epsilon


cdef struct LrnArgs:  # local response normalization
    size_t source
    size_t target
    Py_ssize_t width
    Py_ssize_t size
    float alpha
    float beta
    float bias


cdef inline void subtract_and_divide(
    const float* x, float* y, Py_ssize_t width, float subtrahend, float divisor
) noexcept nogil:
    cdef Py_ssize_t v
    cdef vf difference
    for v in range(divide_up(width, LANES)):
        difference = vf_load(x + v * LANES) - vf_splat(subtrahend)
        store_f32_partial(y + v * LANES, difference / vf_splat(divisor), width - v * LANES)


cdef void run_softmax(const SoftmaxArgs* args, const Task* task) noexcept nogil:
    cdef Py_ssize_t width = args.width, row, v
    cdef float* buffer = <float*>task.scratch
    cdef const float* x
    cdef float* y
    cdef float maximum, total
    cdef vf log_total
    for row in range(task.begin, task.end):
        x = <const float*>args.source + row * width
        y = <float*>args.target + row * width
        maximum = compute_statistics(x, width).maximum
        for v in range(divide_up(width, LANES)):
            vf_store(buffer + v * LANES, compute_nonpositive_exp(vf_load(x + v * LANES) - vf_splat(maximum)))
        total = compute_statistics(buffer, width).total
        if args.is_log:
            subtract_and_divide(x, buffer, width, maximum, 1)
            log_total = compute_fast_log(vf_splat(total))
            subtract_and_divide(buffer, y, width, (<float*>&log_total)[0], 1)
        else:
            subtract_and_divide(buffer, y, width, 0, total)


cdef void run_layer_norm(const LayerNormArgs* args, const Task* task) noexcept nogil:
    cdef Py_ssize_t width = args.width, row = task.begin, row_count, i, v
    cdef const float* scale = <const float*>args.scale
    cdef const float* shift = <const float*>args.shift
    cdef const float* x
    cdef float* y
    cdef float[LAYER_NORM_ROWS] means, inverse_stds
    cdef float std
    cdef vf mean, inverse_std, normalized
    while row < task.end:
        row_count = min(LAYER_NORM_ROWS, task.end - row)
        x = <const float*>args.source + row * width
        for i in range(row_count):
            means[i] = 0 if args.is_rms else compute_statistics(x + i * width, width).total / <float>width
        for i in range(row_count):
            std = sqrtf(sum_squared_deviations(x + i * width, width, means[i]) / <float>width + args.epsilon)
            inverse_stds[i] = <float>1 / std + (std - std)  # an infinite std gives NaN instead of a plausible 0
        for i in range(row_count):
            y = <float*>args.target + row * width
            mean = vf_splat(means[i])
            inverse_std = vf_splat(inverse_stds[i])
            for v in range(divide_up(width, LANES)):
                normalized = (vf_load(x + v * LANES) - mean) * inverse_std
                normalized = vf_fma(normalized, vf_load(scale + v * LANES), vf_load(shift + v * LANES))
                store_f32_partial(y + v * LANES, normalized, width - v * LANES)
            row += 1
            x += width


cdef void run_l2_normalize(const L2NormalizeArgs* args, const Task* task) noexcept nogil:
    cdef Py_ssize_t width = args.width, row
    cdef const float* x
    cdef float norm, divisor
    for row in range(task.begin, task.end):
        x = <const float*>args.source + row * width
        norm = sqrtf(sum_squared_deviations(x, width, 0))
        divisor = max(args.epsilon, norm) + (norm - norm)  # NaN if the norm is not finite
        subtract_and_divide(x, <float*>args.target + row * width, width, 0, divisor)


cdef void run_lrn(const LrnArgs* args, const Task* task) noexcept nogil:
    cdef Py_ssize_t width = args.width, row, v, i
    cdef float* squares = <float*>task.scratch + (args.size - 1) // 2  # with zeros on both sides
    cdef const float* x
    cdef vf total, base, factor
    memset(task.scratch, 0, (width + args.size) * sizeof(float))
    for row in range(task.begin, task.end):
        x = <const float*>args.source + row * width
        for v in range(divide_up(width, LANES)):
            store_f32_partial(squares + v * LANES, vf_load(x + v * LANES) * vf_load(x + v * LANES), width - v * LANES)
        for v in range(divide_up(width, LANES)):
            total = vf_splat(0)
            for i in range(args.size):
                total = total + vf_load(<const float*>task.scratch + v * LANES + i)
            base = vf_fma(total, vf_splat(args.alpha / <float>args.size), vf_splat(args.bias))
            factor = compute_fast_exp(compute_fast_log(base) * vf_splat(-args.beta))
            store_f32_partial(
                <float*>args.target + row * width + v * LANES, vf_load(x + v * LANES) * factor, width - v * LANES
            )


def bind_softmax(fields):
    cdef SoftmaxArgs args = fields
    return bind_kernel(<KernelFunction>run_softmax, &args, sizeof(args), round_up(args.width, LANES) * sizeof(float))


def bind_layer_norm(fields):
    cdef LayerNormArgs args = fields
    return bind_kernel(<KernelFunction>run_layer_norm, &args, sizeof(args), 0)


def bind_l2_normalize(fields):
    cdef L2NormalizeArgs args = fields
    return bind_kernel(<KernelFunction>run_l2_normalize, &args, sizeof(args), 0)


def bind_lrn(fields):
    cdef LrnArgs args = fields
    return bind_kernel(<KernelFunction>run_lrn, &args, sizeof(args), (args.width + args.size) * sizeof(float))
