"""The files of a repository: its processors, and its weights as safetensors or as ONNX."""

from bigquant_spark.importers.common.pretrained.repository import Repository

TOKENIZER_FILENAMES = (
    "added_tokens.json", "merges.txt", "sentencepiece.bpe.model", "special_tokens_map.json", "spiece.model",
    "spm.model", "tokenizer.json", "tokenizer.model", "tokenizer_config.json", "vocab.json", "vocab.txt",
)  # fmt: skip
IMAGE_PROCESSOR_FILENAMES = ("preprocessor_config.json", "processor_config.json")
# Optimum's, sentence-transformers' and Transformers.js's names for the float32 file.
ONNX_FILENAMES = ("onnx/model.onnx", "model.onnx")
_SAFETENSORS_FILENAMES = ("model.safetensors", "model.safetensors.index.json")


def find_onnx_filename(directory: Repository) -> str | None:
    return next(filter(directory.has_file, ONNX_FILENAMES), None)


def has_safetensors(directory: Repository) -> bool:
    return any(map(directory.has_file, _SAFETENSORS_FILENAMES))


def has_only_onnx_weights(directory: Repository) -> bool:
    return not has_safetensors(directory) and find_onnx_filename(directory) is not None
