"""int8 neural-network batch inference for PySpark."""

import lazy_loader

__version__ = "0.2.0"

# Each name is imported on first use, so that a worker loads only what it needs. `__init__.pyi` repeats the names for
# type checkers. `attach_stub` would read them from there, but fails in a zipped package.
__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    ["nn"],
    {
        "api": ["compare", "quantize"],
        "errors": [
            "AccuracyError",
            "BigQuantError",
            "InputError",
            "ModelError",
            "ReleasedError",
            "SetupError",
        ],
        "importers": ["import_model"],
        "model": ["FloatModel", "QuantizedModel", "load"],
        "native": [
            "ConvDataParams",
            "ConvWeightParams",
            "Desc",
            "Engine",
            "LinearDataParams",
            "LinearWeightParams",
            "MemoryOwner",
            "QuantizedTensor",
            "QuantParams",
            "StorageManager",
            "available_kernel_sets",
            "kernel_set",
        ],
        "postprocessing": ["OutputBatch", "OutputSignature", "Postprocessor", "RawOutputs"],
        "postprocessing.answer": ["Answer"],
        "postprocessing.detections": ["Detections"],
        "postprocessing.embedding": ["Embedding"],
        "postprocessing.entities": ["Entities"],
        "postprocessing.top_k": ["TopK"],
        "preprocessing": ["ErrorCause", "PreprocessedBatch", "Preprocessor", "register_processor"],
        "preprocessing.image.preprocessor": ["ImagePreprocessing"],
        "preprocessing.text.chunking": ["Chunking"],
        "reports.inspection": ["inspect"],
        "reports.profiling": ["profile"],
        "runtime": ["Batch"],
        "spark": ["predict_udf", "score", "score_files"],
        "spark.job.api": ["run_job"],
        "spark.job.errors": ["QualityError"],
        "spark.ml": ["BigQuantEstimator", "BigQuantModel"],
    },
)
__all__.remove("nn")  # a star import must not replace `torch.nn`
