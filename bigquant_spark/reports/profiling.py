"""`profile`: times the plan that a model really runs, on one thread of this CPU."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bigquant_spark.graph import Graph
from bigquant_spark.model import Model
from bigquant_spark.native import kernel_set
from bigquant_spark.ops import GraphBuilder, infer_types
from bigquant_spark.ops.analysis import count_macs
from bigquant_spark.quantization.calibration.dataset import Dataset
from bigquant_spark.quantization.cost_model import count_rows_in_budget
from bigquant_spark.quantization.weights.conversion import quantize_to_int8, quantize_to_int16
from bigquant_spark.reports.content import Column, Table, format_count, format_percent
from bigquant_spark.reports.records import LayerRecord, build_layer_table, describe_layers
from bigquant_spark.reports.report import Report
from bigquant_spark.runtime import Batch, Session
from bigquant_spark.runtime.float_fallback import convert_to_float
from bigquant_spark.runtime.plan_description import StepTiming

# Each time is the shortest of this many runs, on as many rows as the budget allows.
_RUN_COUNT = 3
_MAC_BUDGET = 5e9
_MIN_ROWS = 2
_MAX_ROWS = 4096
_MIN_SECONDS = 1e-9  # a coarse clock can measure zero
# Peak throughput is that of a linear layer whose weights stay in cache.
_PEAK_ROWS = 960
_PEAK_INPUTS = 1024
_PEAK_OUTPUTS = 384
_OPERATIONS_PER_MAC = 2
_MIXED_PRECISION = "mixed"


@dataclass(frozen=True)
class LayerTimeRecord(LayerRecord):
    """One layer, or the layers of a fused block, which run as one step and so have one time."""

    seconds: float  # for one row
    share_of_time: float
    operations_per_second: float | None
    share_of_peak: float | None
    layer_names: list[str]
    kernels: list[str]  # those of its steps in the plan


@dataclass(frozen=True, repr=False)
class Profile(Report):
    """The result of `profile`."""

    kernel_set: str
    rows: int
    synthetic: bool  # whether the rows were synthetic
    rows_per_second: float  # without preprocessing
    speedup: float | None  # over the same layers in float32; None for a float model
    peaks: dict[str, float]  # peak operations per second, by precision
    layers: list[LayerTimeRecord]

    title = "Time on one thread"

    def format_summary(self) -> dict[str, str]:
        summary = {
            "Kernel set": self.kernel_set,
            "Rows": f"{format_count(self.rows)} synthetic" if self.synthetic else format_count(self.rows),
            "Rows per second": f"{self.rows_per_second:,.1f}, without preprocessing",
        }
        if self.speedup:
            summary["Speedup over float32"] = f"{self.speedup:.2f}"
        summary["Time in float layers"] = format_percent(self._sum_time_fractions("float32"))
        if mixed_fraction := self._sum_time_fractions(_MIXED_PRECISION):
            summary["Time in mixed-precision blocks"] = format_percent(mixed_fraction)
        summary["Peak, Gop/s"] = ", ".join(f"{peak / 1e9:.0f} in {name}" for name, peak in self.peaks.items())
        return summary

    def build_tables(self) -> list[Table]:
        table = build_layer_table(
            "Layers",
            self.layers,
            Column("µs per row", "seconds", lambda seconds: f"{seconds * 1e6:,.2f}"),
            Column("Time", "share_of_time", "{:.1%}".format, has_chart=True),
            Column("Gop/s", "operations_per_second", lambda rate: f"{rate / 1e9:.1f}"),
            Column("Of peak", "share_of_peak", "{:.0%}".format, has_chart=True),
        )
        return [table]

    def _sum_time_fractions(self, precision: str) -> float:
        return sum(layer.share_of_time for layer in self.layers if layer.precision == precision)


def profile(model: Model, rows: Any = None) -> Profile:
    """Measures a model's throughput, and the time of each layer or fused block.

    Args:
        model: A float or quantized model.
        rows: Rows in any form that `predict` takes, of which the first are used. The default is synthetic rows.
            Real rows are better, because without VNNI the speed depends on the values.

    Returns:
        A report that prints as tables, and has `to_json()` and `to_html()`.

    Raises:
        InputError: `rows` is empty or has an invalid row.
    """
    graph = model.graph
    max_rows = count_rows_in_budget(graph, _MAC_BUDGET, _MIN_ROWS, _MAX_ROWS)
    if rows is None:
        batches = [model.preprocessor.make_synthetic_batch(graph, max_rows)]
    else:
        dataset = Dataset(model, rows)
        batches = list(dataset.iterate_batches("Reading rows", np.arange(min(max_rows, dataset.row_count))))
    row_count = sum(batch.row_count for batch in batches)
    peaks = _measure_peak_throughput()
    layers = _describe_layer_times(graph, batches, peaks)
    seconds = _time_graph(graph, batches)
    is_quantized = any(node.precision != "float32" for node in graph.nodes)
    return Profile(
        kernel_set=kernel_set().name,
        rows=row_count,
        synthetic=rows is None,
        rows_per_second=row_count / seconds,
        speedup=_time_graph(convert_to_float(graph), batches) / seconds if is_quantized else None,
        peaks=peaks,
        layers=layers,
    )


def _describe_layer_times(
    graph: Graph, batches: list[Batch], peaks: Mapping[str, float]
) -> list[LayerTimeRecord]:
    timings = _time_steps(graph, batches)
    total_seconds = sum(timing.seconds for timing in timings)
    row_count = sum(batch.row_count for batch in batches)
    operations = _count_operations(graph, batches)
    layers = {layer.name: layer for layer in describe_layers(graph)}

    # Each layer is a block of its own, unless a step fuses it with others.
    block_by_layer: dict[str, tuple[str, ...]] = {name: (name,) for name in layers}
    for step, _ in timings:
        if len(step.nodes) > 1:
            block_by_layer |= dict.fromkeys(step.nodes, step.nodes)
    timings_by_block: dict[tuple[str, ...], list[StepTiming]] = {
        block: [] for block in block_by_layer.values()
    }
    for timing in timings:
        timings_by_block[block_by_layer[timing.step.nodes[0]]].append(timing)

    def describe_block(names: tuple[str, ...]) -> LayerTimeRecord:
        seconds = sum(timing.seconds for timing in timings_by_block[names])
        operation_count = sum(operations[name] for name in names)
        seconds_at_peak = sum(operations[name] / peaks[layers[name].precision] for name in names)
        has_rate = operation_count > 0 and seconds > 0
        return LayerTimeRecord(
            **vars(_merge_layers([layers[name] for name in names])),
            seconds=seconds / row_count,
            share_of_time=seconds / (total_seconds or 1),
            operations_per_second=operation_count / seconds if has_rate else None,
            share_of_peak=seconds_at_peak / seconds if has_rate else None,
            layer_names=list(names),
            kernels=[timing.step.kernel for timing in timings_by_block[names]],
        )

    return list(map(describe_block, timings_by_block))


def _merge_layers(layers: Sequence[LayerRecord]) -> LayerRecord:
    """A layer without weights, such as a pool, does not count towards a block's precision."""
    precisions = {layer.precision for layer in layers if layer.weighted} or {layers[0].precision}
    return LayerRecord(
        name=" + ".join(layer.name for layer in layers),
        op="+".join(layer.op for layer in layers),
        precision=precisions.pop() if len(precisions) == 1 else _MIXED_PRECISION,
        why="; ".join(dict.fromkeys(layer.why for layer in layers if layer.why)),
        output=layers[-1].output,
        weighted=any(layer.weighted for layer in layers),
        bytes=sum(layer.bytes for layer in layers),
        multiplies=sum(layer.multiplies for layer in layers),
        native=all(layer.native for layer in layers),
    )


