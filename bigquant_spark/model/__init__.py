"""Float and quantized models, their scoring loop, and the `.bq` file."""

from bigquant_spark.model.model import FloatModel, Model, QuantizedModel, load
from bigquant_spark.model.scoring import ScoreResult

__all__ = ["FloatModel", "Model", "QuantizedModel", "ScoreResult", "load"]
