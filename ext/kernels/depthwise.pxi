# Depthwise convolution, in float: it has too few MACs per byte to gain from int8. The most common kind runs in columns,
# and all others in strips.

cdef struct DepthwiseArgs:  # the task's items are output image rows
    InputParams input
    WindowParams window
    Py_ssize_t[2] dilation
    size_t weights  # float32 [vectors of channels, kernel height, kernel width, LANES]
    EpilogueParams epilogue


cdef inline Py_ssize_t get_depthwise_channels(const DepthwiseArgs* args) noexcept nogil:
    """Of the output, which is contiguous."""
    return args.epilogue.row_stride


cdef inline bint has_channel_multiplier(const DepthwiseArgs* args) noexcept nogil:
    return get_depthwise_channels(args) != args.input.channels


cdef inline vi accumulate_product(vi acc, vf value, vf weight) noexcept nogil:
    """An FMA on the bits of `acc`. With `vf_fma`, GCC copies accumulators between registers on x86."""
    if WORDS_PER_LOAD == 1:
        return mac_f32(acc, to_bits(value), 0, to_bits(weight))
    return to_bits(vf_fma(value, weight, from_bits(acc)))


include "depthwise_strips.pxi"
include "depthwise_columns.pxi"


cdef void run_depthwise(const DepthwiseArgs* args, const Task* task) noexcept nogil:
    if can_use_columns(args):
        run_depthwise_columns(args, task)
    else:
        run_depthwise_strips(args, task)


cdef Py_ssize_t get_depthwise_scratch_bytes(const DepthwiseArgs* args) noexcept:
    return get_ring_height(args) * (get_ring_row_floats(args) * sizeof(float) + sizeof(float*))


def bind_depthwise(fields):
    cdef DepthwiseArgs args = fields
    return bind_kernel(<KernelFunction>run_depthwise, &args, sizeof(args), get_depthwise_scratch_bytes(&args))
