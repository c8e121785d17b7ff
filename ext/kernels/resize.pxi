# A separable resize of a float feature map: vertical first, then horizontal. The task's items are output image rows.

cdef struct ResizeTaps:  # along one axis, each output is a weighted sum of `tap_count` inputs
    size_t indices  # int32 [output_size, tap_count]
    size_t weights  # float32 [output_size, tap_count]
    Py_ssize_t tap_count
    Py_ssize_t output_size
    Py_ssize_t input_size


cdef struct ResizeArgs:
    size_t source
    size_t target
    Py_ssize_t channels
    ResizeTaps rows
    ResizeTaps columns


cdef inline void interpolate_slices(
    const ResizeTaps* taps, Py_ssize_t output_index, const float* source, float* target, Py_ssize_t slice_size
) noexcept nogil:
    """`source` is [input_size, slice_size]."""
    cdef const int32_t* indices = <const int32_t*>taps.indices + output_index * taps.tap_count
    cdef const float* weights = <const float*>taps.weights + output_index * taps.tap_count
    cdef Py_ssize_t offset = 0, tap
    cdef vf total
    while offset < slice_size:
        total = vf_load(source + indices[0] * slice_size + offset) * vf_splat(weights[0])
        for tap in range(1, taps.tap_count):
            total = vf_fma(vf_load(source + indices[tap] * slice_size + offset), vf_splat(weights[tap]), total)
        store_f32_partial(target + offset, total, slice_size - offset)
        offset += LANES


cdef void run_resize(const ResizeArgs* args, const Task* task) noexcept nogil:
    cdef Py_ssize_t input_row_size = args.columns.input_size * args.channels, row, x
    cdef float* interpolated_row = <float*>task.scratch
    cdef const float* image
    cdef float* pixel
    for row in range(task.begin, task.end):
        image = <const float*>args.source + row // args.rows.output_size * args.rows.input_size * input_row_size
        interpolate_slices(&args.rows, row % args.rows.output_size, image, interpolated_row, input_row_size)
        for x in range(args.columns.output_size):
            pixel = <float*>args.target + (row * args.columns.output_size + x) * args.channels
            interpolate_slices(&args.columns, x, interpolated_row, pixel, args.channels)


def bind_resize(fields):
    cdef ResizeArgs args = fields
    cdef Py_ssize_t scratch_bytes = args.columns.input_size * args.channels * sizeof(float)
    return bind_kernel(<KernelFunction>run_resize, &args, sizeof(args), scratch_bytes)
