# A program is an array of steps. One or more threads run it in order, without the GIL.

from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec


cdef extern from "<sched.h>" nogil:
    int sched_yield()

cdef extern from * nogil:
    int SEQ_CST "__ATOMIC_SEQ_CST"
    Py_ssize_t fetch_add "__atomic_fetch_add"(Py_ssize_t* counter, Py_ssize_t amount, int order)
    uint32_t fetch_or "__atomic_fetch_or"(uint32_t* target, uint32_t mask, int order)
    Py_ssize_t load_counter "__atomic_load_n"(Py_ssize_t* counter, int order)
    uint32_t load_mask "__atomic_load_n"(uint32_t* mask, int order)


cdef struct Step:
    KernelFunction run
    const void* args
    Py_ssize_t items_per_row  # or per token
    bint per_token
    Py_ssize_t elapsed_ns
    uint32_t paths


cdef inline Py_ssize_t read_clock_ns() noexcept nogil:
    cdef timespec now
    clock_gettime(CLOCK_MONOTONIC, &now)
    return now.tv_sec * 1_000_000_000 + now.tv_nsec


cdef inline void run_step(Step* step, Task* task, bint is_timed) noexcept nogil:
    cdef Py_ssize_t start_ns = read_clock_ns() if is_timed else 0
    cdef uint32_t paths = 0
    task.paths = &paths
    step.run(step.args, task)
    if is_timed:
        fetch_add(&step.elapsed_ns, read_clock_ns() - start_ns, RELAXED)
    if paths & ~load_mask(&step.paths, RELAXED):
        fetch_or(&step.paths, paths, RELAXED)


cdef class Program:
    """Bound kernels that run in order. Call `begin_run`, then `run_tasks` from each available thread.

    A task is one partition of one step. Threads claim tasks from a shared counter, so a thread that starts late, or
    never, delays no other.

    Args:
        steps: A (kernel name, items per row or token, per_token, fields) tuple for each step.

    Raises:
        TypeError: A field is unknown or missing.
        ValueError: A kernel name is unknown.
    """

    cdef list kernels  # own the steps' arguments
    cdef Step* steps
    cdef Py_ssize_t step_count, row_count, partition_count, claimed_tasks, finished_tasks
    cdef const int32_t* token_offsets
    cdef readonly Py_ssize_t scratch_bytes
    cdef public bint is_timed

    def __cinit__(self, list steps):
        cdef BoundKernel kernel
        self.kernels = []
        self.steps = <Step*>PyMem_Calloc(len(steps), sizeof(Step))
        if not self.steps:
            raise MemoryError()
        for name, items_per_row, per_token, fields in steps:
            kernel = bind_by_name(name, fields)
            self.kernels.append(kernel)
            self.steps[self.step_count] = Step(kernel.run, kernel.args, items_per_row, per_token, 0, 0)
            self.step_count += 1
            self.scratch_bytes = max(self.scratch_bytes, kernel.scratch_bytes)

    def __dealloc__(self):
        PyMem_Free(self.steps)

    def begin_run(self, Py_ssize_t row_count, size_t token_offsets, Py_ssize_t partition_count):
        """`token_offsets` is the address of int32 [row_count + 1], or 0 if no value is ragged."""
        self.row_count = row_count
        self.token_offsets = <const int32_t*>token_offsets
        self.partition_count = partition_count
        self.claimed_tasks = self.finished_tasks = 0

    def run_tasks(self, size_t scratch):
        """Runs tasks until none is unclaimed. `scratch` is the address of this thread's `scratch_bytes`."""
        cdef Task task
        cdef Span items
        cdef Step* step
        cdef Py_ssize_t task_index
        task.row_count = self.row_count
        task.token_offsets = self.token_offsets
        task.partition_count = self.partition_count
        task.scratch = <uint8_t*>scratch
        with nogil:
            task_index = fetch_add(&self.claimed_tasks, 1, SEQ_CST)
            while task_index < self.step_count * task.partition_count:
                step = self.steps + task_index // task.partition_count
                task.partition_index = task_index % task.partition_count
                task.items_per_row = step.items_per_row
                task.per_token = step.per_token
                if step.per_token:
                    task.item_count = step.items_per_row * task.token_offsets[task.row_count]
                else:
                    task.item_count = step.items_per_row * task.row_count
                items = get_partition(task.item_count, task.partition_index, task.partition_count)
                task.begin = items.first
                task.end = items.first + items.length
                # Wait for all tasks of the earlier steps.
                while load_counter(&self.finished_tasks, SEQ_CST) < task_index - task.partition_index:
                    sched_yield()
                run_step(step, &task, self.is_timed)
                fetch_add(&self.finished_tasks, 1, SEQ_CST)
                task_index = fetch_add(&self.claimed_tasks, 1, SEQ_CST)

    def get_step_statistics(self):
        """For each step, the nanoseconds that its tasks took while `is_timed`, and the names of the paths they took."""
        statistics = []
        for i in range(self.step_count):
            paths = frozenset([name for name, bit in PATHS.items() if self.steps[i].paths & bit])
            statistics.append((self.steps[i].elapsed_ns, paths))
        return statistics
