import errno
import os
import threading

import pyarrow as pa
import pytest
from support.small_models import build_image_model, make_image_rows

import bigquant_spark as bq
from bigquant_spark import storage
from bigquant_spark.errors import InputError
from bigquant_spark.preprocessing.image import files

IMAGES = make_image_rows(3)


@pytest.fixture(scope="module")
def model():
    return build_image_model(int8=False).with_options(input_type="path")


@pytest.fixture
def paths(tmp_path):
    paths = [tmp_path / f"image {index} é.png" for index in range(len(IMAGES))]
    for path, image in zip(paths, IMAGES, strict=True):
        path.write_bytes(image)
    return paths


def score_values(model, values):
    return model.score_arrow([pa.array(values)]).result.to_pylist()


def test_paths_and_uris_give_the_predictions_of_their_files(model, paths, tmp_path):
    expected = score_values(build_image_model(int8=False), IMAGES)
    model.save(tmp_path / "model.bq")
    locations = [str(paths[0]), paths[1].as_uri(), f"file:{paths[2]}"]
    assert score_values(bq.load(tmp_path / "model.bq"), locations) == expected
    assert model.predict(paths).tolist() == [row["prediction"] for row in expected]


def test_calibration_reads_paths(model, paths):
    expected = bq.quantize(build_image_model(int8=False), calibration=IMAGES).predict(IMAGES)
    assert bq.quantize(model, calibration=paths).predict(paths).tolist() == expected.tolist()


def test_strings_are_not_opened_by_default(model, paths):
    with pytest.raises(InputError, match="input_type='path'"):
        score_values(build_image_model(), [str(paths[0])])
    with pytest.raises(InputError, match="expected a file's bytes, found str"):
        build_image_model().predict([str(paths[0])])
    with pytest.raises(InputError, match="input_type='image'"):
        score_values(model, IMAGES)
    with pytest.raises(InputError, match="input_type must be"):
        model.with_options(input_type="uri")


def test_unreadable_location_is_a_row_error(model, paths, tmp_path):
    os.mkfifo(tmp_path / "fifo")
    (tmp_path / "loop").symlink_to(tmp_path / "loop")
    (tmp_path / "empty").touch()
    with open(tmp_path / "large", "wb") as file:
        file.truncate(files.MAX_FILE_BYTES + 1)
    expected = {
        None: "null input",
        "": "unreadable file: no such file",
        f"{tmp_path}/missing": "unreadable file: no such file",
        f"{paths[0]}/child": "unreadable file: not a directory",
        f"{tmp_path}": "unreadable file: it is a directory",
        f"{tmp_path}/fifo": "unreadable file: not a regular file",
        os.devnull: "unreadable file: not a regular file",
        f"{tmp_path}/loop": "unreadable file: too many levels of symbolic links",
        f"{tmp_path}/a\0b": "unreadable file: the path is malformed",
        f"{tmp_path}/{'a' * 5000}": "unreadable file: file name too long",
        f"{tmp_path}/empty": "undecodable image: the file is empty",
        f"{tmp_path}/large": "image too large: the file has 268,435,457 bytes; the limit is 268,435,456",
        str(paths[0]): None,
    }
    assert [row["prediction_error"] for row in score_values(model, list(expected))] == list(expected.values())


def test_transient_failure_raises(model, paths, monkeypatch):
    def raise_io_error(*arguments, **options):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(files, "open", raise_io_error, raising=False)
    with pytest.raises(OSError, match=r"Cannot read .*Input/output error"):
        score_values(model, [str(paths[0])])


def test_errors_omit_credentials(model, monkeypatch):
    def raise_timeout(uri):
        raise OSError(f"Timeout while reading {uri}")

    monkeypatch.setattr(storage, "open_file", raise_timeout)  # so that no request is made
    uris = ["s3://key:hunter2@bucket/a.png", "https://host.invalid/a.png?anything=hunter2"]
    for row in score_values(model, uris):
        assert row["prediction_error"].startswith("unreadable file: expected a local path")
        assert "hunter2" not in row["prediction_error"]
    with pytest.raises(OSError, match="Timeout") as error:
        score_values(model, ["abfs://account:hunter2@container/a.png?sig=hunter2"])
    assert "hunter2" not in str(error.value)


def test_remote_reads_overlap(model, monkeypatch):
    barrier = threading.Barrier(files.MAX_CONCURRENT_READS, timeout=60)

    def open_when_all_have_started(uri):
        barrier.wait()
        return pa.BufferReader(IMAGES[0])

    monkeypatch.setattr(storage, "open_file", open_when_all_have_started)
    uris = [f"s3://bucket/{index}" for index in range(barrier.parties)]
    assert len(model.predict(uris, threads=1)) == len(uris)


def test_s3_objects(model, s3_directory, monkeypatch):
    uris = [f"{s3_directory}/images/{index} é.png" for index in range(len(IMAGES))]
    for uri, image in zip(uris, IMAGES, strict=True):
        storage.write_file(uri, image)
    expected = score_values(build_image_model(int8=False), IMAGES)
    assert score_values(model, uris) == expected
    monkeypatch.setattr(files, "_MAX_PREFETCHED_BYTES", 10)
    assert score_values(model, uris) == expected

    bucket = s3_directory.rpartition("/")[0]
    names = "missing", "images", "images/", "a//b", "a" * 2000
    for row in score_values(
        model, [bucket, f"{bucket}-missing/a", *(f"{s3_directory}/{name}" for name in names)]
    ):
        assert row["prediction_error"].startswith(("unreadable file", "undecodable image: the file is empty"))


def test_path_that_is_not_utf8_fails_only_its_row(tmp_path):
    path = tmp_path / "café.png"
    path.write_bytes(make_image_rows(1)[0])
    column = pa.array([bytes(tmp_path) + b"/\xff.png", bytes(path), None]).view(pa.string())
    result = build_image_model(int8=False).with_options(input_type="path").score_arrow([column]).result
    assert result.field("prediction_error").to_pylist() == [
        "unreadable file: no such file",
        None,
        "null input",
    ]
