"""Globs on S3, against Hadoop's on a local copy."""

import pytest

from bigquant_spark import InputError
from bigquant_spark.spark.io.arrow_path import ArrowPath
from bigquant_spark.spark.io.paths import HadoopPath, escape_glob
from bigquant_spark.storage import create_file

NAMES = "a/1.csv", "a/2.csv", "a/b/3.csv", "ab/1.csv", "c[1]/{x,y}.csv", "d e/%20+.csv"
PATTERNS = [
    "a", "a/", "missing", "*", "a*/1.csv", "?/*", "a/[12].csv", "a/[^1].csv", "a/[0-1].*", "{a,ab}/1.csv",
    "{a/b,ab}/*.csv", "a{,b}/{1,{2,3}}.csv", "*/*/*", "a/1.csv/*", "missing/*", *map(escape_glob, NAMES[4:]),
    escape_glob("c[1]") + "/*",
]  # fmt: skip


@pytest.mark.classic
def test_expand_glob_matches_hadoop(spark, s3_directory, tmp_path):
    for root in s3_directory, tmp_path:
        for name in NAMES:
            create_file(f"{root}/{name}").close()
    for pattern in PATTERNS:
        expected = HadoopPath(spark, f"{tmp_path}/{pattern}").expand_glob()
        actual = ArrowPath.from_uri(f"{s3_directory}/{pattern}").expand_glob()
        assert actual == sorted(uri.replace(f"file:{tmp_path}", s3_directory) for uri in expected), pattern


def test_expand_glob_rejects_too_many_alternatives(s3_directory):
    with pytest.raises(InputError, match="alternatives"):
        ArrowPath.from_uri(s3_directory + "/" + "{a,b}" * 40).expand_glob()
