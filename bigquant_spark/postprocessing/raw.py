"""The default postprocessor."""

from dataclasses import dataclass

import numpy as np

from bigquant_spark.postprocessing.base import OutputBatch, Postprocessor
from bigquant_spark.postprocessing.signature import OutputSignature
from bigquant_spark.preprocessing import arrow
from bigquant_spark.preprocessing.lazy_arrow import pa

# Spark has no unsigned integers and no half floats.
_WIDENED_DTYPES = {"uint8": "int16", "uint16": "int32", "uint32": "int64", "float16": "float32"}


@dataclass(frozen=True)
class RawOutputs(Postprocessor):
    """Gives the graph's output as nested lists of its shape, or a struct of those if there are several."""

    def get_prediction_type(self, signature: OutputSignature) -> pa.DataType:
        fields = {}
        for name, output_type in signature.types.items():
            data_type = pa.from_numpy_dtype(_get_spark_dtype(output_type.dtype))
            for _ in output_type.shape:
                data_type = pa.list_(data_type)
            fields[name] = data_type
        return pa.struct(list(fields.items())) if len(fields) > 1 else fields.popitem()[1]

    def build_predictions(self, signature: OutputSignature, outputs: OutputBatch) -> pa.Array:
        fields = {}
        for name, output_type in signature.types.items():
            values = outputs.arrays[name].astype(_get_spark_dtype(output_type.dtype), copy=False)
            fields[name] = arrow.build_nested_array(values)
            if output_type.is_ragged and outputs.token_offsets is not None:
                fields[name] = arrow.build_list_array(np.diff(outputs.token_offsets), fields[name])
        return arrow.build_struct_array(fields) if len(fields) > 1 else fields.popitem()[1]


def _get_spark_dtype(dtype: str) -> np.dtype:
    return np.dtype(_WIDENED_DTYPES.get(dtype, dtype))
