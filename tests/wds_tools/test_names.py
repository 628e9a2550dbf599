"""A user's column or tensor may have any of our names. Ours stays, and the user's gains an underscore."""

import pytest
import torch
from judges import in_order

import loaders
import wds_tools

COLUMNS = ["clip", "clip_", "key", "steps", "start", "stop", "caption", "prompt", "row", "__row__"]
TENSORS = ["clip", "clip_", "start", "mask", "meta", "__key__", "__filler__", "info_list"]


@pytest.fixture(scope="module")
def dest(tmp_path_factory):
    dest = tmp_path_factory.mktemp("names") / "dest"
    with wds_tools.DatasetWriter(dest, time_axis={"video": 0}) as writer:
        writer.share("notes", {"text": torch.ones(1)}, {"text": "words"})
        for number in range(2):
            tensors = {name: torch.tensor(place) for place, name in enumerate(TENSORS)}
            writer.write(
                f"c{number}", {"video": torch.ones(4)} | tensors, {name: f"{name} {number}" for name in COLUMNS}
            )
    return dest


def test_clips_and_examples_have_our_columns_and_the_users(dest):
    dataset = loaders.ShardDataset(dest, loaders.Windows(2, stride=2, random_start=False))
    theirs = {name: f"{name} 0" for name in COLUMNS if name not in ("clip", "key", "steps")}
    theirs |= {"clip__": "clip 0", "key_": "key 0", "steps_": "steps 0"}
    assert dataset.clips().to_pylist()[0] == {"clip": "c0", "key": "c0__000000-000004", "steps": 4} | theirs
    ours = {"clip": "c0", "key": "c0__000002-000004", "steps": 4, "start": 2, "stop": 4}
    assert dataset.examples().to_pylist()[1] == theirs | ours | {"start_": "start 0", "stop_": "stop 0"}


def test_where_reaches_both_and_says_which_a_shared_name_means(dest):
    def chosen(*condition):
        return [batch["clip"][0] for batch in in_order(dest, where=[condition])]

    assert chosen("__clip__", "=", "c1") == chosen("clip__", "=", "clip 1") == chosen("clip_", "=", "clip_ 1") == ["c1"]
    assert chosen("row", "=", "row 1") == chosen("__row__", "=", "__row__ 1") == ["c1"]
    with pytest.warns(UserWarning, match="Write 'steps_' for that"):
        assert chosen("steps", "=", "steps 1") == ["c1"]


def test_windows_keeps_every_tensor(dest):
    batch = in_order(dest)[0]
    names = ["clip__", "clip_", "start_", "mask_", "meta_", "__key___", "__filler___", "info_list"]
    assert [batch[name].item() for name in names] == list(range(len(TENSORS)))
    assert batch["clip"] == ["c0"] and batch["mask"].shape == (1, 4) and batch["meta"][0]["clip"] == "clip 0"


def test_tensor_rows_keeps_a_users_prompt(dest):
    batch = in_order(dest, loaders.TensorRows())[0]
    (info,) = batch["info_list"]
    assert (info["prompt"], info["prompt_"], batch["info_list_"].item()) == ("caption 0", "prompt 0", 7)


def test_a_users_recipe_loses_no_key_to_those_of_every_batch(dest):
    class Clashing(loaders.Windows):
        def plan(self, index, examples, draw):
            return {"clip": loaders.Field(index.table, examples.clip, "video", pad_to={0: 5}, mask="__filler__")}

    batch = in_order(dest, Clashing())[0]
    assert batch["clip"] == ["c0"] and batch["clip_"].tolist() == [[1, 1, 1, 1, 0]]
    assert batch["__filler__"].tolist() == [False] and batch["__filler___"].sum() == 4


def test_a_shared_row_keeps_a_column_that_is_named_like_its_tensor(dest):
    row = loaders.ShardDataset(dest).shared("notes")[0]
    assert (row["text"].tolist(), row["text_"]) == ([1], "words")
