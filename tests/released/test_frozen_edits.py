"""A dataset of format 2, with every kind of edit, gives the same batches in every later release.

Never change tests/frozen/version-2. It was written by: python tests/released/test_frozen_edits.py FOLDER
"""

import json
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from judges import REPOSITORY
from small_datasets import video, write_texts
from test_frozen import assert_same, described, digest, expected, second_epoch

import loaders
import wds_tools

ROOT = REPOSITORY / "tests/frozen/version-2"
RUNS = {f"train at {revision}": {"revision": revision} for revision in range(1, 6)}
RUNS |= {"val": {"split": "val"}, "filtered": {"where": [("score", ">", 3)]}}


def maker(root, name):
    return lambda **ranks: loaders.ShardDataset(root / "edited", loaders.Windows(2), seed=7, **RUNS[name], **ranks)


def prompts(root):
    table = loaders.ShardDataset(root / "edited").shared("prompts")
    return [digest(table[number]["emb"]) for number in (0, 1, 3)]


@pytest.mark.parametrize("name", RUNS)
def test_a_frozen_revision_gives_the_same_batches_and_resumes(name):
    want = expected(ROOT)[name]
    assert_same(described(second_epoch(maker(ROOT, name))), want["batches"])
    resumed = loaders.Loader(maker(ROOT, name)())
    resumed.load_state_dict(want["state"])
    assert_same(described(resumed), want["batches"][1:])


def test_it_validates_and_its_shared_rows_keep_their_numbers():
    assert wds_tools.validate(ROOT / "edited", workers=1).ok and prompts(ROOT) == expected(ROOT)["prompts"]


def write_clips(dest, numbers, **options):
    with wds_tools.DatasetWriter(
        dest, time_axis={"video": 1}, span=3, references={"p": "prompts"}, **options
    ) as writer:
        for number in numbers:
            prompt = writer.share("prompts", {"emb": torch.tensor([number // 6])})
            writer.write(f"c{number}", {"video": video(number)}, {"film": number // 2, "p": prompt})


def freeze(root, scratch):
    dest = root / "edited"
    write_clips(dest, range(3), rank=0, world_size=2)
    write_clips(dest, range(3, 8), rank=1, world_size=2)
    with wds_tools.edit(dest) as change:
        change.add_columns({"clip": [f"c{number}" for number in range(7)], "score": range(7)})
        change.drop(clips=["c1"])
        change.split({"val": 0.25}, group_by="film")
    write_clips(dest, [8], append=True)
    with wds_tools.edit(dest) as change:
        change.revert(2)
    with wds_tools.edit(dest) as change:
        change.add_tensors(write_texts(scratch / "texts", range(8)))
        change.drop(columns=["film"])
    results = {"prompts": prompts(root)}
    for name in RUNS:
        next(iter(loader := second_epoch(maker(root, name))))
        results[name] = {"state": loader.state_dict(), "batches": described(second_epoch(maker(root, name)))}
    (root / "expected.json").write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        freeze(Path(sys.argv[1]), Path(folder))
