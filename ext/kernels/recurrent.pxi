# RNN, LSTM and GRU. At each time step, one GEMM multiplies the states of all rows, and the gates are computed while
# its output is in the cache. Gates are in ONNX's order.

cdef enum:
    CELL_RNN, CELL_LSTM, CELL_GRU

RECURRENT_CELLS = {"rnn": CELL_RNN, "lstm": CELL_LSTM, "gru": CELL_GRU}

cdef enum:
    INPUT_GATE, OUTPUT_GATE, FORGET_GATE, CELL_GATE


cdef struct RecurrentArgs:
    int cell
    bint is_reversed
    bint linear_before_reset
    bint uses_relu  # instead of tanh, in an RNN cell
    Py_ssize_t sequence_length
    Py_ssize_t hidden_size
    size_t projected_input  # [rows, sequence_length, gates * hidden_size]
    size_t initial_hidden_state  # NULL for zeros
    size_t initial_cell_state
    size_t lengths  # int32[rows], or NULL. At a later time step, a row keeps its state and outputs zeros.
    size_t output_sequence  # [rows, sequence_length, hidden_size]
    size_t hidden_state  # [rows, hidden_size]; holds the final state afterwards
    size_t cell_state
    QuantizeInputArgs quantize_input  # its source is the buffer for the GEMM's float input
    GemmArgs gemm  # its target is [rows, gates * hidden_size]


cdef inline void project_state(
    const RecurrentArgs* args, const Task* task, Py_ssize_t first_gate, Py_ssize_t end_gate
) noexcept nogil:
    run_quantize_input(&args.quantize_input, task)
    multiply_rows(&args.gemm, task, task.begin, task.end, first_gate * args.hidden_size, end_gate * args.hidden_size)


cdef inline vf load_gate(const float* projected_input, const float* projected_state, Py_ssize_t offset) noexcept nogil:
    """The gate before its activation."""
    return vf_load(projected_input + offset) + vf_load(projected_state + offset)


cdef void advance_lstm(const RecurrentArgs* args, Py_ssize_t row, Py_ssize_t time) noexcept nogil:
    """Each activation has a separate loop, short enough for the CPU to overlap its iterations."""
    cdef vf[3][CHUNK_VECTORS] gates
    cdef vf[CHUNK_VECTORS] y
    cdef Py_ssize_t size = args.hidden_size, offset = 0, count, vector_count, gate, v
    cdef const float* x = <const float*>args.projected_input + (row * args.sequence_length + time) * 4 * size
    cdef const float* next_row_x = x + args.sequence_length * 4 * size
    cdef const float* projected_state = <const float*>args.gemm.epilogue.output.target + row * 4 * size
    cdef float* c = <float*>args.cell_state + row * size
    cdef float* h = <float*>args.quantize_input.source + row * size
    cdef float* output = <float*>args.output_sequence + (row * args.sequence_length + time) * size
    while offset < size:
        count = min(CHUNK_FLOATS, size - offset)
        vector_count = divide_up(count, LANES)
        for gate in range(3):
            for v in range(vector_count):
                prefetch(next_row_x + gate * size + offset + v * LANES)
                gates[gate][v] = compute_sigmoid(load_gate(x, projected_state, gate * size + offset + v * LANES))
        for v in range(vector_count):
            prefetch(next_row_x + CELL_GATE * size + offset + v * LANES)
            prefetch(output + offset + v * LANES)
            y[v] = compute_tanh(load_gate(x, projected_state, CELL_GATE * size + offset + v * LANES))
        for v in range(vector_count):
            y[v] = vf_fma(gates[<int>FORGET_GATE][v], vf_load(c + offset + v * LANES), gates[<int>INPUT_GATE][v] * y[v])
            store_f32_partial(c + offset + v * LANES, y[v], count - v * LANES)
        for v in range(vector_count):
            y[v] = compute_tanh(y[v])
        for v in range(vector_count):
            y[v] = gates[<int>OUTPUT_GATE][v] * y[v]
            store_f32_partial(h + offset + v * LANES, y[v], count - v * LANES)
            store_f32_partial(output + offset + v * LANES, y[v], count - v * LANES)
        offset += count


