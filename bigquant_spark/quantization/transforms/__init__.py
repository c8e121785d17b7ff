"""Rewrites that preserve a float graph's function and reduce its quantization error."""
