"""Gives the Python workers the driver's S3 endpoint and keys, so that both reach the same storage."""

import os

from pyspark.sql import SparkSession

from bigquant_spark.errors import SetupError
from bigquant_spark.spark.session import get_setting, is_connect
from bigquant_spark.spark.tasks import map_on_executors
from bigquant_spark.storage import get_s3_endpoint

# A group is forwarded whole or not at all: a session token is valid only with its own keys.
_VARIABLE_GROUPS = (
    ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"),
    ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"),
    ("AWS_REGION", "AWS_DEFAULT_REGION"),
    ("AWS_MAX_ATTEMPTS",),
    ("AWS_EC2_METADATA_DISABLED",),
)


def forward_s3_environment(spark: SparkSession) -> None:
    """Applies to the Python functions that are created afterwards. `spark.executorEnv.*` takes precedence.

    Spark forwards the same keys in Hadoop's configuration. They are in no setting and no query plan, so neither the
    UI nor the event log shows them. Spark Connect has no such channel, so there this does nothing.
    """
    if is_connect(spark):
        return
    environment = spark.sparkContext.environment
    for names in _VARIABLE_GROUPS:
        if all(environment.get(name) == os.environ.get(name) for name in names):
            continue
        if any(get_setting(spark, f"spark.executorEnv.{name}") is not None for name in names):
            continue
        for name in names:
            environment.pop(name, None)
        environment.update({name: os.environ[name] for name in names if name in os.environ})


def check_worker_endpoint(spark: SparkSession) -> None:
    """Raises SetupError if the workers of a Spark Connect server would use AWS instead of the client's endpoint."""
    endpoint = get_s3_endpoint()
    if (
        endpoint
        and is_connect(spark)
        and map_on_executors(spark, lambda _: get_s3_endpoint(), [""]) == [None]
    ):
        raise SetupError(
            f"The S3 endpoint is {endpoint}, but the workers of the Spark Connect server have none. Set "
            "AWS_ENDPOINT_URL and the keys on the server, as spark.executorEnv.AWS_ENDPOINT_URL and so on."
        )
