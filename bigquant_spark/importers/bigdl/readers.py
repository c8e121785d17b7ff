"""The reader of each BigDL class but Recurrent. BigDL's dimensions and indices count from 1."""

import graphlib
import math
import warnings
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from bigquant_spark.importers.bigdl.layers import BatchReshape, IndexedEdge, RankDependent
from bigquant_spark.importers.bigdl.registry import READERS, read_layer, register_reader
from bigquant_spark.importers.bigdl.serialized_module import SerializedModule
from bigquant_spark.importers.bigdl.storage import concatenate_weights
from bigquant_spark.importers.common.builder import FLOAT32_MAX
from bigquant_spark.nn.layers import containers, elementwise, linear, normalization, pooling, shapes, tables
from bigquant_spark.nn.layers.convolution import SpatialConvolution
from bigquant_spark.nn.layers.threshold import Threshold
from bigquant_spark.nn.module import Module, Node

_UNSET = -(2**31)  # Scala's Int.MinValue, which BigDL stores for an omitted argument

# The classes whose attributes are the layer's positional arguments, in order.
_DIRECT_CLASSES: dict[str, tuple[Callable[..., Module], *tuple[str, ...]]] = {
    "Abs": (elementwise.Abs,),
    "AddConstant": (elementwise.AddConstant, "constant_scalar"),
    "CAddTable": (tables.CAddTable,),
    "CAveTable": (tables.CAveTable,),
    "CDivTable": (tables.CDivTable,),
    "Clamp": (elementwise.HardTanh, "minV", "maxV"),
    "CMaxTable": (tables.CMaxTable,),
    "CMinTable": (tables.CMinTable,),
    "CMulTable": (tables.CMulTable,),
    "CSubTable": (tables.CSubTable,),
    "DotProduct": (tables.DotProduct,),
    "Dropout": (elementwise.Dropout, "initP", "scale"),
    "ELU": (elementwise.ELU, "alpha"),
    "Exp": (elementwise.Exp,),
    "FlattenTable": (tables.FlattenTable,),
    "HardSigmoid": (elementwise.HardSigmoid,),
    "HardTanh": (elementwise.HardTanh, "minValue", "maxValue"),
    "LeakyReLU": (elementwise.LeakyReLU, "negval"),
    "Log": (elementwise.Log,),
    "LogSigmoid": (elementwise.LogSigmoid,),
    "MulConstant": (elementwise.MulConstant, "constant"),
    "Power": (elementwise.Power, "power", "scale", "shift"),
    "ReLU": (elementwise.ReLU,),
    "ReLU6": (elementwise.ReLU6,),
    "Sigmoid": (elementwise.Sigmoid,),
    "SoftPlus": (elementwise.SoftPlus, "beta"),
    "SoftSign": (elementwise.SoftSign,),
    "Sqrt": (elementwise.Sqrt,),
    "Square": (elementwise.Square,),
    "Tanh": (elementwise.Tanh,),
    "Threshold": (Threshold, "th", "v"),
}


@register_reader(*_DIRECT_CLASSES)
def _read_direct(module: SerializedModule) -> Module:
    layer_class, *keys = _DIRECT_CLASSES[module.class_name]
    return layer_class(*(module[key] for key in keys))


@register_reader("Identity", "Input", "Contiguous", "Echo")
@register_reader("GaussianDropout", "GaussianNoise", "SpatialDropout1D", "SpatialDropout2D")
def _read_identity(module: SerializedModule) -> Module:
    return elementwise.Identity()


READERS.update(
    Add=lambda m: elementwise.CAdd(bias=m.read_parameters()[0]),
    BifurcateSplitTable=lambda m: tables.BifurcateSplitTable(_convert_index(m["dimension"])),
    BiRecurrent=lambda m: read_layer(m["birnn"]),
    CAdd=lambda m: elementwise.CAdd(bias=m.read_parameters()[0]),
    CMul=lambda m: elementwise.CMul(weight=m.read_parameters()[0]),
    Concat=lambda m: containers.Concat(_convert_index(m["dimension"]), *map(read_layer, m.children)),
    ConcatTable=lambda m: containers.ConcatTable(*map(read_layer, m.children)),
    JoinTable=lambda m: _bind_dimension(tables.JoinTable, m["dimension"], m["nInputDims"]),
    LogSoftMax=lambda m: normalization.LogSoftMax(-1),
    MapTable=lambda m: containers.MapTable(read_layer(m.children[0])),
    Max=lambda m: _bind_dimension(shapes.Max, m["dim"], m["numInputDims"]),
    Min=lambda m: _bind_dimension(shapes.Min, m["dim"], m["numInputDims"]),
    Mul=lambda m: elementwise.CMul(weight=m.read_parameters()[0]),
    Narrow=lambda m: shapes.Narrow(_convert_index(m["dimension"]), _convert_index(m["offset"]), m["length"]),
    NarrowTable=lambda m: tables.NarrowTable(_convert_index(m["offset"]), m["length"]),
    Negative=lambda m: elementwise.MulConstant(-1),
    ParallelTable=lambda m: containers.ParallelTable(*map(read_layer, m.children)),
    PReLU=lambda m: elementwise.PReLU(weight=m.read_parameters()[0]),
    Reverse=lambda m: shapes.Reverse(_convert_index(m["dim"])),
    Select=lambda m: shapes.Select(_convert_index(m["dimension"]), _convert_index(m["index"])),
    Sequential=lambda m: containers.Sequential(*map(read_layer, m.children)),
    TimeDistributed=lambda m: containers.TimeDistributed(read_layer(m["layer"]), m.get("maskZero", False)),
)


