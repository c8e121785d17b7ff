"""`bigquant quantize` for spark-submit. docs/cli.md lists the options."""

import sys

from bigquant_spark.cli import main

sys.exit(main(["quantize", *sys.argv[1:]]))
