# target = activation((source - zero_point) * scale + shift), element by element. It also converts between u8 and float.

cdef struct AffineArgs:
    size_t source
    bint is_u8
    float zero_point
    size_t scale  # float32 [period], repeated along the elements
    size_t shift
    Py_ssize_t period
    OutputParams output


cdef inline void apply_affine(const AffineArgs* args, const Task* task, bint is_u8) noexcept nogil:
    cdef vf[CHUNK_VECTORS] chunk
    cdef Py_ssize_t offset = task.begin, phase = task.begin % args.period, count, v
    cdef size_t source = args.source, scale = args.scale, shift = args.shift
    cdef vf zero_point = vf_splat(args.zero_point)
    while offset < task.end:
        count = min(CHUNK_FLOATS, task.end - offset, args.period - phase)
        for v in range(divide_up(count, LANES)):
            chunk[v] = vf_fma(
                load_u8_or_f32(source, offset + v * LANES, is_u8) - zero_point,
                vf_load(<const float*>scale + phase + v * LANES),
                vf_load(<const float*>shift + phase + v * LANES),
            )
        activate_and_store(&args.output, chunk, offset, count)
        offset += count
        phase = phase + count if phase + count < args.period else 0


cdef void run_affine(const AffineArgs* args, const Task* task) noexcept nogil:
    if args.is_u8:
        apply_affine(args, task, True)
    else:
        apply_affine(args, task, False)


def bind_affine(fields):
    cdef AffineArgs args = fields
    return bind_kernel(<KernelFunction>run_affine, &args, sizeof(args), 0)
