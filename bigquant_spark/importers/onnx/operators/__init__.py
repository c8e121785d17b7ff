"""The converters, with one module for each family of ONNX operators. Importing a module registers them."""

from bigquant_spark.importers.onnx.operators import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    convolution,
    fused_attention,
    indexing,
    matmul,
    ml,
    normalization,
    pooling,
    quantized,
    recurrent,
    reductions,
    resize,
    rotary,
    sequences,
    shapes,
)
