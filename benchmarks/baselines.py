"""The baseline engines: how each converts a model, and how it runs one on a single thread."""

import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.baseline_preprocessing import BaselinePreprocessor, Tensors, TextPreprocessor
from benchmarks.machine import is_restricted_to_avx2

Infer = Callable[[Tensors], np.ndarray]


@dataclass(frozen=True)
class SourceModel:
    """What a baseline converts. `family` is "dense", "convolution", "recurrent", "vit" or "text"."""

    onnx: Path
    family: str
    preprocessor: BaselinePreprocessor
    calibration: list[Tensors]

    @property
    def is_transformer(self) -> bool:
        return self.family in ("vit", "text")


@dataclass(frozen=True)
class Baseline:
    """An engine in one mode. `seven_bit` halves the weight range, so that 16-bit accumulators cannot saturate."""

    engine: str
    mode: str
    seven_bit: bool = False

    @property
    def name(self) -> str:
        suffix = "-7bit" if self.seven_bit else ""
        return f"{self.engine}-{self.mode}{suffix}"

    @property
    def package(self) -> str:
        return "onnxruntime" if self.engine == "ort" else self.engine

    @property
    def is_int8(self) -> bool:
        return self.mode.startswith("int8")

    def convert(self, source: SourceModel, directory: Path) -> None:
        directory.mkdir()
        _ENGINES[self.engine].convert(self, source, directory)

    def load(self, directory: Path, batch_size: int | None) -> Infer:
        """`batch_size` is None when the inputs' shapes vary."""
        return _ENGINES[self.engine].load(directory, batch_size)


ORT_FLOAT = Baseline("ort", "float32")
ORT_STATIC = Baseline("ort", "int8-static")
ORT_DYNAMIC = Baseline("ort", "int8-dynamic")
OPENVINO_FLOAT = Baseline("openvino", "float")
OPENVINO_INT8 = Baseline("openvino", "int8")
OPENVINO_DYNAMIC = Baseline("openvino", "int8-dynamic")
CTRANSLATE2 = Baseline("ctranslate2", "int8")

# Modes that give no speedup are omitted: dynamic quantization of convolutions, and ONNX Runtime's static
# quantization of transformers, which is no faster than its dynamic one and far less accurate.
_COMMON = (ORT_FLOAT, OPENVINO_FLOAT, OPENVINO_INT8)
_DYNAMIC = (ORT_DYNAMIC, OPENVINO_DYNAMIC)
BASELINES = {
    "convolution": (*_COMMON, ORT_STATIC),
    "dense": (*_COMMON, ORT_STATIC, *_DYNAMIC),
    "recurrent": (*_COMMON, ORT_STATIC, *_DYNAMIC),
    "vit": (*_COMMON, *_DYNAMIC),
    "text": (*_COMMON, *_DYNAMIC, CTRANSLATE2),
}
MAY_SATURATE = (ORT_STATIC, ORT_DYNAMIC, OPENVINO_INT8)


@dataclass(frozen=True)
class Runner:
    """A converted model at one batch size. Its pickle holds only paths; the first call loads the model."""

    baseline: Baseline
    directory: Path
    preprocessor: BaselinePreprocessor
    batch_size: int

    @functools.cached_property
    def _infer(self) -> Infer:
        return self.baseline.load(
            self.directory, None if isinstance(self.preprocessor, TextPreprocessor) else self.batch_size
        )

    def __call__(self, rows: Any) -> np.ndarray:
        batch_results = [
            (indices, self._infer(batch))
            for indices, batch in self.preprocessor.iterate_batches(rows, self.batch_size)
        ]
        if len(batch_results) == 1 and not isinstance(self.preprocessor, TextPreprocessor):
            return batch_results[0][1]
        outputs = np.concatenate([output for _, output in batch_results])
        if isinstance(self.preprocessor, TextPreprocessor):
            outputs[np.concatenate([np.asarray(indices) for indices, _ in batch_results])] = outputs.copy()
        return outputs


