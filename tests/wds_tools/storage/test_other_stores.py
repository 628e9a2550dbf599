"""Where S3, Ceph, R2, the Hugging Face Hub and fsspec's drivers differ from the MinIO of the other tests."""

import base64
import hashlib
import json
import time
import uuid
from urllib.parse import parse_qs, unquote, urlsplit

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from judges import run
from small_datasets import contents, ids, write
from test_store_answers import serving

import wds_tools
from wds_tools import processes
from wds_tools.storage import open_store, s3_upload


def error(status, code):
    return status, {}, f"<Error><Code>{code}</Code></Error>".encode()


def s3(url, **options):
    return open_store("s3://bucket/d", {"endpoint_url": url, "retry_seconds": 0.3} | options)


@pytest.mark.parametrize("conflicts", [0, 2])
@pytest.mark.parametrize("wanted", ['"tag"', "tag"])
def test_a_conditional_write_goes_through_conflicts_in_either_spelling(conflicts, wanted):
    stored = [b"old"]
    answers = [error(409, "ConditionalRequestConflict")] * conflicts

    def answer(request):
        if request.command == "GET":
            return 200, {"ETag": '"tag"'}, stored[-1]
        if request.headers["If-Match"] != wanted:
            return error(412, "PreconditionFailed")
        return answers.pop() if answers else (stored.append(request.body), (200, {}, b""))[1]

    with serving(answer) as (url, _):
        assert s3(url).swap("a", b"old", b"new") and stored == [b"old", b"new"]


@pytest.mark.parametrize("status", [409, 412])
def test_a_conditional_write_that_never_goes_through_is_an_error(status):
    def answer(request):
        return (200, {"ETag": '"tag"'}, b"old") if request.command == "GET" else error(status, "No")

    with serving(answer) as (url, _), pytest.raises(wds_tools.DataError, match="still after"):
        s3(url).swap("a", b"old", b"new")


def test_an_upload_over_an_object_meets_its_condition_at_the_first_try(monkeypatch):
    monkeypatch.setattr(s3_upload, "PART_BYTES", 4)

    def answer(request):
        body = b"<Result><UploadId>1</UploadId></Result>" if request.command == "POST" else b""
        return 200, {"ETag": '"there"'}, body

    with serving(answer) as (url, log), s3(url).create("a", lambda: None) as sink:
        sink.write(b"12345678")
    assert log[-1][2]["If-Match"] == '"there"'


def test_headers_are_signed_for_reads_and_writes():
    with serving(lambda request: (200, {}, b"data" * (request.command == "GET"))) as (url, log):
        store = s3(url, headers={"x-amz-request-payer": "requester"})
        store.write("a", b"data")
        store.read("a")
    (_, _, written, _), (_, address, read, _) = log
    assert "x-amz-request-payer" in written["Authorization"] and "x-amz-request-payer" in address
    assert written["x-amz-request-payer"] == read["x-amz-request-payer"] == "requester"


def test_a_directory_bucket_is_read_with_its_session():
    keys = "<SessionToken>t</SessionToken><SecretAccessKey>s</SecretAccessKey><AccessKeyId>session</AccessKeyId>"
    session = f"<R><Credentials>{keys}<Expiration>2100-01-01T00:00:00Z</Expiration></Credentials></R>".encode()
    with serving(lambda request: (200, {}, session if request.path.endswith("?session") else b"data")) as (url, log):
        assert open_store("s3://b--use1-az4--x-s3/d", {"endpoint_url": url}).read("a") == b"data"
    assert parse_qs(urlsplit(log[-1][1]).query)["X-Amz-Credential"][0].split("/")[::3] == ["session", "s3express"]


@pytest.mark.parametrize("first", ["", "old"])
@pytest.mark.parametrize("verb", ["read", "write"])
def test_keys_that_appear_or_are_renewed_in_their_file_are_taken_up(tmp_path, monkeypatch, first, verb):
    def set_key(key):
        (tmp_path / "keys").write_text(key and f"[default]\naws_access_key_id={key}\naws_secret_access_key=dummy\n")

    def answer(request):
        is_new = "=new" in request.path + request.headers.get("Authorization", "")
        return (200, {}, b"") if is_new else error(403, "InvalidAccessKeyId")

    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    set_key(first)
    with serving(answer) as (url, log):
        store = s3(url)
        action = (lambda: store.read("a")) if verb == "read" else (lambda: store.write("a", b""))
        with pytest.raises(wds_tools.DataError, match="Check the credentials" if first else "no AWS credentials"):
            action()
        set_key("new")
        action()
    assert len(log) == 3


class SlowCopies(MemoryFileSystem):
    """As on Azure, a copy is empty until it has ended, and fails if its source goes first."""

    protocol = "slow"
    pending = {}

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.replace("slow://", "memory://"))

    def cp_file(self, source, target, **_):
        self.pipe_file(target, b"")
        self.pending[target] = source

    def size(self, path):
        size = super().size(path)
        if path in self.pending:
            super().cp_file(self.pending.pop(path), path)
        return size


def test_a_move_waits_for_its_copy():
    fsspec.register_implementation("slow", SlowCopies, clobber=True)
    store = open_store(f"slow://{uuid.uuid4().hex}")
    store.write("a", b"data")
    assert store.list() == {"a": 4}


