"""Weight quantization: per-channel scales, GPTQ and bias correction."""
