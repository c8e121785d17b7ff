"""The kernels, for an instruction set whose byte products accumulate in 16 bits."""

include "module.pxi"
include "gemm/acc16.pxi"
