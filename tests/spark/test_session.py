"""Session settings."""

from bigquant_spark.spark.session import lower_size_limit


def test_lower_size_limit_never_raises_limit_or_overrides_user_value(spark):
    key = "spark.sql.inMemoryColumnarStorage.batchSize"
    try:
        for limit in 50, 10, 30:
            lower_size_limit(spark, key, limit)
        assert spark.conf.get(key) == "10"
        spark.conf.set(key, "99")
        lower_size_limit(spark, key, 5)
        assert spark.conf.get(key) == "99"
    finally:
        spark.conf.unset(key)
