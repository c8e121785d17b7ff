from dataclasses import FrozenInstanceError

import numpy as np
import pytest

from bigquant_spark.native import NativeMemory
from bigquant_spark.native.steps import Extent, Pointer, RowSplitParams, RowStatusParams, Step


class ExampleStep(Step):
    kernel = "example"
    source: Pointer
    row_split: RowSplitParams
    status: RowStatusParams


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"row_flags": None, "flag": 1, "flags": 2}, r"unknown fields \['flags'\]"),
        ({"flag": 1}, "lacks .*row_flags"),
    ],
)
def test_record_rejects_unknown_and_missing_fields(fields, message):
    with pytest.raises(TypeError, match=message):
        RowStatusParams(**fields)


def test_record_is_frozen():
    with pytest.raises(FrozenInstanceError):
        RowStatusParams(row_flags=None, flag=1).flag = 2


def test_bind_fields_turns_pointers_into_addresses_and_keeps_their_arrays():
    memory = NativeMemory(8)
    flags = np.zeros(4, np.uint8)
    status = RowStatusParams(row_flags=flags, flag=2)
    step = ExampleStep(extent=Extent(), source=memory, row_split=RowSplitParams(), status=status)
    referenced_arrays = []
    addresses = [memory.get_view().ctypes.data, flags.ctypes.data]
    assert step.bind_fields(referenced_arrays) == {
        "source": addresses[0],
        "row_split": {"dynamic_params": 0, "max_scale": 0.0},
        "status": {"row_flags": addresses[1], "flag": 2},
    }
    assert [array.ctypes.data for array in referenced_arrays] == addresses
