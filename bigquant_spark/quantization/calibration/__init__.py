"""Measures activations on real or synthetic rows, and derives quantization parameters from them."""
