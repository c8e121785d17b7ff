"""BigQuant's core: ISA dispatch, the thread pool, native memory, descriptors and quantized tensors."""

from bigquant_spark.native.descriptors import DataDescriptor, Desc, WeightDescriptor
from bigquant_spark.native.isa import available_kernel_sets, kernel_set
from bigquant_spark.native.memory import MemoryOwner, NativeMemory, StorageManager, TensorBuffer
from bigquant_spark.native.params import (
    MAX_DEPTH,
    WEIGHT_QMAX,
    ConvDataParams,
    ConvWeightParams,
    LinearDataParams,
    LinearWeightParams,
    Precision,
    QuantParams,
    StaticQuantParams,
)
from bigquant_spark.native.program import Program
from bigquant_spark.native.quantized_tensor import QuantizedTensor
from bigquant_spark.native.steps import Extent, Step
from bigquant_spark.native.thread_pool import Engine, split_evenly

__all__ = [
    "MAX_DEPTH",
    "WEIGHT_QMAX",
    "ConvDataParams",
    "ConvWeightParams",
    "DataDescriptor",
    "Desc",
    "Engine",
    "Extent",
    "LinearDataParams",
    "LinearWeightParams",
    "MemoryOwner",
    "NativeMemory",
    "Precision",
    "Program",
    "QuantParams",
    "QuantizedTensor",
    "StaticQuantParams",
    "Step",
    "StorageManager",
    "TensorBuffer",
    "WeightDescriptor",
    "available_kernel_sets",
    "kernel_set",
    "split_evenly",
]
