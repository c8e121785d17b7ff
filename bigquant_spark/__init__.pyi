from . import nn
from .api import compare, quantize
from .errors import AccuracyError, BigQuantError, InputError, ModelError, ReleasedError, SetupError
from .importers import import_model
from .model import FloatModel, QuantizedModel, load
from .native import (
    ConvDataParams,
    ConvWeightParams,
    Desc,
    Engine,
    LinearDataParams,
    LinearWeightParams,
    MemoryOwner,
    QuantizedTensor,
    QuantParams,
    StorageManager,
    available_kernel_sets,
    kernel_set,
)
from .postprocessing import OutputBatch, OutputSignature, Postprocessor, RawOutputs
from .postprocessing.answer import Answer
from .postprocessing.detections import Detections
from .postprocessing.embedding import Embedding
from .postprocessing.entities import Entities
from .postprocessing.top_k import TopK
from .preprocessing import ErrorCause, PreprocessedBatch, Preprocessor, register_processor
from .preprocessing.image.preprocessor import ImagePreprocessing
from .preprocessing.text.chunking import Chunking
from .reports.inspection import inspect
from .reports.profiling import profile
from .runtime import Batch
from .spark import predict_udf, score, score_files
from .spark.job.api import run_job
from .spark.job.errors import QualityError
from .spark.ml import BigQuantEstimator, BigQuantModel

__version__: str

__all__ = [
    "AccuracyError",
    "Answer",
    "Batch",
    "BigQuantError",
    "BigQuantEstimator",
    "BigQuantModel",
    "Chunking",
    "ConvDataParams",
    "ConvWeightParams",
    "Desc",
    "Detections",
    "Embedding",
    "Engine",
    "Entities",
    "ErrorCause",
    "FloatModel",
    "ImagePreprocessing",
    "InputError",
    "LinearDataParams",
    "LinearWeightParams",
    "MemoryOwner",
    "ModelError",
    "OutputBatch",
    "OutputSignature",
    "Postprocessor",
    "PreprocessedBatch",
    "Preprocessor",
    "QualityError",
    "QuantParams",
    "QuantizedModel",
    "QuantizedTensor",
    "RawOutputs",
    "ReleasedError",
    "SetupError",
    "StorageManager",
    "TopK",
    "available_kernel_sets",
    "compare",
    "import_model",
    "inspect",
    "kernel_set",
    "load",
    "nn",
    "predict_udf",
    "profile",
    "quantize",
    "register_processor",
    "run_job",
    "score",
    "score_files",
]
