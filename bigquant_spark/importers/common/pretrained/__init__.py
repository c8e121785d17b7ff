"""Hugging Face repositories and their tokenizers, which the Hugging Face and ONNX importers both read."""
