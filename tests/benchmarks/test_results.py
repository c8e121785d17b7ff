"""The benchmark cases, and the tables and chart that their timings become."""

from xml.etree import ElementTree

import pytest

from benchmarks import report, suite
from benchmarks.baselines import BASELINES
from benchmarks.cases import CASES, HEADLINES
from benchmarks.predict_benchmark import Options
from benchmarks.results import TWO_THREADS, BenchmarkResult, CaseResult, Entry, Results


def make_result(workload, calibrated, no_data, interface="predict"):
    entries = [
        Entry("calibrated", interface, rounds=[calibrated, calibrated, 50]),
        Entry("no-data", interface, accurate=False, rounds=[no_data]),
        Entry("calibrated", TWO_THREADS, rounds=[calibrated / 2]),
        Entry("ort-int8-static", accurate=False, eligible=False, rounds=[0.1]),
        Entry("openvino-int8", rounds=[2]),
        Entry("ort-float32", rounds=[4]),
    ]
    return BenchmarkResult(workload, 1000, entries)


def make_results(results):
    return Results(
        {
            name: CaseResult({"CPU": "Any CPU", "Kernels": "avx2"}, [result])
            for name, result in results.items()
        }
    )


def test_cases_cover_every_interface_size_and_mode_for_each_family():
    interfaces = {
        "predict",
        "score",
        "score_files",
        "predict_udf",
        "ML stage",
        "spark-submit",
        "start",
        "quantize",
    }
    for family in BASELINES:
        cases = [case for case in CASES.values() if case.workload.model.family == family]
        variants = {variant for case in cases for variant in case.variants}
        assert {interface for _, interface in variants} >= interfaces
        assert {mode for mode, _ in variants} == {"calibrated", "no-data"}
        sizes = {case.row_count for case in cases if case.row_count}
        assert {1, 100} <= sizes and max(sizes) >= 200


def test_headlines_name_existing_cases():
    for headline in HEADLINES:
        assert ("calibrated", "predict") in CASES[headline.one_thread].variants
        assert ("calibrated", headline.interface) in CASES[headline.end_to_end].variants


def test_speed_table_compares_with_the_best_accurate_baseline_worst_first():
    _, rows = report.build_speed_table(
        make_results({"a": make_result("even", 1.6, 1.6), "b": make_result("uneven", 1, 4)})
    )
    assert [row[0] for row in rows] == ["uneven", "even"]
    assert rows[0][2:] == [
        "1,000",
        "1,000 / 250†",
        "2.00 / 0.50",
        "4.00 / 1.00",
        "openvino-int8, 500",
        "2.00",
    ]


def test_run_cases_resumes_from_its_file_and_continues_after_a_failure(tmp_path, monkeypatch):
    executed = []
    failing = {"b"}
    setup = {"build": "1"}

    def prepare_case(name, options):
        executed.append(name)
        if name in failing:
            raise RuntimeError(name)
        return lambda: [make_result(name, 1, 1)]

    def run_cases(names, rerun=False):
        executed.clear()
        return suite.run_cases(names, Options(), tmp_path / "results.json", rerun), "".join(executed)

    monkeypatch.setattr(suite, "_prepare_case", prepare_case)
    monkeypatch.setattr(suite, "_describe_setup", lambda options: dict(setup))
    assert run_cases("abc") == (False, "abc")
    failing.clear()
    assert run_cases("abc") == (True, "b")
    assert run_cases("c", rerun=True) == (True, "c")
    setup["build"] = "2"
    assert run_cases("ab") == (True, "ab")
    assert Results.read(tmp_path / "results.json").list_results() == [
        make_result(name, 1, 1) for name in "acb"
    ]


def test_update_docs_replaces_only_this_cpus_table_and_writes_its_results_page(tmp_path):
    other_table = "<!-- other-neon -->\nunchanged\n<!-- end -->\n"
    page = tmp_path / "benchmarks.md"
    page.write_text(f"{other_table}<!-- any-cpu-avx2 -->\nstale\n<!-- end -->\nAfter\n")
    (tmp_path / "results").mkdir()
    results = make_results({HEADLINES[0].one_thread: make_result("resnet50", 1, 1)})
    report.update_docs(results, tmp_path)
    updated = page.read_text()
    assert updated.startswith(other_table) and updated.endswith("\n<!-- end -->\nAfter\n")
    assert "| ResNet-50 | one thread |" in updated and "stale" not in updated
    assert "| resnet50 | predict |" in (tmp_path / "results/any-cpu-avx2.md").read_text()
    report.update_docs(results, tmp_path)
    assert page.read_text() == updated


def test_the_chart_labels_each_bar_with_its_speed(tmp_path):
    chart = pytest.importorskip("benchmarks.chart")
    chart.draw_chart(
        make_results({HEADLINES[0].end_to_end: make_result("any", 1.25, 9, "score")}),
        path := tmp_path / "a.svg",
    )
    parser = ElementTree.XMLParser(target=ElementTree.TreeBuilder(insert_comments=True))
    texts = {node.text.strip() for node in ElementTree.parse(path, parser).iter(ElementTree.Comment)}
    assert {"bigquant_spark", "800", "OpenVINO int8", "500", "ONNX Runtime float32", "250"} <= texts
