"""One machine of the cluster in cluster.py. It starts Ray, and then runs the commands that it is sent."""

import json
import os
import socket
import subprocess
import sys
from unittest import mock


def become_a_machine(channel, settings):
    """Only this process sees its folders. The store is its one way out: the test relays what comes to this port."""
    for folder in settings["private_folders"]:
        subprocess.run(["mount", "-t", "tmpfs", "none", folder], check=True)
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    listener = socket.create_server(("127.0.0.1", settings["store_port"]))
    socket.send_fds(channel, [b"."], [listener.fileno()])
    channel.recv(1)  # the test has plugged the cable in
    subprocess.run(["ip", "address", "add", f"{settings['address']}/24", "dev", "eth0"], check=True)
    subprocess.run(["ip", "link", "set", "eth0", "up"], check=True)


def start_ray(arguments, address):
    from ray.scripts.scripts import start

    with (
        # Even without a dashboard Ray starts its API server, which asks each cloud's metadata address where it is.
        mock.patch("ray._private.node.Node.start_api_server"),
        # Ray would look for its own address by asking for a route to the internet.
        mock.patch("ray._private.services.get_node_ip_address", return_value=address),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", True),
    ):
        start.main(arguments, standalone_mode=False)


def main(settings):
    channel = socket.socket(fileno=settings["channel"])
    if settings["private_folders"]:
        become_a_machine(channel, settings)
    os.chdir(os.environ["HOME"])
    start_ray(settings["ray"], settings["address"])
    with channel.makefile("rw") as lines:
        print("ready", file=lines, flush=True)
        for line in lines:
            done = subprocess.run(json.loads(line), capture_output=True, text=True, timeout=150)
            print(json.dumps([done.returncode, done.stdout + done.stderr]), file=lines, flush=True)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
