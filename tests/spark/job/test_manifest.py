"""The manifest's format. Never edit a fixture: each is a manifest that users have."""

import dataclasses
import json
from pathlib import Path

import pytest

from bigquant_spark.errors import InputError
from bigquant_spark.spark.io.listing import InputFile
from bigquant_spark.spark.job.manifest import FORMAT_VERSION, Manifest, OutputFile

FIXTURES = Path(__file__).parents[2] / "data/manifests"
EXPECTED = Manifest(
    run_id="5f0c2a9e41b7d368",
    model_hash="9b1f6c0de2a34f5b8c7d9e0f1a2b3c4d5e6f708192a3b4c5d6e7f8091a2b3c4d",
    input="s3a://bucket/events",
    options={"column": ["features"], "top_k": 3, "output_column": "prediction", "format": "parquet"},
    input_files=[InputFile("s3a://bucket/events/café.parquet", 48213, 1798761600000)],
    output_files=[OutputFile("part-00000-5f0c2a9e41b7d368-000.parquet", 0, 9120, 500)],
)


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_from_json_reads_every_format_version(version):
    assert Manifest.from_json((FIXTURES / f"format_{version}.json").read_bytes()) == EXPECTED


def test_to_json_writes_current_format():
    assert EXPECTED.to_json() == (FIXTURES / f"format_{FORMAT_VERSION}.json").read_text()


def test_from_json_ignores_unknown_keys_and_rejects_later_version():
    document = json.loads(EXPECTED.to_json()) | {"added_later": 1}
    document["output_files"][0]["added_later"] = document["input_files"][0]["added_later"] = 1
    assert Manifest.from_json(json.dumps(document)) == EXPECTED
    with pytest.raises(InputError, match="Upgrade bigquant_spark"):
        Manifest.from_json(json.dumps({"format_version": FORMAT_VERSION + 1}))


@pytest.mark.parametrize(
    "content", [b"", b"\xff", b"[]", b'{"format_version": "1"}', b'{"format_version": 1}']
)
def test_from_json_rejects_invalid_manifest(content):
    with pytest.raises(InputError, match="The manifest is invalid"):
        Manifest.from_json(content)


def test_to_json_redacts_credentials():
    manifest = dataclasses.replace(
        EXPECTED,
        input="s3a://KEY:SECRET@bucket/events",
        input_files=[EXPECTED.input_files[0]._replace(path="s3a://KEY:SECRET@bucket/events/café.parquet")],
    )
    assert manifest.to_json() == EXPECTED.to_json()
