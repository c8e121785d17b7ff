"""The benchmark's timer, metrics, cache and baseline preprocessing. Nothing here depends on a real clock."""

import io
from collections import Counter
from functools import partial

import numpy as np
import pytest
from PIL import Image

import bigquant_spark as bq
from benchmarks import cache, machine, subprocess_measurement, threshold
from benchmarks.baseline_preprocessing import DraftPreprocessor, ImagePreprocessor, TimmPreprocessor
from benchmarks.baselines import ORT_FLOAT
from benchmarks.data import Dataset, make_classification_dataset
from benchmarks.metrics import measure_accuracy
from benchmarks.timing import Timer


def test_timer_interleaves_jobs_and_does_not_time_warm_ups():
    now = [0]
    call_order = []

    def make_job(name, seconds):
        def run():
            call_order.append(name)
            now[0] += seconds

        return run

    jobs = {"a": make_job("a", 1), "b": make_job("b", 3)}
    times = Timer(8, lambda: now[0]).time_interleaved(jobs, dict.fromkeys(jobs, make_job("", 100)))
    assert times == {"a": [1] * 4, "b": [3] * 4}
    assert "".join(call_order) == "abbaabba"


def test_timer_repeats_a_short_job_and_reports_the_time_per_call():
    now = [0]
    calls = Counter()

    def run_job(name, seconds):
        calls[name] += 1
        now[0] += seconds

    jobs = {"short": partial(run_job, "short", 2**-10), "long": partial(run_job, "long", 1)}
    assert Timer(0, lambda: now[0]).time_after_warm_up(jobs) == {"short": [2**-10] * 3, "long": [1] * 3}
    assert calls["short"] > 10 * calls["long"]


def test_retained_score_is_a_fraction_of_the_float_score():
    expected = np.eye(4)
    dataset = make_classification_dataset(None, np.arange(4))
    identical = measure_accuracy(expected, expected, dataset)
    swapped = measure_accuracy(expected[[0, 1, 3, 2]], expected, dataset)
    assert (
        identical.retained_score,
        swapped.retained_score,
        swapped.top1_agreement,
        swapped.relative_error,
    ) == (
        1,
        0.5,
        0.5,
        1,
    )
    assert identical.is_acceptable and not swapped.is_acceptable


def test_retained_score_is_inverted_for_an_error_metric():
    dataset = Dataset(None, "error", lambda outputs: outputs.sum(), higher_is_better=False)
    assert measure_accuracy(np.full((2, 1), 4), np.full((2, 1), 3), dataset).retained_score == 0.75


def test_cache_discards_an_interrupted_write(tmp_path, monkeypatch):
    monkeypatch.setenv("BIGQUANT_BENCH_CACHE", str(tmp_path))

    def write_and_interrupt(path):
        path.write_text("half")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cache.get_or_create_path("model", write_and_interrupt)
    assert not list(tmp_path.iterdir())
    cache.get_or_create_path("model", lambda path: path.write_text("complete"))
    assert cache.get_or_create_path("model", write_and_interrupt).read_text() == "complete"


def test_threshold_benchmark_fills_every_column():
    dtype, size, *cells = threshold.measure_threshold(10**6, "float64", Timer(0, min_rounds=1))
    assert (dtype, size, len(cells)) == ("float64", "1,000,000", 4)


@pytest.mark.parametrize(
    ("preprocessor_type", "rounding"), [(ImagePreprocessor, "floor"), (TimmPreprocessor, "round")]
)
@pytest.mark.parametrize("width", [40, 41, 43])
def test_baseline_crop_equals_image_preprocessing(preprocessor_type, rounding, width):
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (35, width, 3), np.uint8)).save(
        file := io.BytesIO(), "PNG"
    )
    expected = bq.ImagePreprocessing(35, (32, 32), "bicubic", rounding).decode_image(file.getvalue())
    np.testing.assert_array_equal(
        preprocessor_type(35, crop=32).decode_images([file.getvalue()])[0], expected
    )


def test_baseline_jpeg_draft_equals_reduce_jpeg():
    noise = np.random.default_rng(0).integers(0, 256, (320, 400, 3), np.uint8)
    Image.fromarray(noise).save(file := io.BytesIO(), "JPEG")
    expected = bq.ImagePreprocessing(35, (32, 32), "bicubic", reduce_jpeg=True).decode_image(file.getvalue())
    np.testing.assert_array_equal(
        DraftPreprocessor(35, crop=32).decode_images([file.getvalue()])[0], expected
    )
    assert (TimmPreprocessor(35, crop=32).decode_images([file.getvalue()])[0] != expected).any()


@pytest.mark.parametrize(
    ("flags", "is_restricted"), [("avx2 avx512f", True), ("avx2 avx_vnni", True), ("avx2", False)]
)
def test_avx2_restriction_changes_the_cache_key_only_on_a_wider_cpu(monkeypatch, flags, is_restricted):
    monkeypatch.setattr(machine, "_read_cpu_info", {"flags": flags, "model name": "Any"}.get)
    monkeypatch.setattr(machine.os, "environ", {})
    assert machine.get_cpu_name() == "Any"
    machine.restrict_to_avx2()
    assert (machine.is_restricted_to_avx2(), machine.get_cpu_name() != "Any") == (
        is_restricted,
        is_restricted,
    )


def test_measure_in_subprocess_raises_the_childs_error(tmp_path):
    with pytest.raises(FileNotFoundError, match="missing"):
        subprocess_measurement.measure_in_subprocess(
            subprocess_measurement.measure_baseline_quantization, ORT_FLOAT, None, tmp_path / "missing/model"
        )