def _convert_index(index: int) -> int:
    """Converts a 1-based index to a 0-based one. A negative index counts from the end in both."""
    if index == 0:
        raise ValueError("a dimension or index is 0, but they count from 1")
    return index - 1 if index > 0 else index


def _bind_dimension(create_layer: Callable[[int], Module], dimension: int, sample_rank: int) -> Module:
    """`dimension` does not count the batch axis if the input has one axis more than `sample_rank`."""
    return RankDependent(partial(_create_axis_layer, create_layer, _convert_index(dimension), sample_rank))


def _create_axis_layer(
    create_layer: Callable[[int], Module], axis: int, sample_rank: int, rank: int
) -> Module:
    if axis >= 0 and rank == sample_rank + 1:
        axis += 1
    return create_layer(axis)


def _get_format(module: SerializedModule, key: str = "format") -> str:
    return {0: "NCHW", 1: "NHWC"}[module.get(key, 0)]


def _get_padding(module: SerializedModule) -> tuple[int, int] | str:
    padding = module.get_height_and_width("pad")
    return "same" if padding == (-1, -1) else padding


def _read_weight_and_bias(module: SerializedModule) -> tuple[Any, Any]:
    weight, *biases = module.read_parameters()
    if not module.get("withBias", bool(biases)):
        return weight, None
    if not biases:
        raise ValueError("withBias is true, but the bias is missing")
    return weight, biases[0]


def _read_quantized_bias(module: SerializedModule) -> Any:
    if module.message.bias.size:
        return module.tensor_reader.read(module.message.bias)
    if module.get("nGroup", 1) == 1:
        return None
    # BigDL omits a grouped convolution's bias from the layer, but the container lists it after the weights.
    last_group_id = module.get_tensor_messages("weights")[-1].storage.id
    bias = module.parent.next_parameters.get(last_group_id) if module.parent else None
    if bias and not bias.is_quantized:
        return module.tensor_reader.read(bias)
    warnings.warn(f"BigDL saved {module.node_name!r} without its bias. Import the float model.", stacklevel=2)
    return None


@register_reader("Linear", "quantized.Linear")
def _read_linear(module: SerializedModule) -> Module:
    if module.class_name == "Linear":
        weight, bias = _read_weight_and_bias(module)
    else:
        weight = module["weight"]
        bias = _read_quantized_bias(module)
    return linear.Linear(
        module["inputSize"], module["outputSize"], bias is not None, weight=weight, bias=bias
    )


@register_reader("SpatialConvolution", "SpatialShareConvolution", "SpatialDilatedConvolution")
@register_reader("quantized.SpatialConvolution", "quantized.SpatialDilatedConvolution")
def _read_convolution(module: SerializedModule) -> Module:
    if module.class_name.startswith("quantized"):
        weight = concatenate_weights(module["weights"])
        bias = _read_quantized_bias(module)
        if _get_format(module) == "NHWC":
            weight = weight._replace(data=weight.data.transpose(0, 3, 1, 2))
    else:
        weight, bias = _read_weight_and_bias(module)
    return SpatialConvolution(
        in_channels=module["nInputPlane"],
        out_channels=module["nOutputPlane"],
        kernel=module.get_height_and_width("kernel", "k"),
        stride=module.get_height_and_width("stride", "d"),
        padding=_get_padding(module),
        groups=module.get("nGroup", 1),
        dilation=module.get_height_and_width("dilation") if "Dilated" in module.class_name else 1,
        with_bias=bias is not None,
        format=_get_format(module),
        weight=weight,
        bias=bias,
    )


def _apply_over_time(layer: Module) -> Module:
    """Applies an NHWC layer to [batch, time, features], as an image of height 1."""
    return containers.Sequential(shapes.Unsqueeze(1), layer, shapes.Squeeze(1))


