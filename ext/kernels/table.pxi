# The kernels that a program can run. Each has an argument struct, a `run_` function and a `bind_` function.
# To add one, write its file and add its entry here, after the entries whose structs it uses.

include "../gemm/gemm.pxi"
KERNELS["gemm"] = bind_gemm

include "../gemm/winograd.pxi"
KERNELS["winograd"] = bind_winograd

include "quantize_input.pxi"
KERNELS["quantize_input"] = bind_quantize_input

include "saturation_check.pxi"
KERNELS["saturation_check"] = bind_saturation_check

include "finite_check.pxi"
KERNELS["finite_check"] = bind_finite_check

include "affine.pxi"
KERNELS["affine"] = bind_affine

include "binary.pxi"
KERNELS["binary"] = bind_binary

include "elementwise_function.pxi"
KERNELS["elementwise_function"] = bind_elementwise_function

include "reduce.pxi"
KERNELS["reduce"] = bind_reduce

include "cumulative_sum.pxi"
KERNELS["cumulative_sum"] = bind_cumulative_sum

include "matmul.pxi"
KERNELS["matmul"] = bind_matmul

include "copy.pxi"
KERNELS["copy"] = bind_copy

include "gather.pxi"
KERNELS["gather"] = bind_gather
KERNELS["shuffle"] = bind_shuffle
KERNELS["lookup"] = bind_lookup

include "columnar.pxi"
KERNELS["columnar"] = bind_columnar

include "resize.pxi"
KERNELS["resize"] = bind_resize

include "pooling.pxi"
KERNELS["pool"] = bind_pool
KERNELS["global_pool"] = bind_global_pool

include "depthwise.pxi"
KERNELS["depthwise"] = bind_depthwise

include "fused_block.pxi"
KERNELS["fused_block"] = bind_fused_block

include "recurrent.pxi"
KERNELS["recurrent"] = bind_recurrent

include "normalization.pxi"
KERNELS["softmax"] = bind_softmax
KERNELS["layer_norm"] = bind_layer_norm
KERNELS["l2_normalize"] = bind_l2_normalize
KERNELS["lrn"] = bind_lrn

include "embedding.pxi"
KERNELS["embedding"] = bind_embedding
KERNELS["id_check"] = bind_id_check
KERNELS["position_ids"] = bind_position_ids

include "attention.pxi"
KERNELS["attention"] = bind_attention

include "gated_activation.pxi"
KERNELS["gated_activation"] = bind_gated_activation

# Python calls these directly, outside any program.
include "bounds.pxi"
include "image_resize.pxi"
include "strings.pxi"
include "threshold.pxi"
