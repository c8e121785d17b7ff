"""Removes identity nodes, and merges consecutive nodes of one operator."""

import math

from bigquant_spark.graph import Node
from bigquant_spark.passes.rewriter import Replacement, Rewriter, copy_node, define_rule

_ROUNDING_TOLERANCE = 2**-22  # relative: a few float32 roundings
_MAX_ZERO_POINT = 256


@define_rule("reshape", "cast", "pad", "concat")
def _remove_if_type_is_unchanged(rewriter: Rewriter, node: Node) -> Replacement:
    return node.inputs[0] if rewriter.types[node.inputs[0]] == rewriter.types[node.output] else None


@define_rule("slice")
def _remove_identity_slice(rewriter: Rewriter, node: Node) -> Replacement:
    is_reversing = any((step or 1) < 0 for _, _, step in filter(None, node.attrs["ranges"]))
    return None if is_reversing else _remove_if_type_is_unchanged.apply(rewriter, node)


@define_rule("affine")
def _remove_identity_affine(rewriter: Rewriter, node: Node) -> Replacement:
    if (node.get_array("scale") != 1).any() or node.get_array("shift").any() or "center" in node.weights:
        return None
    if node.attrs["activation"] is None:
        return node.inputs[0]
    return rewriter.create_replacement(node, "activation", node.inputs[0], **node.attrs)


def _is_scalar_affine(node: Node) -> bool:
    return not node.attrs["activation"] and node.weights["scale"].size == 1 and "center" not in node.weights


@define_rule("affine")
def _cancel_inverse_affines(rewriter: Rewriter, node: Node) -> Replacement:
    """Removes two affines that are inverses up to rounding, such as a quantization and a dequantization."""
    first = rewriter.get_producer(node.inputs[0], "affine")
    if not (first and _is_scalar_affine(first) and _is_scalar_affine(node)):
        return None
    first_scale, first_shift = (first.get_array(key).item() for key in ("scale", "shift"))
    second_scale, second_shift = (node.get_array(key).item() for key in ("scale", "shift"))
    if not math.isclose(first_scale * second_scale, 1, rel_tol=_ROUNDING_TOLERANCE):
        return None
    # The tolerance is capped, because a small difference between two large shifts is not a rounding error.
    tolerance = _ROUNDING_TOLERANCE * min(abs(second_shift), _MAX_ZERO_POINT)
    return first.inputs[0] if abs(first_shift * second_scale + second_shift) <= tolerance else None


def _get_clip_bounds(node: Node) -> tuple[float, float] | None:
    match node.attrs["activation"]:
        case ("relu",):
            return 0.0, math.inf
        case ("clip", low, high):
            return low, high
    return None


@define_rule("activation")
def _merge_clips(rewriter: Rewriter, node: Node) -> Replacement:
    first = rewriter.get_producer(node.inputs[0], "activation")
    if not first:
        return None
    inner, outer = _get_clip_bounds(first), _get_clip_bounds(node)
    if not (inner and outer):
        return None
    # A clip whose lower bound exceeds its upper bound outputs the upper bound.
    low, high = (min(max(bound, outer[0]), outer[1]) for bound in (min(inner), inner[1]))
    if (low, high) == inner:
        return first.output
    return copy_node(node, first.inputs, activation=("clip", low, high))


@define_rule("reshape")
def _merge_reshapes(rewriter: Rewriter, node: Node) -> Replacement:
    first = rewriter.get_producer(node.inputs[0], "reshape")
    return copy_node(node, first.inputs) if first else None


@define_rule("transpose")
def _merge_transposes(rewriter: Rewriter, node: Node) -> Replacement:
    axes = node.attrs["axes"]
    if list(axes) == sorted(axes):
        return node.inputs[0]
    first = rewriter.get_producer(node.inputs[0], "transpose")
    if not first:
        return None
    return copy_node(node, first.inputs, axes=[first.attrs["axes"][axis] for axis in axes])


RULES = (
    _remove_if_type_is_unchanged,
    _remove_identity_slice,
    _remove_identity_affine,
    _cancel_inverse_affines,
    _merge_clips,
    _merge_reshapes,
    _merge_transposes,
)
