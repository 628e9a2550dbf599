"""Every kind of write, killed at each of its store operations; and writers that race."""

import itertools
import multiprocessing
import os
import shutil
import warnings

import builders
import pytest
from judges import hashes, run
from small_datasets import contents, write, write_texts

import wds_tools
from wds_tools.storage import open_store
from wds_tools.storage.local import LocalStore
from wds_tools.storage.s3 import S3Store

FORK = multiprocessing.get_context("fork")
CHANGES = ("put_object", "copy_object", "delete_object", "complete_multipart_upload")


def die_at_operation(number):
    """In a forked child: exit without any clean-up, just before the operation that would change the store."""
    counter = itertools.count()

    def dying(owner, name, counts=lambda *_: True):
        real = getattr(owner, name)

        def operation(*arguments, **options):
            if counts(*arguments) and next(counter) == number:
                os._exit(9)
            return real(*arguments, **options)

        setattr(owner, name, operation)

    for name in ("replace", "link"):
        dying(os, name)
    dying(LocalStore, "delete")
    dying(S3Store, "on_object", lambda store, method, *_: method in CHANGES)


def killed(action, number):
    """Whether there was such an operation."""
    child = FORK.Process(target=lambda: (die_at_operation(number), action()))
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode in (0, 9)
    return child.exitcode == 9


def files(location):
    store = open_store(location)
    return {path: store.read(path) for path in store.list()}


def state(dest):
    """The manifest of a dataset that has passed a full check, or None if it refuses to open and says what to do."""
    try:
        dataset = wds_tools.open_dataset(dest)
    except wds_tools.DataError as refusal:
        assert "run it again" in str(refusal)
        return None
    wds_tools.validate(dest, workers=1, progress=False)
    return dataset.manifest


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    root = tmp_path_factory.mktemp("inputs")
    builders.rows(root / "few", 2).source.rename(root / "two")
    builders.rows(root / "more", 4).source.rename(root / "four")
    write(root / "small", range(3))
    write(root / "other", range(4), offset=7)
    write_texts(root / "texts", range(3))
    (root / "scores.csv").write_text("clip,score\nc0,1\n")
    return root


def converting(source, *flags):
    return lambda dest, root: run("convert", root / source, dest, "--shard-size", "6kB", "--workers", 1, *flags)


def small(dest, root):
    write(dest, range(3))


def two_ranks(dest, root):
    for rank in range(2):
        write(dest, [range(1), range(1, 6)][rank], rank=rank, world_size=2, resume=True)


def late_column(dest, root):
    with wds_tools.DatasetWriter(dest, shard_size=1, resume=True) as writer:
        for number in range(2):
            writer.write(number, {}, {f"column{number}": 1})


def edited(dest, root):
    small(dest, root)
    run("split", dest, "val=0.4")


# What is there before, the write, and whether it may refuse to open meanwhile.
WRITES = {
    "convert": (None, converting("four"), True),
    "convert --append": (converting("two"), converting("four", "--append"), False),
    "convert --overwrite": (edited, converting("four", "--overwrite"), True),
    "writer": (None, small, True),
    "writer, late column": (None, late_column, True),
    "writer, two ranks": (None, two_ranks, True),
    "writer, append": (small, lambda dest, root: write(dest, range(3, 6), append=True), False),
    "writer, overwrite": (small, lambda dest, root: write(dest, range(4), offset=9, overwrite=True), True),
    "add --columns": (small, lambda dest, root: run("add", dest, "--columns", root / "scores.csv"), False),
    "add --tensors": (small, lambda dest, root: run("add", dest, "--tensors", root / "texts"), False),
    "drop": (small, lambda dest, root: run("drop", dest, "--columns", "film"), False),
    "split": (small, lambda dest, root: run("split", dest, "val=0.4"), False),
    "revert": (edited, lambda dest, root: run("revert", dest, 1), False),
    "repack": (None, lambda dest, root: run("repack", root / "small", dest, "--workers", 1), True),
    "copy": (None, lambda dest, root: run("copy", root / "small", dest), True),
    "copy --overwrite": (small, lambda dest, root: run("copy", root / "other", dest, "--overwrite"), True),
    "index": (small, lambda dest, root: run("index", dest), False),
}
SLOW = pytest.mark.integration
ON_S3 = [pytest.param(name, True, marks=SLOW) for name in ("writer, two ranks", "writer, overwrite", "add --tensors")]


@pytest.mark.parametrize(("name", "on_s3"), [(name, False) for name in WRITES] + ON_S3)
def test_a_killed_write_leaves_the_old_or_the_new_and_finishes_when_run_again(
    name, on_s3, inputs, tmp_path, request, monkeypatch
):
    monkeypatch.setattr("wds_tools.processes.usable_cores", lambda: 1)
    prepare, action, may_refuse = WRITES[name]
    root = request.getfixturevalue("bucket") if on_s3 else tmp_path
    if prepare:
        prepare(f"{root}/whole", inputs)
    before, old = files(f"{root}/whole"), state(f"{root}/whole")
    action(f"{root}/whole", inputs)
    after, new = files(f"{root}/whole"), state(f"{root}/whole")
    seen = []
    for number in itertools.count():
        dest = f"{root}/{number}"
        for path, data in before.items():
            open_store(dest).write(path, data)
        if not killed(lambda dest=dest: action(dest, inputs), number):
            break
        seen.append(state(dest))
        assert seen[-1] in (old, new) or may_refuse and seen[-1] is None, number
        action(dest, inputs)
        assert files(dest) == after, number
    assert seen[0] == old and seen[-1] == new and len(seen) > 5


