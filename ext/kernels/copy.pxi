# A strided copy, which implements transpose, slice, concatenation, padding and broadcasting.

cpdef enum:
    MAX_COPY_AXES = 6

cdef enum:
    MAX_INLINE_COPY_BYTES = 256  # for longer runs, a call to memcpy is faster


cdef struct CopyArgs:  # strides are in bytes
    size_t source
    size_t target
    Py_ssize_t source_item_stride
    Py_ssize_t target_item_stride
    Py_ssize_t run_bytes  # contiguous in both the source and the target
    int axis_count
    bint is_transpose  # of words: axis 0 is contiguous in the target and axis 1 in the source, and both fill a vector
    Py_ssize_t[MAX_COPY_AXES] sizes  # innermost axis first
    Py_ssize_t[MAX_COPY_AXES] source_strides
    Py_ssize_t[MAX_COPY_AXES] target_strides


cdef inline void copy_runs_in_chunks(
    const uint8_t* source, uint8_t* target, Py_ssize_t run_count, Py_ssize_t source_stride, Py_ssize_t target_stride,
    Py_ssize_t run_bytes, Py_ssize_t chunk_bytes,
) noexcept nogil:
    """A constant `chunk_bytes` makes each memcpy one load and store. A run's last chunk may overlap the previous."""
    cdef Py_ssize_t _run, offset
    for _run in range(run_count):
        offset = 0
        while offset + chunk_bytes < run_bytes:
            memcpy(target + offset, source + offset, chunk_bytes)
            offset += chunk_bytes
        memcpy(target + run_bytes - chunk_bytes, source + run_bytes - chunk_bytes, chunk_bytes)
        source += source_stride
        target += target_stride


cdef void copy_runs(
    const uint8_t* source, uint8_t* target, Py_ssize_t run_count, Py_ssize_t source_stride, Py_ssize_t target_stride,
    Py_ssize_t run_bytes,
) noexcept nogil:
    if run_bytes > MAX_INLINE_COPY_BYTES:
        copy_runs_in_chunks(source, target, run_count, source_stride, target_stride, run_bytes, run_bytes)
    elif run_bytes >= 16:
        copy_runs_in_chunks(source, target, run_count, source_stride, target_stride, run_bytes, 16)
    elif run_bytes >= 8:
        copy_runs_in_chunks(source, target, run_count, source_stride, target_stride, run_bytes, 8)
    elif run_bytes == 4:
        copy_runs_in_chunks(source, target, run_count, source_stride, target_stride, 4, 4)
    elif run_bytes > 4:
        copy_runs_in_chunks(source, target, run_count, source_stride, target_stride, run_bytes, 4)
    elif run_bytes == 1:
        copy_runs_in_chunks(source, target, run_count, source_stride, target_stride, 1, 1)
    else:
        copy_runs_in_chunks(source, target, run_count, source_stride, target_stride, run_bytes, 1)


cdef void transpose_matrix(const CopyArgs* args, const uint8_t* source, uint8_t* target) noexcept nogil:
    """Copies axes 0 and 1 in square tiles. The last tile of an axis may overlap the previous one."""
    cdef Py_ssize_t source_stride = args.source_strides[0], target_stride = args.target_strides[1]
    cdef Py_ssize_t column_count = args.sizes[0], row_count = args.sizes[1], row_tile, column_tile, row, column, i
    cdef vf[LANES] vectors
    for row_tile in range(divide_up(row_count, LANES)):
        row = min(row_tile * LANES, row_count - LANES)
        for column_tile in range(divide_up(column_count, LANES)):
            column = min(column_tile * LANES, column_count - LANES)
            for i in range(LANES):
                vectors[i] = vf_load(source + (column + i) * source_stride + row * WORD_BYTES)
            transpose_vectors(vectors)
            for i in range(LANES):
                vf_store(target + (row + i) * target_stride + column * WORD_BYTES, vectors[i])


cdef void copy_axis(const CopyArgs* args, int axis, const uint8_t* source, uint8_t* target) noexcept nogil:
    cdef Py_ssize_t i
    if axis == 1 and args.is_transpose:
        transpose_matrix(args, source, target)
    elif axis > 0:
        for i in range(args.sizes[axis]):
            copy_axis(args, axis - 1, source + i * args.source_strides[axis], target + i * args.target_strides[axis])
    else:
        copy_runs(source, target, args.sizes[0], args.source_strides[0], args.target_strides[0], args.run_bytes)


cdef void run_copy(const CopyArgs* args, const Task* task) noexcept nogil:
    cdef const uint8_t* source = <const uint8_t*>args.source + task.begin * args.source_item_stride
    cdef uint8_t* target = <uint8_t*>args.target + task.begin * args.target_item_stride
    cdef Py_ssize_t item_count = task.end - task.begin, i
    if args.axis_count:
        for i in range(item_count):
            copy_axis(
                args, args.axis_count - 1, source + i * args.source_item_stride, target + i * args.target_item_stride
            )
    else:
        copy_runs(source, target, item_count, args.source_item_stride, args.target_item_stride, args.run_bytes)


def bind_copy(fields):
    cdef CopyArgs args = fields
    return bind_kernel(<KernelFunction>run_copy, &args, sizeof(args), 0)
