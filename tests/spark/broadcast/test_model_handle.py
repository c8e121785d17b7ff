"""The worker's model cache."""

from support.spy_model import build_wide_model

import bigquant_spark as bq
from bigquant_spark.spark.broadcast import model_handle
from bigquant_spark.spark.broadcast.serialization import serialize_model, serialize_processors


def test_model_cache_is_bounded_and_keyed_by_content_hash():
    def create_handle(width):
        model = build_wide_model(3, width)
        return model_handle.ModelHandle(model.content_hash, serialize_model(model), can_use_disk=False)

    first = create_handle(1).get_model()
    assert create_handle(1).get_model() is first
    assert (
        len(
            {
                id(first),
                *(id(create_handle(2 + n).get_model()) for n in range(model_handle.MAX_CACHED_MODELS)),
            }
        )
        == 5
    )
    assert create_handle(1).get_model() is not first


def test_variant_is_sent_without_weights_and_shares_those_of_its_base():
    base = bq.quantize(build_wide_model(64, 512, 64))
    base.column_names = tuple(f"x{index}" for index in range(64))
    variant = base.with_options(postprocessor=bq.TopK(2))
    payload = serialize_processors(variant)
    base_handle = model_handle.ModelHandle(base.content_hash, serialize_model(base), can_use_disk=False)
    actual = model_handle.ModelHandle(variant.content_hash, payload, False, base=base_handle).get_model()
    assert len(payload) < 2000
    assert actual.content_hash == variant.content_hash
    actual_weight, base_weight = (
        next(node.weights["weight"] for node in model.graph.nodes if node.precision != "float32")
        for model in (actual, base_handle.get_model())
    )
    assert actual_weight.descriptor is base_weight.descriptor
