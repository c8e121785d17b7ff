"""Saved models that use the attention options and the operators of format 4 keep their bits.

attention.bq has RMSNorm, int8 attention with rotary positions, a window and grouped heads, and a gated activation.
image_windows.bq has attention with a bias for each window.
"""

from pathlib import Path

import numpy as np
import pytest

import bigquant_spark as bq

DIRECTORY = Path(__file__).parents[1] / "data" / "format_4"


@pytest.mark.parametrize("name", ["attention", "image_windows"])
def test_format_4_attention_files_give_the_stored_bits(name, kernel_set_name):
    with np.load(DIRECTORY / f"{name}.npz") as stored:
        rows = [stored["first_row"], stored["second_row"]]
        np.testing.assert_array_equal(bq.load(DIRECTORY / f"{name}.bq").predict(rows), stored["expected"])
