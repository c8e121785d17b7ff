"""Polls the number of rows that a job has written."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from py4j.protocol import Py4JError
from pyspark.sql import SparkSession

# Takes the number of finished rows and the number of all rows, which may be an estimate.
ProgressCallback = Callable[[int, int], None]

_INTERVAL_SECONDS = 0.5


@contextlib.contextmanager
def poll_progress(
    spark: SparkSession,
    report_progress: ProgressCallback,
    count_rows: Callable[[], int],
    row_count: int | None,
    resumed_rows: int = 0,
) -> Iterator[None]:
    """Calls `report_progress` from another thread.

    Args:
        spark: The session.
        report_progress: The callback.
        count_rows: Returns the number of rows that this run's finished tasks have written.
        row_count: The number of all rows. If it is None, it is extrapolated from the finished tasks.
        resumed_rows: The number of rows that an earlier run wrote.
    """
    tracker = spark.sparkContext.statusTracker()
    stop_event = threading.Event()

    def estimate_row_count(written_rows: int) -> int | None:
        stages = list(filter(None, map(tracker.getStageInfo, tracker.getActiveStageIds())))
        finished_count = sum(stage.numCompletedTasks for stage in stages)
        if not (written_rows and finished_count):
            return None
        # The shards of an earlier run are tasks too, which finish at once.
        return (resumed_rows + written_rows) * sum(stage.numTasks for stage in stages) // finished_count

    def poll_rows() -> None:
        with contextlib.suppress(Py4JError):  # a failure may have stopped the SparkContext
            while not stop_event.wait(_INTERVAL_SECONDS):
                written_rows = count_rows()
                if total := row_count or estimate_row_count(written_rows):
                    report_progress(min(total, resumed_rows + written_rows), total)

    thread = threading.Thread(target=poll_rows, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()


def count_spark_output_rows(spark: SparkSession) -> int:
    """The rows that Spark's writer has written in the active stages."""
    store = spark.sparkContext._jsc.sc().statusStore()
    stage_ids = spark.sparkContext.statusTracker().getActiveStageIds()
    return sum(store.lastStageAttempt(stage_id).outputRecords() for stage_id in stage_ids)
