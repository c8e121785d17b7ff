"""Imports the models that reach the graph through ONNX: PyTorch's, scikit-learn's, and non-native Hub models."""
