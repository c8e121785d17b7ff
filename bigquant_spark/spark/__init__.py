"""Scoring with Spark. The public names load lazily, since workers import only a few submodules."""

import lazy_loader

# `__init__.pyi` repeats these for type checkers. `attach_stub` could not read it from a zipped package.
__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__, submod_attrs={"file_scoring": ["score_files"], "scoring": ["predict_udf", "score"]}
)
