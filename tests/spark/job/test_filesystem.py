"""The job's file operations behave alike on local storage and on S3."""

import pytest

from bigquant_spark.spark.job.filesystem import ArrowFileSystem, LocalFileSystem


@pytest.fixture(params=["local", "s3"])
def file_system(request, tmp_path):
    if request.param == "local":
        return LocalFileSystem(tmp_path)
    return ArrowFileSystem(request.getfixturevalue("s3_directory"))


def test_files_are_written_listed_moved_and_deleted(file_system):
    assert file_system.list_directory("a") == file_system.list_files("a") == {}
    file_system.create_directory("a/day=x%2Fy z")
    file_system.write_bytes("a/day=x%2Fy z/1.gz", b"one")
    file_system.write_bytes("a/2", b"")
    assert {name: status.size for name, status in file_system.list_files("a").items()} == {
        "day=x%2Fy z/1.gz": 3,
        "2": 0,
    }
    assert file_system.list_directory()["a"].is_directory
    with pytest.raises(NotADirectoryError):
        file_system.list_directory("a/2")

    file_system.move_path("a", "b")
    file_system.move_path("b/day=x%2Fy z/1.gz", "b/2")
    assert file_system.read_bytes("b/2") == b"one"
    assert not file_system.exists("a")

    file_system.delete_directory_if_empty("b/day=x%2Fy z")
    file_system.delete_directory_if_empty("b")
    assert list(file_system.list_directory("b")) == ["2"]
    for path in "b", "missing":
        file_system.delete_path(path)
    assert file_system.list_directory() == {}
    with pytest.raises(FileNotFoundError):
        file_system.read_bytes("b/2")
