import pytest

from bigquant_spark.errors import SetupError
from bigquant_spark.native import available_kernel_sets, kernel_set


@pytest.fixture(autouse=True)
def uncached_kernel_set():
    kernel_set.cache_clear()
    yield
    kernel_set.cache_clear()


@pytest.mark.parametrize(
    ("setting", "expected"), [("", available_kernel_sets()[0]), ("portable", "portable")]
)
def test_kernel_set_is_the_named_one_or_else_the_fastest(monkeypatch, setting, expected):
    monkeypatch.setenv("BIGQUANT_ISA", setting)
    assert kernel_set().name == expected


def test_unsupported_kernel_set_raises_with_the_alternatives(monkeypatch):
    unsupported = "avx2" if "neon" in available_kernel_sets() else "neon"
    monkeypatch.setenv("BIGQUANT_ISA", unsupported)
    with pytest.raises(SetupError, match=f"BIGQUANT_ISA={unsupported} .* portable"):
        kernel_set()
