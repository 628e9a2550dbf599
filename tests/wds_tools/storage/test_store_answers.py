"""Stores as they really answer, and the settings that people reach them with. Every server is on 127.0.0.1."""

import contextlib
import email.utils
import json
import os
import signal
import ssl
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import botocore.session
import builders
import pytest
from judges import COMMAND, in_order, run, same_batches

import wds_tools
from wds_tools.storage import expand, open_store, retry, s3_upload
from wds_tools.storage.base import redact
from wds_tools.storage.s3_client import addressing


@contextlib.contextmanager
def serving(answer, certificate=None):
    """`answer(request)` gives a status, headers and a body, which is chunked if it is a list. Yields URL and log."""
    log = []

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def log_message(self, *_):
            pass

        def respond(self):
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            log.append((self.command, self.path, self.headers, len(self.body)))
            status, headers, body = answer(self)
            if isinstance(body, list):
                headers = headers | {"Transfer-Encoding": "chunked"}
                body = b"".join(b"%x\r\n%s\r\n" % (len(piece), piece) for piece in [*body, b""])
            else:
                headers = headers | {"Content-Length": len(body)}
            self.send_response_only(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_PUT = do_POST = do_HEAD = respond

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.handle_error = lambda *_: None
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*certificate)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http{'s' * bool(certificate)}://127.0.0.1:{server.server_port}", log
        finally:
            server.shutdown()


def fine(request):
    return 200, {"ETag": '"1"'}, b"data" if request.command == "GET" else b""


def read_and_write(url, **options):
    store = open_store("s3://bucket/d", {"endpoint_url": url, "retry_seconds": 0} | options)
    store.write("a", b"data")
    assert store.read("a") == b"data"


def test_aws_region_signs_reads_and_writes_and_no_checksum_trailer_is_sent(monkeypatch):
    monkeypatch.setenv("AWS_REGION", "me-south-1")
    with serving(fine) as (url, log):
        read_and_write(url)
    (_, _, written, size), (_, read, _, _) = log
    assert "/me-south-1/" in written["Authorization"] and "me-south-1" in read
    assert size == 4 and not any("checksum" in name.lower() or "trailer" in name.lower() for name in written)


def test_only_aws_itself_is_addressed_by_virtual_host(monkeypatch, tmp_path):
    assert addressing(botocore.session.Session(), None) is None
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    assert addressing(botocore.session.Session(), "http://127.0.0.1:9") is None
    assert addressing(botocore.session.Session(), None) == {"addressing_style": "virtual"}
    for setting in ("endpoint_url = http://127.0.0.1:9", "s3 =\n  addressing_style = path"):
        (tmp_path / "config").write_text(f"[default]\n{setting}\n")
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
        assert addressing(botocore.session.Session(), None) is None


