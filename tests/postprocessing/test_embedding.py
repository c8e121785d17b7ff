import copy

import numpy as np
import pyarrow as pa
import pytest
from support import small_models, task_models

import bigquant_spark as bq
from bigquant_spark.ops import GraphBuilder

TEXTS = task_models.make_sentences(40)


@pytest.fixture(scope="module")
def model():
    return task_models.import_embedder()


def predict(model, rows=TEXTS, **settings):
    return model.with_options(postprocessor=bq.Embedding(**settings)).predict(rows)


def normalize_rows(vectors):
    vectors = np.asarray(vectors, np.float64)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def compute_min_cosine(expected, actual):
    return np.sum(normalize_rows(expected) * normalize_rows(actual), axis=1).min()


def build_classifier(head="linear", **options):
    """Returns a classifier of 3 x 3 feature maps, and a model that gives the mean input of its head."""
    rng = np.random.default_rng(0)
    builder = GraphBuilder()
    x = builder.add_input("x", "float32", (3, 3, 4))
    maps = builder.add_node(
        "conv", x, weights={"weight": rng.normal(size=(32, 1, 1, 4))}, activation=("relu",)
    )
    features = builder.add_node("global_pool", maps, kind="mean")
    expected = bq.FloatModel(copy.deepcopy(builder.build_graph({"y": features})))
    if head == "linear":
        logits = builder.add_node("linear", features, weights={"weight": rng.normal(size=(5, 32))})
    else:
        scores = builder.add_node("conv", maps, weights={"weight": rng.normal(size=(5, 1, 1, 32))})
        logits = builder.add_node("global_pool", scores, kind="mean")
    return bq.FloatModel(builder.build_graph({"y": builder.add_node("softmax", logits)}), **options), expected


def test_default_has_the_bits_of_the_output(model):
    assert predict(model) == model.predict(TEXTS).tolist()


def test_truncated_embedding_is_normalized_again_only_if_it_was(model, rng):
    leading = model.predict(TEXTS)[:, :8]
    np.testing.assert_allclose(predict(model, dimensions=8), normalize_rows(leading), atol=1e-6)
    assert predict(model, dimensions=8, normalize=False) == leading.tolist()
    rows = rng.normal(size=(3, 16)).astype(np.float32)
    identity = small_models.build_identity_model("float32", (16,))
    assert predict(identity, rows, dimensions=8) == rows[:, :8].tolist()


def test_float16_and_binary_are_packed_bytes(model):
    vectors = np.array(predict(model, dimensions=13), np.float32)
    assert predict(model, dimensions=13, dtype="float16") == [row.astype("<f2").tobytes() for row in vectors]
    assert predict(model, dimensions=13, dtype="binary") == [
        np.packbits(row > 0).tobytes() for row in vectors
    ]


def test_float16_saturates():
    identity = small_models.build_identity_model("float32", (2,))
    (actual,) = predict(identity, np.float32([[1e6, -1e6]]), dtype="float16")
    assert np.frombuffer(actual, "<f2").tolist() == [65504, -65504]


@pytest.mark.slow
def test_int8_with_ranges_and_binary_equal_sentence_transformers(model):
    quantize_embeddings = pytest.importorskip("sentence_transformers.util").quantize_embeddings
    vectors = model.predict(TEXTS)
    ranges = np.stack([vectors[:20].min(axis=0), vectors[:20].max(axis=0)])
    assert (
        predict(model, dtype="int8", ranges=ranges) == quantize_embeddings(vectors, "int8", ranges).tolist()
    )
    assert predict(model, dtype="binary") == [
        row.tobytes() for row in quantize_embeddings(vectors, "ubinary")
    ]


def test_int8_with_ranges_is_the_index_of_the_step():
    identity = small_models.build_identity_model("float32", (2,))
    rows = np.float32([[-9, 0], [0.5, 2.5], [254.5, 1e30]])
    actual = predict(identity, rows, dtype="int8", ranges=[[0, 0], [255, 510]])
    assert actual == [[-128, -128], [-128, -127], [126, 127]]


def test_default_int8_range_is_stored_symmetric_and_shared_by_variants(model, tmp_path):
    compact = model.with_options(postprocessor=bq.Embedding(dtype="int8"))
    low, high = compact.postprocessor.ranges
    actual = np.array(compact.predict(TEXTS))
    np.testing.assert_allclose(actual, model.predict(TEXTS) * 255 / (high - low), atol=0.501)
    assert 32 < np.abs(actual).max() < 127
    compact.with_options(prefix="query: ").save(tmp_path / "model.bq")
    assert bq.load(tmp_path / "model.bq").postprocessor == compact.postprocessor
    assert (
        model.score_arrow([pa.array(TEXTS)], postprocessor=bq.Embedding(dtype="int8"))
        .result.field("prediction")
        .to_pylist()
        == actual.tolist()
    )


