import builders
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from judges import hashes, in_order, read_tars, same, stack

import loaders
import wds_tools


def test_clips_splits_and_shared_rows_come_back(tmp_path):
    reused = torch.empty(2, 7)
    with wds_tools.DatasetWriter(tmp_path / "d", time_axis={"x": 1}, span=3, shard_size="12kB") as writer:
        numbers = [writer.share("prompts", {"emb": builders.noise(i, 4)}, {"text": str(i)}) for i in range(2)]
        for i in range(6):
            writer.write(f"c{i}", {"x": reused.fill_(i)}, {"prompt": i % 2}, split="train" if i else "val")
    dataset = loaders.ShardDataset(tmp_path / "d", batch_size=9, shuffle=False)
    same(next(iter(dataset))["x"], torch.arange(1.0, 6).view(5, 1, 1).expand(5, 2, 7))
    same(dataset.shared("prompts")[-1], {"emb": builders.noise(1, 4), "text": "1"})
    assert numbers == [0, 1] and wds_tools.open_dataset(tmp_path / "d").splits == ["train", "val"]
    assert wds_tools.validate(tmp_path / "d").shards > 3


def test_a_later_column_or_a_wider_type_reaches_earlier_samples(tmp_path):
    metas = [{"fps": 24}] * 3 + [{"fps": 23.976, "note": "late"}]
    with wds_tools.DatasetWriter(tmp_path / "d", time_axis=builders.FOLDER_TIME, span=2, shard_size="16kB") as writer:
        for i, meta in enumerate(metas):
            writer.write(i, builders.folder_clip(i, 5), meta)
    stored = {repr(sample["json"]["meta"]) for sample in read_tars(tmp_path / "d").values()}
    assert stored == {"{'fps': 24.0, 'note': None}", "{'fps': 23.976, 'note': 'late'}"}
    for i, batch in enumerate(in_order(tmp_path / "d")):
        same(batch, {name: value[None] for name, value in builders.folder_clip(i, 5).items()})


def test_an_error_in_the_users_loop_leaves_no_dataset_and_no_cut_off_shard(tmp_path):
    with pytest.raises(KeyError), wds_tools.DatasetWriter(tmp_path / "d") as writer:
        writer.write("a", {"x": torch.ones(2)})
        raise KeyError
    assert all(path.startswith(".work/") for path in hashes(tmp_path / "d"))
    with wds_tools.DatasetWriter(tmp_path / "d") as writer:
        writer.write("b", {"x": torch.ones(2)})
    with pytest.raises(ValueError, match="already holds a dataset"):
        wds_tools.DatasetWriter(tmp_path / "d")
    with pytest.raises(ValueError, match="closed"):
        writer.write("c", {"x": torch.ones(2)})


@pytest.mark.parametrize(
    "tensors, meta, message",
    [
        ({"x": [1, 2]}, {}, "list cannot be stored"),
        ({"y": torch.ones(2, 2)}, {}, "main tensor"),
        ({"x": torch.ones(2)}, {}, "no axis 1"),
        ({"x": torch.ones(2, 2)}, {"f": print}, "cannot be metadata"),
        ({"x": torch.ones(2, 2)}, {"text": "\ud800"}, "not valid Unicode"),
    ],
)
def test_a_bad_clip_is_named_and_the_writer_goes_on(tmp_path, tensors, meta, message):
    with wds_tools.DatasetWriter(tmp_path / "d", time_axis=["x=1"]) as writer:
        with pytest.raises(wds_tools.DataError, match=f"'bad'.*{message}"):
            writer.write("bad", tensors, meta)
        writer.write("good", {"x": torch.ones(2, 2)})
    assert in_order(tmp_path / "d", batch_size=2)[0]["clip"] == ["good"]


@given(
    steps=st.lists(st.integers(1, 13), min_size=1, max_size=3),
    span=st.integers(1, 6),
    length=st.integers(1, 8),
    stride=st.integers(1, 4),
)
def test_every_window_is_the_same_stretch_of_every_tensor(tmp_path_factory, steps, span, length, stride):
    dest, clips = tmp_path_factory.mktemp("windows") / "d", [builders.folder_clip(i, n) for i, n in enumerate(steps)]
    with wds_tools.DatasetWriter(dest, time_axis=builders.FOLDER_TIME, span=span) as writer:
        for number, clip in enumerate(clips):
            writer.write(number, clip)
    video, actions, sound, starts = [], [], [], []
    for clip, count in zip(clips, steps, strict=True):
        for start in range(0, max(count - length, 0) + 1, stride):
            stop, items = min(start + length, count), clip["sound"].shape[1]
            video.append(clip["video"][:, start:stop])
            actions.append(clip["actions"][max(4 * start - 3, 0) : 4 * stop - 3])
            sound.append(clip["sound"][:, items * start // count : items * stop // count])
            starts.append(start)
    (batch,) = in_order(dest, loaders.Windows(length, stride, random_start=False, pad_value=-2), batch_size=99)
    same(
        batch, {"video": stack(video, length, 1, -2), "actions": stack(actions, fill=-2), "start": torch.tensor(starts)}
    )
    same(
        batch, {"sound": stack(sound, axis=1, fill=-2), "sound_length": torch.tensor([each.shape[1] for each in sound])}
    )
    same(batch["mask"], torch.arange(length) < torch.tensor([[each.shape[1]] for each in video]))
