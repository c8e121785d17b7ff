"""Image decoding and resizing. `preprocessor` imports the other modules, and so Pillow, on first use."""
