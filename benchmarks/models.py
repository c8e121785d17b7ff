"""The models under test: their sources, preprocessing and datasets."""

import dataclasses
import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download

from benchmarks import data
from benchmarks.baseline_preprocessing import (
    BaselinePreprocessor,
    DraftPreprocessor,
    ImagePreprocessor,
    TensorPreprocessor,
    TextPreprocessor,
    TimmPreprocessor,
)
from benchmarks.cache import get_or_create_path
from benchmarks.data import Dataset, Rows

_MIN_PER_CHANNEL_OPSET = 13  # for the DequantizeLinear nodes of ONNX Runtime's quantizer


@dataclass(frozen=True, eq=False)
class Model:
    name: str
    family: str  # see baselines.SourceModel
    export: Callable[[Path], object]
    load_calibration_rows: Callable[[], Rows]
    load_validation_set: Callable[[], Dataset]  # the rows on which accuracy is measured
    preprocessor: BaselinePreprocessor = field(default_factory=TensorPreprocessor)
    get_source: Callable[[], str] | None = None  # for bq.import_model; the default is the ONNX export
    get_import_options: Callable[[], dict[str, Any]] = dict  # for bq.import_model
    has_fixed_batch_size: bool = False  # of 1, in the ONNX file
    unsupported_baselines: tuple[str, ...] = ()  # the names of those that cannot convert it

    def get_onnx_path(self) -> Path:
        return get_or_create_path(f"{self.name}/float.onnx", self.export)


def _import_exporters() -> Any:
    """Imported on demand, so that a run from the cache needs no PyTorch."""
    return importlib.import_module("benchmarks.exports")


def _get_image_options(preprocessor: ImagePreprocessor) -> dict[str, Any]:
    return {
        "resize": preprocessor.resize,
        "crop": preprocessor.crop,
        "interpolation": preprocessor.interpolation,
        "mean": preprocessor.mean,
        "std": preprocessor.std,
    }


def _copy_published_file(file_name: str, path: Path) -> None:
    """Copies a published ONNX file for the baselines, with the input name of the exported models."""
    import onnx

    model = onnx.load(data.get_data_path(f"onnx/{file_name}"))
    initializer_names = {tensor.name for tensor in model.graph.initializer}
    (graph_input,) = (value for value in model.graph.input if value.name not in initializer_names)
    for node in model.graph.node:
        node.input[:] = ["input" if name == graph_input.name else name for name in node.input]
    graph_input.name = "input"
    if model.opset_import[0].version < _MIN_PER_CHANNEL_OPSET:
        model = onnx.version_converter.convert_version(model, _MIN_PER_CHANNEL_OPSET)
    onnx.save(model, path)


def _define_published_image_model(
    name: str,
    file_name: str,
    size: tuple[int, int],
    mean: float,
    std: float,
    has_fixed_batch_size: bool = True,
) -> Model:
    preprocessor = ImagePreprocessor(size, "bilinear", (mean,) * 3, (std,) * 3, crop=None)
    return Model(
        name,
        "convolution",
        functools.partial(_copy_published_file, file_name),
        lambda: data.load_images(slice(-32, None)).rows,
        lambda: Dataset(data.load_images(slice(64)).rows),
        preprocessor,
        lambda: str(data.get_data_path(f"onnx/{file_name}")),
        functools.partial(_get_image_options, preprocessor),
        has_fixed_batch_size=has_fixed_batch_size,
    )


def _define_classifier(
    name: str,
    hub_id: str,
    preprocessor: ImagePreprocessor,
    validation_count: int,
    family: str = "convolution",
    as_onnx: bool = False,
) -> Model:
    return Model(
        name,
        family,
        lambda path: _import_exporters().export_image_classifier(hub_id, preprocessor.crop, path),
        lambda: data.load_images(slice(-8 if family == "vit" else -32, None)).rows,
        lambda: data.load_images(slice(validation_count)),
        preprocessor,
        None if as_onnx else lambda: hub_id,
        functools.partial(_get_image_options, preprocessor) if as_onnx else dict,
    )


def _define_embedder(name: str, hub_id: str, max_length: int, validation_count: int) -> Model:
    return Model(
        name,
        "text",
        lambda path: _import_exporters().export_text_embedder(hub_id, path),
        lambda: data.load_news()[-32:],
        lambda: Dataset(data.load_news()[:validation_count]),
        TextPreprocessor(hub_id, max_length),
        lambda: hub_id,
    )


def _define_random_model(name: str, family: str, export: Callable[[Path], object], *shape: int) -> Model:
    return Model(
        name,
        family,
        export,
        lambda: data.generate_noise(1024, *shape, seed=1),
        lambda: Dataset(data.generate_noise(2048, *shape)),
    )


def _define_trained_model(
    name: str, load_split: Callable[[], data.Split], export: Callable[[Any, Path], object]
) -> Model:
    return Model(
        name,
        "dense",
        lambda path: export(load_split(), path),
        lambda: data.slice_rows(load_split().train, slice(4096)),
        lambda: load_split().test,
    )


def _define_trained_mlp(name: str, load_split: Callable[[], data.Split], epochs: int) -> Model:
    return _define_trained_model(
        name, load_split, lambda rows, path: _import_exporters().export_trained_mlp(rows, epochs, path)
    )


MINILM_ID = "sentence-transformers/all-MiniLM-L6-v2"

