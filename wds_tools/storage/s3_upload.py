"""One file on its way to S3, in parts that are sent while the caller goes on writing."""

import threading
import uuid
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any, Protocol

from wds_tools.errors import MissingFileError, StoreError
from wds_tools.stopping import end_if_given_up, give_up_on
from wds_tools.storage.base import Guard

PART_BYTES = 16 << 20
_PARTS_IN_FLIGHT = 3
# Some stores want all parts of one size, and S3 allows 10,000. So parts grow only in a file of over 150 GB.
_EQUAL_PARTS = 9000
_GROWTH = 64
_TOKEN = "wds-tools-upload"


class ObjectRequests(Protocol):
    """What an upload needs of its store. `method` is one of boto3's."""

    def name(self, path: str) -> str: ...

    def on_object(self, method: str, path: str, **arguments: Any) -> Any: ...

    def publish(self, method: str, path: str, guard: Guard | None, **arguments: Any) -> None: ...


class Upload:
    """A small file is one request."""

    def __init__(self, store: ObjectRequests, path: str, guard: Guard | None) -> None:
        self._store = store
        self._path = path
        self._guard = guard
        self._buffer = bytearray()
        self._id = ""
        self._token = uuid.uuid4().hex
        self._aborted = threading.Event()
        self._pool = ThreadPoolExecutor(_PARTS_IN_FLIGHT, initializer=give_up_on, initargs=(self._aborted,))
        self._sending: deque[Future[Any]] = deque()
        self._parts: list[dict[str, Any]] = []

    @property
    def _parts_begun(self) -> int:
        return len(self._parts) + len(self._sending)

    def write(self, data: Any) -> None:
        view = memoryview(data).cast("B")
        while len(view):
            part_bytes = PART_BYTES if self._parts_begun < _EQUAL_PARTS else _GROWTH * PART_BYTES
            room = part_bytes - len(self._buffer)
            self._buffer += view[:room]
            if len(view) >= room:
                self._send()
            view = view[room:]

    def _send(self) -> None:
        if not self._id:
            begun = self._store.on_object("create_multipart_upload", self._path, Metadata={_TOKEN: self._token})
            self._id = begun["UploadId"]
        self._wait(_PARTS_IN_FLIGHT - 1)
        part = {"UploadId": self._id, "PartNumber": self._parts_begun + 1, "Body": self._buffer}
        self._sending.append(self._pool.submit(self._store.on_object, "upload_part", self._path, **part))
        self._buffer = bytearray()

    def _wait(self, left: int) -> None:
        while len(self._sending) > left:
            end_if_given_up(self._store.name(self._path))
            if wait([self._sending[0]], timeout=0.1).done:
                answer = self._sending.popleft().result()
                self._parts.append({"PartNumber": len(self._parts) + 1, "ETag": answer["ETag"]})

    def finish(self) -> None:
        if not self._id:
            self._store.publish("put_object", self._path, self._guard, Body=self._buffer)
            return
        if self._buffer:
            self._send()
        self._wait(0)
        self._pool.shutdown()
        upload = {"UploadId": self._id, "MultipartUpload": {"Parts": self._parts}}
        try:
            self._store.publish("complete_multipart_upload", self._path, self._guard, **upload)
        except MissingFileError:
            # If the answer to an earlier try was lost, the upload is gone because it has become the object.
            if not self._is_published():
                raise StoreError(
                    f"{self._store.name(self._path)}: the store dropped the upload before it was complete. "
                    "Run the same command again."
                ) from None

    def _is_published(self) -> bool:
        with suppress(MissingFileError):
            noted = self._store.on_object("head_object", self._path)["Metadata"]
            return self._token in noted.values()
        return False

    def abort(self) -> None:
        self._aborted.set()
        self._pool.shutdown(cancel_futures=True)
        if self._id:
            with suppress(StoreError):  # the next run discards what this leaves
                self._store.on_object("abort_multipart_upload", self._path, UploadId=self._id, once=True)
