"""Removes credentials from text that is stored, logged or printed."""

import os
import re

_REDACTED = "REDACTED"

# Matches user:password@ but not host:port/a@b, nor Azure's container@account. A password may contain a slash.
# The repetitions are bounded, so that the search takes linear time.
_USER_INFO = re.compile(r'(?<=://)[^/@:\s"]{0,256}:(?!\d+/)[^\s"@]{0,1024}@(?:[^/\s"]{0,1024}@)?')
# The parameters of presigned URLs and of connection strings.
_QUERY_SECRET = re.compile(
    r"([?&](?:x-(?:amz|goog)-(?:signature|credential|security-token)|(?:access|secret)_key|password|sig)=)"
    r"""[^&\s"'\\]+""",
    re.IGNORECASE,
)
_SECRET_VARIABLES = "AWS_SESSION_TOKEN", "AWS_SECRET_ACCESS_KEY", "AWS_ACCESS_KEY_ID", "HF_TOKEN"
# A shorter value, such as "test", also occurs in paths and in ordinary words.
_MIN_SECRET_LENGTH = 16


def redact_credentials(text: str) -> str:
    """Removes the passwords and signatures in URIs, and the environment's keys, which a server's error may quote.

    Idempotent, and valid JSON remains valid.
    """
    text = _QUERY_SECRET.sub(rf"\1{_REDACTED}", _USER_INFO.sub("", text))
    for name in _SECRET_VARIABLES:
        if len(secret := os.environ.get(name, "")) >= _MIN_SECRET_LENGTH:
            text = text.replace(secret, _REDACTED)
    return text
