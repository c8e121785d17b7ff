"""Model broadcast: the driver serializes a model once, and each worker deserializes and caches it once."""
