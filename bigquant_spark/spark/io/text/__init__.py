"""Reads CSV and JSON Lines. The workers parse the text, since Spark's readers drop or misread some rows."""
