"""S3 and its likes: boto3 signs, lists and writes; reads go by presigned URL."""

import re
import time
from collections import deque
from collections.abc import Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

import boto3
import botocore.exceptions as boto_errors
import botocore.session
from botocore import UNSIGNED
from botocore.config import Config
from botocore.loaders import create_loader
from urllib3 import BaseHTTPResponse

from wds_tools.errors import StoreError
from wds_tools.processes import PerProcess
from wds_tools.storage.base import Sink
from wds_tools.storage.http import HttpStore
from wds_tools.storage.retry import PASSING_STATUSES, Retries
from wds_tools.storage.signing import Signer, plain_signer

_SESSION_OPTIONS = {
    "profile": "profile_name",
    "region": "region_name",
    "key": "aws_access_key_id",
    "secret": "aws_secret_access_key",
    "token": "aws_session_token",
}
# botocore renews temporary credentials ten minutes or more before they expire, so a URL this young is still good.
_URL_AGE_SECONDS = 300
_PART_BYTES = 16 << 20
_PARTS_IN_FLIGHT = 3
# Parsing the service's description is most of the time that a client takes to make. It is plain data, so it may fork.
_descriptions = create_loader()


class S3Store(HttpStore):
    def __init__(self, url: str, options: dict[str, Any]) -> None:
        self._bucket, _, prefix = url[len("s3://") :].partition("/")
        if not re.fullmatch(r"[\w.-]{1,255}", self._bucket):
            raise ValueError("An S3 location is s3://BUCKET/PREFIX. Keys belong in the environment or a profile.")
        self._prefix = prefix.strip("/") + "/" if prefix.strip("/") else ""
        options = {_SESSION_OPTIONS.get(name, name): value for name, value in options.items()}
        self._session = {name: options.pop(name) for name in _SESSION_OPTIONS.values() if name in options}
        self._endpoint, self._anonymous = options.pop("endpoint_url", None), options.pop("anon", False)
        super().__init__(url, options)
        self.url = f"s3://{self._bucket}/{self._prefix}".rstrip("/")
        self._client, self._signer = PerProcess(self._connect), PerProcess(self._make_signer)
        self._signed: dict[str, tuple[str, float]] = {}

    def _make_signer(self) -> Signer | None:
        return plain_signer(self._bucket, self._endpoint, self._session, anonymous=self._anonymous)

    def _credentials(self, url: str) -> dict[str, str]:
        return {}

    def _connect(self) -> Any:
        core = botocore.session.get_session()
        core.register_component("data_loader", _descriptions)
        session = boto3.Session(**self._session, botocore_session=core)
        unsigned = self._anonymous or session.get_credentials() is None
        config = Config(
            signature_version=UNSIGNED if unsigned else "s3v4",
            retries={"total_max_attempts": 1},
            connect_timeout=self.patience.timeout_seconds,
            read_timeout=4 * self.patience.timeout_seconds,
        )
        return session.client("s3", endpoint_url=self._endpoint, config=config)

    def _call(self, method: str, path: str, **arguments: Any) -> Any:
        retries = Retries(self.name(path), self.patience)
        while True:
            try:
                return getattr(self._client.get(), method)(**arguments)
            except boto_errors.ClientError as error:
                status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
                code = error.response.get("Error", {}).get("Code", "")
                if status not in PASSING_STATUSES and code not in ("RequestTimeout", "IncompleteBody", "InternalError"):
                    raise self.refusal(path, status, code) from None
                retries.pause(f"the store answers {status} {code}")
            except (boto_errors.ConnectionError, boto_errors.HTTPClientError) as error:
                never = isinstance(error, boto_errors.ConnectionError) and not self.reached
                retries.pause(f"no answer ({type(error).__name__})", never_reached=never)
            except boto_errors.BotoCoreError as error:
                raise StoreError(f"{self.name(path)}: {error}. Check the AWS profile and credentials.") from None

    def on_object(self, method: str, path: str, **arguments: Any) -> Any:
        return self._call(method, path, Bucket=self._bucket, Key=self._prefix + path, **arguments)

    def _address(self, path: str) -> str:
        address, signed_at = self._signed.get(path, ("", 0.0))
        if time.time() - signed_at > _URL_AGE_SECONDS:
            where = {"Bucket": self._bucket, "Key": self._prefix + path}
            if signer := self._signer.get():
                address = signer.url(where["Key"])
            else:
                address = self._call("generate_presigned_url", path, ClientMethod="get_object", Params=where)
            self._signed[path] = address, time.time()
        return address

    def _recover(self, path: str, response: BaseHTTPResponse, body: str) -> bool:
        named = re.search(r"<Region>([\w-]+)</Region>", body)
        region = named[1] if named else response.headers.get("x-amz-bucket-region")
        moved = response.status in (301, 400) and bool(region)
        if moved:
            self._session["region_name"] = region
        elif "expired" not in body.lower():
            return False
        self._client, self._signer, self._signed = PerProcess(self._connect), PerProcess(self._make_signer), {}
        return True

    def _objects(self, folder: str) -> Iterator[dict[str, Any]]:
        prefix, more = self._prefix + (f"{folder}/" if folder else ""), {}  # type: ignore[var-annotated]
        while True:
            page = self._call("list_objects_v2", folder, Bucket=self._bucket, Prefix=prefix, **more)
            self.reached = True
            yield from (each for each in page.get("Contents", []) if not each["Key"].endswith("/"))
            if not page.get("IsTruncated"):
                return
            more = {"ContinuationToken": page["NextContinuationToken"]}

    def list(self, folder: str = "") -> dict[str, int]:
        return {each["Key"][len(self._prefix) :]: each["Size"] for each in self._objects(folder)}

    def stamps(self) -> dict[str, str]:
        return {each["Key"][len(self._prefix) :]: each["ETag"] for each in self._objects("")}

    def delete(self, path: str) -> None:
        self.on_object("delete_object", path)

    @contextmanager
    def create(self, path: str) -> Iterator[Sink]:
        upload = _Upload(self, path)
        try:
            yield upload
            upload.finish()
        except BaseException:
            upload.abort()
            raise

    def _uploads(self, prefix: str) -> Iterator[tuple[str, str]]:
        more: dict[str, str] = {}
        while True:
            page = self._call("list_multipart_uploads", "", Bucket=self._bucket, Prefix=prefix, **more)
            yield from ((each["Key"], each["UploadId"]) for each in page.get("Uploads", []))
            if not page.get("IsTruncated"):
                return
            more = {"KeyMarker": page["NextKeyMarker"], "UploadIdMarker": page["NextUploadIdMarker"]}

    def discard_unfinished(self, paths: Collection[str]) -> None:
        keys = {self._prefix + path for path in paths}
        # Writers without the right to list uploads rely on the bucket's lifecycle rule.
        with suppress(StoreError):
            # MinIO lists uploads by whole key or by bucket, never by folder.
            for key, upload_id in [*self._uploads(self._prefix)] or [*self._uploads("")]:
                if key in keys:
                    self.on_object("abort_multipart_upload", key[len(self._prefix) :], UploadId=upload_id)


