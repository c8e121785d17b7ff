"""The declared type of a source model's input or output."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class TensorSpec:
    """An input or output as the source declares it.

    Attributes:
        name: Its name.
        dtype: The element type, or None if it is unknown or the value is not a tensor.
        axes: The size of each static axis and the name, possibly empty, of each dynamic one. None if the rank
            is unknown.
    """

    name: str
    dtype: np.dtype | None
    axes: tuple[int | str, ...] | None
