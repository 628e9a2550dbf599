"""DatasetWriter on several ranks, resumed and appending; and metadata that a source reveals late."""

import itertools
import shutil

import numpy as np
import pytest
import torch
from judges import hashes, in_order, read_tars, run
from small_datasets import contents, ids, video, write

import loaders
import wds_tools
from wds_tools.format.shard_writer import ShardWriter


class Killed(BaseException):
    pass


def run_rank(dest, rank, numbers, *, dies_at=None, world_size=3, meta=lambda number: {}, **options):
    """The numbers that it had to write."""
    options = {"resume": True, "shard_size": "9kB", "references": {"prompt": "prompts"}} | options
    with wds_tools.DatasetWriter(dest, rank=rank, world_size=world_size, **options) as writer:
        todo = [number for number in numbers if f"c{number}" not in writer]
        for number in todo:
            if number == dies_at:
                raise Killed
            prompt = writer.share("prompts", {"emb": torch.tensor([number // 2])}, {"text": str(number // 2)})
            writer.write(f"c{number}", {"video": video(number)}, {"prompt": prompt} | meta(number))
    return todo


def assert_whole(dest, numbers):
    prompts = loaders.ShardDataset(dest).shared("prompts")
    found = contents(dest)
    assert sorted(found) == sorted(f"c{number}" for number in numbers)
    for number in numbers:
        clip = found[f"c{number}"]
        assert clip["video"] == video(number).tolist() and prompts[clip["prompt"]]["emb"].item() == number // 2
    assert not wds_tools.validate(dest, workers=1).warnings


SHARES = [range(3), range(10, 24), range(0)]


def test_the_result_does_not_depend_on_who_finishes_first_even_if_columns_differ(tmp_path):
    def meta(number):
        return {"fps": 24} if number < 10 else {"fps": 23.5} | ({"late": "x"} if number == 20 else {})

    results = []
    for number, order in enumerate(itertools.permutations(range(3))):
        for rank in order:
            assert not (tmp_path / f"{number}/dataset.json").exists()
            run_rank(tmp_path / str(number), rank, SHARES[rank], meta=meta)
        results.append(hashes(tmp_path / str(number)))
    assert all(result == results[0] for result in results) and not any("/." in f"/{path}" for path in results[0])
    assert_whole(tmp_path / "0", [*SHARES[0], *SHARES[1]])
    assert (
        repr(read_tars(tmp_path / "0")["c0__000000-000001"]["json"]["meta"])
        == "{'prompt': 0, 'fps': 24.0, 'late': None}"
    )


@pytest.mark.parametrize("resume_at_first", [True, False])
@pytest.mark.parametrize("dies_at", [10, 14, 17, 23])
def test_a_killed_rank_goes_on_with_its_shared_rows_intact(tmp_path, dies_at, resume_at_first):
    dest = tmp_path / "d"
    run_rank(dest, 0, SHARES[0])
    with pytest.raises(Killed):
        run_rank(dest, 1, SHARES[1], dies_at=dies_at, resume=resume_at_first)
    with pytest.raises(wds_tools.DataError, match="not closed: rank 1, rank 2"):
        wds_tools.commit(dest)
    run_rank(dest, 2, [])
    todo = run_rank(dest, 1, SHARES[1])
    assert not resume_at_first or todo[0] >= dies_at - 4  # the open shard
    assert_whole(dest, [*SHARES[0], *SHARES[1]])
    before = hashes(dest)
    assert not any(run_rank(dest, rank, SHARES[rank]) for rank in range(3)) and hashes(dest) == before
    with pytest.raises(ValueError, match="append=True"):
        run_rank(dest, 0, [99])


def test_ranks_append_while_an_edit_comes_between_and_again_changes_nothing(tmp_path):
    dest = tmp_path / "d"
    for rank in range(3):
        run_rank(dest, rank, SHARES[rank])
    appending = {"append": True, "world_size": 2, "shard_size": None, "references": None}
    assert run_rank(dest, 1, [*range(3), 3, 30, 31, 40], **appending) == [3, 30, 31, 40]
    assert "warning" in run("validate", dest)
    run("drop", dest, "--where", "clip == c10")
    run_rank(dest, 0, [50], **appending)
    assert_whole(dest, [*range(4), *range(11, 24), 30, 31, 40, 50])
    before = hashes(dest)
    assert not run_rank(dest, 0, [50, 10], **appending) and not run_rank(dest, 1, [30], **appending)
    assert hashes(dest) == before and wds_tools.open_dataset(dest).revision == 3


def test_an_append_warns_if_it_counts_a_rank_that_closed_with_nothing_new(tmp_path):
    dest, appending = tmp_path / "d", {"append": True, "world_size": 2}
    run_rank(dest, 0, [0], world_size=1)
    run_rank(dest, 0, [0], **appending)
    with pytest.warns(UserWarning, match="no clips from rank 0"):
        run_rank(dest, 1, [3], **appending)
    run_rank(dest, 0, [2], **appending)
    with pytest.warns(UserWarning, match="no clips from rank 1"):
        run_rank(dest, 1, [3], **appending)
    assert_whole(dest, [0, 2, 3])


def test_an_id_from_two_ranks_fails_the_commit_until_one_is_run_again(tmp_path):
    run_rank(tmp_path / "d", 0, [0, 1], world_size=2)
    with pytest.raises(wds_tools.DataError, match="rank 0 and rank 1 wrote the clip 'c1'"):
        run_rank(tmp_path / "d", 1, [1, 2], world_size=2)
    run_rank(tmp_path / "d", 1, [2], world_size=2, resume=False)
    assert_whole(tmp_path / "d", range(3))


def test_two_processes_cannot_both_be_one_rank(tmp_path):
    first = wds_tools.DatasetWriter(tmp_path / "d", rank=0, world_size=2)
    first.write("a", {"x": torch.ones(1)})
    write(tmp_path / "d", [1], rank=0, world_size=2, time_axis=(), span=None, shard_size=None)
    with pytest.raises(wds_tools.DataError, match="taken over"):
        first.close()


def test_resuming_with_other_options_is_refused_and_loses_nothing(tmp_path):
    run_rank(tmp_path / "d", 1, SHARES[1])
    before = hashes(tmp_path / "d")
    with pytest.raises(ValueError, match="cannot be resumed"):
        run_rank(tmp_path / "d", 1, SHARES[1], world_size=2)
    assert hashes(tmp_path / "d") == before


def test_a_reference_must_be_a_number_that_share_gave(tmp_path):
    with wds_tools.DatasetWriter(tmp_path / "d", rank=0, world_size=2, references={"p": "prompts"}) as writer:
        for wrong in (0, "a cat", [1.5], -1):
            with pytest.raises(wds_tools.DataError, match="share"):
                writer.write("a", {"x": torch.ones(1)}, {"p": wrong})
        writer.write("a", {"x": torch.ones(1)}, {"p": 1})
    with pytest.raises(wds_tools.DataError, match="row 1 of shared/prompts"):
        wds_tools.DatasetWriter(tmp_path / "d", rank=1, world_size=2, references={"p": "prompts"}).close()


def test_an_append_inherits_options_and_never_changes_what_is_stored(tmp_path):
    dest = write(tmp_path / "d", range(2))
    with pytest.raises(ValueError, match="span=2"):
        wds_tools.DatasetWriter(dest, append=True, span=3)
    with wds_tools.DatasetWriter(dest, append=True) as writer:
        with pytest.raises(wds_tools.DataError, match="differs"):
            writer.write("c0", {"video": video(9)}, {"film": 0})
        with pytest.raises(wds_tools.DataError, match="column film"):
            writer.write("c2", {"video": video(2)}, {"film": "one"})
        writer.write("c1", {"video": video(1)}, {"film": 0})
        writer.write("c2", {"video": video(2)}, {"film": 0})
    assert ids(dest) == [0, 1, 2] and "c2__000004-000005" in read_tars(dest)


def test_a_clip_is_written_at_most_twice_however_many_columns_come_later(tmp_path, monkeypatch):
    added, add = [], ShardWriter.add
    monkeypatch.setattr(ShardWriter, "add", lambda self, stem, *rest: (added.append(stem), add(self, stem, *rest)))
    with wds_tools.DatasetWriter(tmp_path / "d", shard_size="20kB") as writer:
        for number in range(30):
            writer.write(number, {"x": torch.ones(1)}, {"tags": {f"tag{number}": 1}})
    assert len(added) <= 60 and wds_tools.validate(tmp_path / "d", workers=1).ok


class Revealing:
    def __init__(self, count):
        self.count = count

    def scan(self):
        return (wds_tools.Entry(id=f"c{number}", size=1000, meta={"n": number}) for number in range(self.count))

    def read(self, entries):
        for entry in entries:
            number = entry.meta["n"]
            yield wds_tools.Clip(tensors={"x": np.ones(2)}, meta={"mean": 1 if number < 5 else 0.5})


def test_a_source_may_reveal_metadata_when_it_is_read(tmp_path):
    dest = tmp_path / "d"
    wds_tools.convert(Revealing(7), dest, shard_size="7kB", workers=2)
    assert "already has 7 clips" in str(wds_tools.convert(Revealing(8), dest, append=True, workers=1))
    assert [repr(each["json"]["meta"]["mean"]) for each in read_tars(dest).values()] == ["1.0"] * 5 + ["0.5"] * 3
    assert in_order(dest)[0]["meta"] == [{"n": 0, "mean": 1.0}] and wds_tools.validate(dest, against=Revealing(8)).ok


def test_a_split_may_lie_on_another_disk(tmp_path):
    dest = write(tmp_path / "d", range(4))
    (tmp_path / "d/train").symlink_to(shutil.move(tmp_path / "d/train", tmp_path / "disk"))
    write(dest, range(4, 9), append=True)
    assert ids(dest) == list(range(9))
    write(dest, [20], overwrite=True)
    assert ids(dest) == [20] and list(hashes(tmp_path / "disk")) == ["000000.tar"]
