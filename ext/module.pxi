# Everything in a kernel module except its int8 backend. The included files share one namespace, so that the C
# compiler can inline across them. The compiler directives are in cython_directives.txt, and docs/kernels.md describes
# the design.
#
# A kernel may load up to 256 bytes past the end of a plan's buffer, and never stores there.
from cpython.buffer cimport PyBUF_SIMPLE, PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.float cimport FLT_MAX, FLT_MIN
from libc.math cimport INFINITY, M_LN2, M_PI, M_PI_2, NAN
from libc.stdint cimport int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.stdlib cimport abs
from libc.string cimport memcpy, memmove, memset

from simd.vector cimport *

VECTOR_LANES = LANES

include "task.pxi"
include "row_status.pxi"
include "binding.pxi"
include "program.pxi"

include "simd/load_store.pxi"
include "simd/reductions.pxi"
include "simd/activations.pxi"
include "simd/transcendental.pxi"
include "simd/trigonometric.pxi"
include "simd/output.pxi"

include "kernels/table.pxi"
