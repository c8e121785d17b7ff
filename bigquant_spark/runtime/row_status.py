"""The status array that carries each row's errors, and their causes, beside a plan's data."""

from enum import IntEnum

import numpy as np

from bigquant_spark.native import MemoryOwner
from bigquant_spark.native.steps import Extent, Pointer, RowStatusParams, Step
from bigquant_spark.runtime.batch import find_token_rows


class RowFlag(IntEnum):
    """The bits of a row's status. A valid row has none, or `UNKNOWN_ID` alone."""

    SATURATED = 1  # the row must be scored again; see `saturation_retry`
    # An id is outside its embedding table, so its embedding is NaN. That causes one of the flags below, unless
    # the graph discards the embedding.
    UNKNOWN_ID = 2
    NON_FINITE_ACTIVATION = 4  # before static quantization, which turns NaN and infinity into ordinary values
    MASKED = 8  # the graph's own validity mask rejects the row
    NON_FINITE_OUTPUT = 16


class IdCheckStep(Step):
    kernel = "id_check"
    ids: Pointer
    ids_are_int64: bool
    is_ragged: bool
    ids_per_item: int
    entry_count: int
    check_index: int
    status: RowStatusParams
    unknown_ids: Pointer


class RowStatus:
    """A byte of `RowFlag` bits for each row of a micro-batch, which kernels and Python checks set.

    Args:
        max_rows: The rows in the largest micro-batch.
        owner: Owns the arrays.
    """

    def __init__(self, max_rows: int, owner: MemoryOwner) -> None:
        self.flags = owner.allocate(max_rows).get_view()
        self._owner = owner
        self._unknown_ids: np.ndarray | None = None  # for each row: the index of the check, and the id
        self._id_table_descriptions: list[str] = []
        self._reasons: dict[int, str] = {}

    def build_params(self, flag: RowFlag) -> RowStatusParams:
        """Returns the arguments with which a kernel sets `flag`."""
        return RowStatusParams(row_flags=self.flags, flag=flag)

    def build_id_check(
        self, ids: Pointer, dtype: str, extent: Extent, entry_count: int, location: str
    ) -> IdCheckStep:
        """Builds the step that records the first id of each row that is outside [0, `entry_count`).

        Args:
            ids: The ids.
            dtype: Their dtype, int32 or int64.
            extent: The ids in each row or token.
            entry_count: The size of the embedding table.
            location: Names the layer in the error message.
        """
        if self._unknown_ids is None:
            self._unknown_ids = self._owner.allocate(len(self.flags) * 16).get_view(np.int64).reshape(-1, 2)
        self._id_table_descriptions.append(f"{location}, which has ids 0 to {entry_count - 1}")
        return IdCheckStep(
            extent=Extent(),
            ids=ids,
            ids_are_int64=dtype == "int64",
            is_ragged=extent.per_token,
            ids_per_item=extent.items_per_row,
            entry_count=entry_count,
            check_index=len(self._id_table_descriptions) - 1,
            status=self.build_params(RowFlag.UNKNOWN_ID),
            unknown_ids=self._unknown_ids,
        )

    def flag_elements(
        self, is_invalid: np.ndarray, token_offsets: np.ndarray | None, flag: RowFlag, reason: str
    ) -> None:
        """Flags each row that has an invalid element. A row keeps its first reason.

        Args:
            is_invalid: A mask of the elements: [tokens, ...] if there are `token_offsets`, or else [rows, ...].
            token_offsets: The index of each row's first token.
            flag: The bit to set.
            reason: The detail of the rows' error.
        """
        rows = np.flatnonzero(is_invalid.reshape(len(is_invalid), -1).any(axis=1))
        if token_offsets is not None:
            rows = find_token_rows(token_offsets, rows)
        self.flags[rows] |= np.uint8(flag)
        for row in rows.tolist():
            self._reasons.setdefault(row, reason)

    def list_flagged_rows(self, row_count: int) -> list[int]:
        """Returns the rows, among the first `row_count`, that have any flag."""
        return self.flags[:row_count].nonzero()[0].tolist()

    def describe_row(self, row: int) -> str:
        """Returns the earliest cause of the error in `row`, which must be invalid."""
        flags = self.flags.item(row)
        if flags & RowFlag.UNKNOWN_ID and self._unknown_ids is not None:
            check_index, unknown_id = self._unknown_ids[row].tolist()
            return f"unknown id {unknown_id} in {self._id_table_descriptions[check_index]}"
        if flags & RowFlag.NON_FINITE_ACTIVATION and not flags & RowFlag.MASKED:
            return "an activation overflowed or is NaN"
        return self._reasons[row]

    def clear(self) -> None:
        """Resets every row to valid."""
        self.flags.fill(0)
        self._reasons.clear()