@pytest.mark.parametrize("setting", ["AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "profile"])
def test_a_private_certificate_is_trusted_where_it_is_configured(tmp_path, monkeypatch, setting):
    for name in ("REQUESTS_CA_BUNDLE", "AWS_CA_BUNDLE"):
        monkeypatch.delenv(name, raising=False)
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    command = [
        "openssl",
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        "-subj",
        "/CN=test",
        "-addext",
        "subjectAltName=IP:127.0.0.1",
    ]
    subprocess.run([*command, "-out", certificate, "-keyout", key], check=True, capture_output=True, timeout=60)
    with serving(fine, (certificate, key)) as (url, log):
        with pytest.raises(wds_tools.DataError, match="SSLError"):
            open_store("s3://bucket", {"endpoint_url": url, "retry_seconds": 0}).read("a")
        if setting == "profile":
            (tmp_path / "config").write_text(f"[default]\nca_bundle = {certificate}\n")
            monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
        else:
            monkeypatch.setenv(setting, str(certificate))
        read_and_write(url)
    assert not any("chunked" in headers.get("Content-Encoding", "") for _, _, headers, _ in log)


def test_reads_and_writes_go_through_a_proxy_unless_it_is_bypassed(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with serving(fine) as (url, direct), serving(fine) as (proxy_url, proxied):
        monkeypatch.setenv("http_proxy", proxy_url.replace("http://", "http://me:pass@"))
        read_and_write(url)
        assert (
            not direct
            and [headers["Proxy-Authorization"] for _, _, headers, _ in proxied] == ["Basic bWU6cGFzcw=="] * 2
        )
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        read_and_write(url)
    assert len(direct) == len(proxied) == 2


@pytest.mark.parametrize("header, wanted", [("40", 40), ("date", 40), ("9999", 100), ("soon", 0)])
def test_retry_after_is_waited_for_up_to_retry_seconds(monkeypatch, header, wanted):
    waits, busy = [], {"GET", "PUT"}

    class Sleeper:
        wait = staticmethod(waits.append)

    def answer(request):
        if request.command not in busy:
            return fine(request)
        busy.remove(request.command)
        return 503, {"Retry-After": header.replace("date", email.utils.formatdate(time.time() + 40, usegmt=True))}, b""

    monkeypatch.setattr(retry, "stop_event", Sleeper)
    with serving(answer) as (url, _):
        read_and_write(url, retry_seconds=100)
    assert waits == pytest.approx([wanted] * 2, abs=5)


@pytest.mark.parametrize("was_completed", [True, False])
def test_parts_are_equal_and_a_vanished_upload_is_judged_by_the_object(monkeypatch, was_completed):
    noted = {}

    def answer(request):
        if request.path.endswith("?uploads"):
            noted.update((name, value) for name, value in request.headers.items() if name.startswith("x-amz-meta"))
            return 200, {}, b"<R><UploadId>u</UploadId></R>"
        if request.command == "POST":
            return 404, {}, b"<Error><Code>NoSuchUpload</Code></Error>"
        return 200, {"ETag": '"1"'} | (noted if was_completed else {}), b""

    monkeypatch.setattr(s3_upload, "PART_BYTES", 2)
    outcome = contextlib.nullcontext() if was_completed else pytest.raises(wds_tools.DataError, match="dropped")
    with serving(answer) as (url, log), outcome:
        open_store("s3://bucket", {"endpoint_url": url, "retry_seconds": 0}).write(
            "a", bytes(2200 if was_completed else 4)
        )
    assert {size for method, _, _, size in log if method == "PUT"} == {2}


@pytest.mark.filterwarnings("ignore:.*ignores Range")
def test_a_server_that_sends_chunks_without_a_length_is_read(rows):
    def answer(request):
        data = (rows.dest / request.path[1:]).read_bytes()
        return 200, {}, [data[start : start + 50_000] for start in range(0, len(data), 50_000)]

    with serving(answer) as (url, _):
        same_batches(in_order(url), in_order(rows.dest))
        with pytest.raises(wds_tools.DataError, match="cut off"):
            open_store(url).read_range("README.md", 0, 1 << 20)


def test_the_hub_is_asked_once_a_file_and_its_token_goes_nowhere_else(rows):
    expired = set()

    def files(request):
        path, _, signature = request.path[1:].partition("?")
        if signature in expired:
            return 403, {}, b""
        data = (rows.dest / path).read_bytes()
        start, last = map(int, request.headers["Range"].removeprefix("bytes=").split("-"))
        piece = data[start : last + 1]
        return 206, {"Content-Range": f"bytes {start}-{start + len(piece) - 1}/{len(data)}"}, piece

    def hub(request):
        if request.path.startswith("/api/"):
            return 200, {}, json.dumps({"id": "me/latents", "sha": "0" * 40}).encode()
        path = request.path.removeprefix("/datasets/me/latents/resolve/v2/sub/")
        return 302, {"Location": f"{files_url}/{path}?{len(expired)}"}, b""

    with serving(files) as (files_url, served), serving(hub) as (hub_url, asked), pytest.MonkeyPatch.context() as patch:
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        options = {"endpoint": hub_url, "token": "secret"}
        store = open_store("hf://datasets/me/latents@v2/sub", options)
        want = (rows.dest / "train/000000.tar").read_bytes()
        for start in range(0, 5000, 1000):
            assert store.read_range("train/000000.tar", start, 10) == want[start : start + 10]
        assert len(served) == 5 and sum("/resolve/" in path for _, path, _, _ in asked) == 1
        expired.add("0")
        assert store.read_range("train/000000.tar", 0, 10) == want[:10]
        same_batches(in_order(store.url, storage_options=options), in_order(rows.dest))
    assert all(headers["Authorization"] == "Bearer secret" for _, _, headers, _ in asked)
    assert not any(headers["Authorization"] for _, _, headers, _ in served)


@pytest.mark.parametrize(
    "url, shown",
    [
        ("abfss://box@account.dfs.example/d?sig=secret", "abfss://box@account.dfs.example/d"),
        ("https://me:p@ss@host/a@b?secret", "https://host/a@b"),
        ("sftp://me:secret@host/d", "sftp://host/d"),
        ("s3://bucket/shard-?.tar", "s3://bucket/shard-?.tar"),
    ],
)
def test_a_shown_url_loses_its_secrets_and_nothing_else(url, shown):
    assert redact(url) == shown


@pytest.mark.parametrize("pattern", ["*.tar", "**/*.tar", "*/*.tar", "?.tar", "[!a].tar", "sub/**", "{a,sub/c}*", ".*"])
def test_a_glob_finds_the_same_files_on_a_disk_and_on_s3(tmp_path, bucket, pattern):
    for root in (tmp_path, bucket):
        for path in ("a.tar", "b.tar", ".h.tar", "sub/c.tar", "sub/deep/d.tar", ".trash/e.tar", "f.tar/g.txt"):
            open_store(root).write(path, b"x")
    on_disk = [name.removeprefix(str(tmp_path)) for name in expand(f"{tmp_path}/{pattern}")]
    assert on_disk == [name.removeprefix(bucket) for name in expand(f"{bucket}/{pattern}")]


@pytest.mark.parametrize("scheme", ["s3", "memory", "http"])
@pytest.mark.filterwarnings("ignore:.*ignores Range")
def test_a_files_stamp_changes_when_it_is_replaced_by_one_of_equal_size(bucket, tmp_path, scheme):
    written = open_store(bucket if scheme == "s3" else f"memory://{tmp_path}")
    with serving(lambda request: (200, {}, written.read("a"))) as (url, _):
        store, stamps = open_store(url) if scheme == "http" else written, []
        for data in (b"one", b"two"):
            written.write("a", data)
            stamps += [store.stamp("a"), store.stamp("a")]
    assert stamps[0] == stamps[1] != stamps[2]


@pytest.mark.parametrize("scheme", ["", "memory://"])
def test_a_failed_read_of_the_source_names_the_source(tmp_path, scheme):
    class Lost:
        def scan(self):
            yield wds_tools.Entry(id="a", size=1)

        def read(self, entries):
            return [(tmp_path / "episode.npy").read_bytes()]

    with pytest.raises(wds_tools.DataError, match=r"episode\.npy does not exist"):
        wds_tools.convert(Lost(), f"{scheme}{tmp_path}/d", workers=1)


@pytest.mark.parametrize("values", [4, 5 << 20], ids=["one request", "in parts"])
def test_ctrl_c_ends_a_copy_to_a_failing_store(tmp_path, bucket, proxy, values):
    with wds_tools.DatasetWriter(tmp_path / "d", shard_size=1) as writer:
        for number in range(6):
            writer.write(number, {"x": builders.noise(number, values)})
    failed = threading.Event()
    proxy.choose = lambda method, path: (failed.set() or 503) if method == "PUT" and ".tar" in path else None

    def hear_ctrl_c():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with subprocess.Popen([*COMMAND, "copy", tmp_path / "d", bucket], preexec_fn=hear_ctrl_c) as copy:
        try:
            assert failed.wait(60)
            copy.send_signal(signal.SIGINT)
            assert copy.wait(60) == 130  # it would retry for 120 s
        finally:
            copy.kill()
    assert not any(path.endswith(("000004.tar", "000005.tar")) for _, path, _ in proxy.log)
    proxy.choose = lambda *_: None
    run("copy", tmp_path / "d", bucket)
