"""Converting and repacking on a Ray head and two workers that have only a store in common."""

import threading

import builders
import pytest
from cluster import Cluster
from judges import COMMAND, convert, hashes, run, upload

import wds_tools

pytestmark = [pytest.mark.integration, pytest.mark.timeout(480)]


def kill_midway(node, proxy):
    """Once some shards are stored, and both workers are sending one. Neither of those two arrives."""
    proxy.log.clear()
    both_workers = threading.Barrier(2, node.kill, timeout=60)

    def choose(method, path):
        stored = sum(verb == "PUT" and name.endswith(".tar") for verb, name, _ in proxy.log)
        if method == "PUT" and path.endswith(".tar") and stored >= 4 and node.process.poll() is None:
            both_workers.wait()
            node.process.wait()
            return 503
        return None

    proxy.choose = choose


def test_a_cluster_that_loses_a_worker_writes_the_tars_of_one_process(tmp_path, bucket, endpoint, proxy):
    made = builders.rows(tmp_path, 120)
    upload(made.source, f"{bucket}/source", endpoint)
    converted = convert(made, shard_size="6kB")
    wds_tools.repack(converted, tmp_path / "repacked", shuffle=3, shard_size="9kB", workers=1)
    jobs = {
        "dest": ["convert", f"{bucket}/source", f"{bucket}/dest", "--shard-size", "6kB"],
        "repacked": ["repack", f"{bucket}/dest", f"{bucket}/repacked", "--shuffle", 3, "--shard-size", "9kB"],
    }
    with Cluster(proxy.url, hidden=tmp_path) as cluster:
        head = cluster.add_head()
        assert not cluster.is_isolated or not head.run("ls", tmp_path)
        cluster.add_worker()
        for name, job in jobs.items():
            victim = cluster.add_worker()
            kill_midway(victim, proxy)
            head.run(*COMMAND, *job, "--ray", cluster.address)
            assert victim.process.poll() is not None
            run("copy", f"{bucket}/{name}", tmp_path / f"{name}-from-cluster")
            assert hashes(tmp_path / f"{name}-from-cluster") == hashes(tmp_path / name)
