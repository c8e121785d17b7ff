"""Options that select how a plan computes its results. None of them changes an output bit."""

from enum import Enum
from typing import NamedTuple


class FastPath(Enum):
    """When a fast path runs. It never runs on a layer that it cannot compute."""

    AUTO = "auto"  # where its cost model expects a gain
    FORCED = "forced"  # whatever the cost
    DISABLED = "disabled"


class PlanOptions(NamedTuple):
    """The fast paths of a `Session`, which tests force or disable.

    Attributes:
        winograd: Winograd's F(4, 3) for an int8 3 x 3 convolution at stride 1.
        space_to_depth: Runs an int8 7 x 7, stride-2 stem as a 3 x 3 convolution.
        min_max_fusion: A convolution's epilogue finds the range that the next one needs for dynamic
            quantization. It has no cost model, so AUTO and FORCED are the same.
        block_fusion: Runs a depthwise convolution or a pool with its neighbors, one row tile at a time.
        columnar: Runs consecutive narrow float layers as one step, with one row in each SIMD lane.
        copy_fusion: Composes consecutive copies into one. It has no cost model.
        block_tile_bytes: The size of the intermediate values in one row tile of a fused block.
        min_macs_per_thread: The work that justifies one more thread. Waking a thread costs about this much.
    """

    winograd: FastPath = FastPath.AUTO
    space_to_depth: FastPath = FastPath.AUTO
    min_max_fusion: FastPath = FastPath.AUTO
    block_fusion: FastPath = FastPath.AUTO
    columnar: FastPath = FastPath.AUTO
    copy_fusion: FastPath = FastPath.AUTO
    block_tile_bytes: int = 256 << 10
    min_macs_per_thread: int = 20_000_000


DEFAULT_PLAN_OPTIONS = PlanOptions()
