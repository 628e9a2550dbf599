import errno
import os
import signal
import subprocess
import sys
import threading
import time

import builders
import pyarrow.parquet as pq
import pytest
from judges import COMMAND, REPOSITORY, convert, hashes, in_order, read_tars, run

import wds_tools
from benchmarks.servers import s3_client
from wds_tools.converting.tasks import TaskWriter
from wds_tools.processes import map_files
from wds_tools.storage import local, open_store

SMALL = ["--shard-size", "6kB", "--workers", 1]


def tars(location):
    store = open_store(location)
    return {path: store.read(path) for path in store.list() if path.endswith(".tar")}


def clips(dest, **options):
    return [clip for batch in in_order(dest, **options) for clip in batch["clip"]]


@pytest.fixture
def written(monkeypatch):
    """The first shard of each task that is written. A None in the list makes the third task fail."""
    paths, write = [], TaskWriter.__call__

    def watched(self, task):
        if None in paths and len(paths) == 3:
            paths.clear()
            raise KeyboardInterrupt
        paths.append(next(iter(task.shards)))
        write(self, task)

    monkeypatch.setattr(TaskWriter, "__call__", watched)
    return paths


@pytest.fixture(params=["local", "s3"])
def dest(request, tmp_path):
    return f"{request.getfixturevalue('bucket')}/a dataset" if request.param == "s3" else str(tmp_path / "a dataset")


def test_workers_and_parts_give_the_same_files(tmp_path, dest):
    made = builders.rows(tmp_path, 20)
    want = tars(convert(made, shard_size="6kB"))
    assert tars(convert(made, "two", shard_size="6kB", workers=2)) == want and len(want) > 6
    command = [*COMMAND, "convert", made.source, dest, "--shard-size", "6kB", "--part"]
    parts = [subprocess.Popen([*command, part], stdout=subprocess.DEVNULL) for part in ("1/3", "3/3")]
    assert [part.wait(60) for part in parts] == [0, 0]
    assert "part 2/3 has not finished" in run("commit", dest, status=1)
    assert "every part the same" in run("convert", made.source, dest, "--part", "2/3", status=2)
    run("convert", made.source, dest, "--shard-size", "6kB", "--part", "2/3")
    run("commit", dest)
    assert tars(dest) == want and "committed already" in run("commit", dest)
    assert open_store(dest).list().keys() == hashes(tmp_path / "dest").keys()


def test_after_ctrl_c_only_the_unfinished_tasks_are_written(tmp_path, dest, written):
    made = builders.rows(tmp_path, 8, per_file=2)
    written.append(None)
    assert "same command again" in run("convert", made.source, dest, *SMALL, status=130)
    assert "no dataset" in run("validate", dest, status=1)
    assert "2 of 4 tasks were done" in run("convert", made.source, dest, *SMALL) and len(written) == 2
    assert tars(dest) == tars(convert(made, shard_size="6kB"))


@pytest.mark.parametrize("change", ["file", "option", "receipt", "shard"])
def test_what_changed_since_an_unfinished_run_is_noticed(tmp_path, written, change):
    made, dest, size = builders.rows(tmp_path, 8, per_file=2), tmp_path / "d", "1MB" if change == "option" else "6kB"
    written.append(None)
    run("convert", made.source, dest, *SMALL, status=130)
    if change == "file":
        builders.rows(tmp_path, 2, change=lambda i: {"vae_latent": builders.noise("new", 2, 3, 4, 4)})
    for path in {"receipt": dest.glob(".work/*.receipt"), "shard": [dest / "train/000000.tar"]}.get(change, ()):
        os.truncate(path, 100)
    output = run("convert", made.source, dest, "--shard-size", size)
    assert hashes(dest) == hashes(convert(made, shard_size=size)) and ("options changed" in output) == (
        change in ("file", "option")
    )


KILLED_MIDWAY = """
import os, signal, sys, time, shardify
from wds_tools.format.shard_writer import ShardWriter
from wds_tools.storage import s3_upload
s3_upload.PART_BYTES, finish, parent = 5 << 20, ShardWriter.finish, os.getpid()
def dying(self, path):
    if path.endswith("000002.tar"):
        time.sleep(0.3)
        os.kill(parent if sys.argv[1] == "parent" else os.getpid(), signal.SIGKILL)
        time.sleep(30)
    return finish(self, path)
ShardWriter.finish = dying
sys.exit(shardify.main(sys.argv[2:]))
"""


