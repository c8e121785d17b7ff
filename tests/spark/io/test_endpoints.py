"""How Hadoop URIs resolve to pyarrow locations. No file system is opened."""

import pytest

from bigquant_spark.spark.io.endpoints import resolve_arrow_root, split_uri
from bigquant_spark.spark.io.paths import resolve_arrow_location

AZURE = "abfss://data@account.dfs.core.windows.net"
LOOPBACK = "http://127.0.0.1:9000"


@pytest.mark.parametrize(
    ("uri", "settings", "expected"),
    [
        ("file:/a/b #1?.parquet", {}, "/a/b #1?.parquet"),
        ("file:///a/b", {}, "/a/b"),
        ("file://server/a/b", {}, None),
        ("dbfs:/a/b", {}, None),
        ("hdfs://namenode:8020/a/b", {}, "hdfs://namenode:8020/a/b"),
        ("hdfs:/a/b/c", {"fs.defaultFS": "hdfs://namenode:9000/"}, "hdfs://namenode:9000/a/b/c"),
        ("hdfs:///a", {"fs.defaultFS": "hdfs://nameservice"}, "hdfs://nameservice/a"),
        ("hdfs:/a/b/c", {"fs.defaultFS": "file:///"}, None),
        (
            "hdfs://cluster/a",
            {"fs.hdfs.impl": "org.apache.hadoop.fs.viewfs.ViewFileSystemOverloadScheme"},
            None,
        ),
        ("s3a://bucket/a", {"fs.s3a.impl": "org.apache.hadoop.fs.s3a.S3AFileSystem"}, "s3://bucket/a"),
        ("s3a://bucket/a", {"fs.s3a.endpoint": "https://s3.eu-west-1.amazonaws.com/"}, "s3://bucket/a"),
        ("s3a://bucket/a", {"fs.s3a.endpoint": "s3.us-gov-west-1.amazonaws.com"}, None),
        ("s3a://bucket/a", {"fs.s3a.endpoint": LOOPBACK}, None),
        ("s3a://bucket/a", {"fs.s3a.bucket.bucket.endpoint": LOOPBACK}, None),
        ("s3a://bucket/a", {"fs.s3a.bucket.other.endpoint": LOOPBACK}, "s3://bucket/a"),
        ("s3a://bucket/a", {"fs.s3a.bucket.bucket.accesspoint.arn": "arn:aws:s3:::accesspoint/a"}, None),
        ("s3://bucket/a", {"fs.s3.endpoint": LOOPBACK}, None),
        ("gs://bucket/a", {"fs.gs.storage.root.url": "https://storage.googleapis.com/"}, "gs://bucket/a"),
        ("gs://bucket/a", {"fs.gs.storage.root.url": LOOPBACK}, None),
        (f"{AZURE}/a", {}, f"{AZURE}/a"),
        (f"{AZURE}/a", {"fs.azure.abfs.endpoint": "127.0.0.1:10000"}, None),
        ("abfss://data@account.dfs.core.chinacloudapi.cn/a", {}, None),
    ],
)
def test_resolve_arrow_root_matches_hadoop_storage_or_returns_none(uri, settings, expected):
    scheme, authority, path = split_uri(uri)
    root = resolve_arrow_root(scheme, authority, settings.get)
    assert (None if root is None else root + path) == expected


@pytest.mark.parametrize(
    ("hadoop_endpoint", "expected"),
    [
        (None, "s3://bucket"),
        ("127.0.0.1:9000", "s3://bucket"),
        ("127.0.0.1:90", None),
        ("s3.amazonaws.com", None),
    ],
)
def test_resolve_arrow_root_compares_hadoop_endpoint_with_environment(monkeypatch, hadoop_endpoint, expected):
    monkeypatch.setenv("AWS_ENDPOINT_URL", LOOPBACK)
    assert resolve_arrow_root("s3a", "bucket", {"fs.s3a.endpoint": hadoop_endpoint}.get) == expected


def test_resolve_arrow_location_uses_session_hadoop_settings(spark):
    assert resolve_arrow_location(spark, "gs://bucket/a") == "gs://bucket/a"
    assert resolve_arrow_location(spark, "hdfs:/a/b/c") is None
    spark.conf.set("fs.gs.storage.root.url", LOOPBACK)
    try:
        assert resolve_arrow_location(spark, "gs://bucket/a") is None
    finally:
        spark.conf.unset("fs.gs.storage.root.url")
