"""Making a boto3 client that behaves as the AWS command line does, and that stores other than AWS accept."""

import os
import threading
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import boto3
import botocore.session
from botocore import UNSIGNED
from botocore.config import Config
from botocore.configprovider import ConfiguredEndpointProvider
from botocore.loaders import create_loader

from wds_tools.processes import PerProcess

# Parsing the service's description is most of the time that a client takes to make. It is plain data, so it may fork.
_descriptions = create_loader()


@dataclass(frozen=True, kw_only=True)
class S3Settings:
    profile_name: str | None = None
    region_name: str | None = None
    aws_access_key_id: str | None = field(default=None, repr=False)
    aws_secret_access_key: str | None = field(default=None, repr=False)
    aws_session_token: str | None = field(default=None, repr=False)
    endpoint_url: str | None = None
    anon: bool = False
    headers: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    is_directory_bucket: bool = False
    timeout_seconds: float


@dataclass
class Connection:
    client: Any
    ca_bundle: str | None
    credentials: Any  # None if requests go unsigned
    is_stale: bool = False

    def access_key(self) -> str | None:
        return self.credentials and self.credentials.access_key


_connections: PerProcess[WeakValueDictionary[Any, Connection]] = PerProcess(WeakValueDictionary)
_connecting = PerProcess(threading.Lock)


def connect(settings: S3Settings) -> Connection:
    """Stores that are open together share a client, since adopted tars may have a store for each of many folders."""
    key = (settings, frozenset(os.environ.items()))
    with _connecting.get():
        connection = _connections.get().get(key)
        if connection is None or connection.is_stale:
            connection = _connections.get()[key] = _new_connection(settings)
    return connection


def _new_connection(settings: S3Settings) -> Connection:
    core = botocore.session.get_session()
    core.register_component("data_loader", _descriptions)
    session = boto3.Session(
        settings.aws_access_key_id,
        settings.aws_secret_access_key,
        settings.aws_session_token,
        region_name=settings.region_name or os.environ.get("AWS_REGION") or None,  # which botocore does not read
        profile_name=settings.profile_name,
        botocore_session=core,
    )
    credentials = None if settings.anon else session.get_credentials()
    # For a directory bucket botocore signs with a session of that bucket, unless it is told a version.
    signature_version = None if settings.is_directory_bucket else "s3v4"
    config = Config(
        signature_version=UNSIGNED if credentials is None else signature_version,
        retries={"total_max_attempts": 1},
        connect_timeout=settings.timeout_seconds,
        read_timeout=4 * settings.timeout_seconds,
        # By default, uploads get checksum trailers that only AWS is sure to accept. Shards have their own checksums.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
        s3=addressing(core, settings.endpoint_url),
    )
    client = session.client("s3", endpoint_url=settings.endpoint_url, config=config)
    client.meta.events.register("before-sign.s3", partial(_add_headers, settings.headers))
    return Connection(client, core.get_config_variable("ca_bundle"), credentials)


def _add_headers(headers: tuple[tuple[str, str], ...], request: Any, **_: Any) -> None:
    """Before signing, as S3 refuses an x-amz- header that the signature does not cover."""
    for name, value in headers:
        del request.headers[name]
        request.headers[name] = value


def addressing(core: Any, endpoint_url: str | None) -> dict[str, str] | None:
    """On AWS itself, URLs are otherwise presigned for the global host, which opt-in regions refuse."""
    configured = ConfiguredEndpointProvider(core.full_config, core.get_scoped_config(), "s3").provide()
    if core.get_config_variable("ignore_configured_endpoint_urls"):
        configured = None
    if endpoint_url or configured or "addressing_style" in (core.get_config_variable("s3") or {}):
        return None
    return {"addressing_style": "virtual"}
