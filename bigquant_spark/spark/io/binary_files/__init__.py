"""Reads each file as one row of `path` and `content`, like Spark's binaryFile source."""
