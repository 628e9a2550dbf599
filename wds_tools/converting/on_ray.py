"""Sharing tasks out over a Ray cluster."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any
from unittest import mock

from wds_tools.converting.plan import Task
from wds_tools.errors import DataError, StoreError, import_extra

_TASKS_IN_FLIGHT = 4096


def map_ray(write: Callable[[Task], None], tasks: Sequence[Task], address: str, workers: int) -> Iterator[Task]:
    """Each task as it finishes. Ray runs a task again if its worker or machine dies."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if address == "local":
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # on any system, this keeps Ray on 127.0.0.1
    ray = import_extra("ray", "ray")
    ours = not ray.is_initialized()
    if ours:
        _connect(ray, address, workers)
    running: dict[Any, Task] = {}
    try:
        remote = ray.remote(_run)
        try:
            shared = ray.put(write)
        except TypeError as error:
            raise ValueError(
                f"Ray cannot pickle the source ({error.__cause__ or error}). Pass a function that makes it."
            ) from None
        waiting = iter(tasks)
        while True:
            running |= {remote.remote(shared, task): task for task in islice(waiting, _TASKS_IN_FLIGHT - len(running))}
            if not running:
                return
            (done,), _ = ray.wait(list(running))
            if fault := ray.get(done):
                raise fault
            yield running.pop(done)
    except ray.exceptions.RayError as error:
        raise StoreError(f"A Ray task failed: {error}\nRun the same command again to go on from here.") from None
    finally:
        for each in running:
            ray.cancel(each, force=True)
        if ours:
            ray.shutdown()


def _connect(ray: Any, address: str, workers: int) -> None:
    local = {"num_cpus": workers, "include_dashboard": False, "_node_ip_address": "127.0.0.1"}
    try:
        # Even without a dashboard Ray starts its API server, which asks each cloud's metadata address where it is.
        with mock.patch("ray._private.node.Node.start_api_server"):
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **(local if address == "local" else {}))
    except (ConnectionError, RuntimeError) as error:
        raise StoreError(f"Ray at {address} cannot be reached: {error}") from None


def _run(write: Callable[[Task], None], task: Task) -> Exception | None:
    try:
        write(task)
    except (DataError, ValueError, OSError) as error:
        return error  # raised, it would come back wrapped in a traceback
    return None
