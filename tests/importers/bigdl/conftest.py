import pytest
from support.bigdl_files import BigDLWriter


@pytest.fixture
def writer(tmp_path):
    return BigDLWriter(tmp_path)
