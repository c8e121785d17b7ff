"""Checks quantized models against their float models on real data, and against the project's targets."""

import argparse
import dataclasses
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import bigquant_spark as bq
from benchmarks import baseline_tuning, bigquant_models, data, models, report
from benchmarks.baseline_preprocessing import ImagePreprocessor, TensorPreprocessor
from benchmarks.baselines import ORT_FLOAT, Runner
from benchmarks.data import Dataset
from benchmarks.metrics import Accuracy, measure_accuracy
from benchmarks.models import Model
from benchmarks.workloads import parse_positive_integer, select_names


@dataclass(frozen=True)
class Target:
    metric_name: str
    get_value: Callable[[Accuracy], float]
    limit: float
    is_lower_bound: bool = True


@dataclass(frozen=True)
class Check:
    model: Model
    load_dataset: Callable[[int | None], Dataset]  # takes the maximum number of images or texts
    targets: Sequence[Target]
    modes: Sequence[str] = bigquant_models.MODES


@dataclass(frozen=True)
class CheckResult:
    check: str
    mode: str
    metric_name: str
    row_count: int
    value: float
    target: str
    passed: bool
    detail: str = ""


def _require_top1_agreement(limit: float) -> Target:
    return Target("same top-1", lambda accuracy: accuracy.top1_agreement, limit)


def _require_mean_cosine(limit: float) -> Target:
    return Target("mean cosine", lambda accuracy: accuracy.mean_cosine, limit)


def _limit_points_lost(limit: float) -> Target:
    return Target(
        "points lost",
        lambda accuracy: 100 * ((accuracy.float_score or 0) - (accuracy.score or 0)),
        limit,
        False,
    )


_RETAINED_SCORE = Target("retained score", lambda accuracy: accuracy.retained_score, 0.99)
_L2 = Target("L2 error", lambda accuracy: accuracy.relative_error, 0.05, False)
_WORST_COSINE = Target("worst cosine", lambda accuracy: accuracy.worst_cosine, 0.99)
_NO_DATA = ("no-data",)


def _load_images(row_count: int | None) -> Dataset:
    return data.load_images(slice(row_count))


def _make_news_loader(default_row_count: int | None) -> Callable[[int | None], Dataset]:
    return lambda row_count: Dataset(data.load_news()[: row_count or default_row_count])


def _define_text_model(hub_id: str) -> Model:
    return dataclasses.replace(
        models.BERT, name=hub_id.split("/")[1], get_source=lambda: hub_id, get_import_options=dict
    )


def _define_table_check(model: Model) -> Check:
    return Check(model, lambda _: model.load_validation_set(), [_RETAINED_SCORE])


_EMBEDDERS = {
    "bert": "google-bert/bert-base-uncased",
    "distilbert": "distilbert/distilbert-base-uncased",
    "roberta": "FacebookAI/roberta-base",
    "xlm-roberta": "FacebookAI/xlm-roberta-base",
}
_SENTENCE_EMBEDDERS = {
    "mpnet": models.MPNET_ID,
    "modernbert": models.MODERNBERT_ID,
    "multilingual-minilm": "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "e5": "intfloat/e5-small-v2",
}
_SST2 = _define_text_model("distilbert/distilbert-base-uncased-finetuned-sst-2-english")

CHECKS = {
    "resnet50": Check(models.RESNET50, _load_images, [_require_top1_agreement(0.965), _L2]),
    "resnet18": Check(models.RESNET18, _load_images, [_RETAINED_SCORE]),
    "vit": Check(models.VIT, _load_images, [_require_top1_agreement(0.97)], _NO_DATA),
    **{
        m.name: Check(m, _load_images, [_RETAINED_SCORE])
        for m in (models.MOBILENETV2, models.MOBILENETV3, models.EFFICIENTNET)
    },
    **{
        m.name: _define_table_check(m)
        for m in (models.ADULT_NUMERIC, models.ADULT, models.LETTER, models.MOVIELENS)
    },
    "minilm": Check(models.MINILM, _make_news_loader(None), [_require_mean_cosine(0.998), _WORST_COSINE]),
    "minilm-onnx": Check(
        models.MINILM_ONNX, _make_news_loader(500), [_require_mean_cosine(0.998), _WORST_COSINE], _NO_DATA
    ),
    "minilm-stsb": Check(models.MINILM, data.load_stsb, [_limit_points_lost(0.3)], _NO_DATA),
    "distilbert-sst2": Check(_SST2, data.load_sst2, [_limit_points_lost(0.5)], _NO_DATA),
    **{
        name: Check(
            _define_text_model(hub_id), _make_news_loader(200), [_require_mean_cosine(0.995)], _NO_DATA
        )
        for name, hub_id in _EMBEDDERS.items()
    },
    **{
        name: Check(_define_text_model(hub_id), _make_news_loader(200), [_require_mean_cosine(0.998)])
        for name, hub_id in _SENTENCE_EMBEDDERS.items()
    },
}


