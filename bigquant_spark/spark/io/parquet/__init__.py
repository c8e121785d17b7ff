"""Reads Parquet on the workers with pyarrow, adding the checks and memory bounds that it lacks."""