@register_reader("TemporalConvolution")
def _read_temporal_convolution(module: SerializedModule) -> Module:
    weight, bias = _read_weight_and_bias(module)
    width = module["kernelW"]
    convolution = SpatialConvolution(
        in_channels=module["inputFrameSize"],
        out_channels=module["outputFrameSize"],
        kernel=(1, width),
        stride=(1, module["strideW"]),
        with_bias=bias is not None,
        format="NHWC",
        weight=weight.reshape(len(weight), 1, width, -1).transpose(0, 3, 1, 2),
        bias=bias,
    )
    return _apply_over_time(convolution)


@register_reader("TemporalMaxPooling")
def _read_temporal_pooling(module: SerializedModule) -> Module:
    stride = module["kW"] if module["dW"] == -1 else module["dW"]
    return _apply_over_time(pooling.SpatialMaxPooling((1, module["kW"]), (1, stride), format="NHWC"))


@register_reader("LookupTable")
def _read_lookup_table(module: SerializedModule) -> Module:
    (table,) = module.read_parameters()
    max_norm = module.get("maxNorm", math.inf)
    if max_norm < FLOAT32_MAX:
        norms = np.linalg.norm(table.astype(np.float64), module["normType"], axis=1, keepdims=True)
        table = (table * np.where(norms > max_norm, max_norm / (norms + 1e-7), 1)).astype(np.float32)
    first_id = 1
    if module.get("maskZero"):  # the padding id maps to zeros
        if padding_id := int(module["paddingValue"]):
            table[_convert_index(padding_id)] = 0
        else:
            table = np.pad(table, ((1, 0), (0, 0)))
            first_id = 0
    count, width = table.shape
    return linear.LookupTable(count, width, first_id, weight=table)


@register_reader("Scale")
def _read_scale(module: SerializedModule) -> Module:
    weight, bias = module.read_parameters()
    return containers.Sequential(elementwise.CMul(weight=weight), elementwise.CAdd(bias=bias))


@register_reader("BatchNormalization", "SpatialBatchNormalization")
def _read_batch_normalization(module: SerializedModule) -> Module:
    is_spatial = module.class_name == "SpatialBatchNormalization"
    layer_class = normalization.SpatialBatchNormalization if is_spatial else normalization.BatchNormalization
    running_mean = module["runningMean"]
    weight, bias = module.read_parameters() if module["affine"] else (None, None)
    return layer_class(
        channels=len(running_mean),
        eps=module["eps"],
        format=_get_format(module, "dataFormat"),
        weight=weight,
        bias=bias,
        running_mean=running_mean,
        running_var=module["runningVar"],
    )


@register_reader("SpatialMaxPooling", "SpatialAveragePooling")
def _read_pooling(module: SerializedModule) -> Module:
    kernel = None if module.get("globalPooling") else module.get_height_and_width("k")
    stride = module.get_height_and_width("d")
    padding = _get_padding(module)
    if module.class_name == "SpatialMaxPooling":
        return pooling.SpatialMaxPooling(
            kernel, stride, padding, module.get("ceil_mode", False), _get_format(module)
        )
    return pooling.SpatialAveragePooling(
        kernel,
        stride,
        padding,
        module["ceilMode"],
        _get_format(module),
        module["countIncludePad"],
        module["divide"],
    )


@register_reader("SpatialCrossMapLRN")
def _read_lrn(module: SerializedModule) -> Module:
    return normalization.SpatialCrossMapLRN(
        module["size"], module["alpha"], module["beta"], module["k"], _get_format(module)
    )


@register_reader("SoftMax")
def _read_softmax(module: SerializedModule) -> Module:
    return RankDependent(partial(_create_softmax, int(module.get("pos", 1))))


def _create_softmax(position: int, rank: int) -> Module:
    """BigDL treats the dimensions from `position` on as a vector, an image, or a batch of either."""
    if position <= 0:
        position += rank
    is_unbatched = rank - position + 1 in (1, 3)
    return normalization.SoftMax(axis=position - 1 if is_unbatched else position)


@register_reader("View")
def _read_view(module: SerializedModule) -> Module:
    sizes = tuple(map(int, module["sizes"]))
    if sizes[0] == -1 and len(sizes) > 1:
        return BatchReshape(sizes[1:])
    return shapes.Reshape(sizes) if -1 in sizes else BatchReshape(sizes)


@register_reader("Reshape")
def _read_reshape(module: SerializedModule) -> Module:
    sizes = tuple(map(int, module["size"]))
    if module.get("batchMode") == 1 and len(sizes) > 1:  # Some(false): the first size is the batch size
        return BatchReshape(sizes[1:])
    return shapes.Reshape(sizes)


