"""BigDL-style layers, with `forward` and `backward` in NumPy, and `quantize`. See docs/bigdl.md."""

import os

from bigquant_spark.nn.layers.containers import (
    Concat,
    ConcatTable,
    Graph,
    Input,
    MapTable,
    ParallelTable,
    Sequential,
    TimeDistributed,
)
from bigquant_spark.nn.layers.convolution import SpatialConvolution, SpatialDilatedConvolution
from bigquant_spark.nn.layers.elementwise import (
    ELU,
    Abs,
    AddConstant,
    CAdd,
    CMul,
    Dropout,
    Exp,
    HardSigmoid,
    HardTanh,
    Identity,
    LeakyReLU,
    Log,
    LogSigmoid,
    MulConstant,
    Power,
    PReLU,
    ReLU,
    ReLU6,
    Sigmoid,
    SoftPlus,
    SoftSign,
    Sqrt,
    Square,
    Tanh,
)
from bigquant_spark.nn.layers.linear import Linear, LookupTable
from bigquant_spark.nn.layers.normalization import (
    BatchNormalization,
    LogSoftMax,
    SoftMax,
    SpatialBatchNormalization,
    SpatialCrossMapLRN,
)
from bigquant_spark.nn.layers.pooling import SpatialAveragePooling, SpatialMaxPooling
from bigquant_spark.nn.layers.recurrent import GRU, LSTM, RNN, BiRecurrent
from bigquant_spark.nn.layers.shapes import (
    Max,
    Mean,
    Min,
    Narrow,
    Padding,
    Reorder,
    Reshape,
    Reverse,
    Select,
    Squeeze,
    Sum,
    Transpose,
    Unsqueeze,
    View,
)
from bigquant_spark.nn.layers.tables import (
    BifurcateSplitTable,
    CAddTable,
    CAveTable,
    CDivTable,
    CMaxTable,
    CMinTable,
    CMulTable,
    CSubTable,
    DotProduct,
    FlattenTable,
    JoinTable,
    NarrowTable,
    SelectTable,
    SplitTable,
)
from bigquant_spark.nn.layers.threshold import Threshold
from bigquant_spark.nn.module import Module, Node

__all__ = [
    "ELU", "GRU", "LSTM", "RNN", "Abs", "AddConstant", "BatchNormalization", "BiRecurrent",
    "BifurcateSplitTable", "CAdd", "CAddTable", "CAveTable", "CDivTable", "CMaxTable", "CMinTable", "CMul",
    "CMulTable", "CSubTable", "Concat", "ConcatTable", "DotProduct", "Dropout", "Exp", "FlattenTable",
    "Graph", "HardSigmoid", "HardTanh", "Identity", "Input", "JoinTable", "LeakyReLU", "Linear", "Log",
    "LogSigmoid", "LogSoftMax", "LookupTable", "MapTable", "Max", "Mean", "Min", "Module", "MulConstant",
    "Narrow", "NarrowTable", "Node", "PReLU", "Padding", "ParallelTable", "Power", "ReLU", "ReLU6", "Reorder",
    "Reshape", "Reverse", "Select", "SelectTable", "Sequential", "Sigmoid", "SoftMax", "SoftPlus", "SoftSign",
    "SpatialAveragePooling", "SpatialBatchNormalization", "SpatialConvolution", "SpatialCrossMapLRN",
    "SpatialDilatedConvolution", "SpatialMaxPooling", "SplitTable", "Sqrt", "Square", "Squeeze", "Sum",
    "Tanh", "Threshold", "TimeDistributed", "Transpose", "Unsqueeze", "View", "load",
]  # fmt: skip


def load(path: str | os.PathLike[str], weights: str | os.PathLike[str] | None = None) -> Module:
    """Reads a BigDL file as layers, to compute gradients or to build a larger model.

    Args:
        path: A file that BigDL's `saveModule` wrote.
        weights: Its separate weight file, if it has one.

    Raises:
        InputError: If a file cannot be read.
        ModelError: If a file is malformed, or has a layer that is not supported.
    """
    from bigquant_spark.importers.bigdl import read_bigdl_file  # the reader is built on the layers above

    return read_bigdl_file(path, weights)
