"""Quotes the exceptions of the libraries that export a model."""

_MAX_CAUSE_LENGTH = 400


def summarize_error(error: BaseException) -> str:
    """The start of the innermost cause. PyTorch wraps it in pages of advice."""
    while error.__cause__:
        error = error.__cause__
    first_paragraph = str(error).strip().partition("\n\n")[0]
    return f"{type(error).__name__}: {' '.join(first_paragraph.split())[:_MAX_CAUSE_LENGTH]}"
