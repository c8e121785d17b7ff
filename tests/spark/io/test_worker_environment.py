"""The driver, its workers and Hadoop must all reach the same S3 server."""

import pytest

from bigquant_spark import SetupError
from bigquant_spark.spark.io.paths import requires_arrow
from bigquant_spark.spark.io.worker_environment import check_worker_endpoint, forward_s3_environment
from bigquant_spark.spark.session import is_connect


@pytest.mark.classic
def test_forward_s3_environment_follows_the_drivers_environment(spark, s3_server, s3_directory, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "token")
    forward_s3_environment(spark)
    assert spark.sparkContext.environment["AWS_SESSION_TOKEN"] == "token"
    monkeypatch.delenv("AWS_SESSION_TOKEN")
    forward_s3_environment(spark)
    environment = spark.sparkContext.environment
    assert {
        name: value for name, value in environment.items() if name.startswith("AWS_")
    } == s3_server.environment


def test_connect_server_without_the_clients_endpoint_is_rejected(spark, s3_directory):
    if not is_connect(spark):
        pytest.skip("needs Spark Connect: pass --connect")
    with pytest.raises(SetupError, match=r"spark.executorEnv.AWS_ENDPOINT_URL"):
        check_worker_endpoint(spark)


def test_conflicting_hadoop_endpoint_without_a_jar_is_rejected(spark, s3_server, s3_directory):
    try:
        spark.conf.set("fs.s3a.endpoint", s3_server.endpoint.removeprefix("http://"))
        assert requires_arrow(spark, s3_directory)
        spark.conf.set("fs.s3a.endpoint", f"{s3_server.endpoint}/other")
        with pytest.raises(SetupError, match="set AWS_ENDPOINT_URL"):
            requires_arrow(spark, s3_directory)
    finally:
        spark.conf.unset("fs.s3a.endpoint")
