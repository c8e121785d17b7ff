"""Writes the scored rows to Parquet files in the Python workers."""
