"""Entire tasks in local[2], against the best int8 baseline with its usual Python pre- and post-processing."""
