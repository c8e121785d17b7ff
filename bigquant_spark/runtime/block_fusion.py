"""Depth-first block fusion: a depthwise convolution or a pool runs with its neighbors, one row tile at a time.

The large feature maps between the layers then exist only as tiles in scratch memory, which stays in a core's cache.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, cast

from bigquant_spark.graph import Graph, Node, TensorType
from bigquant_spark.graph.analysis import is_depthwise
from bigquant_spark.native import Precision, StaticQuantParams, TensorBuffer
from bigquant_spark.native.plan_options import FastPath, PlanOptions
from bigquant_spark.native.steps import DepthwiseStep, GemmStep, PoolStep, Step
from bigquant_spark.ops import get_operator
from bigquant_spark.runtime.saturation_retry import needs_saturation_check

_MAX_UNFUSED_BYTES = 512 << 10  # smaller feature maps stay in cache without fusion
_TILE_HEIGHT_MULTIPLE = 3  # image rows of an even width then fill whole GEMM tiles


class FusedBlockStep(Step):
    kernel = "fused_block"
    tile_height: int
    window_height: int
    input_row_bytes: int
    output_row_bytes: int
    producer: GemmStep | None
    depthwise: DepthwiseStep | None
    pool: PoolStep | None
    consumer: GemmStep | None

    def get_precision(self) -> Precision | None:
        """Returns the precision of the block's first GEMM."""
        gemm = self.producer or self.consumer
        return gemm.get_precision() if gemm else None


class FusedBlock(NamedTuple):
    """A window layer, with the convolution before it, the pointwise convolution after it, or both."""

    producer: Node | None
    window: Node
    consumer: Node | None

    @property
    def nodes(self) -> list[Node]:
        return [node for node in self if node is not None]


