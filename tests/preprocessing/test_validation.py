"""A user-defined preprocessor's rows are validated in every call that reads them."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pytest
from support.small_models import build_identity_model

import bigquant_spark as bq


@dataclass(frozen=True)
class Numbers(bq.Preprocessor):
    """Parses one number for each row. Its metadata is the row's text."""

    def check_columns(self, graph, fields):
        if fields[0].type != pa.string():
            raise bq.InputError(f"Numbers takes strings, not {fields[0].type}.")

    def preprocess_columns(self, graph, columns, threads):
        texts = columns[0].to_pylist()
        errors = {index: "empty" for index, text in enumerate(texts) if not text}
        valid_texts = [text for text in texts if text]
        (name,) = graph.inputs
        return bq.PreprocessedBatch(
            bq.Batch({name: np.array(valid_texts, float)[:, None]}), errors, valid_texts
        )


@dataclass(frozen=True)
class Metadata(bq.Postprocessor):
    def get_prediction_type(self, signature):
        return pa.string()

    def build_predictions(self, signature, outputs):
        return pa.array(outputs.metadata, pa.string())


@pytest.mark.parametrize("encode", [pa.array, lambda texts: pa.array(texts).dictionary_encode()])
def test_values_that_the_input_cannot_hold_invalidate_only_their_rows(encode):
    model = build_identity_model("int32", (1,)).with_options(preprocessor=Numbers())
    column = encode(["1", "", "1.7", "2", "nan", "1e12", "3"])
    result = model.score_arrow([column], postprocessor=Metadata())[0]
    assert result.field("prediction").to_pylist() == ["1", None, None, "2", None, None, "3"]
    causes = [error and error.partition(":")[0] for error in result.field("prediction_error").to_pylist()]
    expected = [bq.ErrorCause.NOT_INTEGER, None, bq.ErrorCause.NOT_FINITE, bq.ErrorCause.OUT_OF_RANGE]
    assert causes == [None, "empty", *expected, None]


def test_quantize_and_compare_name_a_non_finite_row():
    model = build_identity_model("float32", (1,)).with_options(preprocessor=Numbers())
    with pytest.raises(bq.InputError, match="Row 1: non-finite input"):
        bq.compare(model, model, ["1", "nan"])
    with pytest.raises(bq.InputError, match="non-finite input"):
        bq.quantize(model, ["1", "nan"] * 50)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (tuple, "PreprocessedBatch as its result, not tuple"),
        (lambda result: result._replace(batch=result.batch.arrays), "Batch as batch, not dict"),
        (lambda result: result._replace(errors=None), "Mapping as errors, not NoneType"),
        (lambda result: result._replace(errors={0: ValueError()}), r"str as errors\[0\], not ValueError"),
    ],
)
def test_a_malformed_result_names_its_field(corrupt, message):
    class Malformed(Numbers):
        def preprocess_columns(self, graph, columns, threads):
            return corrupt(super().preprocess_columns(graph, columns, threads))

    with pytest.raises(bq.ModelError, match=message):
        build_identity_model("float32", (1,)).with_options(preprocessor=Malformed()).predict(["1"])
