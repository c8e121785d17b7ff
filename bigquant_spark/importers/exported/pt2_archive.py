"""Loads a `.pt2` file, after checking that it has only tensors and operators.

PyTorch's loader unpickles objects, loads compiled libraries, and evaluates strings of the file as Python or formats
them into generated code. So every entry of the archive and every such string must match an allowlist.
"""

import io
import json
import pickle
import re
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch.export.pt2_archive import PT2ArchiveReader
from torch.export.pt2_archive._package import load_pt2

from bigquant_spark.errors import ModelError

_MAX_QUOTED_LENGTH = 100

_ENTRY_NAME = re.compile(
    r"archive_format|archive_version|byteorder|\.data/\w+|extra/.*|models/model\.json"
    r"|data/(weights|constants|sample_inputs)/(model\.pt|model_\w+_config\.json|(weight|tensor)_\d+)"
)
_OPERATOR = re.compile(
    r"torch\.ops\.(aten|prims)\.(?!from_file\.|save\.)(_?[a-z]\w*|__i?(and|or|xor|[lr]shift)__)\.[A-Za-z]\w*"
    r"|torch\.ops\.higher_order\.(cond|wrap_with_autocast|wrap_with_set_grad_enabled)"
    r"|_operator\.(add|and_|eq|floordiv|ge|getitem|gt|le|[lr]shift|lt|mod|mul|ne|neg|or_|pos|pow|sub|truediv)"
    r"|torch\._?sym_(float|int|ite|max|min|not|sqrt)|math\.trunc"
)
_SYMPY_NAMES = (
    "Abs|Add|And|CeilDiv|CeilToInt|CleanDiv|Equality|ExprCondPair|False|FloatPow|FloatTrueDiv|FloorDiv|FloorToInt"
    "|GreaterThan|Identity|IntTrueDiv|Integer|LShift|LessThan|Max|Min|Mod|ModularIndexing|Mul|Not|Or|Piecewise|Pow"
    "|PowByNatural|PythonMod|RShift|Rational|RoundDecimal|RoundToInt|StrictGreaterThan|StrictLessThan|ToFloat|True"
    "|TruncToFloat|TruncToInt|Unequality|Where|false|true"
)
# Nested SymPy constructors, with no attribute access, and no string but a symbol's name or a number.
_SHAPE_EXPRESSION = re.compile(
    rf"(?:Symbol\('[a-z]+\d+'|Float\('[-+.\de]+'|\b(?:{_SYMPY_NAMES})\b|\b[a-z]+=(?=True|False|\d)|[-\d(), ])*+"
)
_IDENTIFIER = re.compile(r"\w*")
# It cannot end a string literal or call a function. The two pytree keys would import a module.
_PLAIN_TEXT = re.compile(r"(?!__enum__|default_factory_module)[\w .,:/+*<>=#@-]*")
_PATTERNS_BY_KEY = {
    "as_name": _IDENTIFIER,
    "as_operator": _OPERATOR,
    "expr_str": _SHAPE_EXPRESSION,
    "forward_arg_names": _IDENTIFIER,
    "name": _IDENTIFIER,
    "target": _OPERATOR,
}
_NESTED_JSON_KEYS = ("in_spec", "out_spec", "context")


def load_program(file: io.BufferedReader, path: str) -> torch.export.ExportedProgram:
    """Loads the program in `file`. Raises ModelError, which names `path`, for content that could run code."""
    archive = PT2ArchiveReader(file)  # the loader's own reader, so that both see the same entries
    for name in archive.get_file_names():
        if not _ENTRY_NAME.fullmatch(name):
            _reject_content(path, f"the entry {name}")
        if name.endswith((".json", ".pt")):
            _validate_entry(name, archive.read_bytes(name), path)
    file.seek(0)
    program = load_pt2(file).exported_programs["model"]  # torch.export.load falls back to a format of pickles
    program._guards_code = []  # Python source that checks the input shapes
    return program


def _validate_entry(name: str, content: bytes, path: str) -> None:
    if name.endswith(".pt"):
        if content and not _has_only_tensors(content):
            _reject_content(path, f"pickled objects in {name}")
        return
    document = json.loads(content)
    if name.endswith("_config.json") and any(entry["use_pickle"] for entry in document["config"].values()):
        _reject_content(path, f"pickled objects in {name}")
    for key, text in _iterate_strings(document, "key"):
        if not _PATTERNS_BY_KEY.get(key, _PLAIN_TEXT).fullmatch(text):
            _reject_content(path, f"the {key} {text[:_MAX_QUOTED_LENGTH]!r} in {name}")


def _has_only_tensors(content: bytes) -> bool:
    try:
        torch.load(io.BytesIO(content), weights_only=True)
    except pickle.UnpicklingError:
        return False
    return True


def _iterate_strings(value: Any, key: str) -> Iterator[tuple[str, str]]:
    """Yields each string of a JSON value that PyTorch may evaluate, with the key that it is under."""
    match value:
        case dict():
            for child_key, child in value.items():
                yield "key", child_key
                is_data = key == "metadata" or (key, child_key) == ("arg", "as_string")
                if not (is_data and isinstance(child, str)):
                    yield from _iterate_strings(child, child_key)
        case list():
            for child in value:
                yield from _iterate_strings(child, key)
        case str() if key in _NESTED_JSON_KEYS and value.lstrip().startswith(("[", "{")):
            yield from _iterate_strings(json.loads(value), key)
        case str() if key != "guards_code":  # which `load_program` discards
            yield key, value


def _reject_content(path: str, description: str) -> NoReturn:
    raise ModelError(
        f"{path} has {description}, which PyTorch could run as code. If you trust the file, pass "
        "torch.export.load(path)."
    )