def _convert_ort(baseline: Baseline, source: SourceModel, directory: Path) -> None:
    import onnx
    from onnxruntime import quantization
    from onnxruntime.transformers.optimizer import optimize_model

    logging.getLogger().setLevel(logging.ERROR)
    path = directory / "model.onnx"
    if source.is_transformer:
        optimize_model(str(source.onnx), "bert", opt_level=0).save_model_to_file(str(path))
    elif baseline.is_int8:
        quantization.quant_pre_process(source.onnx, path, skip_symbolic_shape=True)
    else:
        path.hardlink_to(source.onnx)
    if not baseline.is_int8:
        return

    class Reader(quantization.CalibrationDataReader):
        batches = iter(source.calibration)

        def get_next(self) -> Tensors | None:
            return next(self.batches, None)

    model = onnx.load(path)
    path.unlink()
    settings = {
        "per_channel": True,
        "reduce_range": baseline.seven_bit,
        "weight_type": quantization.QuantType.QInt8,
    }
    if baseline.mode == "int8-dynamic":
        quantization.quantize_dynamic(
            model,
            path,
            op_types_to_quantize=["MatMul", "Attention", "LSTM"],
            extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
            **settings,
        )
    else:
        quantization.quantize_static(
            model, path, Reader(), activation_type=quantization.QuantType.QUInt8, **settings
        )


def _load_ort(directory: Path, batch_size: int | None) -> Infer:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(directory / "model.onnx", options, ["CPUExecutionProvider"])
    return lambda batch: session.run(None, batch)[0]


def _convert_openvino(baseline: Baseline, source: SourceModel, directory: Path) -> None:
    import nncf
    import openvino

    nncf.set_log_level(logging.ERROR)
    model = openvino.convert_model(source.onnx)
    if baseline.mode == "int8-dynamic":
        # The CPU plug-in quantizes the activations of layers with int8 weights as it runs.
        model = nncf.compress_weights(model, mode=nncf.CompressWeightsMode.INT8_ASYM)
    elif baseline.is_int8:
        model = nncf.quantize(
            model,
            nncf.Dataset(source.calibration),
            subset_size=len(source.calibration),
            model_type=nncf.ModelType.TRANSFORMER if source.is_transformer else None,
            advanced_parameters=nncf.AdvancedQuantizationParameters(
                overflow_fix=nncf.OverflowFix.ENABLE if baseline.seven_bit else None
            ),
        )
    openvino.save_model(model, directory / "model.xml", compress_to_fp16=False)


def _load_openvino(directory: Path, batch_size: int | None) -> Infer:
    import openvino

    @functools.cache
    def create_request(fixed_shape: bool) -> Any:
        model = core.read_model(directory / "model.xml")
        if fixed_shape:
            model.reshape(
                {port.any_name: [batch_size, *list(port.partial_shape)[1:]] for port in model.inputs}
            )
        # The precision is left to OpenVINO, which takes bf16 where the CPU has it.
        settings = {"INFERENCE_NUM_THREADS": 1, "NUM_STREAMS": 1, "ENABLE_CPU_PINNING": False}
        return core.compile_model(model, "CPU", settings).create_infer_request()

    def run_batch(batch: Tensors) -> np.ndarray:
        is_full_batch = len(next(iter(batch.values()))) == batch_size
        return create_request(is_full_batch).infer(batch, share_inputs=True)[0]

    core = openvino.Core()
    return run_batch


def _convert_ctranslate2(baseline: Baseline, source: SourceModel, directory: Path) -> None:
    from ctranslate2.converters import TransformersConverter

    assert isinstance(source.preprocessor, TextPreprocessor)
    TransformersConverter(source.preprocessor.hub_id).convert(str(directory), quantization="int8", force=True)


def _load_ctranslate2(directory: Path, batch_size: int | None) -> Infer:
    import ctranslate2

    bf16 = not is_restricted_to_avx2() and "int8_bfloat16" in ctranslate2.get_supported_compute_types("cpu")
    encoder = ctranslate2.Encoder(
        str(directory), compute_type="int8_bfloat16" if bf16 else "int8", intra_threads=1
    )

    def run_batch(batch: Tensors) -> np.ndarray:
        mask = batch["attention_mask"]
        texts = [ids[:length].tolist() for ids, length in zip(batch["input_ids"], mask.sum(1), strict=True)]
        states = encoder.forward_batch(texts).last_hidden_state.to(ctranslate2.DataType.float32)
        pooled = (mask[:, None].astype(np.float32) @ np.asarray(states))[:, 0]
        return pooled / np.linalg.norm(pooled, axis=1, keepdims=True)

    return run_batch


class _Engine(NamedTuple):
    convert: Callable[[Baseline, SourceModel, Path], None]
    load: Callable[[Path, int | None], Infer]


_ENGINES = {
    "ort": _Engine(_convert_ort, _load_ort),
    "openvino": _Engine(_convert_openvino, _load_openvino),
    "ctranslate2": _Engine(_convert_ctranslate2, _load_ctranslate2),
}