@register_reader("InferReshape")
def _read_infer_reshape(module: SerializedModule) -> Module:
    sizes = tuple(map(int, module["size"]))
    if module.get("batchMode"):
        return shapes.Reshape(sizes)
    # The sizes include the batch axis, and 0 keeps that axis as it is.
    return shapes.Reshape(sizes[1:]) if sizes[0] == 0 else BatchReshape(sizes[1:])


@register_reader("Transpose")
def _read_transpose(module: SerializedModule) -> Module:
    swaps = [module[f"permutation_{index}"] for index in range(module["size"])]
    return shapes.Transpose([list(map(_convert_index, swap)) for swap in swaps])


@register_reader("Squeeze")
def _read_squeeze(module: SerializedModule) -> Module:
    dimensions = module.get("dims")
    if not dimensions or dimensions == [_UNSET]:
        return shapes.Squeeze()
    batch_axis_count = 1 if module["batchMode"] else 0
    return shapes.Squeeze([_convert_index(dimension + batch_axis_count) for dimension in dimensions])


@register_reader("Unsqueeze")
def _read_unsqueeze(module: SerializedModule) -> Module:
    axes = [_convert_index(int(position)) for position in np.ravel(module["pos"])]
    return RankDependent(partial(_create_unsqueeze, axes, int(module["numInputDims"])))


def _create_unsqueeze(axes: list[int], sample_rank: int, rank: int) -> Module:
    offset = 0 if sample_rank == _UNSET else rank - sample_rank
    return containers.Sequential(*(shapes.Unsqueeze(axis + offset) for axis in sorted(axes)))


@register_reader("Sum", "Mean")
def _read_sum(module: SerializedModule) -> Module:
    layer_class = shapes.Mean if module.class_name == "Mean" or module["sizeAverage"] else shapes.Sum
    create_layer = partial(layer_class, keep_axis=not module.get("squeeze", True))
    return _bind_dimension(create_layer, module["dimension"], module["nInputDims"])


@register_reader("SplitTable")
def _read_split_table(module: SerializedModule) -> Module:
    create_layer = partial(tables.SplitTable, keep_axis=module.get("keepDim", False))
    return _bind_dimension(create_layer, module["dimension"], module["nInputDims"])


@register_reader("SelectTable")
def _read_select_table(module: SerializedModule) -> Module:
    index = _convert_index(module["index"])
    # BigDL's forward pass selects the second-to-last entry for -1, and saved models depend on that.
    return tables.SelectTable(index - 1 if index < 0 else index)


@register_reader("Padding")
def _read_padding(module: SerializedModule) -> Module:
    if module["nIndex"] != 1:
        raise ValueError(f"nIndex={module['nIndex']} pads inside the input, and only 1 is supported")
    width = module["pad"]  # negative for the start of the axis
    create_layer = partial(shapes.Padding, before=max(-width, 0), after=max(width, 0), value=module["value"])
    return _bind_dimension(create_layer, module["dim"], module["nInputDim"])


@register_reader("SpatialZeroPadding")
def _read_zero_padding(module: SerializedModule) -> Module:
    return containers.Sequential(
        shapes.Padding(-2, module["padTop"], module["padBottom"]),
        shapes.Padding(-1, module["padLeft"], module["padRight"]),
    )


@register_reader("StaticGraph", "DynamicGraph", "Graph")
def _read_graph(graph: SerializedModule) -> Module:
    modules = {child.node_name: child for child in graph.children}
    if len(modules) < len(graph.children):
        name = Counter(child.node_name for child in graph.children).most_common(1)[0][0]
        raise ValueError(f"two of its nodes have the same name, {name!r}")
    input_names = set(graph["inputNames"])
    predecessors = {
        name: [] if name in input_names else list(module.message.predecessors)
        for name, module in modules.items()
    }
    nodes: dict[str, Node] = {}
    for name in graphlib.TopologicalSorter(predecessors).static_order():
        edge_indices = graph.get(f"{name}_edges", {})
        inputs = []
        for source in predecessors[name]:
            index = edge_indices.get(source, -1)  # -1 takes the whole output
            if index == -1:
                inputs.append(nodes[source])
            elif predecessors[name].count(source) == 1:
                inputs.append(Node(IndexedEdge(_convert_index(index)), (nodes[source],)))
            else:
                raise ValueError(
                    f"{name!r} takes several entries of {source!r}, and BigDL saved only one index"
                )
        nodes[name] = Node(read_layer(modules[name]), tuple(inputs))
    return containers.Graph(
        [nodes[name] for name in graph["inputNames"]], [nodes[name] for name in graph["outputNames"]]
    )
