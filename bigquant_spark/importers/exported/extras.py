"""The optional dependencies that exporting needs on the driver."""

from importlib.util import find_spec

from bigquant_spark.errors import SetupError


def list_missing_modules(*module_names: str) -> list[str]:
    return [name for name in module_names if find_spec(name) is None]


def format_install_command(extra: str) -> str:
    return f"pip install 'bigquant_spark[{extra}]'"


def require_extra(extra: str, purpose: str, *module_names: str) -> None:
    """Raises SetupError unless `module_names` are installed. `purpose` is the subject of its message."""
    if missing := list_missing_modules(*module_names):
        raise SetupError(
            f"{purpose} needs {', '.join(missing)}. Run `{format_install_command(extra)}` on the driver; "
            "the workers do not need it."
        )