def _compare_float_with_onnx_runtime(name: str, model: Model) -> CheckResult:
    """The difference from ONNX Runtime on the same tensors, relative to the largest output."""
    rows = tensors = data.slice_rows(model.load_validation_set().rows, slice(8))
    if isinstance(model.preprocessor, ImagePreprocessor):
        rows = model.preprocessor.decode_images(rows)
        tensors = model.preprocessor.normalize_pixels(rows)
    expected = Runner(
        ORT_FLOAT, baseline_tuning.get_converted_path(model, ORT_FLOAT), TensorPreprocessor(), 8
    )(tensors)
    difference = float(
        np.abs(bigquant_models.import_float_model(model).predict(rows) - expected).max()
        / np.abs(expected).max()
    )
    return CheckResult(
        name, "float", "error against ONNX Runtime", 8, difference, "<= 0.0001", difference <= 1e-4
    )


def run_check(name: str, row_count: int | None) -> Iterator[CheckResult]:
    check = CHECKS[name]
    dataset = check.load_dataset(row_count)
    if check.model.family != "text":  # the tests compare text models with transformers
        yield _compare_float_with_onnx_runtime(name, check.model)
    expected = bigquant_models.get_outputs(bigquant_models.import_float_model(check.model), dataset.rows)
    for mode in check.modes:
        quantized = bigquant_models.load_model(bigquant_models.get_quantized_path(check.model, mode))
        accuracy = measure_accuracy(bigquant_models.get_outputs(quantized, dataset.rows), expected, dataset)
        detail = f"L2 error {accuracy.relative_error:.1%}"
        detail += (
            f"; {accuracy.metric} {accuracy.score:.4f}, float {accuracy.float_score:.4f}"
            if accuracy.metric
            else ""
        )
        for target in check.targets:
            value = target.get_value(accuracy)
            passed = value >= target.limit if target.is_lower_bound else value <= target.limit
            requirement = f"{'>=' if target.is_lower_bound else '<='} {target.limit}"
            yield CheckResult(
                name, mode, target.metric_name, accuracy.row_count, value, requirement, passed, detail
            )


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument(
        "checks", nargs="*", help=f"names or patterns, by default all of: {', '.join(CHECKS)}"
    )
    parser.add_argument("--rows", type=parse_positive_integer, help="the maximum number of images or texts")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every metric to this file")
    arguments = parser.parse_args(argv)
    results: list[CheckResult] = []
    for name in select_names(arguments.checks, CHECKS):
        try:
            results.extend(run_check(name, arguments.rows))
        except bq.BigQuantError as error:
            results.append(CheckResult(name, "", "rejected", 0, 0, "", False, str(error)))
    if arguments.json:
        arguments.json.write_text(json.dumps([dataclasses.asdict(result) for result in results], indent=1))
    table_rows = (
        [
            result.check,
            result.mode,
            result.metric_name,
            result.detail,
            f"{result.row_count:,}",
            f"{result.value:.4g}",
            result.target,
            "yes" if result.passed else "NO",
        ]
        for result in results
    )
    header = ["check", "mode", "metric", "detail", "rows", "value", "target", "passed"]
    report.print_table("Accuracy against float", header, table_rows)
    return 0 if all(result.passed for result in results) else 1


if __name__ == "__main__":
    sys.exit(main())
