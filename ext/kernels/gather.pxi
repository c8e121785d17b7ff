# Copies by constant indices. A task's items are *periods*, such as rows or pixels, which all move the same bytes.
# ops/gather_copy.py builds the tables and chooses among the kernels.

cdef extern from * nogil:
    """
    typedef uint8_t byte_window __attribute__((vector_size(16)));
    INLINE byte_window load_window(const void *p) { byte_window x; memcpy(&x, p, sizeof x); return x; }
    INLINE void store_window(void *p, byte_window x) { memcpy(p, &x, sizeof x); }
    INLINE byte_window shuffle_window(byte_window x, byte_window indices) {
    #ifdef __clang__
      byte_window result;
      for (int i = 0; i < 16; i++) result[i] = x[indices[i] & 15];
      return result;
    #else
      return __builtin_shuffle(x, indices);
    #endif
    }
    """
    ctypedef int byte_window  # 16 bytes, the widest that every instruction set can shuffle freely
    byte_window load_window(const void* p)
    void store_window(void* p, byte_window x)
    byte_window shuffle_window(byte_window x, byte_window indices)

cpdef enum:
    WINDOW_BYTES = 16

cdef enum:
    GATHER_BLOCK_BYTES = 8192  # of the target; a block of periods stays in the L1 cache while the table is applied


cdef struct GatherRun:  # in bytes, within a period
    int32_t source_offset
    int32_t target_offset
    int32_t length


cdef struct GatherArgs:
    size_t source
    size_t target
    Py_ssize_t source_stride  # bytes per period
    Py_ssize_t target_stride
    size_t runs  # GatherRun [run_count]
    Py_ssize_t run_count
    int element_bytes  # the length of every run if that is 1, 4 or 8, else 0


cdef struct ShuffleWindow:  # one source's contribution to WINDOW_BYTES of the target
    uint8_t indices[WINDOW_BYTES]
    uint8_t mask[WINDOW_BYTES]  # 255 in the bytes that this window supplies
    int64_t source  # the address in the first period
    int64_t source_stride
    int64_t target_offset
    int64_t window_count  # of consecutive windows with this `target_offset`


cdef struct ShuffleArgs:
    size_t target
    Py_ssize_t target_stride
    size_t windows  # ShuffleWindow [window_count]
    Py_ssize_t window_count


cdef struct LookupArgs:  # target = values[the index of source in keys, or else key_count]
    size_t source
    bint is_int64
    size_t target
    size_t keys  # int64 [key_count], increasing; or NULL if they are consecutive
    int64_t first_key
    Py_ssize_t key_count
    size_t values
    Py_ssize_t value_bytes


cdef inline void gather_elements(const GatherArgs* args, const Task* task, int element_bytes) noexcept nogil:
    cdef const GatherRun* runs = <const GatherRun*>args.runs
    cdef Py_ssize_t run_count = args.run_count, period, i
    cdef const uint8_t* source
    cdef uint8_t* target
    for period in range(task.begin, task.end):
        source = <const uint8_t*>args.source + period * args.source_stride
        target = <uint8_t*>args.target + period * args.target_stride
        for i in range(run_count):
            memcpy(target + runs[i].target_offset, source + runs[i].source_offset, element_bytes)


cdef void gather_runs(const GatherArgs* args, const Task* task) noexcept nogil:
    cdef Py_ssize_t block_size = divide_up(GATHER_BLOCK_BYTES, args.target_stride), period = task.begin, count, i
    cdef const GatherRun* run
    while period < task.end:
        count = min(block_size, task.end - period)
        for i in range(args.run_count):
            run = <const GatherRun*>args.runs + i
            copy_runs(
                <const uint8_t*>args.source + period * args.source_stride + run.source_offset,
                <uint8_t*>args.target + period * args.target_stride + run.target_offset,
                count, args.source_stride, args.target_stride, run.length,
            )
        period += count


