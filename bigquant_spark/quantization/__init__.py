"""Post-training quantization. `quantizer.quantize_model` is the entry point.

    config        every threshold, with its reason
    calibration/  activation statistics, static quantization parameters and input limits
    transforms/   SmoothQuant, cross-layer equalization and other function-preserving rewrites
    weights/      per-channel weight quantization, GPTQ and bias correction
    accuracy/     validation against float, sensitivity analysis and the accuracy fallback

This module imports nothing, so that `config` can be imported without loading the quantizer.
"""
