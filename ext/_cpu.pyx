"""CPU detection, in a separate module because it is compiled for the baseline instruction set."""

cdef extern from "cpu.h":
    const char* get_runnable_kernel_set(int index)


def list_runnable_kernel_sets():
    names = []
    while get_runnable_kernel_set(len(names)) != NULL:
        names.append(get_runnable_kernel_set(len(names)).decode())
    return names
