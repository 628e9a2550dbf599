"""`join_spans` gives stock webdataset whole clips."""

import shutil

import pytest
import torch
import webdataset as wds
from judges import same

import loaders
import wds_tools

STEPS = [7, 1, 6, 2]


def clip(number):
    steps = STEPS[number]
    video = torch.arange(6 * steps).reshape(2, steps, 3).to(torch.bfloat16) + number
    return {"video": video, "actions": torch.arange(4 * steps - 3), "text": torch.full((2,), number)}


@pytest.fixture(scope="module")
def dest(tmp_path_factory):
    dest = tmp_path_factory.mktemp("spans") / "dest"
    with wds_tools.DatasetWriter(
        dest, time_axis={"video": 1, "actions": "0:causal4"}, span=2, shard_size=9000
    ) as writer:
        for number in range(len(STEPS)):
            writer.write(f"c{number}", clip(number), {"number": number})
    return dest


def stock(folder):
    return wds.WebDataset(sorted(map(str, folder.glob("*.tar"))), shardshuffle=False)


def test_clips_come_whole_also_from_tars_that_were_moved(dest, tmp_path):
    for folder in (dest / "train", shutil.copytree(dest / "train", tmp_path / "train")):
        clips = list(stock(folder).compose(wds_tools.join_spans).decode(loaders.decode))
        assert [sample["__key__"] for sample in clips] == [f"c{n}__000000-{steps:06d}" for n, steps in enumerate(STEPS)]
        for number, sample in enumerate(clips):
            same(sample["safetensors"], clip(number))
            assert (sample["json"]["stop"], sample["json"]["meta"]) == (STEPS[number], {"number": number})


@pytest.mark.parametrize("lost", ["c0__000000", "c0__000002", "c0__000006", "c2__000000", "c2__000004"])
def test_a_missing_span_is_an_error(dest, lost):
    without = stock(dest / "train").select(lambda sample: not sample["__key__"].startswith(lost))
    with pytest.raises(wds_tools.DataError, match=f"key {lost[:2]}__.* a span is missing"):
        list(without.compose(wds_tools.join_spans))


def test_what_cannot_be_joined_is_refused(dest):
    with pytest.raises(ValueError, match="before shuffle, select and decode"):
        list(stock(dest / "train").decode().compose(wds_tools.join_spans))
    with pytest.raises(wds_tools.DataError, match="not a sample that wds-tools wrote"):
        list(wds_tools.join_spans([{"__key__": "a", "jpg": b""}]))
