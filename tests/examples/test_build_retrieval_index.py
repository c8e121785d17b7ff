import pyarrow as pa
import pyarrow.parquet as pq
from support.examples import run_example
from support.task_models import write_embedder


def test_index_has_every_chunk_and_search_finds_the_matching_one(spark, tmp_path, capsys):
    texts = ["the cat sat on the mat 🙂 " * 20, "hello world", None, "ab aa " * 50]
    pq.write_table(pa.table({"id": range(len(texts)), "text": texts}), tmp_path / "documents.parquet")
    paths = write_embedder(tmp_path / "model"), tmp_path / "documents.parquet", tmp_path / "index"
    run_example("build_retrieval_index", *paths, "--query", "hello world")

    assert capsys.readouterr().out.splitlines()[0] == "1 [0:11] 'hello world'"
    index = pq.read_table(tmp_path / "index").to_pylist()
    assert [(row["id"], row["prediction_error"]) for row in index if row["embedding"] is None] == [
        (2, "null input")
    ]
    chunks = [row for row in index if row["embedding"]]
    assert len(chunks) > 6
    assert all(row["text"] == texts[row["id"]][row["start"] : row["end"]] for row in chunks)
