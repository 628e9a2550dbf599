"""A measurement's process, seen from outside: its answers, and the memory of all that it starts."""

import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from benchmarks.servers import KEY, SECRET, s3_environment

Figures = dict[str, float]
_QUIET = {"LITDATA_DISABLE_VERSION_CHECK": "1", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
# Anything that a peer sends beyond loopback meets a closed port.
_CLOSED = "http://127.0.0.1:9"
_QUIET |= dict.fromkeys(("http_proxy", "https_proxy"), _CLOSED)


def processes(pid: int) -> Iterator[int]:
    yield pid
    with suppress(OSError):  # it has ended
        for path in Path(f"/proc/{pid}/task").glob("*/children"):
            with suppress(OSError):
                for child in path.read_text().split():
                    yield from processes(int(child))


def _counted(path: str, kind: str) -> int:
    try:
        lines = Path(path).read_text().splitlines()
    except OSError:
        return 0
    return sum(1024 * int(line.split()[1]) for line in lines if line.partition(":")[0] == kind)


def memory_of(pid: int, kind: str) -> int:
    return _counted(f"/proc/{pid}/smaps_rollup", kind)


class Child:
    def __init__(self, job: dict[str, Any], process: subprocess.Popen[str]) -> None:
        self.job, self.process, self._shared = job, process, _counted("/proc/meminfo", "Shmem")

    def answer(self) -> Figures:
        output = []
        for line in self.process.stdout or ():
            if line.startswith("RESULT "):
                return dict(json.loads(line.removeprefix("RESULT ")))
            output.append(line)
        raise SystemExit(f"{self.job} failed:\n{''.join(output[-25:])}")

    def ask(self, question: str, workers: int | None = None) -> Figures:
        """Without `workers`, the job's number counts."""
        print(json.dumps([question, workers]), file=self.process.stdin, flush=True)
        return self.answer()

    def memory(self) -> float:
        """MB, less mapped files, which are page cache. A batch in a queue is mapped by nobody, so the machine's shared
        memory is counted: nothing else may be starting or working meanwhile."""
        private = sum(memory_of(pid, "Pss_Anon") for pid in processes(self.process.pid))
        return (private + _counted("/proc/meminfo", "Shmem") - self._shared) / 1e6

    def peak_during(self, *questions: str) -> float:
        """Sampled from here, as a reader's own process could only look between batches."""
        seen, done = [self.memory()], threading.Event()

        def watch() -> None:
            while not done.wait(0.005):
                seen.append(self.memory())

        (watcher := threading.Thread(target=watch)).start()
        try:
            for question in questions:
                self.ask(question)
        finally:
            done.set()
            watcher.join()
        return max(seen)


@contextmanager
def started(job: dict[str, Any], endpoint: str = _CLOSED) -> Iterator[Child]:
    """A child that has done its imports."""
    provider = {"type": "s3", "options": {"base_path": "bench", "endpoint_url": endpoint, "region_name": "us-east-1"}}
    credentials = {"type": "S3Credentials", "options": {"access_key": KEY, "secret_key": SECRET}}
    config = Path(job["root"], "msc.json")  # how Energon finds a bucket
    config.write_text(
        json.dumps({"profiles": {"bench": {"storage_provider": provider, "credentials_provider": credentials}}})
    )
    with subprocess.Popen(
        ["timeout", "1800", sys.executable, "-m", "benchmarks.measure", json.dumps(job)],
        env=os.environ | s3_environment(endpoint) | _QUIET | {"MSC_CONFIG": str(config)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            (child := Child(job, process)).answer()
            yield child
            with suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=3)  # time to remove its shared memory; some peers never exit
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