def test_a_killed_swap_is_finished_by_commit_and_a_dead_writer_blocks_nobody(tmp_path):
    dest, new = tmp_path / "d", contents(write(tmp_path / "new", range(4), offset=9))
    for number in itertools.count():
        shutil.rmtree(dest, ignore_errors=True)
        write(dest, range(3))
        assert killed(lambda: write(dest, range(4), offset=9, overwrite=True), number)
        if state(dest) is None:
            break
        write(dest, [5], overwrite=True)
        assert hashes(dest) == hashes(write(tmp_path / f"{number}", [5]))
    run("commit", dest)
    assert contents(dest) == new and not (dest / ".work").exists()


@pytest.mark.parametrize("size", [0, 12, 300])
def test_overwrite_mends_a_dataset_whose_manifest_is_cut_off(tmp_path, size):
    original, dest = write(tmp_path / "a", range(3)), write(tmp_path / "b", range(9))
    os.truncate(f"{dest}/dataset.json", size)
    run("copy", original, dest, "--overwrite")
    assert hashes(dest) == hashes(original)


@pytest.mark.parametrize("text", ['{"mine": 1}', '{"format": "wds-tools", "format_version": 99}'])
def test_overwrite_spares_a_manifest_that_this_release_did_not_write(tmp_path, text):
    (tmp_path / "dataset.json").write_text(text)
    with pytest.raises(wds_tools.DataError, match="dataset.json"):
        write(tmp_path, overwrite=True)
    assert os.listdir(tmp_path) == ["dataset.json"]


def race(*actions):
    """Real processes that start together. For each, whether it ended without an error."""
    barrier = FORK.Barrier(len(actions))

    def contend(action):
        barrier.wait(30)
        try:
            action()
        except (wds_tools.DataError, ValueError) as error:
            print(error)
            os._exit(3)

    children = [FORK.Process(target=contend, args=(action,)) for action in actions]
    for child in children:
        child.start()
    for child in children:
        child.join(100)
        child.kill()
    assert {child.exitcode for child in children} <= {0, 3}
    return [child.exitcode == 0 for child in children]


@pytest.fixture(params=["local", "s3"])
def root(request, tmp_path):
    if request.param == "s3" and not shutil.which("minio"):
        pytest.skip("moto's conditional writes are not atomic")
    return request.getfixturevalue("bucket") if request.param == "s3" else tmp_path


def test_of_racing_writers_one_wins_whole(root, tmp_path):
    for attempt in range(3):
        dest = f"{root}/{attempt}"
        won = race(*(lambda dest=dest, offset=offset: write(dest, range(6), offset=offset) for offset in (0, 10, 20)))
        assert sum(won) == 1
        alone = write(tmp_path / f"alone{attempt}", range(6), offset=10 * won.index(True))
        assert contents(dest) == contents(alone) and not wds_tools.validate(dest, workers=1).warnings


def test_of_racing_edits_each_that_succeeds_is_kept_and_no_other(root):
    def dropping(dest, number):
        with wds_tools.edit(dest) as change:
            change.drop(clips=[f"c{number}"])

    for attempt in range(3):
        dest = write(f"{root}/{attempt}", range(4))
        won = race(*(lambda dest=dest, number=number: dropping(dest, number) for number in range(3)))
        assert any(won) and [f"c{number}" not in contents(dest) for number in range(3)] == won


def test_ranks_that_close_at_the_same_moment_all_succeed(root, tmp_path):
    def rank(dest, number, barrier=None):
        with wds_tools.DatasetWriter(dest, rank=number, world_size=3, shard_size=1) as writer:
            for clip in range(2 * number + 1):
                writer.write(f"c{number}{clip}", {}, {f"column{number}": clip})
            if barrier:
                barrier.wait(30)

    for number in range(3):
        rank(tmp_path / "in turn", number)
    for attempt in range(4):
        dest, barrier = f"{root}/{attempt}", FORK.Barrier(3)
        assert all(race(*(lambda n=n, dest=dest, barrier=barrier: rank(dest, n, barrier) for n in range(3))))
        assert state(dest) == state(tmp_path / "in turn")


@pytest.mark.parametrize("fault", ["ignores", "refuses", None])
def test_a_store_without_conditional_writes_works_with_a_warning(bucket, proxy, fault):
    proxy.conditions = fault
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        dest = write(f"{bucket}/d", range(2))
    assert sum("no conditional writes" in str(each.message) for each in caught) == bool(fault)
    assert len(contents(dest)) == 2
