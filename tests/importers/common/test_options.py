import subprocess
import sys

import pytest

from bigquant_spark.errors import InputError
from bigquant_spark.importers.common.options import ImportOptions


@pytest.mark.parametrize(
    ("source_format", "options", "message"),
    [
        ("onnx", {"colour": 1}, "An ONNX file takes no option colour"),
        ("onnx", {"revision": None}, "takes no option revision"),
        ("huggingface", {"resize": 224}, "A Hugging Face model takes no option resize"),
        ("bigdl", {"tokenizer": "bert"}, "A BigDL model takes no option tokenizer"),
        ("nn", {"weights": "model.bin"}, "takes no option weights"),
        ("onnx", {"pooling": "median"}, "pooling must be one of .*, not 'median'"),
        ("bigdl", {"channels": "GBR"}, "channels must be one of .*, not 'GBR'"),
        ("onnx", {"batch_axis": -1}, "batch_axis must be .*, not -1"),
        ("onnx", {"constants": [1]}, r"constants must be a dict keyed by input name, not \[1\]"),
        ("onnx", {"tokenizer": "bert", "resize": 224}, "images or text, not both"),
    ],
)
def test_from_dict_rejects_invalid_options(source_format, options, message):
    with pytest.raises(InputError, match=message):
        ImportOptions.from_dict(options, source_format)


def test_from_dict_treats_none_as_unset_except_for_batch_axis():
    actual = ImportOptions.from_dict({"constants": None, "resize": None, "batch_axis": None}, "onnx")
    assert (actual.constants, actual.takes_images, actual.batch_axis) == ({}, False, None)


def test_options_module_does_not_import_numpy():
    script = "import sys, bigquant_spark.importers.common.options; print('numpy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script]).strip() == b"False"
