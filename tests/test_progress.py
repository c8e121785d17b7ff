from types import SimpleNamespace

import pytest
from support import networks

import bigquant_spark as bq
from bigquant_spark import progress
from bigquant_spark.progress import show_progress


@pytest.mark.parametrize("is_terminal", [False, True])
def test_quantize_shows_progress_only_on_a_terminal(is_terminal, monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1" if is_terminal else "0")
    monkeypatch.setenv("TERM", "xterm")
    bq.quantize(networks.build_cnn(), networks.make_images(16))
    output = capsys.readouterr()
    assert not output.out
    assert bool(output.err) == is_terminal
    assert ("Calibrating" in output.err) == is_terminal


def test_progress_with_a_log_unit_logs_every_tenth_and_the_time_left(monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "0")
    with show_progress("Scoring", log_unit="rows") as update_progress:
        for completed in range(3500, 5001, 100):  # as after a resume, at 10 rows per second
            monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda now=completed / 10: now))
            update_progress(completed, 5000)
    assert capsys.readouterr().err.splitlines() == [
        "Scoring: 3,500 of 5,000 rows done",
        "Scoring: 4,000 of 5,000 rows done, 0:01:40 left",
        "Scoring: 4,500 of 5,000 rows done, 0:00:50 left",
        "Scoring: 5,000 of 5,000 rows done",
    ]
