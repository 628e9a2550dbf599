import datetime as dt
import functools
import json
import multiprocessing
import pickle
import shutil
import sys
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import builders
import pytest
from judges import convert, eventually, hashes, in_order, keys, run, same_batches

import loaders
import wds_tools
from benchmarks.servers import KEY, SECRET, free_port, s3_client
from wds_tools.storage import open_store, retry, s3, s3_upload

QUICK = {"timeout_seconds": 0.4, "retry_seconds": 20}
needs_minio = pytest.mark.skipif(not shutil.which("minio"), reason="moto does not check signatures")


@pytest.fixture
def remote(rows, bucket):
    run("copy", rows.dest, f"{bucket}/d")
    return f"{bucket}/d"


def make_public(endpoint, bucket):
    name = bucket.removeprefix("s3://")
    allow = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject", "Resource": f"arn:aws:s3:::{name}/*"}
    s3_client(endpoint).put_bucket_policy(
        Bucket=name, Policy=json.dumps({"Version": "2012-10-17", "Statement": [allow]})
    )


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_read_s3_after_their_parent_has(stream, endpoint, bucket, method):
    run("convert", stream.source, f"{bucket}/naïve name", "--val-clips", 1, "--workers", 2)
    run("validate", f"{bucket}/naïve name/", "--against", stream.source)
    options = {"endpoint_url": endpoint}  # a fork server keeps the environment of the test that started it
    dataset = loaders.ShardDataset(f"{bucket}/naïve name", batch_size=2, shuffle=False, storage_options=options)
    busy = iter(dataset)
    next(busy)
    same_batches(
        loaders.Loader(dataset, num_workers=2, multiprocessing_context=method), in_order(stream.dest, batch_size=2)
    )


@pytest.mark.parametrize("fault", [503, 429, 500, "reset", "short", "stall", "drip", "flip", "no range"])
@pytest.mark.filterwarnings("ignore:.*ignores Range")
def test_a_passing_fault_costs_only_time(rows, remote, proxy, fault):
    left = proxy.inject(*[fault] * (1 if fault == "flip" else 3))
    same_batches(in_order(remote, storage_options=QUICK), in_order(rows.dest))
    assert not left


def test_a_store_that_is_away_for_30_seconds_is_waited_for(rows, remote, proxy, monkeypatch):
    class Clock:
        now = 0.0

        def monotonic(self):
            return self.now

        def wait(self, seconds):
            self.now += seconds

    store, clock = open_store(remote), Clock()
    store.size("README.md")  # it has answered once
    monkeypatch.setattr(retry, "time", clock)
    monkeypatch.setattr(retry, "stop_event", lambda: clock)
    proxy.choose = lambda *_: "reset" if clock.now < 30 else None
    assert store.read("README.md") == (rows.dest / "README.md").read_bytes()
    proxy.choose = lambda *_: 503
    with pytest.raises(wds_tools.DataError, match="answers 503, still after .* 120 s"):
        store.read("README.md")


@pytest.mark.parametrize(
    "faults, message",
    [([403], "403"), ([404], "404"), (["flip", "flip"], "checksum"), (["other range"], "another range")],
)
def test_a_lasting_fault_fails_at_once_and_shows_no_secret(remote, proxy, faults, message):
    dataset = loaders.ShardDataset(remote, loaders.TensorRows(columns=["vae_latent"]))
    proxy.inject(*faults)
    with pytest.raises(wds_tools.DataError, match=f"r0__.*000000.tar.*{message}") as error:
        dataset.fetch("r0")
    assert len(proxy.shard_reads()) == len(faults) and not any(
        word in str(error.value) for word in ("Signature", KEY, SECRET)
    )


def test_leaving_the_loop_does_not_wait_for_a_dead_store(remote, proxy):
    batches = iter(loaders.ShardDataset(remote, shuffle=False, storage_options={"retry_seconds": 9999}))
    proxy.choose = lambda _, path: None if path.endswith("000000.tar") else 503
    next(batches)
    del batches
    eventually(lambda: not any(thread.name.startswith("wds-tools-read") for thread in threading.enumerate()))


@pytest.mark.parametrize("workers", [0, 1])
def test_leaving_the_loop_does_not_wait_for_a_slow_store(remote, proxy, workers):
    asked, answer, answered = threading.Event(), threading.Event(), []

    def hold(_, path):
        if not path.endswith("000000.tar"):
            asked.set()
            answer.wait(60)
            answered.append(path)

    dataset = loaders.ShardDataset(remote, shuffle=False, batch_size=3, storage_options={"timeout_seconds": 999})
    others, proxy.choose = set(multiprocessing.active_children()), hold
    batches = iter(loaders.Loader(dataset, num_workers=workers, persistent_workers=False))
    next(batches)
    assert asked.wait(60)
    started = set(multiprocessing.active_children()) - others
    terminated = []
    for worker in started:
        worker.terminate = functools.partial(terminated.append, worker)  # what torch does when it tires of waiting
    del batches
    assert not answered and not terminated and len(started) == workers
    answer.set()


def small_clips(dest, count, values):
    with wds_tools.DatasetWriter(dest) as writer:
        for number in range(count):
            writer.write(number, {"x": builders.noise(number, values)}, {"note": "long " * 400})
    return dest


@pytest.mark.parametrize("values", [4, 4096])
def test_small_neighbours_are_one_request_and_a_damaged_one_is_fetched_again_alone(bucket, proxy, values):
    dataset = loaders.ShardDataset(small_clips(bucket, 150, values), batch_size=150)
    proxy.inject("flip")
    (batch,) = dataset
    assert all(x.equal(builders.noise(clip, values)) for clip, x in zip(batch["clip"], batch["x"], strict=True))
    assert [size for _, size in proxy.shard_reads()][1:] == [4 * values]


def test_samples_that_lie_far_apart_are_fetched_without_what_is_between(bucket, proxy):
    every_third = [("clip", "in", [str(number) for number in range(0, 30, 3)])]
    list(loaders.ShardDataset(small_clips(bucket, 30, 4096), batch_size=10, where=every_third))
    assert [size for _, size in proxy.shard_reads()] == [4 * 4096] * 10


def test_two_fields_of_one_large_tensor_share_a_request(bucket, proxy):
    class Twice(loaders.Windows):
        def plan(self, index, examples, draw):
            return {name: loaders.Field(index.table, examples.clip, "x") for name in "ab"}

    batch = loaders.ShardDataset(small_clips(bucket, 1, 300_000), Twice()).fetch("0")
    assert batch["a"].equal(batch["b"]) and batch["a"][0].equal(builders.noise(0, 300_000))
    assert len(proxy.shard_reads()) == 1


def test_uploads_are_retried_and_a_failed_one_publishes_nothing(proxy, bucket, endpoint, monkeypatch):
    monkeypatch.setattr(s3_upload, "PART_BYTES", 5 << 20)
    store, data, left = open_store(bucket), bytes(range(256)) * (44 << 10), proxy.inject(503, "reset", method="PUT")
    store.write("a.tar", data)
    with pytest.raises(KeyError), store.create("b.tar") as sink:
        sink.write(data)
        raise KeyError
    assert store.list() == {"a.tar": len(data)} and store.read("a.tar") == data and not left
    assert not s3_client(endpoint).list_multipart_uploads(Bucket=bucket[5:]).get("Uploads")


def test_little_more_than_the_used_tensors_is_fetched_and_neighbours_are_merged(tmp_path, proxy, bucket):
    made = builders.stream_cache(tmp_path, (9,), (4, 32, 64))
    run("convert", made.source, bucket, "--val-clips", 0)
    dataset = loaders.ShardDataset(bucket, loaders.StreamSpans(0), shuffle=False)
    used = sum(batch[name].nbytes for batch in dataset for name in ("x", "ref"))
    reads = proxy.shard_reads()
    spans = [size for path, size in reads if "/train/" in path]
    assert len(spans) == 4 and sum(spans) <= 1.05 * used
    shared = [made.silence, *made.clips["c0"][0].values()]  # every span here starts from frame 0
    assert sum(size for path, size in reads if "/shared/" in path) == sum(each.nbytes for each in shared)


def test_a_missing_bucket_or_a_dead_endpoint_is_named(rows, bucket, monkeypatch):
    assert "bucket does not exist" in run("convert", rows.source, "s3://no-such-bucket/d", status=1)
    assert "bucket does not exist" in run("validate", "s3://no-such-bucket/d", status=1)
    assert "no dataset" in run("inspect", f"{bucket}/typo", status=1)
    monkeypatch.setattr(retry, "FIRST_CONTACT_SECONDS", 0.1)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
    for arguments in (["convert", rows.source, bucket], ["inspect", bucket]):
        assert "no answer" in run(*arguments, status=1)


@needs_minio
def test_a_wrong_key_is_a_403(rows, remote, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
    for arguments in (["convert", rows.source, f"{remote}2"], ["validate", remote]):
        output = run(*arguments, status=1)
        assert "403" in output and "credentials" in output and "wrong-secret" not in output


def test_a_public_bucket_needs_no_keys_and_is_also_a_web_folder(rows, remote, bucket, endpoint, monkeypatch):
    make_public(endpoint, bucket)
    same_batches(in_order(remote, storage_options={"anon": True}), in_order(rows.dest))
    url = remote.replace("s3:/", endpoint)
    same_batches(in_order(url), in_order(rows.dest))
    run("validate", f"{url}/train/{{000000..000002}}.tar")
    assert "can only be read" in run("convert", rows.source, f"{url}2", status=2)
    assert "hunter2" not in run("validate", f"{url}/typo?token=hunter2", status=1)


def test_expiring_credentials_of_a_profile_are_renewed(rows, remote, proxy, tmp_path, monkeypatch):
    soon = (dt.datetime.now(dt.timezone.utc) + dt.timedelta(minutes=5)).isoformat()
    answer = {"Version": 1, "AccessKeyId": KEY, "SecretAccessKey": SECRET, "Expiration": soon}
    (tmp_path / "keys.py").write_text(
        f"open({str(tmp_path / 'calls')!r}, 'a').write('x'); print({json.dumps(answer)!r})"
    )
    profile = f"[profile p]\nregion = us-east-1\ncredential_process = {sys.executable} -S {tmp_path / 'keys.py'}\n"
    (tmp_path / "config").write_text(profile)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    dataset = loaders.ShardDataset(remote, loaders.TensorRows(columns=["vae_latent"]), storage_options={"profile": "p"})
    dataset.fetch("r0")
    calls = (tmp_path / "calls").read_text()
    dataset.fetch("r1")
    assert (tmp_path / "calls").read_text() == calls
    proxy.inject((400, b"<Error><Code>ExpiredToken</Code></Error>"))
    assert dataset.fetch("r2")["vae_latent"][0].equal(rows.rows[2]["vae_latent"])
    assert (renewed := (tmp_path / "calls").read_text()) > calls
    monkeypatch.setattr(s3, "_URL_AGE_SECONDS", 0)
    dataset.fetch("r2")
    assert (tmp_path / "calls").read_text() > renewed


def test_a_bucket_in_another_region_is_signed_for_that_region(remote, proxy):
    store = open_store(remote)
    proxy.inject((400, b"<Error><Code>AuthorizationQueryParametersError</Code><Region>eu-west-2</Region></Error>"))
    assert store.size("train/000000.tar") and "eu-west-2" in store._address("train/000000.tar")


def test_a_plain_web_server_that_ignores_range_works_with_a_warning(rows):
    class Quiet(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Quiet, directory=rows.dest)) as server:
        server.handle_error = lambda *_: None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            with pytest.warns(UserWarning, match="ignores Range"):
                batch = loaders.ShardDataset(f"http://127.0.0.1:{server.server_port}").fetch("r5")
        finally:
            server.shutdown()
    assert batch["vae_latent"][0].equal(rows.rows[5]["vae_latent"])


@pytest.mark.parametrize("scheme", ["memory", "local"])
def test_other_schemes_go_through_fsspec(tmp_path, scheme):
    made, url = builders.rows(tmp_path), f"{scheme}://{tmp_path}/there"
    run("convert", made.source, url, "--shard-size", "6kB", "--workers", 2)
    run("validate", url, "--against", made.source)
    same_batches(in_order(url), in_order(convert(made, shard_size="6kB")))
    run("copy", url, tmp_path / "back")
    assert hashes(tmp_path / "back") == hashes(tmp_path / "dest") and len(keys(in_order(url))) == 9


@pytest.mark.parametrize("scheme, driver, extra", [("gs", "gcsfs", "gcs"), ("az", "adlfs", "azure")])
def test_a_missing_driver_names_its_extra(monkeypatch, scheme, driver, extra):
    monkeypatch.setitem(sys.modules, driver, None)
    assert f'pip install ".[{extra}]"' in run("validate", f"{scheme}://bucket/d", status=2)


def test_the_manifest_and_each_index_cost_one_request_whatever_the_workers(stream, bucket, proxy):
    run("copy", stream.dest, f"{bucket}/d")
    proxy.log.clear()
    assert keys(loaders.Loader(loaders.ShardDataset(f"{bucket}/d"), num_workers=2, multiprocessing_context="fork"))
    names = sorted(path.rpartition("/")[2] for _, path, _ in proxy.log if not path.endswith(".tar"))
    assert names == ["dataset.json", "shared-silence.parquet", "shared-start_frames.parquet", "train.parquet"]


@pytest.mark.parametrize("fault", ["short", "stall", "drip", "no range", None])
@pytest.mark.parametrize("size", [0, 100, 65_536, 200_000])
def test_a_whole_file_is_whole_though_its_first_response_is_not(bucket, proxy, fault, size):
    store, data = open_store(bucket, QUICK), builders.noise(size, size // 4).numpy().tobytes()
    store.write("file.tar", data)
    proxy.inject(fault)
    assert store.read("file.tar") == data


def test_a_store_that_is_sent_to_another_machine_goes_by_that_machines_settings(bucket, endpoint, proxy, monkeypatch):
    store = open_store(bucket)
    store.write("a", b"bytes")
    assert store.read("a") == b"bytes"
    sent = pickle.dumps(store)
    proxy.log.clear()
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    assert pickle.loads(sent).read("a") == b"bytes" and not proxy.log
