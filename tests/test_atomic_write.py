import os

import pytest

from bigquant_spark.atomic_write import write_atomically


@pytest.fixture
def path(tmp_path):
    (tmp_path / "target").write_bytes(b"old")
    return tmp_path / "target"


def test_write_atomically_replaces_the_content_when_the_block_ends(path):
    with write_atomically(path) as file:
        file.write(b"new")
        file.flush()
        assert path.read_bytes() == b"old"
    assert path.read_bytes() == b"new"
    assert os.listdir(path.parent) == ["target"]


def test_write_atomically_keeps_the_old_content_after_an_interrupt(path):
    with pytest.raises(KeyboardInterrupt), write_atomically(path) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert path.read_bytes() == b"old"
    assert os.listdir(path.parent) == ["target"]


def test_write_atomically_follows_a_symbolic_link(path):
    link = path.with_name("link")
    link.symlink_to(path)
    with write_atomically(link) as file:
        file.write(b"new")
    assert link.is_symlink()
    assert path.read_bytes() == b"new"
