"""The README's chart: the headline models end to end, beside the baselines."""

from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from benchmarks.bigquant_models import CALIBRATED
from benchmarks.cases import HEADLINES
from benchmarks.report import format_number
from benchmarks.results import Results

# The background is the page's, so each color needs contrast with both white and near black.
_TEXT_COLOR, _BIGQUANT_COLOR, _BEST_BASELINE_COLOR, _FLOAT_BASELINE_COLOR = (
    "#747c86",
    "#2f7de1",
    "#8c959f",
    "#8c959f80",
)
_STYLE: Any = {
    "text.color": _TEXT_COLOR,
    "ytick.labelcolor": _TEXT_COLOR,
    "font.size": 10,
    "svg.hashsalt": "bigquant",
}
_ENGINES = {"ort": "ONNX Runtime", "openvino": "OpenVINO", "ctranslate2": "CTranslate2"}


def _get_baseline_title(name: str) -> str:
    engine, precision, *_ = name.split("-")
    return f"{_ENGINES[engine]} {precision}"


def draw_chart(results: Results, path: Path) -> None:
    comparisons = {
        h: comparison for h in HEADLINES if (comparison := results.find_comparison(h.end_to_end, h.interface))
    }
    if not comparisons:
        raise SystemExit(f"The chart needs the results of {', '.join(h.end_to_end for h in HEADLINES)}.")
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(8, 0.4 + 1.05 * len(comparisons)), layout="constrained")
        figure.suptitle("Rows per second in Spark, end to end on two cores", fontweight="bold")
        panels = figure.subplots(len(comparisons), squeeze=False)[:, 0]
        for axes, (headline, comparison) in zip(panels, comparisons.items(), strict=True):
            result = comparison.result
            baselines = [baseline for baseline in (result.best_baseline, result.float_baseline) if baseline]
            speeds = [
                result.get_metric(entry) for entry in (comparison.entries_by_mode[CALIBRATED], *baselines)
            ]
            names = ["bigquant_spark", *(_get_baseline_title(baseline.name) for baseline in baselines)]
            bars = axes.barh(
                range(len(names)),
                speeds,
                0.78,
                color=[_BIGQUANT_COLOR, _BEST_BASELINE_COLOR, _FLOAT_BASELINE_COLOR],
                tick_label=names,
            )
            axes.bar_label(bars, [format_number(speed) for speed in speeds], padding=4)
            axes.get_yticklabels()[0].set(color=_BIGQUANT_COLOR, fontweight="bold")
            axes.set_title(f"{headline.title}, through {headline.interface}", loc="left", fontsize=10, pad=3)
            axes.set(xlim=(0, 1.13 * max(speeds)), xticks=[], frame_on=False)
            axes.invert_yaxis()
            axes.tick_params(length=0)
        figure.savefig(path, transparent=True, metadata={"Date": None})
