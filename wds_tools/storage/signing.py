"""Presigned URLs without an S3 client, which takes longer to make than a first batch takes to fetch."""

import os
import re
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

from botocore.auth import S3SigV4QueryAuth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials, EnvProvider
from botocore.exceptions import BotoCoreError
from botocore.session import Session

_UNUSUAL = ("s3", "ignore_configured_endpoint_urls", "use_fips_endpoint", "use_dualstack_endpoint")


@dataclass(frozen=True)
class Signer:
    bucket_url: str
    region: str
    credentials: Any = field(repr=False)  # None for a public bucket

    def url(self, key: str) -> str:
        request = AWSRequest("GET", f"{self.bucket_url}/{quote(key)}")
        if self.credentials:
            S3SigV4QueryAuth(self.credentials, "s3", self.region).add_auth(request)
        return str(request.url)


def plain_signer(bucket: str, endpoint: str | None, options: dict[str, Any], *, anonymous: bool) -> Signer | None:
    """For a named endpoint and fixed keys. Anything else needs a client's rules, and gives None."""
    endpoint = endpoint or os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL") or ""
    if not re.fullmatch(r"https?://[a-z0-9.-]+(:\d+)?/?", endpoint) or "--" in bucket or "profile_name" in options:
        return None
    try:
        settings = Session(include_builtin_handlers=False)
        if any(map(settings.get_config_variable, _UNUSUAL)):
            return None
        region = options.get("region_name") or settings.get_config_variable("region")
        keys = [options.get(name) for name in ("aws_access_key_id", "aws_secret_access_key", "aws_session_token")]
        credentials: Any = None if anonymous else Credentials(*keys) if any(keys) else EnvProvider().load()
    except BotoCoreError:
        return None
    fixed = type(credentials) is Credentials and all(credentials.get_frozen_credentials()[:2])
    return Signer(f"{endpoint.rstrip('/')}/{bucket}", region, credentials) if region and (fixed or anonymous) else None
