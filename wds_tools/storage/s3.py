"""S3 and its likes: boto3 signs, lists and writes; reads go by presigned URL."""

import os
import re
import time
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields, replace
from typing import Any

import botocore.exceptions as boto_errors
from urllib3 import BaseHTTPResponse

from wds_tools.errors import MissingFileError, StoreError
from wds_tools.processes import PerProcess
from wds_tools.storage.base import Guard, Sink
from wds_tools.storage.http import HttpStore
from wds_tools.storage.retry import PASSING_STATUSES, Patience, Retries, seconds_asked
from wds_tools.storage.s3_client import Connection, S3Settings, connect
from wds_tools.storage.s3_upload import Upload

_SHORT_NAMES = {
    "profile": "profile_name",
    "region": "region_name",
    "key": "aws_access_key_id",
    "secret": "aws_secret_access_key",
    "token": "aws_session_token",
}
_PASSING_CODES = ("RequestTimeout", "IncompleteBody", "InternalError")
# botocore renews temporary credentials ten minutes or more before they expire, so a URL this young is still good.
_URL_AGE_SECONDS = 300
_SESSION_URL_AGE_SECONDS = 5  # a directory bucket's session may have only 10 s left
_CONDITIONS = {"IfMatch", "IfNoneMatch"}
_UNKNOWN_HEADER_CODES = ("NotImplemented", "InvalidArgument", "InvalidRequest")
_KEY_STATUSES = (400, 401, 403)  # with which stores refuse credentials
_MOST_RIVALS = 20
_LARGEST_COPY = 5 << 30  # that S3 makes in one request


class _ConditionFailedError(Exception):
    """Somebody else has written the file."""


class _ConditionRefusedError(Exception):
    """The store has no conditional writes."""


