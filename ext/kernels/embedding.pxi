# Embedding lookup, the check of its ids, and position ids.

cdef struct EmbeddingArgs:  # the task's items are ids; an id outside the table gives NaN
    size_t ids
    bint ids_are_int64
    size_t table  # [entry_count, width]; the model's own array, which has no padding to read into
    Py_ssize_t element_bytes  # 1 for int8, 2 for int16, 4 for float32
    size_t scales  # float32 [entry_count], for a quantized table
    Py_ssize_t entry_count
    Py_ssize_t width
    size_t addend  # in the layout of the target, or NULL
    size_t target


cdef struct IdCheckArgs:  # flags the rows that have an id outside [0, entry_count); the task's items are rows
    size_t ids
    bint ids_are_int64
    bint is_ragged
    Py_ssize_t ids_per_item  # for each token if `is_ragged`, and otherwise for each row
    Py_ssize_t entry_count
    int check_index
    RowStatusParams status
    size_t unknown_ids  # int64 [rows, 2]: receives check_index and the row's first unknown id


cdef struct PositionIdsArgs:  # positions count from padding_id + 1, and skip the tokens whose id is padding_id
    size_t ids
    int padding_id
    size_t target


cdef inline int64_t load_id(size_t ids, Py_ssize_t index, bint is_int64) noexcept nogil:
    return (<const int64_t*>ids)[index] if is_int64 else (<const int32_t*>ids)[index]


cdef inline vf load_embedding_vector(
    const uint8_t* entry, Py_ssize_t offset, vf scale, const float* addend, Py_ssize_t element_bytes
) noexcept nogil:
    cdef const uint8_t* source = entry + offset * element_bytes
    cdef vf x
    if element_bytes == 1:
        x = vf_load_s8(<const int8_t*>source)
    elif element_bytes == 2:
        x = vf_load_s16(source)
    else:
        x = vf_load(source)
    x = x * scale
    return x + vf_load(addend + offset) if addend else x


cdef inline void look_up_embeddings(EmbeddingArgs args, const Task* task, Py_ssize_t element_bytes) noexcept nogil:
    cdef Py_ssize_t width = args.width, item, offset
    cdef int64_t index
    cdef const uint8_t* entry
    cdef const float* addend
    cdef float* target
    cdef vf scale, y
    for item in range(task.begin, task.end):
        index = load_id(args.ids, item, args.ids_are_int64)
        if 0 <= index < args.entry_count:
            scale = vf_splat((<const float*>args.scales)[index] if element_bytes < 4 else <float>1)
        else:
            index = 0
            scale = vf_splat(NAN)
        entry = <const uint8_t*>args.table + index * width * element_bytes
        if (args.entry_count - index - 1) * width < LANES:  # a vector load could pass the end of the table
            entry = <const uint8_t*>memcpy(task.scratch, entry, width * element_bytes)
        addend = <const float*>args.addend + item * width if args.addend else NULL
        target = <float*>args.target + item * width
        offset = 0
        while offset + LANES <= width:
            vf_store(target + offset, load_embedding_vector(entry, offset, scale, addend, element_bytes))
            offset += LANES
        if offset < width:
            y = load_embedding_vector(entry, offset, scale, addend, element_bytes)
            store_f32_partial(target + offset, y, width - offset)


cdef void run_embedding(const EmbeddingArgs* args, const Task* task) noexcept nogil:
    if args.element_bytes == 1:
        look_up_embeddings(args[0], task, 1)
    elif args.element_bytes == 2:
        look_up_embeddings(args[0], task, 2)
    else:
        look_up_embeddings(args[0], task, 4)


cdef void run_id_check(const IdCheckArgs* args, const Task* task) noexcept nogil:
    """A row that an earlier check flagged keeps that check's record."""
    cdef const uint8_t* row_flags = <const uint8_t*>args.status.row_flags
    cdef int64_t* unknown_ids = <int64_t*>args.unknown_ids
    cdef Py_ssize_t row, index
    cdef int64_t value
    cdef Span items
    for row in range(task.begin, task.end):
        items = get_token_span(task, row, 0 if args.is_ragged else 1)
        for index in range(items.first * args.ids_per_item, (items.first + items.length) * args.ids_per_item):
            value = load_id(args.ids, index, args.ids_are_int64)
            if not 0 <= value < args.entry_count and not row_flags[row] & args.status.flag:
                flag_row(&args.status, row)
                unknown_ids[2 * row] = args.check_index
                unknown_ids[2 * row + 1] = value


cdef void run_position_ids(const PositionIdsArgs* args, const Task* task) noexcept nogil:
    cdef const int32_t* ids = <const int32_t*>args.ids
    cdef int32_t* target = <int32_t*>args.target
    cdef Py_ssize_t row, token
    cdef int32_t position
    for row in range(task.begin, task.end):
        position = args.padding_id
        for token in range(task.token_offsets[row], task.token_offsets[row + 1]):
            if ids[token] == args.padding_id:
                target[token] = args.padding_id
            else:
                position += 1
                target[token] = position


def bind_embedding(fields):
    cdef EmbeddingArgs args = fields
    return bind_kernel(<KernelFunction>run_embedding, &args, sizeof(args), args.width * sizeof(float))


def bind_id_check(fields):
    cdef IdCheckArgs args = fields
    return bind_kernel(<KernelFunction>run_id_check, &args, sizeof(args), 0)


def bind_position_ids(fields):
    cdef PositionIdsArgs args = fields
    return bind_kernel(<KernelFunction>run_position_ids, &args, sizeof(args), 0)