class BlockFusion:
    """Finds the fused blocks of a graph, each before any of its nodes is lowered, and builds their steps.

    Args:
        graph: The graph that is being lowered.
        types: The types of its values.
        options: The fusion's mode and tile size.
        buffers: The buffers of the values that have been produced so far.
        may_be_nan: Tells whether such a value may contain NaN or infinity.
    """

    def __init__(
        self,
        graph: Graph,
        types: Mapping[str, TensorType],
        options: PlanOptions,
        buffers: Mapping[str, TensorBuffer],
        may_be_nan: Callable[[str], bool],
    ) -> None:
        self._graph = graph
        self._types = types
        self._options = options
        self._buffers = buffers
        self._may_be_nan = may_be_nan
        self._consumers = graph.find_consumers()

    def find_block(self, index: int) -> FusedBlock | None:
        """Returns the block that starts at node `index`, if any. All earlier nodes must have been lowered."""
        if self._options.block_fusion is FastPath.DISABLED:
            return None
        nodes = self._graph.nodes[index : index + 4]
        producer = None
        if len(nodes) > 1 and self._can_fuse_producer(nodes[0], nodes[1]):
            producer = nodes.pop(0)
        window, *successors = nodes
        if not self._should_tile(window):
            return None
        consumer = None
        if (
            successors
            and self._can_fuse_consumer(producer, window, successors[0])
            and not self._prefers_next_block(successors)
        ):
            consumer = successors[0]
        block = FusedBlock(producer, window, consumer)
        if len(block.nodes) == 1 or self._may_need_finite_check(block):
            return None
        return block

    def _get_role(self, node: Node) -> str | None:
        return get_operator(node).get_block_role(node, self._types[node.inputs[0]], self._options)

    def _estimate_bytes(self, value: str) -> int:
        return self._graph.estimate_item_bytes(value, self._types[value])

    def _should_tile(self, node: Node) -> bool:
        nbytes = self._estimate_bytes(node.inputs[0]) + self._estimate_bytes(node.output)
        is_beneficial = nbytes > _MAX_UNFUSED_BYTES or self._options.block_fusion is FastPath.FORCED
        return is_beneficial and self._get_role(node) == "window"

    def _is_only_consumer(self, node: Node, value: str) -> bool:
        is_graph_output = value in self._graph.outputs.values()
        return node.inputs[0] == value and self._consumers[value] == [node] and not is_graph_output

    def _can_fuse_producer(self, producer: Node, window: Node) -> bool:
        return (
            self._should_tile(window)
            and self._get_role(producer) in ("gemm", "pointwise")
            and self._is_only_consumer(window, producer.output)
            and not needs_saturation_check(self._graph.static_qparams.get(producer.output))
        )

    def _prefers_next_block(self, successors: Sequence[Node]) -> bool:
        """A layer that widens its input goes with the next window layer, so that the narrower map is the one stored."""
        pointwise, *rest = successors
        input_bytes = self._estimate_bytes(pointwise.inputs[0])
        is_widening = self._estimate_bytes(pointwise.output) > input_bytes
        return is_widening and bool(rest) and self._can_fuse_producer(pointwise, rest[0])

    def _can_fuse_consumer(self, producer: Node | None, window: Node, consumer: Node) -> bool:
        """The consumer must read the window layer's output as it is stored, with no conversion and no check."""
        qparams = self._predict_output_qparams(producer, window)
        return (
            self._get_role(consumer) == "pointwise"
            and self._is_only_consumer(consumer, window.output)
            and consumer.precision == ("int8" if qparams else "float32")
            and not needs_saturation_check(qparams)
        )

    def _predict_output_qparams(self, producer: Node | None, window: Node) -> StaticQuantParams | None:
        static_qparams = self._graph.static_qparams
        if not get_operator(window).preserves_quantization(window):
            return static_qparams.get(window.output) if is_depthwise(window) else None
        if producer:
            return static_qparams.get(producer.output)
        return self._buffers[window.inputs[0]].qparams

    def _may_need_finite_check(self, block: FusedBlock) -> bool:
        """A check could not read the block's intermediate values, which are never stored whole."""
        is_quantized = any(node.output in self._graph.static_qparams for node in block.nodes)
        return is_quantized and any(self._may_be_nan(value) for node in block.nodes for value in node.inputs)

    def build_step(self, block: FusedBlock, steps: Sequence[Step]) -> FusedBlockStep:
        """Builds the step of `block` from `steps`, which has one step for each of its nodes."""
        producer = cast(GemmStep, steps[0]) if block.producer else None
        consumer = cast(GemmStep, steps[-1]) if block.consumer else None
        step = cast(DepthwiseStep | PoolStep, steps[block.nodes.index(block.window)])
        window = step.window
        input_row_bytes = self._get_image_row_bytes(block.window.inputs[0])
        output_row_bytes = self._get_image_row_bytes(block.window.output)
        scratch_bytes_per_row = 0
        if producer:
            scratch_bytes_per_row += window.stride[0] * input_row_bytes
        if consumer:
            scratch_bytes_per_row += output_row_bytes
        max_height = self._options.block_tile_bytes // scratch_bytes_per_row
        tile_height = max(max_height // _TILE_HEIGHT_MULTIPLE, 1) * _TILE_HEIGHT_MULTIPLE
        dilation = step.dilation[0] if isinstance(step, DepthwiseStep) else 1
        return FusedBlockStep(
            extent=step.extent,
            tile_height=min(tile_height, window.output_size[0]),
            window_height=(window.kernel_size[0] - 1) * dilation + 1,
            input_row_bytes=input_row_bytes,
            output_row_bytes=output_row_bytes,
            producer=producer,
            depthwise=step if isinstance(step, DepthwiseStep) else None,
            pool=step if isinstance(step, PoolStep) else None,
            consumer=consumer,
        )

    def _get_image_row_bytes(self, value: str) -> int:
        _, width, channels = self._types[value].shape
        element_bytes = 1 if self._buffers[value].qparams else 4
        return width * channels * element_bytes
