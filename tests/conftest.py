import os
import uuid

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("judges")

import builders  # noqa: E402
from fault_proxy import FaultProxy  # noqa: E402

import wds_tools  # noqa: E402
from benchmarks.servers import s3_client, s3_environment, s3_server  # noqa: E402

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def sealed_environment(tmp_path_factory):
    """No test sees the user's cloud settings, ranks or caches."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_") or name in ("RANK", "WORLD_SIZE")]:
            patch.delenv(name)
        for name, value in s3_environment("http://127.0.0.1:9").items():
            patch.setenv(name, value)
        for name in ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"):
            patch.setenv(name, "1")
        patch.setenv("HF_UPDATE_DOWNLOAD_COUNTS", "0")
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("GLOO_SOCKET_IFNAME", "lo" if os.path.exists("/sys/class/net/lo") else "lo0")
        yield


@pytest.fixture(scope="session")
def endpoint():
    with s3_server() as address:
        yield address


@pytest.fixture
def bucket(endpoint, monkeypatch):
    """The URL of a new, empty bucket."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    name = f"b{uuid.uuid4().hex[:12]}"
    s3_client(endpoint).create_bucket(Bucket=name)
    return f"s3://{name}"


@pytest.fixture
def proxy(endpoint, bucket, monkeypatch):
    with FaultProxy(endpoint) as running:
        monkeypatch.setenv("AWS_ENDPOINT_URL", running.url)
        yield running


def converted(made, **options):
    made.dest = made.root / "dest"
    wds_tools.convert(made.source, made.dest, workers=1, **options)
    return made


@pytest.fixture(scope="session")
def stream(tmp_path_factory):
    """Read only. Four clips in several shards, one held out."""
    return converted(builders.stream_cache(tmp_path_factory.mktemp("stream")), val_clips=1, shard_size="600kB")


@pytest.fixture(scope="session")
def rows(tmp_path_factory):
    """Read only. 21 rows with 64 KiB latents, in several shards."""
    return converted(builders.rows(tmp_path_factory.mktemp("rows"), 21, latent=(4, 4, 32, 32)), shard_size="300kB")
