"""Stages for `pyspark.ml` pipelines. Saved pipelines store this module's path, so it must not move."""

import functools
import posixpath
import tempfile
from pathlib import Path
from typing import Any, Self

from pyspark import ml
from pyspark.ml.functions import array_to_vector
from pyspark.ml.param import Param, Params, TypeConverters
from pyspark.ml.param.shared import HasHandleInvalid, HasInputCol, HasInputCols, HasOutputCol
from pyspark.ml.util import DefaultParamsReader, DefaultParamsWriter, MLReadable, MLWritable
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from bigquant_spark.errors import InputError
from bigquant_spark.model import FloatModel, Model, load
from bigquant_spark.quantization.config import DEFAULT_TOLERANCE
from bigquant_spark.spark.column_selection import get_column
from bigquant_spark.spark.request import check_model, get_error_column_name
from bigquant_spark.spark.sampling import sample_rows
from bigquant_spark.spark.scoring import score

# A stage saves its model file as Parquet rows of this size, which works on any storage that Spark can write.
_CHUNK_BYTES = 8 << 20


def _check_choice(name: str, choices: tuple[str, ...], value: Any) -> str:
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return str(value)


def _create_choice_param(name: str, doc: str, choices: tuple[str, ...]) -> Param[str]:
    return Param(Params._dummy(), name, doc, functools.partial(_check_choice, name, choices))


class _Stage(HasInputCol, HasInputCols, HasOutputCol, HasHandleInvalid, MLReadable, MLWritable):
    """The model, the scoring params and the persistence that the estimator and the transformer share."""

    topK: Param[int] = Param(
        Params._dummy(), "topK", "the number of most probable labels to output.", TypeConverters.toInt
    )
    truncatedCol: Param[str] = Param(
        Params._dummy(),
        "truncatedCol",
        "the name of a further column, which is true where a text was truncated.",
        TypeConverters.toString,
    )
    outputType = _create_choice_param(
        "outputType",
        "the type of a one-dimensional prediction: 'array', or 'vector' for an MLlib stage.",
        ("array", "vector"),
    )
    handleInvalid = _create_choice_param(
        "handleInvalid",
        "how to handle an invalid row: 'keep' it with a null prediction, 'skip' it, or raise an 'error'.",
        ("error", "skip", "keep"),
    )

    def __init__(self, model: Model, **params: Any) -> None:
        super().__init__()
        check_model(model)
        self.model = model
        self._setDefault(outputCol="prediction", outputType="array", handleInvalid="keep")
        self.setParams(**params)

    def setParams(self, **params: Any) -> Self:
        """Sets params by name. Raises InputError for an unknown name."""
        for name in params:
            if not self.hasParam(name):
                raise InputError(
                    f"There is no param {name!r}. The params are {[p.name for p in self.params]}."
                )
        return self._set(**params)

    def setInputCol(self, value: str) -> Self:
        return self._set(inputCol=value)

    def setInputCols(self, value: list[str]) -> Self:
        return self._set(inputCols=value)

    def setOutputCol(self, value: str) -> Self:
        return self._set(outputCol=value)

    def setHandleInvalid(self, value: str) -> Self:
        return self._set(handleInvalid=value)

    def setTopK(self, value: int | None) -> Self:
        return self._set(topK=value)

    def getTopK(self) -> int | None:
        """None if the param is not set."""
        return self.getOrDefault(self.topK) if self.isDefined(self.topK) else None

    def setTruncatedCol(self, value: str | None) -> Self:
        return self._set(truncatedCol=value)

    def getTruncatedCol(self) -> str | None:
        """None if the param is not set."""
        return self.getOrDefault(self.truncatedCol) if self.isDefined(self.truncatedCol) else None

    def setOutputType(self, value: str) -> Self:
        return self._set(outputType=value)

    def getOutputType(self) -> str:
        return self.getOrDefault(self.outputType)

    def _get_input_columns(self) -> str | list[str]:
        if self.isSet(self.inputCol) == self.isSet(self.inputCols):
            raise InputError("Set exactly one of inputCol and inputCols.")
        return self.getInputCol() if self.isSet(self.inputCol) else self.getInputCols()

    def write(self) -> _StageWriter:
        return _StageWriter(self)

    @classmethod
    def read(cls) -> _StageReader:
        return _StageReader(cls)  # type: ignore[arg-type]


