"""Redaction of passwords in URIs."""

import json

import pytest

from bigquant_spark.credentials import redact_credentials
from bigquant_spark.errors import InputError


@pytest.mark.parametrize("password", ["secret", "a/b+c", "/abc", "12ab", "1234", "p@ss", "a:b", "a%2Fb", ""])
def test_redact_credentials_removes_password_from_uri(password):
    assert redact_credentials(f"at ftp://user:{password}@host/a@b.csv: x") == "at ftp://host/a@b.csv: x"


@pytest.mark.parametrize(
    "uri", ["hdfs://host:8020/icon@2x.png", "abfss://container@account/a:b@c", "file:/a:b@c", "file:///a:b@c"]
)
def test_redact_credentials_leaves_uri_without_password_unchanged(uri):
    assert redact_credentials(uri) == uri


def test_redact_credentials_removes_signatures_and_keeps_json_valid():
    document = json.dumps({"uri": 'https://host/a?X-Amz-Signature=abc&size=1&sig=d"e'})
    redacted = json.loads(redact_credentials(document))
    assert redacted["uri"] == 'https://host/a?X-Amz-Signature=REDACTED&size=1&sig=REDACTED"e'


def test_error_and_its_cause_omit_the_keys_of_the_environment(monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", token := "t0ken" * 8)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test")  # too short to tell from a word
    with pytest.raises(InputError) as raised:
        try:
            raise OSError(f"x-amz-security-token:{token}")
        except OSError as error:
            raise InputError(f"Cannot read test.parquet: {error}") from error
    assert str(raised.value) == "Cannot read test.parquet: x-amz-security-token:REDACTED"
    assert token not in str(raised.value.__cause__)


def test_cause_with_an_errno_omits_the_password_in_its_filename(tmp_path):
    with pytest.raises(InputError) as raised:
        try:
            open(f"{tmp_path}/https://user:hunter2@host/labels.txt").close()
        except OSError as error:
            raise InputError("Cannot read the labels.") from error
    assert str(raised.value.__cause__).endswith("https://host/labels.txt'")
