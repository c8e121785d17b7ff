import sys

from bigquant_spark.cli import main

sys.exit(main())