class S3Store(HttpStore):
    def __init__(self, url: str, options: dict[str, Any]) -> None:
        self._bucket, _, prefix = url[len("s3://") :].partition("/")
        if not re.fullmatch(r"[\w.-]{1,255}", self._bucket):
            raise ValueError("An S3 location is s3://BUCKET/PREFIX. Keys belong in the environment or a profile.")
        self._prefix = prefix.strip("/") + "/" if prefix.strip("/") else ""
        options = {_SHORT_NAMES.get(name, name): value for name, value in options.items()}
        names = {each.name for each in fields(S3Settings)} - {"timeout_seconds", "headers", "is_directory_bucket"}
        given = {name: options.pop(name) for name in names & options.keys()}
        super().__init__(url, options)
        self.url = f"s3://{self._bucket}/{self._prefix}".rstrip("/")
        self._settings = S3Settings(
            timeout_seconds=self.patience.timeout_seconds,
            headers=tuple(self._headers.items()),
            is_directory_bucket=self._bucket.endswith("--x-s3"),
            **given,
        )
        self._connection = PerProcess(self._connect)
        self._signed: dict[str, tuple[str, float]] = {}
        self._takes_conditions = True
        self._quotes_etags = True

    def __getstate__(self) -> dict[str, Any]:
        """Another machine has its own clock, and may have its own credentials and its own address for the store."""
        return self.__dict__ | {"_signed": {}, "_routes": {}}

    def _connect(self) -> Connection:
        return connect(self._settings)

    def _credentials(self, url: str) -> dict[str, str]:
        return {}

    def _ca_bundle(self) -> str | None:
        return self._connection.get().ca_bundle or os.environ.get("REQUESTS_CA_BUNDLE")

    def _reconnect(self) -> None:
        self._connection = PerProcess(self._connect)
        self._signed = {}

    def _finds_other_keys(self, refused: Connection) -> bool:
        """Look the credentials up again. They may have been renewed in their file, or a lookup may have failed."""
        refused.is_stale = True
        self._reconnect()
        try:
            return self._connection.get().access_key() != refused.access_key()
        except boto_errors.BotoCoreError:
            return False

    def refusal(self, path: str, status: int, code: str) -> StoreError:
        if status in (401, 403) and not self._settings.anon and self._connection.get().credentials is None:
            return StoreError(
                f"{self.name(path)}: the store refused the request ({status} {code}), which was unsigned because no "
                "AWS credentials were found. Set them, or check this machine's role."
            )
        return super().refusal(path, status, code)

    def _call(self, method: str, path: str, *, once: bool = False, **arguments: Any) -> Any:
        """`once` is for cleaning up: it is tried even after Ctrl-C, and never again."""
        retries = Retries(self.name(path), Patience(retry_seconds=0) if once else self.patience)
        if not once:
            retries.end_if_given_up()
        may_renew = not once
        while True:
            try:
                connection = self._connection.get()
                result = getattr(connection.client, method)(**arguments)
                if method == "get_object":
                    result["Body"] = result["Body"].read()
                return result
            except boto_errors.ClientError as error:
                answer = error.response.get("ResponseMetadata", {})
                status = answer.get("HTTPStatusCode", 0)
                code = error.response.get("Error", {}).get("Code", "")
                if arguments.keys() & _CONDITIONS:
                    if status == 412 or code == "NoSuchKey":
                        raise _ConditionFailedError from None
                    if status == 501 or code in _UNKNOWN_HEADER_CODES:
                        raise _ConditionRefusedError from None
                if status in _KEY_STATUSES and may_renew:
                    may_renew = False
                    if self._finds_other_keys(connection):
                        continue
                # After a 409 nothing is stored: the write met another request, and should be made again.
                is_conflict = status == 409 and bool(arguments.keys() & _CONDITIONS)
                if status not in PASSING_STATUSES and code not in _PASSING_CODES and not is_conflict:
                    raise self.refusal(path, status, code) from None
                retries.pause(
                    f"the store answers {status} {code}", asked_seconds=seconds_asked(answer.get("HTTPHeaders", {}))
                )
            except (boto_errors.ConnectionError, boto_errors.HTTPClientError, boto_errors.IncompleteReadError) as error:
                never = isinstance(error, boto_errors.ConnectionError) and not self.reached
                retries.pause(f"no answer ({type(error).__name__})", never_reached=never)
            except boto_errors.BotoCoreError as error:
                raise StoreError(f"{self.name(path)}: {error}. Check the AWS profile and credentials.") from None

    def on_object(self, method: str, path: str, **arguments: Any) -> Any:
        return self._call(method, path, Bucket=self._bucket, Key=self._prefix + path, **arguments)

    def _write_if(self, etag: str | None, method: str, path: str, **arguments: Any) -> bool:
        """Write only over the object with this ETag, or with None only where there is no object."""
        if etag is None:
            return self._write_under({"IfNoneMatch": "*"}, method, path, **arguments)
        for quotes in (self._quotes_etags, not self._quotes_etags):  # Ceph wants none, and other stores need them
            spelling = etag if quotes else etag.strip('"')
            if self._write_under({"IfMatch": spelling}, method, path, **arguments):
                self._quotes_etags = quotes
                return True
        return False

    def _write_under(self, condition: dict[str, str], method: str, path: str, **arguments: Any) -> bool:
        try:
            self.on_object(method, path, **arguments, **(condition if self._takes_conditions else {}))
        except _ConditionFailedError:
            return False
        except _ConditionRefusedError:
            self._takes_conditions = False
            self.on_object(method, path, **arguments)
        return True

    def publish(self, method: str, path: str, guard: Guard | None, **arguments: Any) -> None:
        """The request that makes an object appear. See `Store.create`."""
        if guard is None:
            self.on_object(method, path, **arguments)
            return
        # R2 aborts an upload whose condition fails, so for one of those the first try must know what is there.
        etag = self._answer("head_object", path).get("ETag") if "UploadId" in arguments else None
        for _ in range(_MOST_RIVALS):
            guard()
            if self._write_if(etag, method, path, **arguments):
                return
            etag = self._answer("head_object", path).get("ETag")
        raise StoreError(f"{self.name(path)} keeps being written by something else. Stop that, and try again.")

    def _answer(self, method: str, path: str) -> dict[str, Any]:
        try:
            return dict(self.on_object(method, path))
        except MissingFileError:
            return {}

    def read_if_there(self, path: str) -> bytes | None:
        return self._answer("get_object", path).get("Body")

    def swap(self, path: str, old: bytes | None, new: bytes) -> bool:
        retries = Retries(self.name(path), self.patience)
        current = self._answer("get_object", path)
        while current.get("Body") == old:
            if self._write_if(current.get("ETag"), "put_object", path, Body=new):
                return True
            current = self._answer("get_object", path)
            if current.get("Body") == new:  # an answer was lost, and the retry met its own write
                return True
            if current.get("Body") == old:
                retries.pause("the store refuses a conditional write although its condition holds")
        return False

    def keeps_writers_apart(self, path: str, data: bytes) -> bool:
        return not self._write_under({"IfMatch": f'"{"0" * 32}"'}, "put_object", path, Body=data)

    def move(self, path: str, to: str) -> None:
        if self.size(path) > _LARGEST_COPY:
            super().move(path, to)
            return
        self.on_object("copy_object", to, CopySource={"Bucket": self._bucket, "Key": self._prefix + path})
        self.delete(path)

    def _address(self, path: str) -> str:
        address, signed_at = self._signed.get(path, ("", 0.0))
        good_seconds = _SESSION_URL_AGE_SECONDS if self._settings.is_directory_bucket else _URL_AGE_SECONDS
        if time.time() - signed_at > good_seconds:
            where = {"Bucket": self._bucket, "Key": self._prefix + path}
            address = self._call("generate_presigned_url", path, ClientMethod="get_object", Params=where)
            self._signed[path] = address, time.time()
        return address

    def _recover(self, path: str, response: BaseHTTPResponse, body: str) -> bool:
        named = re.search(r"<Region>([\w-]+)</Region>", body)
        region = named[1] if named else response.headers.get("x-amz-bucket-region")
        if region and response.status in (301, 400):
            self._settings = replace(self._settings, region_name=region)
        elif "expired" in body.lower():
            self._connection.get().is_stale = True
        else:
            return response.status in _KEY_STATUSES and self._finds_other_keys(self._connection.get())
        self._reconnect()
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
    def create(self, path: str, guard: Guard | None = None) -> Iterator[Sink]:
        upload = Upload(self, path, guard)
        try:
            yield upload
            upload.finish()
        except BaseException:
            upload.abort()
            raise

    def _uploads(self, prefix: str) -> Iterator[tuple[str, str]]:
        more: dict[str, Any] = {}
        while True:
            page = self._call("list_multipart_uploads", "", Bucket=self._bucket, Prefix=prefix, **more)
            yield from ((each["Key"], each["UploadId"]) for each in page.get("Uploads", []))
            if not page.get("IsTruncated"):
                return
            more = {"KeyMarker": page["NextKeyMarker"], "UploadIdMarker": page["NextUploadIdMarker"]}

    def discard_unfinished(self, paths: Container[str]) -> None:
        # Writers without the right to list uploads rely on the bucket's lifecycle rule.
        with suppress(StoreError):
            # MinIO lists uploads by whole key or by bucket, never by folder.
            for key, upload_id in [*self._uploads(self._prefix)] or [*self._uploads("")]:
                if key.startswith(self._prefix) and key[len(self._prefix) :] in paths:
                    self.on_object("abort_multipart_upload", key[len(self._prefix) :], UploadId=upload_id)
