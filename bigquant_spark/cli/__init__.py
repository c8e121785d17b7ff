"""The `bigquant` command, which jobs/*.py also run.

A subcommand is a module here with a docstring, `add_arguments(parser)` and `run(options)`, which returns the
exit status. It imports the heavier packages inside `run`, so that `--help` is fast.
"""

import importlib
import sys
from collections.abc import Sequence

import configargparse

from bigquant_spark import __version__
from bigquant_spark.cli.config import TomlConfigParser
from bigquant_spark.errors import BigQuantError, sanitize_message

COMMANDS = ("quantize", "score", "compare", "inspect", "profile", "package", "doctor")
QUALITY_CHECK_FAILED = 3  # an exit status


def _build_parser() -> configargparse.ArgumentParser:
    parser = configargparse.ArgumentParser(prog="bigquant", description="int8 batch inference for PySpark.")
    parser.add_argument("--version", action="version", version=f"bigquant {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = importlib.import_module(f"{__name__}.{name}")
        command = commands.add_parser(
            name,
            help=str(module.__doc__).splitlines()[0],
            description=module.__doc__,
            allow_abbrev=False,
            config_file_parser_class=TomlConfigParser,
            config_file_open_func=lambda path: open(path, "rb"),  # noqa: SIM115 (the parser closes it)
            add_config_file_help=False,
        )
        command.add_argument(
            "--config",
            is_config_file=True,
            metavar="FILE.toml",
            help="read options from a file; flags override it",
        )
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command in `arguments`, by default `sys.argv[1:]`, and returns its exit status."""
    try:
        options = _build_parser().parse_args(arguments)
        return options.run(options)
    except (BigQuantError, OSError) as error:
        print("bigquant:", sanitize_message(str(error)), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
