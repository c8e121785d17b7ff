"""The options and the behavior of imported text models. Needs no PyTorch."""

import pickle
import shutil
import subprocess
import sys
import textwrap

import numpy as np
import pyarrow as pa
import pytest
from support.checkpoints import write_bert
from support.tiny_tokenizers import TEXTS

from bigquant_spark.errors import InputError, ModelError
from bigquant_spark.importers import import_model
from bigquant_spark.model import load


@pytest.fixture
def directory(tmp_path):
    return write_bert(tmp_path / "model")


@pytest.fixture
def classifier_directory(tmp_path):
    return write_bert(
        tmp_path / "classifier", ["LABEL_0", "LABEL_1"], problem_type="multi_label_classification"
    )


def test_saved_and_pickled_models_contain_the_tokenizer(directory, tmp_path):
    model = import_model(directory, prefix="query: ")
    expected = model.predict(TEXTS)
    model.save(tmp_path / "model.bq")
    shutil.rmtree(directory)
    for copy in load(tmp_path / "model.bq"), pickle.loads(pickle.dumps(model)):
        assert copy.frontend == model.frontend
        np.testing.assert_array_equal(copy.predict(TEXTS), expected)


def test_output_bits_do_not_depend_on_batch(directory):
    model = import_model(directory)
    np.testing.assert_array_equal(model.predict(TEXTS), [model.predict([text])[0] for text in TEXTS])


def test_score_arrow_counts_truncated_rows_and_keeps_null_rows(directory):
    model = import_model(directory, max_length=np.int64(6))
    result, truncated_count = model.score_arrow([pa.array(["cat " * 4, None, "cat " * 5])])
    complete_row, null_row, truncated_row = result.to_pylist()
    assert truncated_count == 1
    assert null_row == {"prediction": None, "prediction_error": "null input"}
    assert truncated_row == complete_row


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads through /proc")
def test_predict_starts_no_thread_and_works_after_fork(directory, tmp_path):
    import_model(directory).save(tmp_path / "model.bq")
    script = """
        import os, sys
        from bigquant_spark.model import load
        model = load(sys.argv[1])
        texts = ["the cat " * 500, "x" * 50000] * 40
        assert not {"tokenizers", "huggingface_hub", "pandas"} & sys.modules.keys()
        thread_count = len(os.listdir("/proc/self/task"))
        expected = model.predict(texts, threads=1)
        assert len(os.listdir("/proc/self/task")) == thread_count
        assert not {"pyarrow.lib", "numpy.ma"} & sys.modules.keys()
        if not os.fork():
            os._exit(int((model.predict(texts, threads=1) != expected).any()))
        assert os.wait()[1] == 0
    """
    command = [sys.executable, "-c", textwrap.dedent(script), tmp_path / "model.bq"]
    process = subprocess.run(command, capture_output=True, timeout=60)
    assert (process.returncode, process.stdout, process.stderr) == (0, b"", b"")


def test_placeholder_labels_become_class_indices(classifier_directory):
    model = import_model(classifier_directory)
    assert (model.labels, model.scores) == (("0", "1"), "sigmoid")


def test_labels_option_takes_list_dict_or_file(classifier_directory, tmp_path):
    (tmp_path / "labels.txt").write_text("rude\nlong\n")
    for labels in ["rude", "long"], {1: "long", 0: "rude"}, str(tmp_path / "labels.txt"):
        assert import_model(classifier_directory, labels=labels).labels == ("rude", "long")


@pytest.mark.parametrize("labels", [{"rude", "long"}, {"rude": 0, "long": 1}, {0: "rude", 2: "long"}, 2])
def test_labels_option_rejects_values_without_class_order(classifier_directory, labels):
    with pytest.raises(InputError, match=r"labels (are|must)"):
        import_model(classifier_directory, labels=labels)


def test_classifier_rejects_pairs_without_pair_option(classifier_directory):
    with pytest.raises(InputError, match="pair=True"):
        import_model(classifier_directory).predict([("a", "b")])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_length": 65}, "has 64 positions"),
        ({"max_length": 2}, "max_length.*2"),
        ({"max_length": "9"}, "integer"),
        ({"pair": True}, "no classification head"),
        ({"prompt_name": "query"}, "has no prompt 'query'"),
        ({"prompt_name": "query", "prefix": "a"}, "mutually exclusive"),
        ({"labels": ["a"]}, "labels does not apply"),
        ({"prefx": "a"}, "no option prefx. It takes .*prefix"),
    ],
)
def test_import_rejects_invalid_option(directory, options, message):
    with pytest.raises((InputError, ModelError), match=message):
        import_model(directory, **options)


def test_top_k_rejects_embedding_model(directory):
    with pytest.raises(InputError, match="embedding"):
        import_model(directory).result_type(top_k=2)


@pytest.mark.parametrize("labels", [["price"], ["valence", "arousal"]])
def test_top_k_rejects_regression_head(tmp_path, labels):
    model = import_model(write_bert(tmp_path, labels, problem_type="regression"))
    assert model.predict(["the cat"]).shape == (1, len(labels))
    with pytest.raises(InputError, match="top_k needs class scores"):
        model.result_type(top_k=1)
