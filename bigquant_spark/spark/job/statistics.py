"""The interface for statistics that each task collects about its input, and that the checkpoint stores."""

from collections.abc import Callable, Sequence
from typing import Protocol

import pyarrow as pa

from bigquant_spark.model.scoring import BatchObserver


class StatisticsCollector(Protocol):
    """Runs in a Python worker, for one attempt at one split."""

    def add_batch(self, inputs: Sequence[pa.Array]) -> None:
        """`inputs` are the columns that the model scores, including the invalid rows."""

    def start_batch(self, inputs: Sequence[pa.Array]) -> BatchObserver | None:
        """As `add_batch`, for rows that are about to be scored. The scorer must call the resulting observer."""

    def to_bytes(self) -> bytes:
        """The split's statistics. A later run may read them from storage, so they must not be a pickle."""


# It must be picklable.
CollectorFactory = Callable[[], StatisticsCollector]
