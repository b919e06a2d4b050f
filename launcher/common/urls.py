"""What all of ftlaunch knows about the URLs of stores, without touching one."""

import re

# A password, a signed query, or a key in place of a bucket. A plain user name, as in sftp://me@host, is none.
CREDENTIAL = re.compile(r"://(?:[^/@]*:[^@]*@|.*\?)|\b(?:s3a?|gs|gcs|https?)://[^/]*@", re.IGNORECASE)
CREDENTIAL_FIX = (
    "leave it out of the URL, and give it as the store's own tools take it: AWS_ACCESS_KEY_ID and "
    "AWS_SECRET_ACCESS_KEY (the server in AWS_ENDPOINT_URL), GOOGLE_APPLICATION_CREDENTIALS, or an SSH key"
)
EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
"""For a protocol, the extra that installs its file system."""


def is_url(text: str) -> bool:
    return bool(re.match(r"[A-Za-z][\w+.-]+://", text))
