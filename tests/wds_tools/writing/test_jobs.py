"""What a rank has closed is never thrown away unasked, and never committed into another attempt unasked."""

import multiprocessing

import pytest
from judges import hashes, run
from small_datasets import contents, ids, video, write

import wds_tools

FORK = multiprocessing.get_context("fork")


def append(dest, rank, numbers, **options):
    write(dest, numbers, append=True, rank=rank, world_size=2, **options)


def killed_rank(dest, **options):
    with pytest.raises(KeyError), wds_tools.DatasetWriter(dest, world_size=2, **options):
        raise KeyError


@pytest.fixture(params=["local", "s3"])
def dest(request, tmp_path):
    return write(f"{request.getfixturevalue('bucket') if request.param == 's3' else tmp_path}/d", [0])


def test_a_close_that_does_not_commit_names_the_ranks_that_it_waits_for(tmp_path):
    with pytest.warns(UserWarning, match="job 'monday' .* waits for rank 0, rank 2"):
        write(tmp_path / "d", [0], rank=1, world_size=3, job="monday")


def test_a_rank_that_is_an_append_ahead_is_refused_or_adds_to_its_share(dest):
    append(dest, 0, [1])
    with pytest.raises(ValueError, match="Rank 0 has closed already.*resume=True.*let rank 1 close"):
        append(dest, 0, [2])
    append(dest, 0, [2], resume=True)
    append(dest, 1, [3])
    assert ids(dest) == [0, 1, 2, 3]


@pytest.mark.parametrize("reopened", [False, True])
def test_no_other_write_throws_a_closed_rank_away(dest, tmp_path, reopened):
    append(dest, 0, [1], job="monday")
    if reopened:
        killed_rank(dest, rank=0, append=True, resume=True, job="monday")
    other = write(tmp_path / "other", [7])
    for options in ({"append": True}, {"overwrite": True}, {"append": True, "world_size": 2, "job": "tuesday"}):
        with pytest.raises(ValueError, match="job 'monday'.*rank 0 closed.*shardify abandon"):
            write(dest, [5], **options)
    for command in (["repack", "--append"], ["repack", "--overwrite"], ["copy", "--overwrite"]):
        assert "job 'monday'" in run(command[0], other, dest, command[1], status=2)
    run("index", dest)
    append(dest, 0, [], job="monday", resume=True)
    append(dest, 1, [2], job="monday")
    assert ids(dest) == [0, 1, 2]


def test_abandon_removes_a_job_and_nothing_else(tmp_path):
    dest = write(tmp_path / "d", [0])
    before = hashes(dest)
    for options in ({"append": True}, {"overwrite": True}):
        write(dest, [1, 2], rank=1, world_size=2, **options)
        assert "Deleted" in run("abandon", dest) and hashes(dest) == before
    assert "no unfinished write" in str(wds_tools.abandon(dest))


def test_a_rank_that_closed_with_nothing_is_in_nobodys_way(tmp_path):
    dest = write(tmp_path / "d", [0])
    append(dest, 0, [0], job="monday")
    append(dest, 1, [1], job="tuesday")
    assert ids(dest) == [0]
    append(dest, 0, [2], job="tuesday")
    assert ids(dest) == [0, 2, 1]


@pytest.mark.parametrize("mode", ["append", "overwrite"])
def test_a_job_that_is_started_afresh_takes_an_earlier_rank_only_when_told(tmp_path, mode):
    dest = write(tmp_path / "d", [0])
    options = {mode: True, "time_axis": {"video": 1}, "span": 2, "shard_size": "20kB"}
    killed_rank(dest, rank=1, **options)
    write(dest, [1], rank=0, world_size=2, **options)
    with pytest.raises(wds_tools.DataError, match="started afresh since rank 0 closed.*shardify commit"):
        write(dest, [2], rank=1, world_size=2, **options)
    assert ids(dest) == [0]
    run("commit", dest)
    assert ids(dest)[-2:] == [1, 2]


def test_an_overwrite_does_not_mix_in_a_rank_of_another_launch(dest):
    write(dest, [1], rank=0, world_size=2, overwrite=True)
    with pytest.raises(wds_tools.DataError, match="started afresh"):
        write(dest, [2], offset=50, rank=1, world_size=2, overwrite=True)
    write(dest, [1], offset=50, rank=0, world_size=2, overwrite=True)
    assert [clip["video"] for clip in contents(dest).values()] == [video(51).tolist(), video(52).tolist()]


@pytest.mark.parametrize(("together", "job", "commits"), [(True, None, True), (False, None, False), (False, "a", True)])
def test_the_ranks_of_an_overwrite_are_launched_together_or_named(tmp_path, together, job, commits):
    dest = write(tmp_path / "d", [0])
    turns = [FORK.Event(), FORK.Event()]

    def rank(number):
        turns[number].wait(30)
        write(dest, [number + 1], rank=number, world_size=2, overwrite=True, job=job)

    children = [FORK.Process(target=rank, args=(number,)) for number in range(2)]
    for child in children if together else ():
        child.start()
    for child, turn in zip(children, turns, strict=True):
        if not together:
            turn.wait(0.1)  # the system notes when a process began to a hundredth of a second
            child.start()
        turn.set()
        child.join(30)
    assert ids(dest) == ([1, 2] if commits else [0])