def test_quantize_calibrates_only_default_ranges(model):
    calibrated = bq.quantize(model, TEXTS, postprocessor=bq.Embedding(dimensions=16, dtype="int8"))
    assert np.abs(calibrated.predict(TEXTS)).max() == round(127 / 1.25)
    assert calibrated.report["checked"]
    explicit = bq.quantize(model, TEXTS, postprocessor=bq.Embedding(dtype="int8", ranges=(-1, 1)))
    assert explicit.postprocessor.ranges == (-1, 1)


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_int8_without_calibration_preserves_cosines_of_any_magnitude(rng, scale):
    rows = (scale * rng.normal(size=(10, 64))).astype(np.float32)
    identity = small_models.build_identity_model("float32", (64,))
    assert compute_min_cosine(rows, predict(identity, rows, dtype="int8")) > 0.9999
    assert predict(identity, np.zeros((1, 64), np.float32), dtype="int8") == [[0] * 64]


def test_token_vectors_give_a_list_for_each_row():
    model = small_models.build_text_model()
    expected = [vectors[:, :2].tolist() for vectors in model.predict(["tea or", "café"])]
    assert predict(model, ["tea or", "café"], dimensions=2) == expected


@pytest.mark.parametrize("head", ["linear", "conv"])
@pytest.mark.parametrize("labels", [None, "abcde"])
def test_classifier_gives_the_features_that_its_head_reads(head, labels, rng):
    classifier, expected = build_classifier(head, labels=labels)
    rows = rng.normal(size=(64, 3, 3, 4)).astype(np.float32)
    assert predict(classifier, rows) == expected.predict(rows).tolist()
    quantized = bq.quantize(classifier, rows, postprocessor=bq.Embedding())
    assert list(quantized.report["outputs"]) == ["embedding"]
    assert quantized.report["checked"]
    assert compute_min_cosine(expected.predict(rows), quantized.predict(rows)) > 0.999
    assert predict(quantized, rows, dimensions=4) == [row[:4] for row in quantized.predict(rows)]


def test_text_classifier_features_give_its_logits():
    classifier = task_models.import_classifier()
    head = classifier.graph.nodes[-1].weights
    logits = np.array(predict(classifier)) @ head["weight"].T + head["bias"]
    np.testing.assert_allclose(logits, classifier.predict(TEXTS), atol=1e-5)


def test_quantized_classifier_gives_features_that_are_marked_as_not_checked(tmp_path):
    classifier = task_models.import_classifier()
    features = bq.quantize(classifier, TEXTS, tolerance=0.5).with_options(postprocessor=bq.Embedding())
    features.save(tmp_path / "model.bq")
    assert features.report == {"checked": False}
    assert compute_min_cosine(predict(classifier), bq.load(tmp_path / "model.bq").predict(TEXTS)) > 0.99


def test_features_that_quantization_rescaled_are_rejected(rng):
    builder = GraphBuilder()
    scales = np.r_[1000, np.ones(63)]
    x = builder.add_input("x", "float32", (64,))
    weight = rng.normal(size=(64, 64)) * scales[:, None]
    hidden = builder.add_node("linear", x, weights={"weight": weight}, activation=("relu",))
    logits = builder.add_node("linear", hidden, weights={"weight": rng.normal(size=(64, 64)) / scales})
    classifier = bq.FloatModel(builder.build_graph({"y": logits}))
    quantized = bq.quantize(classifier, rng.normal(size=(512, 64)).astype(np.float32), tolerance=0.5)
    with pytest.raises(bq.InputError, match="Quantization has rescaled the features"):
        quantized.with_options(postprocessor=bq.Embedding())


def test_projection_that_is_declared_as_values_is_not_removed(rng):
    projection, _ = build_classifier(scores="values")
    rows = rng.normal(size=(2, 3, 3, 4)).astype(np.float32)
    assert predict(projection, rows) == projection.predict(rows).tolist()


def test_score_arrow_rejects_embedding_for_class_scores():
    with pytest.raises(bq.InputError, match=r"pass postprocessor=Embedding\(\) to import_model"):
        task_models.import_classifier().score_arrow([pa.array(TEXTS)], postprocessor=bq.Embedding())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dimensions": 0}, "dimensions must be a positive integer"),
        ({"dimensions": 33}, "dimensions is 33, but the embedding has 32"),
        ({"dtype": "uint8"}, "dtype must be one of"),
        ({"normalize": "yes"}, "normalize must be True, False or None"),
        ({"ranges": (-1, 1)}, "ranges applies to dtype='int8'"),
        ({"dtype": "int8", "ranges": (1, -1)}, "low at most high"),
        (
            {"dtype": "int8", "ranges": [[0] * 3, [1] * 3]},
            "ranges has 3 dimensions, but the embedding has 32",
        ),
    ],
)
def test_invalid_setting_is_rejected(model, settings, message):
    with pytest.raises(bq.InputError, match=message):
        predict(model, **settings)


@pytest.mark.slow
@pytest.mark.parametrize("normalize", [None, False])
def test_dimensions_equals_truncate_dim_of_sentence_transformers(tmp_path, normalize):
    library = pytest.importorskip("sentence_transformers")
    directory = task_models.write_embedder(tmp_path)
    source = library.SentenceTransformer(str(directory), device="cpu", truncate_dim=8)
    expected = source.encode(TEXTS, normalize_embeddings=normalize is None)
    actual = predict(bq.import_model(directory), dimensions=8, normalize=normalize)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
