"""A Ray cluster on one machine. Where it is allowed, each node has a network, folders and processes of its own."""

import json
import multiprocessing
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import warnings
from contextlib import ExitStack, suppress
from pathlib import Path

from judges import eventually

from benchmarks.servers import Traffic, free_port, relay_forever, s3_environment

UNSHARE = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
RAY_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Ray then takes the address that it is given, and looks for no other
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_failure_threshold": "3",
}


def can_make_machines():
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        return False
    trial = [*UNSHARE, "ip", "link", "add", "switch", "type", "bridge"]
    return subprocess.run(trial, capture_output=True).returncode == 0


def kill_group(process):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


class Node:
    def __init__(self, process, channel):
        self.process, self.lines = process, channel.makefile("rw")

    def run(self, *command):
        print(json.dumps(list(map(str, command))), file=self.lines, flush=True)
        status, output = json.loads(self.lines.readline())
        assert status == 0, output
        return output

    def kill(self):
        """As when a machine loses power: Ray and all that it started end at once."""
        kill_group(self.process)


class Cluster(ExitStack):
    """No node can see into `hidden`."""

    def __init__(self, endpoint, hidden):
        super().__init__()
        self.is_isolated = can_make_machines()
        self._hidden, self._count, self._port = hidden, 0, free_port()
        self._endpoint = endpoint
        self._token = secrets.token_hex(32)
        self._home = self.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))  # short, as Ray puts sockets in it
        if self.is_isolated:
            self._switch = self._start([*UNSHARE, "sleep", "600"])
            eventually(lambda: os.readlink(f"/proc/{self._switch.pid}/ns/net") != os.readlink("/proc/self/ns/net"))
            self._on_switch("link", "add", "switch", "up", "type", "bridge")
        else:
            warnings.warn("Namespaces are not allowed here, so Ray's nodes share loopback and folders.", stacklevel=1)
        self.address = f"{self._address_of(1)}:{self._port}"

    def _address_of(self, number):
        return f"10.77.0.{number}" if self.is_isolated else "127.0.0.1"

    def _start(self, command, **options):
        process = subprocess.Popen(command, start_new_session=True, **options)
        self.callback(process.wait)
        self.callback(kill_group, process)
        return process

    def _on_switch(self, *arguments):
        subprocess.run(["nsenter", f"--net=/proc/{self._switch.pid}/ns/net", "ip", *arguments], check=True)

    def add_head(self):
        """It has no cores to give, so every task runs on a worker."""
        arguments = ["--head", f"--port={self._port}", "--include-dashboard=false", "--disable-usage-stats"]
        return self._add([*arguments, "--num-cpus=0", f"--temp-dir={self._home}/ray"])

    def add_worker(self):
        return self._add([f"--address={self.address}", "--num-cpus=1"])

    def _add(self, ray_arguments):
        self._count += 1
        address, store_port = self._address_of(self._count), int(self._endpoint.rpartition(":")[2])
        ours, theirs = map(self.enter_context, socket.socketpair())
        ours.settimeout(200)
        settings = {
            "channel": theirs.fileno(),
            "address": address,
            "store_port": store_port,
            "private_folders": [self._home, str(self._hidden), "/dev/shm"] if self.is_isolated else [],
            "ray": [*ray_arguments, f"--node-ip-address={address}", "--object-store-memory=80000000"],
        }
        environment = os.environ | s3_environment(self._endpoint) | RAY_SETTINGS
        environment |= dict.fromkeys(("HOME", "TMPDIR", "XDG_CACHE_HOME"), self._home)
        environment["RAY_AUTH_TOKEN"] = self._token
        command = [sys.executable, Path(__file__).with_name("cluster_node.py"), json.dumps(settings)]
        process = self._start(UNSHARE * self.is_isolated + command, env=environment, pass_fds=[theirs.fileno()])
        theirs.close()
        if self.is_isolated:
            self._plug_in(process, ours, store_port)
        node = Node(process, ours)
        assert node.lines.readline() == "ready\n"
        return node

    def _plug_in(self, process, channel, store_port):
        _, (fd,), _, _ = socket.recv_fds(channel, 1, 1)
        context = multiprocessing.get_context("fork")
        with socket.socket(fileno=fd) as listener:
            relay = context.Process(target=relay_forever, args=(listener, store_port, 0, 0, Traffic()))
            relay.start()
        self.callback(relay.join)
        self.callback(relay.kill)
        cable = f"cable{self._count}"
        self._on_switch("link", "add", cable, "type", "veth", "peer", "name", "eth0", "netns", str(process.pid))
        self._on_switch("link", "set", cable, "master", "switch", "up")
        channel.send(b".")
