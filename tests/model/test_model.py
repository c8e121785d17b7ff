import copy
import gc
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
from pyspark import cloudpickle
from support.small_models import KINDS, LABELS, build_identity_model, build_tabular_model, make_tabular_rows

from bigquant_spark.errors import InputError, ModelError, ReleasedError
from bigquant_spark.native import StorageManager
from bigquant_spark.postprocessing.top_k import TopK
from bigquant_spark.preprocessing.image.preprocessor import ImagePreprocessing


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "copy_model",
    [
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: pickle.loads(cloudpickle.dumps(model)),
        copy.deepcopy,
        copy.copy,
    ],
)
def test_copy_of_a_model_outlives_the_original(kind, copy_model):
    model = KINDS[kind].build_model()
    rows = KINDS[kind].make_rows(5)
    expected = model.predict(rows)
    copied = copy_model(model)
    assert (copied.content_hash, copied.report) == (model.content_hash, model.report)
    model.release()
    np.testing.assert_equal(copied.predict(rows), expected)


@pytest.mark.parametrize("int8", [False, True])
def test_release_frees_native_memory_and_later_use_raises(int8, tmp_path):
    gc.collect()
    initial_count = StorageManager.live_count()
    rows = make_tabular_rows(3)
    with build_tabular_model(int8) as model:
        model.score_arrow([pa.array(rows.tolist())], top_k=2)
        assert StorageManager.live_count() > initial_count
    assert StorageManager.live_count() == initial_count
    model.release()
    for use_model in (
        lambda: model.predict(rows),
        lambda: model.predict([]),
        lambda: model.score_arrow([pa.array(rows.tolist())]),
        lambda: model.save(tmp_path / "model.bq"),
        lambda: pickle.dumps(model),
    ):
        with pytest.raises(ReleasedError):
            use_model()


def test_garbage_collection_frees_native_memory():
    gc.collect()
    initial_count = StorageManager.live_count()
    build_tabular_model().predict(make_tabular_rows(3))
    gc.collect()
    assert StorageManager.live_count() == initial_count


def test_concurrent_calls_are_correct_until_release():
    column = pa.array(make_tabular_rows(300).tolist())
    expected = build_tabular_model().score_arrow([column], top_k=2).result
    model = build_tabular_model()

    def score_slice(start):
        if start == 200:
            model.release()
        try:
            return model.score_arrow([column[start:]], top_k=2).result.equals(expected[start:])
        except ReleasedError:
            return None

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(score_slice, range(260)))
    assert set(results) == {True, None}


def test_unpickled_model_imports_only_what_it_needs():
    script = """
import pickle, sys
model, column = pickle.load(sys.stdin.buffer)
assert model.score_arrow([column]).result.field("prediction").null_count == 0
print(*sys.modules)
"""
    payload = pickle.dumps((build_tabular_model(), pa.array(make_tabular_rows(3).tolist())))
    process = subprocess.run([sys.executable, "-c", script], input=payload, capture_output=True, check=True)
    slow_imports = {
        "onnx",
        "pandas",
        "pyspark",
        "PIL",
        "tokenizers",
        "safetensors",
        "rich",
        "pyarrow.compute",
    }
    assert not slow_imports & set(process.stdout.decode().split())


def test_predict_on_numpy_arrays_does_not_import_pyarrow(tmp_path):
    build_tabular_model().save(tmp_path / "model.bq")
    script = """
import sys, numpy as np, bigquant_spark as bq
model = bq.load(sys.argv[1])
print([len(model.predict(np.zeros((rows, 6)))) for rows in (1, 100_000)], "pyarrow.lib" in sys.modules)
"""
    command = [sys.executable, "-c", script, tmp_path / "model.bq"]
    assert subprocess.check_output(command, text=True) == "[1, 100000] False\n"


@pytest.mark.parametrize("released_index", [0, 1])
def test_with_options_shares_weights_but_not_lifetime(released_index):
    model = build_tabular_model()
    rows = make_tabular_rows(3)
    columns = [pa.array(rows.tolist())]
    expected = model.score_arrow(columns, top_k=2).result
    derived = model.with_options(postprocessor=TopK(2))
    assert derived.predict(rows) == expected.field("prediction").to_pylist()
    assert (derived.report, derived.labels) == (model.report, model.labels)
    assert derived.content_hash != model.content_hash
    weight, derived_weight = (owner.graph.nodes[0].weights["weight"] for owner in (model, derived))
    assert weight.descriptor is derived_weight.descriptor

    models = [model, derived]
    models.pop(released_index).release()
    assert models[0].score_arrow(columns, top_k=2).result.equals(expected)


def test_with_options_rejects_processors_that_do_not_apply():
    model = build_identity_model("float32", (1,))
    with pytest.raises(ModelError, match="image preprocessor produces"):
        model.with_options(preprocessor=ImagePreprocessing((4, 4)))
    with pytest.raises(InputError, match="one number"):
        model.with_options(postprocessor=TopK(1))
    with pytest.raises(InputError, match="postprocessor must be a Postprocessor instance, not <class"):
        model.with_options(postprocessor=TopK)


def test_constructor_rejects_labels_that_match_no_output():
    with pytest.raises(ModelError, match="5 labels"):
        build_identity_model("float32", (4,), labels=LABELS)


def test_frontend_is_none_for_a_model_that_takes_numbers():
    assert pickle.loads(pickle.dumps(build_tabular_model())).frontend is None
    image_model = KINDS["image"].build_model()
    assert image_model.frontend is image_model.preprocessor
