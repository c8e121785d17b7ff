"""The `compare`, `inspect` and `profile` reports, rendered as text, JSON or HTML."""