cdef void run_gather(const GatherArgs* args, const Task* task) noexcept nogil:
    if args.element_bytes == 1:
        gather_elements(args, task, 1)
    elif args.element_bytes == 4:
        gather_elements(args, task, 4)
    elif args.element_bytes == 8:
        gather_elements(args, task, 8)
    else:
        gather_runs(args, task)


cdef inline byte_window read_shuffled_window(const ShuffleWindow* window, Py_ssize_t period) noexcept nogil:
    cdef byte_window source = load_window(<const uint8_t*>window.source + period * window.source_stride)
    return shuffle_window(source, load_window(window.indices)) & load_window(window.mask)


cdef inline void merge_windows(
    const ShuffleWindow* windows, Py_ssize_t window_count, uint8_t* target, Py_ssize_t target_stride, Span periods
) noexcept nogil:
    cdef byte_window merged
    cdef Py_ssize_t period, i
    for period in range(periods.first, periods.first + periods.length):
        merged = read_shuffled_window(windows, period)
        for i in range(1, window_count):
            merged = merged | read_shuffled_window(windows + i, period)
        store_window(target + period * target_stride, merged)


cdef void run_shuffle(const ShuffleArgs* args, const Task* task) noexcept nogil:
    cdef Py_ssize_t block_size = divide_up(GATHER_BLOCK_BYTES, args.target_stride), index
    cdef const ShuffleWindow* windows
    cdef ShuffleWindow[2] pair  # a local copy, which no store aliases, stays in registers
    cdef uint8_t* target
    cdef Span periods = Span(task.begin, 0)
    while periods.first < task.end:
        periods.length = min(block_size, task.end - periods.first)
        index = 0
        while index < args.window_count:
            windows = <const ShuffleWindow*>args.windows + index
            target = <uint8_t*>args.target + windows.target_offset
            if windows.window_count == 2:
                pair[0] = windows[0]
                pair[1] = windows[1]
                merge_windows(pair, 2, target, args.target_stride, periods)
            else:
                merge_windows(windows, windows.window_count, target, args.target_stride, periods)
            index += windows.window_count
        periods.first += periods.length


cdef inline Py_ssize_t find_key(const LookupArgs* args, int64_t key) noexcept nogil:
    cdef const int64_t* keys = <const int64_t*>args.keys
    cdef Py_ssize_t low = 0, count = args.key_count, half
    if not keys:
        return min(<uint64_t>key - <uint64_t>args.first_key, <uint64_t>count)
    while count > 1:  # a binary search without unpredictable branches
        half = count // 2
        low += half if keys[low + half] <= key else 0
        count -= half
    return low if keys[low] == key else args.key_count


cdef inline void look_up_values(const LookupArgs* args, const Task* task, Py_ssize_t value_bytes) noexcept nogil:
    cdef LookupArgs local = args[0]
    cdef Py_ssize_t index
    cdef int64_t key
    for index in range(task.begin, task.end):
        key = (<const int64_t*>local.source)[index] if local.is_int64 else (<const int32_t*>local.source)[index]
        memcpy(
            <uint8_t*>local.target + index * value_bytes,
            <const uint8_t*>local.values + find_key(&local, key) * value_bytes,
            value_bytes,
        )


cdef void run_lookup(const LookupArgs* args, const Task* task) noexcept nogil:
    if args.value_bytes == 4:
        look_up_values(args, task, 4)
    elif args.value_bytes == 8:
        look_up_values(args, task, 8)
    else:
        look_up_values(args, task, args.value_bytes)


def bind_gather(fields):
    cdef GatherArgs args = fields
    return bind_kernel(<KernelFunction>run_gather, &args, sizeof(args), 0)


def bind_shuffle(fields):
    cdef ShuffleArgs args = fields
    return bind_kernel(<KernelFunction>run_shuffle, &args, sizeof(args), 0)


def bind_lookup(fields):
    cdef LookupArgs args = fields
    return bind_kernel(<KernelFunction>run_lookup, &args, sizeof(args), 0)
