import dataclasses
import pickle

import numpy as np
import pytest
from support import checkpoints, small_models, task_models

import bigquant_spark as bq
from bigquant_spark.graph import Node
from bigquant_spark.preprocessing.registry import encode_processor


@pytest.fixture(scope="module")
def passages():
    return bq.quantize(task_models.import_embedder(prefix="passage: ", chunking=bq.Chunking(overlap=4)))


def is_int8_linear(node):
    return node.op == "linear" and node.precision == "int8"


def test_with_options_equals_importing_with_those_options():
    options = {"prefix": "query: ", "chunking": bq.Chunking(max_tokens=9), "postprocessor": bq.Embedding()}
    expected = task_models.import_embedder(**options)
    assert task_models.import_embedder().with_options(**options).content_hash == expected.content_hash
    assert (
        bq.quantize(task_models.import_embedder(), **options).content_hash
        == bq.quantize(expected).content_hash
    )


def test_queries_share_weights_and_the_tokenizer_with_passages(passages):
    passages.predict(["cat"])
    queries = passages.with_options(prefix="query: ", chunking=None, max_length=5)
    expected = passages.with_options(prefix="", chunking=None).predict(["query: the"])
    np.testing.assert_array_equal(queries.predict(["the cat"]), expected)
    assert queries.preprocessor.encoder.tokenizer is passages.preprocessor.encoder.tokenizer
    descriptors = [
        [node.weights["weight"].descriptor for node in model.graph.nodes if is_int8_linear(node)]
        for model in (queries, passages)
    ]
    assert descriptors[0]
    assert list(map(id, descriptors[0])) == list(map(id, descriptors[1]))


def test_options_survive_saving_and_pickling(passages, tmp_path):
    passages.save(tmp_path / "model.bq")
    for copy in bq.load(tmp_path / "model.bq"), pickle.loads(pickle.dumps(passages)):
        assert copy.preprocessor == passages.preprocessor
        assert copy.predict([task_models.LONG_TEXT]) == passages.predict([task_models.LONG_TEXT])


def test_file_omits_the_options_that_are_unset(passages):
    settings = encode_processor(passages.with_options(chunking=None).preprocessor)["settings"]
    assert list(settings) == ["tokenizer_json", "max_length", "prefix", "pair"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"letterbox": True}, "letterbox does not apply .* Tokenization .* prefix, max_length, chunking"),
        ({"max_length": 65}, "max_length is 65, but the model takes 64 tokens"),
        ({"max_length": 2}, "the tokenizer adds 2 special tokens"),
        ({"prefix": 3}, "prefix must be a string"),
        ({"chunking": True}, "chunking must be a Chunking instance or None"),
        ({"hypothesis_template": "{}"}, "hypothesis_template does not apply"),
    ],
)
def test_invalid_option_is_rejected(passages, options, message):
    with pytest.raises(bq.InputError, match=message):
        passages.with_options(**options)


def test_text_option_is_rejected_for_a_tabular_model():
    with pytest.raises(bq.InputError, match="chunking does not apply"):
        small_models.build_tabular_model().with_options(chunking=bq.Chunking())


def test_prefix_is_rejected_if_the_source_excludes_it_from_pooling(tmp_path):
    directory = task_models.write_embedder(tmp_path / "source")
    checkpoints.update_json(directory / "1_Pooling/config.json", include_prompt=False)
    bq.quantize(directory).save(tmp_path / "model.bq")
    model = bq.load(tmp_path / "model.bq").with_options(prefix="", max_length=8)
    with pytest.raises(bq.InputError, match=r"prefix='query: ' is not supported .* include_prompt=False"):
        model.with_options(prefix="query: ")


@dataclasses.dataclass(frozen=True)
class AppendSoftmax(bq.RawOutputs):
    def adapt_graph(self, graph, signature):
        name = f"softmax{len(graph.nodes)}"
        node = Node("softmax", name, tuple(graph.outputs.values()), (name,), {"log": False})
        return dataclasses.replace(graph, nodes=[*graph.nodes, node], outputs={"y": name})


def test_graph_is_adapted_once_for_one_postprocessor():
    base = task_models.import_embedder()
    model = base.with_options(postprocessor=AppendSoftmax())
    variant = model.with_options(max_length=8)
    assert len(variant.graph.nodes) == len(base.graph.nodes) + 1
    assert variant.graph_id == model.graph_id
