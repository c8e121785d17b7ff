"""Validation against the float model, sensitivity analysis and the accuracy fallback."""
