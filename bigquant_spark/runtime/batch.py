"""The arrays that go into and come out of a graph."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bigquant_spark.errors import InputError
from bigquant_spark.graph import Graph, TensorType


@dataclass(frozen=True)
class Batch:
    """The inputs of a graph for some rows.

    Attributes:
        arrays: An array for each graph input: [rows, ...], or [tokens, ...] for a ragged one. An array of another
            numeric dtype than its input's is cast when it is read.
        token_offsets: The index of each row's first token, followed by the token count. None if no input is ragged.
    """

    arrays: Mapping[str, np.ndarray]
    token_offsets: np.ndarray | None = None

    @property
    def row_count(self) -> int:
        if self.token_offsets is None:
            return len(next(iter(self.arrays.values())))
        return len(self.token_offsets) - 1

    def get_item_slice(self, tensor_type: TensorType, rows: range) -> slice:
        """Returns the slice that selects `rows` from the array of a value of type `tensor_type`."""
        if tensor_type.is_ragged and self.token_offsets is not None:
            return slice(self.token_offsets[rows.start], self.token_offsets[rows.stop])
        return slice(rows.start, rows.stop)

    def get_item_indices(self, tensor_type: TensorType, rows: np.ndarray) -> np.ndarray:
        """As `get_item_slice`, for an array of row indices."""
        if not tensor_type.is_ragged or self.token_offsets is None:
            return rows
        lengths = np.diff(self.token_offsets)[rows]
        target_offsets = lengths.cumsum() - lengths
        return np.repeat(self.token_offsets[rows] - target_offsets, lengths) + np.arange(lengths.sum())

    def get_array_shape(self, tensor_type: TensorType) -> tuple[int, ...]:
        """Returns the shape of this batch's array for a value of type `tensor_type`."""
        item_count = int(self.get_item_slice(tensor_type, range(self.row_count)).stop)
        return item_count, *tensor_type.item_shape

    def slice_rows(self, graph: Graph, rows: range) -> Batch:
        """Returns a view of `rows` of this batch, which is an input of `graph`."""
        arrays = {
            name: self.arrays[name][self.get_item_slice(tensor_type, rows)]
            for name, tensor_type in graph.inputs.items()
        }
        if self.token_offsets is None:
            return Batch(arrays)
        token_offsets = self.token_offsets[rows.start : rows.stop + 1]
        return Batch(arrays, token_offsets - token_offsets[0])

    def take_rows(self, graph: Graph, rows: np.ndarray) -> Batch:
        """As `slice_rows`, but copies the rows with the indices `rows`."""
        arrays = {
            name: array[self.get_item_indices(graph.inputs[name], rows)]
            for name, array in self.arrays.items()
        }
        if self.token_offsets is None:
            return Batch(arrays)
        return Batch(arrays, np.cumsum([0, *np.diff(self.token_offsets)[rows]]))

    def validate(self, graph: Graph) -> None:
        """Checks every size on which the kernels of `graph` rely.

        Raises:
            InputError: The names, shapes or token offsets do not match the inputs of `graph`.
        """
        if self.arrays.keys() != graph.inputs.keys():
            raise InputError(f"The model's inputs are {list(graph.inputs)}, not {list(self.arrays)}.")
        has_token_axis = any(tensor_type.is_ragged for tensor_type in graph.inputs.values())
        if self.token_offsets is None:
            if has_token_axis:
                raise InputError("token_offsets is None, but the model has a token axis.")
        elif not has_token_axis:
            raise InputError("token_offsets must be None, as the model has no token axis.")
        else:
            lengths = np.diff(self.token_offsets)
            min_length = lengths.min(initial=0)
            max_length = lengths.max(initial=0)
            if self.token_offsets[0] or min_length < 0 or max_length > graph.max_tokens:
                raise InputError(
                    f"token_offsets must start at 0 and increase by 0 to {graph.max_tokens} for each row, "
                    f"not {self.token_offsets}."
                )
        for name, tensor_type in graph.inputs.items():
            expected_shape = self.get_array_shape(tensor_type)
            if self.arrays[name].shape != expected_shape:
                raise InputError(f"Input {name!r} has shape {self.arrays[name].shape}, not {expected_shape}.")


def find_token_rows(token_offsets: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """Returns the row of each token index in `tokens`, in a batch with these `token_offsets`."""
    return np.searchsorted(token_offsets, tokens, side="right") - 1


class RunResult(NamedTuple):
    """The outputs of a graph for a batch, and the status of its rows.

    Attributes:
        outputs: An array for each graph output: [rows, ...], or [tokens, ...] for a ragged one.
        invalid_rows: Maps the index of each row whose outputs must not be used to the reason, in no fixed order.
    """

    outputs: dict[str, np.ndarray]
    invalid_rows: dict[int, str]
