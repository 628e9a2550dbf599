"""An S3 server on loopback, for benchmarks and tests, and a relay that adds latency."""

import multiprocessing
import os
import random
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest import mock

import boto3

KEY, SECRET = "loopback-key", "loopback-secret"
_HELD_SECONDS = 10


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def s3_environment(endpoint: str) -> dict[str, str]:
    """Dummy keys and a loopback endpoint, so that no client can find its way to a real cloud."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "S3_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1,localhost",
        "NO_PROXY": "127.0.0.1,localhost",
    }


def s3_client(endpoint: str) -> Any:
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    return boto3.client("s3", "us-east-1", endpoint_url=endpoint, aws_access_key_id=KEY, aws_secret_access_key=SECRET)


@contextmanager
def _trusted_certificate(folder: Path) -> Iterator[None]:
    """One for 127.0.0.1, under the names that MinIO looks for. This process and its children trust it meanwhile."""
    folder.mkdir()
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "2", "-subj", "/CN=127.0.0.1"]
    command += ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", "private.key", "-out", "public.crt"]
    command += ["-addext", "basicConstraints=critical,CA:FALSE"]  # Rust's clients refuse an authority as a server
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    names = ("AWS_CA_BUNDLE", "SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE")
    with mock.patch.dict(os.environ, dict.fromkeys(names, str(folder / "public.crt"))):
        yield


@contextmanager
def s3_server(*, tls: bool = False) -> Iterator[str]:
    """The endpoint of a MinIO if one is on PATH, and otherwise of moto's server."""
    port = free_port()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        command = [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", str(port)]
        if tls:
            stack.enter_context(_trusted_certificate(Path(folder, "certs")))
            command += ["--ssl-cert", f"{folder}/certs/public.crt", "--ssl-key", f"{folder}/certs/private.key"]
        if shutil.which("minio"):
            command = ["minio", "server", f"{folder}/data", "--address", f"127.0.0.1:{port}"]
            command += ["--console-address", f"127.0.0.1:{free_port()}", "--certs-dir", f"{folder}/certs"]
        settings = {
            "MINIO_ROOT_USER": KEY,
            "MINIO_ROOT_PASSWORD": SECRET,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
        }
        settings |= {"MINIO_CALLHOME_ENABLE": "off", "MINIO_API_REQUESTS_MAX": "1024"}
        server = subprocess.Popen(
            command, env=os.environ | settings, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        try:
            endpoint, deadline = f"{'https' if tls else 'http'}://127.0.0.1:{port}", time.monotonic() + 60
            while True:
                try:
                    s3_client(endpoint).list_buckets()
                    break
                except Exception:
                    if time.monotonic() > deadline or server.poll() is not None:
                        raise
            yield endpoint
        finally:
            server.kill()
            server.wait()


class Traffic:
    """What a relay has passed on. It is shared with the relay's process."""

    def __init__(self) -> None:
        self._counts = multiprocessing.get_context("fork").Array("q", 2)

    def add(self, size: int, requests: int) -> None:
        with self._counts.get_lock():
            self._counts[0] += size
            self._counts[1] += requests

    def take(self) -> tuple[int, int]:
        """The bytes sent back, and the read requests, since the last call."""
        with self._counts.get_lock():
            size, requests = self._counts
            self._counts[:] = 0, 0
        return size, requests


def relay_forever(listener: socket.socket, port: int, seconds: float, held_share: float, traffic: Traffic) -> None:
    dice = random.Random(0)

    def requests(client: socket.socket, server: socket.socket) -> None:
        with suppress(OSError):
            while data := client.recv(1 << 20):
                if data.startswith((b"GET ", b"HEAD ")):
                    traffic.add(0, 1)
                    time.sleep(_HELD_SECONDS if dice.random() < held_share else seconds)
                server.sendall(data)
        with suppress(OSError):
            server.shutdown(socket.SHUT_RDWR)

    def responses(client: socket.socket, server: socket.socket) -> None:
        buffer = memoryview(bytearray(1 << 20))
        with client, server, suppress(OSError):
            while size := server.recv_into(buffer):
                traffic.add(size, 0)
                client.sendall(buffer[:size])
            client.shutdown(socket.SHUT_RDWR)

    while True:
        client, server = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
        for end, direction in ((client, requests), (server, responses)):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=direction, args=(client, server), daemon=True).start()


@contextmanager
def delayed(endpoint: str, seconds: float, *, held_share: float = 0) -> Iterator[tuple[str, Traffic]]:
    """An endpoint that holds each read request back, `held_share` of them for 10 s, and what it has passed on."""
    context = multiprocessing.get_context("fork")
    with socket.create_server(("127.0.0.1", 0), backlog=512) as listener:
        traffic = Traffic()
        relay = context.Process(
            target=relay_forever, args=(listener, int(endpoint.rpartition(":")[2]), seconds, held_share, traffic)
        )
        relay.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}", traffic
        finally:
            relay.kill()
            relay.join()