class _Upload:
    """Sends parts while the caller goes on writing. A small file is one request."""

    def __init__(self, store: S3Store, path: str) -> None:
        self._store, self._path = store, path
        self._buffer = bytearray()
        self._id = ""
        self._pool = ThreadPoolExecutor(_PARTS_IN_FLIGHT)
        self._sending: deque[Future[Any]] = deque()
        self._parts: list[dict[str, Any]] = []

    def write(self, data: Any) -> None:
        view = memoryview(data).cast("B")
        while len(view):
            # S3 allows 10,000 parts, so they grow in a very large file.
            room = (_PART_BYTES << (len(self._parts) + len(self._sending)) // 1000) - len(self._buffer)
            self._buffer += view[:room]
            if len(view) >= room:
                self._send()
            view = view[room:]

    def _send(self) -> None:
        self._id = self._id or self._store.on_object("create_multipart_upload", self._path)["UploadId"]
        self._wait(_PARTS_IN_FLIGHT - 1)
        part = {"UploadId": self._id, "PartNumber": len(self._parts) + len(self._sending) + 1, "Body": self._buffer}
        self._sending.append(self._pool.submit(self._store.on_object, "upload_part", self._path, **part))
        self._buffer = bytearray()

    def _wait(self, left: int) -> None:
        while len(self._sending) > left:
            self._parts.append({"PartNumber": len(self._parts) + 1, "ETag": self._sending.popleft().result()["ETag"]})

    def finish(self) -> None:
        if not self._id:
            self._store.on_object("put_object", self._path, Body=self._buffer)
            return
        if self._buffer:
            self._send()
        self._wait(0)
        self._pool.shutdown()
        parts = {"Parts": self._parts}
        self._store.on_object("complete_multipart_upload", self._path, UploadId=self._id, MultipartUpload=parts)

    def abort(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        if self._id:
            with suppress(StoreError):
                self._store.on_object("abort_multipart_upload", self._path, UploadId=self._id)