RESNET50 = _define_classifier("resnet50", "microsoft/resnet-50", ImagePreprocessor(256), 128)
RESNET18 = _define_classifier("resnet18", "timm/resnet18.a1_in1k", TimmPreprocessor(235), 128)
RESNET18_REDUCED = dataclasses.replace(
    RESNET18, preprocessor=DraftPreprocessor(235), get_import_options=lambda: {"reduce_jpeg": True}
)
VIT = _define_classifier(
    "vit",
    "google/vit-base-patch16-224",
    ImagePreprocessor((224, 224), "bilinear", (0.5,) * 3, (0.5,) * 3),
    24,
    "vit",
)
MOBILENETV2 = _define_classifier(
    "mobilenetv2", "timm/mobilenetv2_100.ra_in1k", TimmPreprocessor(), 568, as_onnx=True
)
MOBILENETV3 = _define_classifier(
    "mobilenetv3", "timm/mobilenetv3_large_100.ra_in1k", TimmPreprocessor(), 568, as_onnx=True
)
EFFICIENTNET = _define_classifier(
    "efficientnet", "timm/efficientnet_b0.ra_in1k", TimmPreprocessor(), 568, as_onnx=True
)
DENSENET = _define_classifier(
    "densenet", "timm/densenet121.ra_in1k", TimmPreprocessor(182, crop=160), 128, as_onnx=True
)
VIT_TINY = _define_classifier(
    "vit-tiny",
    "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    TimmPreprocessor(248, mean=(0.5,) * 3, std=(0.5,) * 3),
    128,
    "vit",
    as_onnx=True,
)
MINILM = _define_embedder("minilm", MINILM_ID, 256, 128)
MINILM_ONNX = dataclasses.replace(
    MINILM,
    get_source=lambda: hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    get_import_options=lambda: {
        "tokenizer": MINILM_ID,
        "pooling": "mean",
        "normalize": True,
        "max_length": 256,
    },
)
BERT = _define_embedder("bert", "google-bert/bert-base-uncased", 512, 32)
MINILM_L12 = _define_embedder("minilm-l12", "sentence-transformers/all-MiniLM-L12-v2", 128, 64)
E5 = _define_embedder("e5", "intfloat/e5-small-v2", 512, 64)
MODERNBERT_ID = "answerdotai/ModernBERT-base"
MODERNBERT = dataclasses.replace(
    _define_embedder("modernbert", MODERNBERT_ID, 256, 16),
    export=lambda path: _import_exporters().export_encoder(MODERNBERT_ID, path),
    get_source=None,
    get_import_options=lambda: {"tokenizer": MODERNBERT_ID, "max_length": 256},
    unsupported_baselines=("ctranslate2-int8",),
)
ULTRAFACE = _define_published_image_model(
    "ultraface", "ultraface-rfb-320.onnx", (240, 320), 127 / 255, 128 / 255
)
FASTESTDET = _define_published_image_model("fastestdet", "fastestdet.onnx", (352, 352), 0, 1)
TINYCNN = _define_published_image_model("tinycnn", "tinycnn-float.onnx", (96, 96), 0, 1)
MOBILENETV2_035 = _define_published_image_model(
    "mobilenetv2-035", "mobilenetv2-035-tf2onnx.onnx", (128, 128), 0.5, 0.5, has_fixed_batch_size=False
)
MAGIKA = Model(
    "magika",
    "convolution",
    functools.partial(_copy_published_file, "magika-tf2onnx.onnx"),
    lambda: data.load_file_excerpts(slice(-32, None)),
    lambda: Dataset(data.load_file_excerpts(slice(64))),
    unsupported_baselines=("ort-int8-static",),
)
MNIST = Model(
    "mnist",
    "convolution",
    functools.partial(_copy_published_file, "mnist-cntk.onnx"),
    lambda: data.load_digit_images(slice(-128, None)),
    lambda: Dataset(data.load_digit_images(slice(256))),
    get_source=lambda: str(data.get_data_path("onnx/mnist-cntk.onnx")),
    has_fixed_batch_size=True,
    unsupported_baselines=("ort-int8-static",),
)
MPNET_ID = "sentence-transformers/all-mpnet-base-v2"
MPNET = dataclasses.replace(
    _define_embedder("mpnet", MPNET_ID, 384, 16),
    export=lambda path: _import_exporters().export_encoder(MPNET_ID, path),
    unsupported_baselines=("ctranslate2-int8",),
)
DISTILBERT = _define_embedder("distilbert", "distilbert/distilbert-base-uncased", 512, 32)
MLP = _define_random_model(
    "mlp", "dense", lambda path: _import_exporters().export_random_mlp((256, 1024, 512, 256, 10), path), 256
)
MLP_ODD = _define_random_model(
    "mlp-odd", "dense", lambda path: _import_exporters().export_random_mlp((77, 300, 150, 50, 3), path), 77
)
LSTM = _define_random_model(
    "lstm",
    "recurrent",
    lambda path: _import_exporters().export_random_recurrent("LSTM", 32, 64, 256, path),
    32,
    64,
)
GRU = _define_random_model(
    "gru",
    "recurrent",
    lambda path: _import_exporters().export_random_recurrent("GRU", 20, 24, 100, path),
    20,
    24,
)
ADULT = _define_trained_mlp("adult", data.load_adult, 4)
ADULT_NUMERIC = _define_trained_mlp("adult-numeric", functools.partial(data.load_adult, numeric_only=True), 8)
LETTER = _define_trained_mlp("letter", data.load_letter, 40)
MOVIELENS = _define_trained_model(
    "movielens",
    data.load_movielens,
    lambda rows, path: _import_exporters().export_trained_recommender(rows, path),
)
