"""The audit: its sample and figures, from collectors that run in this process, and its effect on a job."""

from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
from support.job_inputs import ROWS_PER_FILE, write_input
from support.networks import build_mlp, make_features
from support.small_models import build_text_model
from support.task_models import import_embedder, make_sentences

import bigquant_spark as bq
from bigquant_spark import cli
from bigquant_spark.ops import GraphBuilder
from bigquant_spark.preprocessing.arrow import build_nested_array
from bigquant_spark.preprocessing.categorical import Categories
from bigquant_spark.spark.job.audit import Audit
from bigquant_spark.spark.job.audit_sample import AuditCollector, AuditSample
from bigquant_spark.spark.job.row_hashes import hash_columns, hash_tensors, hash_tensors_coarsely


@pytest.fixture(scope="module")
def models():
    float_model = build_mlp()
    return bq.quantize(float_model, make_features(2000)), float_model


def collect_parts(audit, model, columns, split_count=1, batch_rows=1000, knows_row_count=True):
    row_count = len(columns[0])
    rules = audit.create_sample_rules(row_count if knows_row_count else None)
    parts = []
    for indices in np.array_split(np.arange(row_count), split_count):
        collector = AuditCollector(SimpleNamespace(get_model=lambda: model), rules)
        for start in range(0, len(indices), batch_rows):
            collector.add_batch([column.take(indices[start : start + batch_rows]) for column in columns])
        parts.append(collector.to_bytes())
    return parts


def test_sample_is_independent_of_splits_batches_order_and_column_type(models, rng):
    model, float_model = models
    rows = make_features(20_000, seed=2)
    audit = Audit(model, float_model, 0.1)
    expected = AuditSample.from_parts(collect_parts(audit, model, [build_nested_array(rows)])).merge_rows()
    shuffled = build_nested_array(rng.permutation(rows).astype(np.float64))
    actual = AuditSample.from_parts(collect_parts(audit, model, [shuffled], 7, 333)).merge_rows()
    assert 1850 < len(expected) < 2150
    assert actual.to_pylist() == expected.to_pylist()


def test_rows_with_equal_coarse_hashes_are_sampled_as_distinct_rows(models, rng):
    model, float_model = models
    rows = np.ones_like(make_features(500))
    rows[:, 1::2] = rng.choice([-1, 1], rows[:, 1::2].shape)
    assert len(set(hash_tensors_coarsely([rows]))) == 2
    parts = collect_parts(Audit(model, float_model), model, [build_nested_array(rows)], 3, 50)
    assert len(AuditSample.from_parts(parts).merge_rows()) == len(np.unique(rows, axis=0))


def test_observing_the_scorer_gives_the_same_part_as_a_separate_pass(models):
    model, float_model = models
    audit = Audit(model, float_model, 0.05)
    columns = [pa.array(column) for column in make_features(30_000).T]
    collector = AuditCollector(SimpleNamespace(get_model=lambda: model), audit.create_sample_rules(30_000))
    model.score_arrow(columns, threads=2, observe_batch=collector.start_batch(columns))
    assert audit.evaluate([collector.to_bytes()]) == audit.evaluate(collect_parts(audit, model, columns))


def test_figures_equal_those_of_compare(models):
    model, float_model = models
    rows = make_features(700, seed=3)
    column = pa.concat_arrays([build_nested_array(rows), pa.array([None, [1.0]], pa.list_(pa.float32()))])
    audit = Audit(model, float_model, 1)
    result, reason = audit.evaluate(collect_parts(audit, model, [column], 3))
    expected = bq.compare(float_model, model, rows)
    assert (result["rows"], result["passed"], reason) == (700, True, None)
    assert result["relative_error"] == pytest.approx(expected.relative_error)
    assert [figure["value"] for figure in result["figures"]] == pytest.approx(
        [f.value for f in expected.figures]
    )

    strict_audit = Audit(model, float_model, 1, tolerance=expected.relative_error * 0.99)
    result, reason = strict_audit.evaluate(collect_parts(strict_audit, model, [column]))
    assert not result["passed"] and "over the tolerance" in reason


@pytest.mark.parametrize("knows_row_count", [True, False])
def test_small_input_gets_the_minimum_sample(models, knows_row_count):
    model, float_model = models
    audit = Audit(model, float_model)
    parts = collect_parts(audit, model, [build_nested_array(make_features(9000))], 4, 1000, knows_row_count)
    assert audit.evaluate(parts)[0]["rows"] == 1000


def test_repeated_outlier_is_counted_in_all_rows(models):
    model, float_model = models
    rows = make_features(10_000) / 2
    rows[::4] = -999
    audit = Audit(model, float_model)
    result, _ = audit.evaluate(collect_parts(audit, model, [build_nested_array(rows)], 3))
    assert (result["counted_rows"], result["out_of_range_fraction"]) == (10_000, 0.25)