def test_brackets_in_a_folders_name_are_no_pattern():
    dest = write(f"memory://{uuid.uuid4().hex}/latents[v2]", range(2))
    write(dest, [5], overwrite=True)
    assert ids(dest) == [5] and "OK" in run("validate", dest, "--workers", 1)


class Hub:
    """A repository. It signs each address for the Range that it was asked with, and may first refuse for a second."""

    def __init__(self):
        self.files, self.commits, self.limited = {}, 0, set()

    def entry(self, path):
        data = self.files[path]
        return {"type": "file", "path": path, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}

    def __call__(self, request):
        path = unquote(urlsplit(request.path).path)
        verb = next((each for each in ("resolve", "preupload", "commit", "paths-info", "tree") if each in path), "")
        if verb in self.limited:
            self.limited.remove(verb)
            return 429, {"RateLimit": '"api";r=0;t=1'}, b""
        name = path.partition("/main")[2].strip("/")
        if path.startswith("/signed/"):
            return self.download(request, name)
        if verb == "resolve" and name in self.files:
            address = f"http://{request.headers['Host']}/signed/main/{name}?{request.headers.get('Range', '')}"
            return 302, {"Location": address}, b""
        answer = getattr(self, verb.replace("-", "_"), lambda *_: {"id": "me/d", "sha": "0" * 40})(request, name)
        return (
            (404, {"X-Error-Code": "EntryNotFound"}, b"") if answer is None else (200, {}, json.dumps(answer).encode())
        )

    def download(self, request, name):
        if urlsplit(request.path).query not in ("", request.headers.get("Range")) or name not in self.files:
            return 403, {}, b""
        data = self.files[name]
        if "Range" not in request.headers:
            return 200, {}, b"" if request.command == "HEAD" else data
        start, last = map(int, request.headers["Range"].removeprefix("bytes=").split("-"))
        piece = data[start : last + 1]
        return (
            (206, {"Content-Range": f"bytes {start}-{start + len(piece) - 1}/{len(data)}"}, piece)
            if piece
            else (416, {}, b"")
        )

    def resolve(self, request, name):
        return None

    def preupload(self, request, name):
        files = json.loads(request.body)["files"]
        return {"files": [each | {"uploadMode": "regular", "shouldIgnore": False} for each in files]}

    def commit(self, request, name):
        self.commits += 1
        for line in map(json.loads, request.body.splitlines()):
            if line["key"] == "file":
                self.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del self.files[line["value"]["path"]]
        return {"commitUrl": f"http://{request.headers['Host']}/datasets/me/d/commit/{'0' * 40}", "commitOid": "0" * 40}

    def paths_info(self, request, name):
        return [self.entry(path) for path in parse_qs(request.body.decode())["paths"] if path in self.files]

    def tree(self, request, name):
        entries = [self.entry(path) for path in self.files if not name or path.startswith(f"{name}/")]
        return entries or (None if name else [])


@pytest.fixture
def hub(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    hub = Hub()
    with serving(hub) as (url, hub.log):
        hub.options = {"storage_options": {"endpoint": url, "token": "dummy"}}
        yield hub


@pytest.mark.filterwarnings("ignore:.*no conditional writes")
def test_the_hub_takes_a_dataset_and_its_overwrite_in_a_few_commits(hub, tmp_path):
    dest = "hf://datasets/me/d"
    write(dest, range(30), shard_size=1, **hub.options)
    assert sum(path.endswith(".tar") for path in hub.files) == 30 and hub.commits < 15
    source = write(tmp_path / "source", range(25), offset=3)
    wds_tools.repack(source, dest, overwrite=True, shard_size=1, **hub.options)
    assert hub.commits < 30 and not any(path.startswith(".work") for path in hub.files)
    for path, data in hub.files.items():
        open_store(tmp_path / "copy").write(path, data)
    assert contents(tmp_path / "copy") == contents(source)


def test_one_address_from_the_hub_serves_every_range(hub):
    hub.files["a"] = b"0123456789"
    store = open_store("hf://datasets/me/d", hub.options["storage_options"])
    assert [bytes(store.read_range("a", start, 2)) for start in (0, 4, 8)] == [b"01", b"45", b"89"]
    assert sum("/resolve/" in path for _, path, _, _ in hub.log) == 1


@pytest.mark.parametrize("verb", ["resolve", "commit"])
def test_the_hubs_rate_limit_is_waited_out(hub, verb):
    hub.limited.add(verb)
    store = open_store("hf://datasets/me/d", hub.options["storage_options"])
    began = time.monotonic()
    store.write("a", b"data")
    assert store.read("a") == b"data" and time.monotonic() - began >= 1


@pytest.mark.parametrize(("quota", "want"), [("150000 100000", 2), ("max 100000", 64), ("-1 100000", 64)])
def test_a_containers_quota_bounds_the_cores(tmp_path, monkeypatch, quota, want):
    (tmp_path / "cpu.max").write_text(quota)
    monkeypatch.setattr(processes, "_QUOTA_FILES", [[tmp_path / "cpu.max"]])
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64))
    assert processes.usable_cores() == want
