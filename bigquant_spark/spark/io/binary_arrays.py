"""Builds Arrow binary arrays from buffers, since `pa.array` imports pandas."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa


def create_binary_array(values: Sequence[bytes | None]) -> pa.Array:
    validity = np.packbits(np.array([value is not None for value in values], bool), bitorder="little")
    contents = [value or b"" for value in values]
    offsets = np.cumsum([0, *map(len, contents)], dtype=np.int32)
    buffers = map(pa.py_buffer, (validity, offsets, b"".join(contents)))
    return pa.Array.from_buffers(pa.binary(), len(values), list(buffers))