def test_unknown_categories_are_counted_by_input(rng):
    builder = GraphBuilder()
    outputs = {
        name: builder.add_node(
            "embedding", builder.add_input(name, "int32", ()), weights={"weight": np.eye(3)}
        )
        for name in ("color", "size")
    }
    model = bq.FloatModel(builder.build_graph(outputs), Categories(("color", "size"), ("red", "small")))
    columns = [pa.array(["red", "teal", "mauve", None] * 500), pa.array(["small"] * 2000).dictionary_encode()]
    audit = Audit(model, model)
    result, _ = audit.evaluate(collect_parts(audit, model, columns, 2))
    assert result["unknown_categories"] == {"color": 1000, "size": 0}
    assert (result["rows"], result["out_of_range_fraction"]) == (2, None)  # all unknown values have one code


def test_text_sample_is_independent_of_splits():
    model = build_text_model().with_options(prefix="a ")
    texts = pa.array([None, *(f"a b {index}" for index in range(3000))])
    audit = Audit(model, build_text_model(int8=False), tolerance=100)
    results = [audit.evaluate(collect_parts(audit, model, [texts], count)) for count in (1, 5)]
    assert results[0] == results[1]
    assert results[0][0]["rows"] == 32


def test_input_without_a_valid_row_passes(models):
    audit = Audit(*models)
    for parts in [], collect_parts(audit, models[0], [pa.nulls(3, pa.list_(pa.float32()))]):
        result, reason = audit.evaluate(parts)
        assert (result["rows"], reason) == (0, None)


def test_invalid_arguments_are_rejected(models):
    model, float_model = models
    cases = [
        ((model,), "is quantized"),
        ((build_mlp((3, 2)),), "differ in their inputs"),
        ((float_model, 0), "audit_fraction"),
        ((float_model, 0.1, float("nan")), "audit_tolerance"),
    ]
    for arguments, message in cases:
        with pytest.raises(bq.InputError, match=message):
            Audit(model, *arguments)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.uint8])
def test_one_hot_rows_have_distinct_uniform_hashes(dtype):
    hashes = hash_tensors([np.eye(1001, dtype=dtype)])
    assert len(set(hashes)) == 1001
    assert np.bincount((hashes >> 62).astype(int)).min() > 200


def test_column_hash_depends_only_on_the_row():
    values = [[1, 2], [2, 1], [], [1, None], [1, 2, 0], [3]]
    columns = [pa.array(values), pa.array([{"data": bytes([len(value)])} for value in values])]
    hashes = hash_columns(columns)
    assert len(set(hashes)) == len(values)
    assert [hash_columns([column[row : row + 1] for column in columns])[0] for row in range(6)] == list(
        hashes
    )


@pytest.mark.classic
@pytest.mark.slow
def test_job_past_the_tolerance_exits_with_3_and_keeps_the_earlier_output(spark, models, tmp_path, capsys):
    model, float_model = models
    model.save(tmp_path / "model.bq")
    float_model.save(tmp_path / "float.bq")
    source, output = write_input(tmp_path / "input", 0, 1, 2), tmp_path / "output"
    options = {"columns": "features", "audit_model": float_model, "overwrite": True}
    audit = bq.run_job(spark, model, source, output, **options).audit
    assert (audit["rows"], audit["passed"]) == (3 * ROWS_PER_FILE, True)
    assert bq.run_job(spark, model, source, output, udf="arrow", **options).audit == audit
    contents = {path: path.read_bytes() for path in output.iterdir()}

    arguments = ["score", "--input", source, "--output", str(output), "--column", "features", "--overwrite"]
    arguments += ["--model", str(tmp_path / "model.bq"), "--audit-model", str(tmp_path / "float.bq")]
    assert cli.main([*arguments, "--audit-tolerance", str(audit["relative_error"] / 2)]) == 3
    printed = capsys.readouterr()
    assert "Audit: " in printed.out and "over the tolerance" in printed.err
    assert {path: path.read_bytes() for path in output.iterdir() if path.is_file()} == contents


@pytest.mark.parametrize(
    ("options", "is_nested"),
    [
        ({"chunking": bq.Chunking(overlap=1, max_tokens=6)}, False),
        ({"postprocessor": bq.Embedding(dimensions=8, dtype="binary")}, False),
        ({"prefix": "query "}, True),
    ],
)
def test_float_model_without_the_task_options_audits_a_task(options, is_nested):
    float_model = import_embedder()
    model = bq.quantize(float_model).with_options(**options)
    sentences = list(dict.fromkeys(make_sentences(20)))
    column = pa.array([[sentence, "cat"] for sentence in sentences] if is_nested else sentences)
    audit = Audit(model, float_model)
    result, _ = audit.evaluate(collect_parts(audit, model, [column], 2))
    expected = bq.compare(float_model.with_options(**options), model, column)
    assert result["rows"] == len(sentences)
    assert result["relative_error"] == pytest.approx(expected.relative_error)
