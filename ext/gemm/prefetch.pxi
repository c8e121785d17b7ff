# A queue of cache lines that a kernel will access soon. They are prefetched a few at a time between MACs, because
# a burst of prefetches stalls the CPU.

cdef enum:
    MAX_PREFETCH_LINES = 1024  # requests beyond this are dropped


cdef struct PrefetchQueue:
    const uint8_t* lines[MAX_PREFETCH_LINES]
    Py_ssize_t count


cdef inline void enqueue_prefetches(
    PrefetchQueue* queue, size_t address, Py_ssize_t range_bytes, Py_ssize_t range_count, Py_ssize_t stride
) noexcept nogil:
    """Enqueues `range_count` ranges of `range_bytes` bytes, which begin `stride` bytes apart."""
    cdef Py_ssize_t line_count = divide_up(range_bytes, CACHE_LINE_BYTES), i, line
    cdef const uint8_t** entries = queue.lines + queue.count
    if queue.count + range_count * line_count <= MAX_PREFETCH_LINES:
        queue.count += range_count * line_count
        for i in range(range_count):
            for line in range(line_count):
                entries[i * line_count + line] = <const uint8_t*>address + i * stride + line * CACHE_LINE_BYTES


cdef inline void issue_prefetches(const PrefetchQueue* queue, Py_ssize_t first, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(first, min(first + count, queue.count)):
        prefetch(queue.lines[i])
