"""The benchmark cases: each is a workload, a scenario, a row count and the interfaces to time."""

from collections.abc import Iterator
from dataclasses import dataclass

from benchmarks.bigquant_models import CALIBRATED, MODES
from benchmarks.results import TWO_THREADS
from benchmarks.workloads import WORKLOADS, Workload

Variant = tuple[str, str]  # a quantization mode and an interface


@dataclass(frozen=True)
class Case:
    workload: Workload
    scenario: str  # "predict", "spark", "submit", "start" or "quantize"
    variants: tuple[Variant, ...]
    row_count: int | None = (
        None  # None selects the workload's default, which is enough to reach its peak throughput
    )

    @property
    def name(self) -> str:
        suffix = f"/{self.row_count}" if self.row_count else ""
        return f"{self.workload.name}/{self.scenario}{suffix}"


@dataclass(frozen=True)
class Headline:
    title: str
    one_thread: str  # a case's name
    end_to_end: str
    interface: str


HEADLINES = (
    Headline("ResNet-50", "resnet50/predict", "resnet50-jpeg/spark/200", "score"),
    Headline("ResNet-18", "resnet18/predict", "resnet18-jpeg/spark/400", "score"),
    Headline("MiniLM-L6", "minilm/predict", "minilm/spark/1000", "score"),
    Headline("MLP 256-1024-512-256-10", "mlp/predict", "mlp/spark/1000000", "score_files"),
)


def _list_all_modes(*interfaces: str) -> tuple[Variant, ...]:
    return tuple((mode, interface) for interface in interfaces for mode in MODES)


def _list_calibrated(*interfaces: str) -> tuple[Variant, ...]:
    return tuple((CALIBRATED, interface) for interface in interfaces)


# All of Spark's interfaces call one function in the worker, so a second mode adds nothing to most of them.
_ALL_SPARK_VARIANTS = _list_all_modes("score") + _list_calibrated("score_files", "predict_udf", "ML stage")
_MAIN_SPARK_VARIANTS = _list_all_modes("score") + _list_calibrated("score_files")

# One workload of each model family runs through every interface at every size.
_FAMILIES = ("resnet18-jpeg", "vit-tiny-jpeg", "minilm", "mlp", "lstm")
_SMALL_MODELS = ("mlp-odd", "gru", "adult", "letter", "movielens")
_ONE_ROW = ("resnet50", "vit", "mobilenetv2", "mobilenetv3", "efficientnet", "densenet", "bert", "distilbert")
_LARGE_IN_PREDICT = {"mlp": 50_000, "lstm": 2048, "adult": 400_000, "letter": 500_000, "movielens": 1_000_000}
_LARGE_IN_SPARK = (
    ("resnet50-jpeg", 200, _MAIN_SPARK_VARIANTS),
    ("resnet18-jpeg", 400, _MAIN_SPARK_VARIANTS + _list_calibrated("predict_udf")),
    ("minilm", 1000, _MAIN_SPARK_VARIANTS + _list_calibrated("predict_udf")),
    ("mlp", 1_000_000, _list_all_modes("score_files")),
    ("mlp", 100_000, _ALL_SPARK_VARIANTS),
    ("vit-tiny-jpeg", 250, _list_calibrated("score")),
    ("lstm", 5000, _MAIN_SPARK_VARIANTS + _list_calibrated("predict_udf")),
    ("letter", 300_000, _MAIN_SPARK_VARIANTS + _list_calibrated("predict_udf")),
    ("resnet18-12mp", 16, _list_calibrated("score", "score_files")),
    ("resnet18-12mp-reduced", 48, _list_calibrated("score", "score_files")),
)


def _iterate_cases() -> Iterator[Case]:
    def make_case(
        name: str, scenario: str, variants: tuple[Variant, ...], row_count: int | None = None
    ) -> Case:
        return Case(WORKLOADS[name], scenario, variants, row_count)

    for name in WORKLOADS:
        yield make_case(name, "predict", _list_all_modes("predict") + _list_calibrated(TWO_THREADS))
        if name in (*_FAMILIES, *_SMALL_MODELS, *_ONE_ROW):
            yield make_case(name, "predict", _list_all_modes("predict"), 1)
        if name in (*_FAMILIES, *_SMALL_MODELS):
            yield make_case(name, "predict", _list_all_modes("predict"), 100)
        if name in _LARGE_IN_PREDICT:
            yield make_case(name, "predict", _list_all_modes("predict"), _LARGE_IN_PREDICT[name])
    # The small jobs come first, and warm the JVM further for the large ones.
    yield from (
        make_case(name, "spark", _ALL_SPARK_VARIANTS, row_count)
        for name in _FAMILIES
        for row_count in (1, 100)
    )
    yield from (
        make_case(name, "spark", variants, row_count) for name, row_count, variants in _LARGE_IN_SPARK
    )
    yield from (make_case(name, "submit", _list_calibrated("spark-submit"), 100) for name in _FAMILIES)
    for scenario in ("start", "quantize"):
        yield from (
            make_case(name, scenario, _list_all_modes(scenario)) for name in ("resnet50-jpeg", *_FAMILIES)
        )


CASES = {case.name: case for case in _iterate_cases()}
