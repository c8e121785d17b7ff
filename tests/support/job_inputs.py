"""Small inputs for `run_job`, and the rows that its output must have."""

import pyarrow as pa
import pyarrow.parquet as pq
from support.networks import make_features

from bigquant_spark.storage import create_file

ROWS_PER_FILE = 40
REGIONS = "a b/c%20=é", "x", None


def make_table(file_index):
    ids = range(file_index * ROWS_PER_FILE, (file_index + 1) * ROWS_PER_FILE)
    features = list(make_features(ROWS_PER_FILE, seed=file_index))
    return pa.table({"id": ids, "region": [REGIONS[id % 3] for id in ids], "features": features})


def write_input(directory, *file_indices):
    """`directory` is a path or a URI."""
    for index in file_indices:
        with create_file(f"{directory}/{index}.parquet") as file:
            pq.write_table(make_table(index), file)
    return str(directory)


def assert_scored_rows(table, model, *file_indices):
    """`table` has each row of these files once, with the bits that `predict` gives."""
    expected = pa.concat_tables(map(make_table, file_indices))
    predictions = model.predict(expected["features"]).tolist()
    expected_rows = zip(expected["id"].to_pylist(), expected["region"].to_pylist(), predictions, strict=True)
    actual_rows = [(row["id"], row["region"], row["prediction"]) for row in table.to_pylist()]
    assert sorted(actual_rows, key=lambda row: row[0]) == list(expected_rows)