class BigQuantModel(ml.Model, _Stage):
    """A transformer that adds the prediction column `outputCol` and the error column `<outputCol>_error`.

    Args:
        model: A float or quantized model, which is saved with the stage.
        **params: `inputCol` or `inputCols`, `outputCol`, `topK`, `truncatedCol`, `outputType` and `handleInvalid`.
    """

    def __init__(self, model: Model, **params: Any) -> None:
        _Stage.__init__(self, model, **params)

    def _transform(self, dataset: DataFrame) -> DataFrame:
        output_column = self.getOutputCol()
        skips_invalid = self.getHandleInvalid() == "skip"
        scored = score(
            dataset,
            self.model,
            self._get_input_columns(),
            top_k=self.getTopK(),
            output_column=output_column,
            truncated_column=self.getTruncatedCol(),
            one_pass=skips_invalid,  # otherwise the filter scores each valid row twice
        )
        if skips_invalid:
            scored = scored.where(get_column(get_error_column_name(output_column)).isNull())
        elif self.getHandleInvalid() == "error":
            scored = scored.withColumn(output_column, _require_valid_prediction(output_column))
        return _convert_to_vector(scored, output_column) if self.getOutputType() == "vector" else scored


def _require_valid_prediction(output_column: str) -> Column:
    """The prediction, as an expression that fails the task on an invalid row."""
    error = get_column(get_error_column_name(output_column))
    message = F.concat(
        F.lit(f"handleInvalid is 'error', and the input of {output_column!r} has an invalid row ("),
        error,
        F.lit("). Set handleInvalid to 'skip' or 'keep' to score the other rows."),
    )
    return F.when(error.isNull(), get_column(output_column)).otherwise(F.raise_error(message))


def _convert_to_vector(df: DataFrame, name: str) -> DataFrame:
    type_name = df.schema[name].dataType.simpleString()
    if type_name != "array<float>":
        raise InputError(f"outputType='vector' requires a prediction of type array<float>, not {type_name}.")
    column = get_column(name)
    return df.withColumn(name, F.when(column.isNotNull(), array_to_vector(column)))


class BigQuantEstimator(ml.Estimator, _Stage):
    """An estimator whose `fit` quantizes a model, calibrating and validating it on a sample of the valid rows.

    Args:
        model: A float model, which is saved with the stage. Its task options carry over to the quantized model.
        **params: `sampleSize`, `tolerance`, and the params that `fit` copies to the BigQuantModel.
    """

    sampleSize: Param[int] = Param(
        Params._dummy(), "sampleSize", "the number of calibration rows.", TypeConverters.toInt
    )
    tolerance: Param[float] = Param(
        Params._dummy(), "tolerance", "the maximum error of the quantized outputs.", TypeConverters.toFloat
    )

    def __init__(self, model: FloatModel, **params: Any) -> None:
        _Stage.__init__(self, model, **params)
        if not isinstance(model, FloatModel):
            raise InputError("model is already quantized. Pass it to BigQuantModel instead.")
        self._setDefault(sampleSize=model.preprocessor.sample_size, tolerance=DEFAULT_TOLERANCE)

    def setSampleSize(self, value: int) -> Self:
        return self._set(sampleSize=value)

    def getSampleSize(self) -> int:
        return self.getOrDefault(self.sampleSize)

    def setTolerance(self, value: float) -> Self:
        return self._set(tolerance=value)

    def getTolerance(self) -> float:
        return self.getOrDefault(self.tolerance)

    def _fit(self, dataset: DataFrame) -> BigQuantModel:
        from bigquant_spark.quantization.quantizer import quantize_model

        assert isinstance(self.model, FloatModel)
        sample = sample_rows(dataset, self._get_input_columns(), self.getSampleSize(), self.model)
        quantized_model = quantize_model(self.model, sample, tolerance=self.getTolerance())
        return self._copyValues(BigQuantModel(quantized_model))


class _StageWriter(DefaultParamsWriter):
    def saveImpl(self, path: str) -> None:
        assert isinstance(self.instance, _Stage)
        with tempfile.TemporaryDirectory() as directory:
            model_path = Path(directory) / "model.bq"
            self.instance.model.save(model_path)
            content = model_path.read_bytes()
        offsets = range(0, len(content), _CHUNK_BYTES)
        chunks = [(offset, content[offset : offset + _CHUNK_BYTES]) for offset in offsets]
        df = self.sparkSession.createDataFrame(chunks, "start long, content binary")
        df.write.option("maxRecordsPerFile", 1).parquet(posixpath.join(path, "model"))
        super().saveImpl(path)


class _StageReader(DefaultParamsReader):
    def load(self, path: str) -> Any:
        spark = self.sparkSession
        metadata = self.loadMetadata(path, spark)
        with tempfile.TemporaryDirectory() as directory:
            model_path = Path(directory) / "model.bq"
            with model_path.open("wb") as file:
                for offset, content in spark.read.parquet(posixpath.join(path, "model")).toLocalIterator():
                    file.seek(offset)
                    file.write(content)
            stage: Any = self.cls(load(model_path))  # type: ignore[call-arg]
        stage._resetUid(metadata["uid"])
        self.getAndSetParams(stage, metadata)
        return stage