cdef inline void advance_rnn_or_gru(
    const RecurrentArgs* args, int cell, Py_ssize_t row, Py_ssize_t time, bint is_reset_pass
) noexcept nogil:
    """A GRU's gates are update, reset and candidate. The reset pass writes reset * h as the second GEMM's input."""
    cdef Py_ssize_t size = args.hidden_size, gate_floats = args.gemm.group_channels, i = 0
    cdef const float* x = <const float*>args.projected_input + (row * args.sequence_length + time) * gate_floats
    cdef const float* projected_state = <const float*>args.gemm.epilogue.output.target + row * gate_floats
    cdef float* h = <float*>args.hidden_state + row * size
    cdef float* saved_update = <float*>args.cell_state + row * size  # the second GEMM may overwrite that gate
    cdef vf y, update, recurrent_term
    while i < size:
        if cell == CELL_RNN:
            y = load_gate(x, projected_state, i)
            y = vf_max(vf_splat(0), y) if args.uses_relu else compute_tanh(y)
        elif is_reset_pass:
            store_f32_partial(saved_update + i, compute_sigmoid(load_gate(x, projected_state, i)), size - i)
            y = compute_sigmoid(load_gate(x, projected_state, size + i)) * vf_load(h + i)
        else:
            recurrent_term = vf_load(projected_state + 2 * size + i)
            if args.linear_before_reset:
                update = compute_sigmoid(load_gate(x, projected_state, i))
                recurrent_term = recurrent_term * compute_sigmoid(load_gate(x, projected_state, size + i))
            else:
                update = vf_load(saved_update + i)
            y = compute_tanh(vf_load(x + 2 * size + i) + recurrent_term)
            y = vf_fma(update, vf_load(h + i) - y, y)
        store_f32_partial(<float*>args.quantize_input.source + row * size + i, y, size - i)
        if not is_reset_pass:
            store_f32_partial(h + i, y, size - i)
            store_f32_partial(
                <float*>args.output_sequence + (row * args.sequence_length + time) * size + i, y, size - i
            )
        i += LANES


cdef inline void copy_state(const RecurrentArgs* args, const Task* task, size_t target, size_t source) noexcept nogil:
    """A NULL `source` stands for zeros."""
    cdef Py_ssize_t row_bytes = args.hidden_size * sizeof(float)
    cdef Py_ssize_t offset = task.begin * row_bytes, byte_count = (task.end - task.begin) * row_bytes
    if source:
        memcpy(<void*>(target + offset), <const void*>(source + offset), byte_count)
    else:
        memset(<void*>(target + offset), 0, byte_count)


cdef inline bint is_padding(const RecurrentArgs* args, Py_ssize_t row, Py_ssize_t time) noexcept nogil:
    return args.lengths != 0 and time >= (<const int32_t*>args.lengths)[row]


cdef Py_ssize_t clear_padded_outputs(const RecurrentArgs* args, const Task* task, Py_ssize_t time) noexcept nogil:
    """Returns the number of rows whose sequence ends before `time`."""
    cdef Py_ssize_t size = args.hidden_size, padded_count = 0, row
    if not args.lengths:
        return 0
    for row in range(task.begin, task.end):
        if is_padding(args, row, time):
            memset(<float*>args.output_sequence + (row * args.sequence_length + time) * size, 0, size * sizeof(float))
            padded_count += 1
    return padded_count


cdef void run_recurrent(const RecurrentArgs* args, const Task* task) noexcept nogil:
    cdef bint has_reset_pass = args.cell == CELL_GRU and not args.linear_before_reset
    cdef const EpilogueParams* epilogue = &args.gemm.epilogue
    cdef Py_ssize_t row_bytes = args.gemm.group_channels * sizeof(float), step, time, row
    copy_state(args, task, args.hidden_state, args.initial_hidden_state)
    copy_state(args, task, args.quantize_input.source, args.initial_hidden_state)
    copy_state(args, task, args.cell_state, args.initial_cell_state)
    for step in range(args.sequence_length):
        time = args.sequence_length - 1 - step if args.is_reversed else step
        if clear_padded_outputs(args, task, time) == task.end - task.begin:
            continue
        if step or args.initial_hidden_state:
            project_state(args, task, 0, 2 if has_reset_pass else args.gemm.group_channels // args.hidden_size)
        else:  # the projection of a zero state is the bias
            for row in range(task.begin, task.end):
                memcpy(<void*>(epilogue.output.target + row * row_bytes), <const void*>epilogue.bias, row_bytes)
        if has_reset_pass:
            for row in range(task.begin, task.end):
                if not is_padding(args, row, time):
                    advance_rnn_or_gru(args, CELL_GRU, row, time, True)
            project_state(args, task, 2, 3)
        for row in range(task.begin, task.end):
            if is_padding(args, row, time):
                continue
            if args.cell == CELL_LSTM:
                advance_lstm(args, row, time)
            else:
                advance_rnn_or_gru(args, args.cell, row, time, False)
    copy_state(args, task, args.hidden_state, args.quantize_input.source)


def bind_recurrent(fields):
    cdef RecurrentArgs args = fields
    return bind_kernel(<KernelFunction>run_recurrent, &args, sizeof(args), get_gemm_scratch_bytes(&args.gemm))
