"""Checks the predictions of quantized task models against those of their float models, on real data."""

import argparse
import functools
import itertools
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

import bigquant_spark as bq
from benchmarks import data, models
from benchmarks.report import print_table
from benchmarks.tasks import entities_baseline
from benchmarks.workloads import select_names

_GENERIC_QUESTIONS = "Who is involved?", "What happened?", "Where did it happen?", "When did it happen?"
# A name in the middle of a sentence, with three words before it and five after.
_NAME_IN_CONTEXT = re.compile(r"((?:[a-z]+ ){3})(?:[A-Z][a-z]+ )+((?:[a-z]+ ){5})")
_QUESTIONS_PER_KIND = 400
# ImageNet classes whose photographs have many objects. DETR takes seconds for each.
_DETR_CLASSES = (
    "restaurant",
    "school_bus",
    "volleyball",
    "rugby_ball",
    "moped",
    "oxcart",
    "stage",
    "trolleybus",
)


@dataclass(frozen=True)
class Check:
    import_model: Callable[[], Any]
    load_rows: Callable[[], list[Any]]
    load_calibration_rows: Callable[[], list[Any]] | None
    min_agreement: float


def _load_descriptions() -> list[str]:
    return list(data.read_table("text/ag-news.csv")["description"])


def _add_generic_questions(contexts: list[str]) -> list[tuple[str, str]]:
    return list(zip(itertools.cycle(_GENERIC_QUESTIONS), contexts))


def _load_questions() -> list[tuple[str, str]]:
    """Half replace a name in their context with "what". The others are generic, and may have no clear answer."""
    contexts = _load_descriptions()
    specific = [
        (f"{match[1].capitalize()}what {match[2].strip()}?", context)
        for context in contexts
        if (match := _NAME_IN_CONTEXT.search(context))
    ]
    return specific[:_QUESTIONS_PER_KIND] + _add_generic_questions(contexts[:_QUESTIONS_PER_KIND])


def _load_images(selection: slice) -> list[bytes]:
    return data.load_images(selection).rows


def _load_multi_object_images() -> list[bytes]:
    directory = data.get_data_path("imagenet")
    return [path.read_bytes() for name in _DETR_CLASSES for path in directory.glob(f"*_{name}.JPEG")]


def _define_detector_check(model: models.Model, layout: str, **options: Any) -> Check:
    def import_model() -> Any:
        all_options = model.get_import_options() | options
        return bq.import_model(model.get_onnx_path(), **all_options, postprocessor=bq.Detections(layout))

    return Check(import_model, lambda: _load_images(slice(64, None)), lambda: _load_images(slice(64)), 0.98)


def _define_embedder_check(hub_id: str) -> Check:
    return Check(functools.partial(bq.import_model, hub_id), lambda: _load_images(slice(32)), None, 0.998)


CHECKS = {
    "entities": Check(
        functools.partial(bq.import_model, entities_baseline.HUB_ID),
        lambda: data.load_news()[:500],
        lambda: data.load_news()[-128:],
        0.98,
    ),
    "answers": Check(
        functools.partial(bq.import_model, "distilbert/distilbert-base-cased-distilled-squad"),
        _load_questions,
        lambda: _add_generic_questions(_load_descriptions()[-128:]),
        0.97,
    ),
    "ultraface": _define_detector_check(models.ULTRAFACE, "ssd"),
    "fastestdet": _define_detector_check(models.FASTESTDET, "fastestdet", channels="BGR"),
    "detr": Check(
        functools.partial(bq.import_model, "facebook/detr-resnet-50"), _load_multi_object_images, None, 0.98
    ),
    "dinov2": _define_embedder_check("facebook/dinov2-small"),
    "siglip": _define_embedder_check("google/siglip-base-patch16-224"),
}


def _predict_rows(model: Any, rows: list[Any]) -> pa.Array:
    columns = zip(*rows, strict=True) if isinstance(rows[0], tuple) else [rows]
    return model.score_arrow([pa.array(column) for column in columns]).result.field("prediction")


def _measure_agreement(model: Any, expected: pa.Array, actual: pa.Array) -> tuple[str, int, float]:
    """The metric's name, the number of items that it compares, and its value."""
    if name := getattr(model.postprocessor, "agreement_name", None):
        counts = model.postprocessor.count_agreement(expected, actual)
        return name, counts.item_count, counts.agreement
    cosines = data.compute_cosines(np.array(expected.to_pylist()), np.array(actual.to_pylist()))
    return "mean_cosine", len(cosines), float(cosines.mean())


def run_check(check: Check) -> Iterator[tuple[str, str, int, float]]:
    """The quantization mode and the result of `_measure_agreement`, for each mode."""
    float_model = check.import_model()
    rows = check.load_rows()
    expected = _predict_rows(float_model, rows)
    calibrations: dict[str, list[Any] | None] = {"no-data": None}
    if check.load_calibration_rows:
        calibrations["calibrated"] = check.load_calibration_rows()
    for mode, calibration in calibrations.items():
        actual = _predict_rows(bq.quantize(float_model, calibration=calibration), rows)
        yield mode, *_measure_agreement(float_model, expected, actual)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tasks.accuracy", description=__doc__)
    parser.add_argument(
        "checks", nargs="*", help=f"names or patterns, by default all of: {', '.join(CHECKS)}"
    )
    table_rows = []
    has_passed = True
    for name in select_names(parser.parse_args(argv).checks, CHECKS):
        limit = CHECKS[name].min_agreement
        for mode, metric, item_count, value in run_check(CHECKS[name]):
            has_passed &= value >= limit
            table_rows.append([name, mode, metric, f"{item_count:,}", f"{value:.4f}", f">= {limit}"])
    print_table("Tasks against float", ["check", "mode", "metric", "items", "value", "target"], table_rows)
    return 0 if has_passed else 1


if __name__ == "__main__":
    sys.exit(main())
