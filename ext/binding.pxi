# Binding converts a dict of fields from Python to a kernel's argument struct. Addresses arrive as size_t.

ctypedef void (*KernelFunction)(const void* args, const Task* task) noexcept nogil

KERNELS = {}  # name -> bind function; kernels/table.pxi fills it


cdef class BoundKernel:
    """A kernel with a private copy of its arguments."""

    cdef KernelFunction run
    cdef void* args
    cdef Py_ssize_t scratch_bytes  # for each thread

    def __dealloc__(self):
        PyMem_Free(self.args)


cdef BoundKernel bind_kernel(KernelFunction run, const void* args, size_t args_bytes, Py_ssize_t scratch_bytes):
    cdef BoundKernel kernel = BoundKernel()
    kernel.args = PyMem_Calloc(1, args_bytes)
    if not kernel.args:
        raise MemoryError()
    memcpy(kernel.args, args, args_bytes)
    kernel.run = run
    kernel.scratch_bytes = scratch_bytes
    return kernel


cdef class FieldReader:
    """A mapping that tracks the fields that were read, because Cython's struct conversion ignores unknown keys."""

    cdef str path
    cdef dict unread
    cdef list children

    def __cinit__(self, str path, dict fields):
        self.path = path
        self.unread = fields.copy()
        self.children = []

    def __getitem__(self, str name):
        if name not in self.unread:
            raise TypeError(f"Missing kernel argument {self.path}.{name}.")
        value = self.unread.pop(name)
        if isinstance(value, dict):
            value = FieldReader(f"{self.path}.{name}", value)
            self.children.append(value)
        return value

    cdef reject_unread_fields(self):
        for name in self.unread:
            raise TypeError(f"Unknown kernel argument {self.path}.{name}.")
        for child in self.children:
            (<FieldReader>child).reject_unread_fields()


cdef BoundKernel bind_by_name(str name, dict fields):
    if name not in KERNELS:
        raise ValueError(f"Unknown kernel {name!r}. The kernels are: {', '.join(sorted(KERNELS))}.")
    cdef FieldReader reader = FieldReader(name, fields)
    cdef BoundKernel kernel = KERNELS[name](reader)
    reader.reject_unread_fields()
    return kernel
