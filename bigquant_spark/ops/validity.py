"""Turns a check that the graph computes into a row error."""

from typing import Any, ClassVar

import numpy as np

from bigquant_spark.graph import Node, TensorType
from bigquant_spark.ops.base import REQUIRED, DataMovement, NumpyOperator, register_operator
from bigquant_spark.ops.lowering import Lowering
from bigquant_spark.ops.validation import require_condition

# The value that fills an output in an invalid row, by dtype.
SENTINELS: dict[str, Any] = {"float32": np.nan, "int32": -(2**31), "int64": -(2**63)}


def find_failed_checks(valid_mask: np.ndarray) -> np.ndarray:
    """Returns a mask of the elements of `valid_mask` that are false, or for a float mask NaN."""
    return ~valid_mask if valid_mask.dtype == bool else np.isnan(valid_mask)


@register_operator("guard")
class MaskInvalidRows(NumpyOperator):
    """The first input, with a sentinel in each row where the second, a validity mask, has a false or a NaN.

    A plan also records those rows in its row status. `ragged` says for each input whether it is ragged.
    """

    attrs: ClassVar[dict[str, Any]] = {"ragged": REQUIRED}
    min_inputs = max_inputs = 2
    data_movement = DataMovement.MASK

    def infer_output_types(self, node: Node, *inputs: TensorType) -> TensorType:
        x, valid_mask = inputs
        require_condition(
            x.dtype in SENTINELS, node, f"input 0 must have a dtype in {list(SENTINELS)}, not {x}"
        )
        expected = (x.is_ragged, valid_mask.is_ragged)
        require_condition(
            node.attrs["ragged"] == expected,
            node,
            f"ragged must be {expected} for the inputs {x} and {valid_mask}, not {node.attrs['ragged']}",
        )
        return x

    def evaluate(self, node: Node, *inputs: np.ndarray, token_offsets: np.ndarray) -> np.ndarray:
        x, valid_mask = inputs
        is_x_ragged, is_mask_ragged = node.attrs["ragged"]
        is_invalid = find_failed_checks(valid_mask)
        if not is_invalid.any():
            return x
        is_invalid = is_invalid.reshape(len(is_invalid), -1).any(axis=1)
        if is_mask_ragged:  # from tokens to rows
            invalid_token_counts = np.diff(np.append(0, is_invalid.cumsum())[token_offsets])
            is_invalid = invalid_token_counts > 0
        if is_x_ragged:  # from rows to tokens
            is_invalid = np.repeat(is_invalid, np.diff(token_offsets))
        masked = x.copy()
        masked[is_invalid] = SENTINELS[x.dtype.name]
        return masked

    def lower(self, node: Node, plan: Lowering) -> None:
        super().lower(node, plan)
        plan.check_valid_mask(node.inputs[1])