def _count_operations(graph: Graph, batches: list[Batch]) -> dict[str, int]:
    types = infer_types(graph)
    operations = {}
    for node in graph.nodes:
        output_type = types[node.output]
        item_count = sum(batch.get_array_shape(output_type)[0] for batch in batches)
        operations[node.name] = _OPERATIONS_PER_MAC * item_count * count_macs(node, output_type)
    return operations


def _time_steps(graph: Graph, batches: list[Batch]) -> list[StepTiming]:
    with Session(graph) as session:
        runs = [session.time_steps(batches) for _ in range(_RUN_COUNT)]
    return [min(timings, key=lambda timing: timing.seconds) for timings in zip(*runs, strict=True)]


def _time_graph(graph: Graph, batches: list[Batch]) -> float:
    """Returns thread CPU seconds, which include copying inputs and outputs and retrying saturated rows."""
    run_seconds = []
    with Session(graph) as session:
        for _ in range(_RUN_COUNT):
            start = time.thread_time()
            for batch in batches:
                session.run(batch, threads=1)
            run_seconds.append(time.thread_time() - start)
    return max(min(run_seconds), _MIN_SECONDS)


def _measure_peak_throughput() -> dict[str, float]:
    """Returns operations per second by precision. The input is zeros, as some kernels are faster on small values."""
    builder = GraphBuilder()
    x = builder.add_input("x", "float32", (_PEAK_INPUTS,))
    y = builder.add_node("linear", x, weights={"weight": np.ones((_PEAK_OUTPUTS, _PEAK_INPUTS))})
    float_graph = builder.build_graph({"y": y})
    graphs = {
        "int8": quantize_to_int8(float_graph, float_layers={}, statistics={}),
        "int16": quantize_to_int16(float_graph, float_layers={}, reason="", is_tabular=False),
        "float32": float_graph,
    }
    batches = [Batch({"x": np.zeros((_PEAK_ROWS, _PEAK_INPUTS), np.float32)})]
    operation_count = _OPERATIONS_PER_MAC * _PEAK_ROWS * _PEAK_INPUTS * _PEAK_OUTPUTS
    peaks = {}
    for precision, graph in graphs.items():
        seconds = sum(timing.seconds for timing in _time_steps(graph, batches))
        peaks[precision] = operation_count / max(seconds, _MIN_SECONDS)
    return peaks
