"""The kernels, for an instruction set whose byte products accumulate in 32 bits."""

include "module.pxi"
include "gemm/acc32.pxi"