@pytest.mark.parametrize("victim", ["parent", "worker"])
def test_after_kill_9_the_same_command_finishes_and_leaves_nothing_behind(tmp_path, dest, victim):
    made = builders.rows(tmp_path, 4, per_file=1, latent=(6 << 18,))
    arguments = ["convert", str(made.source), dest, "--shard-size", "1MB", "--workers", "2"]
    command = [sys.executable, "-c", KILLED_MIDWAY, victim, *arguments]
    killed = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True, timeout=25)
    assert killed.returncode == (-signal.SIGKILL if victim == "parent" else 1)
    assert victim == "parent" or "worker process died" in killed.stderr and "Traceback" not in killed.stderr

    def unfinished():
        if dest.startswith("s3://"):
            return (
                s3_client(os.environ["AWS_ENDPOINT_URL"])
                .list_multipart_uploads(Bucket=dest.split("/")[2])
                .get("Uploads")
            )
        return [path for path in open_store(dest).list() if path.endswith(".tmp")]

    want = tars(convert(made, shard_size="1MB"))
    assert unfinished() and tars(dest).items() < want.items()
    time.sleep(0.1)
    run(*arguments)
    assert tars(dest) == want and not unfinished()


def test_a_full_disk_is_never_skipped_and_the_run_goes_on_afterwards(tmp_path, monkeypatch):
    made, write = builders.rows(tmp_path), local._EagerFile.write

    def failing(self, data):
        if "000003.tar" in self._file.name:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(self, data)

    with monkeypatch.context() as patch:
        patch.setattr(local._EagerFile, "write", failing)
        assert "000003.tar: No space left" in run(
            "convert", made.source, tmp_path / "d", *SMALL, "--skip-bad", status=1
        )
    run("convert", made.source, tmp_path / "d", *SMALL)
    assert hashes(tmp_path / "d") == hashes(convert(made, shard_size="6kB"))


def test_skip_bad_moves_no_other_clip_and_closes_the_gap(tmp_path, dest):
    clean = tars(convert(builders.rows(tmp_path, 5), shard_size=1))
    made = builders.rows(tmp_path, 5, change=lambda i: {"vae_latent_bytes": b"short"} if i == 1 else {})
    assert "Skipped 1 bad input" in run("convert", made.source, dest, "--shard-size", 1, "--skip-bad")
    assert tars(dest) == {f"train/{new:06d}.tar": clean[f"train/{old:06d}.tar"] for new, old in enumerate([0, 4, 2, 3])}
    run("index", dest)
    assert clips(dest) == ["r0", "r2", "r3", "r4"] and wds_tools.validate(dest).ok


def test_a_task_never_splits_a_row_group_yet_tasks_stay_short(tmp_path, written):
    made = builders.rows(tmp_path, 40, per_file=5)
    assert pq.ParquetFile(made.source / "0000.parquet").num_row_groups == 1
    dest = convert(made, shard_size="10kB")
    firsts = [int(batch["clip"][0][1:]) for batch in in_order(dest)]
    index = pq.read_table(dest / "index/train.parquet")["shard"].to_pylist()
    starts = [firsts[index.index(int(path[6:12]))] for path in written]
    assert all(start % 5 == 0 for start in starts) and len(starts) >= 4


def test_overwrite_removes_only_the_datasets_own_files(tmp_path, dest):
    store, made = open_store(dest), builders.rows(tmp_path / "new", 2)
    run("convert", builders.stream_cache(tmp_path, (7, 7), (1, 1, 1)).source, dest, "--val-clips", 1)
    store.write("train/notes.txt", b"mine")
    before = tars(dest)
    assert "already holds a dataset" in run("convert", made.source, dest, status=2) and tars(dest) == before
    run("convert", made.source, dest, "--overwrite")
    assert store.list().keys() == {"train/notes.txt", *hashes(convert(made))}


def test_other_peoples_files_are_never_written_over(tmp_path):
    made = builders.rows(tmp_path)
    (tmp_path / "d").mkdir()
    (tmp_path / "d/README.md").write_text("mine")
    assert "is not empty" in run("convert", made.source, tmp_path / "d", status=2)
    assert "belong to no dataset" in run("convert", made.source, tmp_path / "d", "--overwrite", status=2)
    assert "inside the source" in run("convert", made.source, made.source / "out", status=2)
    assert list(hashes(tmp_path / "d")) == ["README.md"] and not (made.source / "out").exists()


def test_one_conversion_at_a_time(tmp_path):
    with wds_tools.DatasetWriter(tmp_path / "d") as writer:
        assert "Another process is writing" in run("convert", builders.rows(tmp_path).source, tmp_path / "d", status=1)
        writer.write("a", {})


def test_a_dry_run_prints_the_plan_and_writes_nothing(tmp_path):
    made = builders.rows(tmp_path, 12)
    output = run("convert", made.source, tmp_path / "d", "--dry-run", *SMALL)
    assert not (tmp_path / "d").exists()
    assert output.splitlines()[2].split()[:3] == ["train", "12", str(len(tars(convert(made, shard_size="6kB"))))]


