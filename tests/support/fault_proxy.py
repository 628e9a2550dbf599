"""A loopback proxy in front of the S3 server that misbehaves on request, and keeps a log."""

import contextlib
import http.client
import socket
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from benchmarks.servers import s3_client


class FaultProxy(ThreadingHTTPServer):
    """`choose(method, path)` names a fault for a request, or returns None. `log` has (method, path, bytes sent)."""

    request_queue_size = 256
    conditions = None  # or "ignores" or "refuses", as some stores do with a conditional write

    def __init__(self, endpoint):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.upstream = f"http://127.0.0.1:{self.server_port}", endpoint.removeprefix("http://")
        self.choose, self.log, self.closing = lambda method, path: None, [], threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Clients hang up on purpose."""

    def inject(self, *faults, method="GET"):
        """One fault for each of the next requests for a shard. Returns those not yet used."""
        left = list(faults)

        def choose(verb, path):
            with contextlib.suppress(IndexError):
                return left.pop(0) if verb == method and ".tar" in path else None

        self.choose = choose
        return left

    def shard_reads(self):
        return [(path, size) for method, path, size in self.log if method == "GET" and path.endswith(".tar")]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def answer(self, status, headers, length):
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("content-length", "transfer-encoding", "connection"):
                self.send_header(name, value)
        self.send_header("Content-Length", str(length))
        self.end_headers()

    def write_regardless(self, path, body):
        """The condition is signed, so the request has to be made anew."""
        _, bucket, key = path.split("/", 2)
        s3_client(f"http://{self.server.upstream}").put_object(Bucket=bucket, Key=key, Body=body)
        return 200

    def relay(self):
        server, path = self.server, self.path.partition("?")[0]
        sent, fault = self.rfile.read(int(self.headers.get("Content-Length", 0))), server.choose(self.command, path)
        if server.conditions and ("If-Match" in self.headers or "If-None-Match" in self.headers):
            fault = 501 if server.conditions == "refuses" else self.write_regardless(path, sent)
        if fault == "hold" and server.closing.wait(60):
            return
        if isinstance(fault, tuple | int):
            status, body = fault if isinstance(fault, tuple) else (fault, b"")
            server.log.append((self.command, path, 0))
            self.answer(status, [], len(body))
            self.wfile.write(body)
            return
        headers = {name: value for name, value in self.headers.items() if name != "Range" or fault != "no range"}
        with contextlib.closing(http.client.HTTPConnection(server.upstream, timeout=30)) as upstream:
            upstream.request(self.command, self.path, sent, headers)
            response = upstream.getresponse()
            body, headers = response.read(), response.getheaders()
        server.log.append((self.command, path, len(body)))
        if fault == "other range":
            headers = [("Content-Range", f"bytes 1-{len(body)}/{1 << 30}")]
        self.close_connection = fault in ("reset", "short", "stall", "drip")
        if fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()
            return
        self.answer(response.status, headers, len(body))
        if fault == "flip":
            body = bytes([body[0] ^ 1]) + body[1:]
        self.wfile.write(body[: len(body) // 2] if self.close_connection else body)
        if fault == "stall":
            server.closing.wait(60)
        for byte in body[len(body) // 2 :] if fault == "drip" else ():
            self.wfile.write(bytes([byte]))
            if server.closing.wait(0.1):
                return

    do_GET = do_PUT = do_POST = do_DELETE = do_HEAD = relay