def test_append_adds_only_what_is_new_and_keeps_each_revision(tmp_path, dest):
    run("convert", builders.rows(tmp_path, 3).source, dest, *SMALL)
    before, fingerprint = tars(dest), wds_tools.open_dataset(dest).fingerprint
    grown = builders.rows(tmp_path, 3, first=3).source
    assert "already has 3 clips" in run("convert", grown, dest, "--append")
    assert "Nothing is new" in run("convert", grown, dest, "--append")
    other = builders.rows(tmp_path / "other", 1, latent=(2, 3, 4, 5)).source
    assert "other content: r0" in run("convert", other, dest, "--append")
    assert before.items() < tars(dest).items() and wds_tools.open_dataset(dest, revision=1).fingerprint == fingerprint
    assert [clips(dest, revision=n) for n in (1, 3)] == [["r0", "r1", "r2"], [f"r{i % 6}" for i in range(7)]]
    assert wds_tools.validate(dest, against=grown).ok
    assert "--span None" in run("convert", grown, dest, "--append", "--span", 2, status=2)
    wider = builders.rows(tmp_path / "wider", 1, first=9, change=lambda i: {"extra": 1}).source
    run("convert", wider, dest, "--append")
    assert wds_tools.open_dataset(dest).clips()["extra"].to_pylist() == [None] * 7 + [1]


def test_appended_stream_clips_go_to_train_with_their_own_start_frames(tmp_path):
    made = builders.stream_cache(tmp_path, (7, 7, 7, 7), (1, 2, 2))
    (made.source / "c0").rename(tmp_path / "later")
    val = read_tars(convert(made, val_clips=2), "val").keys()
    (tmp_path / "later").rename(made.source / "c0")
    dest = convert(made, append=True)
    assert (
        read_tars(dest, "val").keys() == val and wds_tools.validate(dest, against=made.source).warnings[0].key is None
    )
    last = in_order(dest)[-1]
    assert last["clip"] == ["c0"] and last["anchor"][0].equal(made.clips["c0"][last["start_frame"].item()]["anchor"])
    builders.stream_clip(made.source, "c3", 8, (1, 2, 2))
    assert "never changes what is stored" in run("convert", made.source, dest, "--append", status=1)


def test_copy_goes_both_ways_resumes_and_refuses_damage(rows, tmp_path, proxy, bucket):
    proxy.choose = lambda method, path: 403 if method == "PUT" and path.endswith("000004.tar") else None
    assert "403" in run("copy", rows.dest, f"{bucket}/d", status=1)
    proxy.inject()
    assert "; 0 were" not in run("copy", rows.dest, f"{bucket}/d")
    proxy.inject("flip")
    assert "checksum is wrong" in run("copy", f"{bucket}/d", tmp_path / "back", status=1)
    assert not (tmp_path / "back/dataset.json").exists()
    run("copy", f"{bucket}/d", tmp_path / "back")
    assert hashes(tmp_path / "back") == hashes(rows.dest)
    assert "already holds" in run("copy", convert(builders.rows(tmp_path)), tmp_path / "back", status=2)


def test_an_arrow_source_may_be_on_the_store(tmp_path, bucket):
    made = builders.rows(tmp_path)
    for path in made.source.iterdir():
        open_store(bucket).write(f"rows/{path.name}", path.read_bytes())
    run("convert", f"{bucket}/rows", f"{bucket}/shards", "--shard-size", "6kB", "--workers", 2)
    assert tars(f"{bucket}/shards") == tars(convert(made, shard_size="6kB"))


def test_detection_says_what_it_found_or_looked_for(tmp_path):
    for layout, (source, _) in builders.every_layout(tmp_path).items():
        assert f"The layout is {layout}, going by" in run("convert", source, tmp_path / "out", "--dry-run")
    (tmp_path / "empty").mkdir()
    assert "latents_256_manifest.csv" in run("convert", tmp_path / "empty", tmp_path / "out", status=1)
    assert "does not exist" in run("convert", tmp_path / "typo", tmp_path / "out", status=1)
    builders.write_rows(tmp_path / "f/folder/notes.parquet", [{"a": 1}])
    assert "Choose one with --layout" in run("convert", tmp_path / "f/folder", tmp_path / "out", status=2)


@pytest.mark.parametrize(
    "options",
    ["--layout x", "--shard-size 0", "--span 0", "--workers 0", "--part 4/3", "--val-mod 3", "--append --overwrite"],
)
def test_a_wrong_call_exits_2_and_writes_nothing(rows, tmp_path, options):
    run("convert", rows.source, tmp_path / "d", *options.split(), status=2)
    assert not (tmp_path / "d").exists()


def test_a_scan_that_waits_for_its_files_moves_to_threads_and_keeps_its_order():
    def slow(number):
        time.sleep(0.005)
        return number, threading.get_ident()

    numbers, threads = zip(*map_files(slow, range(40)), strict=True)
    assert numbers == tuple(range(40)) and threads[0] == threading.get_ident() != threads[-1]
