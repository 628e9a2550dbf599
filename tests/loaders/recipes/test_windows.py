"""The keywords of Windows, alone and together."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from judges import flip_tensor, in_order, same, stack

import loaders
import wds_tools

STEPS = [1, 4, 7, 12]


def video(number):
    return (100.0 * number + torch.arange(STEPS[number])).view(1, -1, 1, 1).expand(2, -1, 3, 5)


def text(number):
    return torch.full((1 + number, 2), number + 1.0)


@pytest.fixture(scope="module")
def dest(tmp_path_factory):
    dest = tmp_path_factory.mktemp("windows") / "d"
    references = {"prompt": "prompts", "maybe": "prompts"}
    with wds_tools.DatasetWriter(dest, time_axis={"video": 1, "sound": 0}, span=3, references=references) as writer:
        for row in range(6):
            writer.share("prompts", {"emb": text(row), "pool": torch.tensor([row])}, {"words": f"w{row}"})
        for number, steps in enumerate(STEPS):
            meta = {"prompt": [number + 1, number + 2], "maybe": number or None, "fps": 24, "start": f"s{number}"}
            writer.write(
                number, {"video": video(number), "sound": torch.arange(2.0 * steps), "text": text(number)}, meta
            )
    return dest


def epochs(dest, recipe, count=30):
    dataset = loaders.ShardDataset(dest, recipe, batch_size=4, shuffle=False)
    for epoch in range(count):
        dataset.set_epoch(epoch)
        yield from dataset


@given(length=st.none() | st.integers(1, 5), step=st.integers(1, 7), stride=st.integers(1, 3))
def test_step_thins_the_main_tensor_and_leaves_the_others_whole(dest, length, step, stride):
    recipe = loaders.Windows(length, stride, False, -1, step=step, tensors=["video", "sound"])
    (batch,) = in_order(dest, recipe, batch_size=99)
    covered = (length - 1) * step + 1 if length else 99
    windows = [(n, start) for n, steps in enumerate(STEPS) for start in range(0, max(steps - covered, 0) + 1, stride)]
    videos = [video(number)[:, start : start + covered : step] for number, start in windows]
    sounds = [torch.arange(2.0 * STEPS[number])[2 * start : 2 * (start + covered)] for number, start in windows]
    same(batch, {"video": stack(videos, length, 1, -1), "sound": stack(sounds, fill=-1)})
    assert batch["mask"].sum(1).tolist() == [each.shape[1] for each in videos] and "text" not in batch


def test_only_the_needed_spans_are_read(tmp_path):
    with wds_tools.DatasetWriter(tmp_path / "d", time_axis={"video": 1}, span=2) as writer:
        writer.write("a", {"video": video(2)})
    flip_tensor(tmp_path / "d/train/000000.tar", 1)
    same(in_order(tmp_path / "d", loaders.Windows(step=4, reference="first"))[0]["video"][0], video(2)[:, ::4])
    with pytest.raises(wds_tools.DataError):
        in_order(tmp_path / "d", loaders.Windows(step=3))


@pytest.mark.parametrize("kind", ["first", "random", "before"])
def test_a_reference_is_one_step_of_the_main_tensor(dest, kind):
    drawn = set()
    for batch in epochs(dest, loaders.Windows(2, reference=kind, tensors=["sound"]), 80):
        steps = batch["reference_start"].tolist()
        same(batch["reference"], torch.stack([video(n)[:, step : step + 1] for n, step in enumerate(steps)]))
        assert kind != "before" or (batch["reference_start"] <= batch["start"]).all()
        drawn.add(steps[1])
    assert drawn == set(range({"first": 1, "random": 4, "before": 3}[kind]))


def test_columns_become_keys_and_lose_to_none_of_ours(dest):
    (batch,) = in_order(dest, loaders.Windows(2, tensors=[], columns=["fps", "start", "maybe"]), batch_size=4)
    same(batch, {"fps": torch.full((4,), 24), "start_": ["s0", "s1", "s2", "s3"]})
    assert batch["maybe"].isnan().tolist() == [True, False, False, False] and batch["start"].dtype == torch.int64


def test_dropout_gives_zeros_and_a_false_mask_also_where_padding_is_not_zero(dest):
    recipe = loaders.Windows(2, pad_value=-1, pad={"text": 3}, dropout={"text": 0.3, "sound": 0.5})
    batches = list(epochs(dest, recipe, 100))
    for batch in batches:
        kept = ~batch["text_dropped"]
        same(batch["text"], stack(list(map(text, range(4))), 3) * kept.view(4, 1, 1))
        assert batch["text_mask"].sum(1).tolist() == (torch.tensor([1, 2, 3, 3]) * kept).tolist()
        assert (
            not batch["sound"][batch["sound_dropped"]].any() and not batch["sound_mask"][batch["sound_dropped"]].any()
        )
    assert 90 < sum(batch["text_dropped"].sum() for batch in batches) < 150


@pytest.mark.parametrize("null", [None, {"prompt": 0}])
def test_a_joined_row_is_drawn_padded_and_dropped_as_one(dest, null):
    options = {"join": ["prompt"], "pad": {"prompt.emb": None}, "dropout": {"prompt": 0.3}, "null": null}
    seen = set()
    for batch in epochs(dest, loaders.Windows(tensors=["video"], **options)):
        for number, (row,) in enumerate(batch["prompt.pool"].tolist()):
            is_blank = bool(batch["prompt_dropped"][number]) and not null
            assert (row == 0) == batch["prompt_dropped"][number]
            same(batch["prompt.emb"][number][batch["prompt.emb_mask"][number]], text(row)[: 0 if is_blank else None])
            assert batch["prompt.words"][number] == ("" if is_blank else f"w{row}")
            seen.add((number, row))
    assert seen == {(number, row) for number in range(4) for row in (0, number + 1, number + 2)}


def test_buckets_follow_what_is_read_and_not_padded(dest):
    def sizes(**options):
        return sorted(
            len(each["clip"]) for each in in_order(dest, loaders.Windows(**options), batch_size=4, bucket=True)
        )

    assert sizes() == [1] * 4 and sizes(pad={"text": None}) == sizes(tensors=["video"]) == [4]
    assert sizes(tensors=["maybe.emb"], join=["maybe"], null={"maybe": 1}) == [1, 1, 2]
    with pytest.raises(ValueError, match="may draw prompt.emb of different shapes"):
        sizes(join=["prompt"])


def test_patch_counts_tokens_for_a_budget(dest, rows):
    recipe = loaders.Windows(tensors=["video"], patch=(2, 2, 2))  # 6, 12, 24 and 36 tokens
    assert sorted(sorted(batch["clip"]) for batch in in_order(dest, recipe, batch_size=4, max_tokens=36)) == [
        ["0", "1"],
        ["2"],
        ["3"],
    ]
    batches = in_order(rows.dest, loaders.TensorRows(patch=(1, 2, 2)), batch_size=9, max_tokens=3 * 4 * 16 * 16)
    assert [len(batch["clip"]) for batch in batches] == [3] * 7


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensors": ["vidoe"]}, "'vidoe'.*video"),
        ({"columns": ["fsp"]}, "'fsp'.*fps"),
        ({"pad": {"text": 3}, "tensors": ["video"]}, "'text'.*video"),
        ({"pad": ["text"]}, "must look like"),
        ({"join": ["fps"]}, "prompt, maybe|maybe, prompt"),
        ({"join": ["maybe"]}, "Clip 0 has no maybe"),
        ({"join": ["prompt"], "dropout": {"prompt.em": 0.1}}, "prompt.emb"),
        ({"join": ["prompt"], "null": {"prompt": 6}}, "row 6"),
        ({"null": {"prompt": 0}}, "null names"),
        ({"dropout": {"text": 10}}, "between 0 and 1"),
        ({"reference": "last"}, "first, random, before"),
        ({"patch": (1, 1, 1, 2, 2)}, "has 4 axes"),
        ({"step": 0}, "step"),
    ],
)
def test_a_wrong_keyword_is_refused_when_the_dataset_is_made(dest, options, message):
    with pytest.raises((ValueError, wds_tools.DataError), match=message):
        loaders.ShardDataset(dest, loaders.Windows(**options))


def test_a_stored_mask_is_padded_and_dropped_with_its_tensor(tmp_path):
    with wds_tools.DatasetWriter(tmp_path / "d") as writer:
        for number in (1, 3):
            writer.write(number, {"text": text(number), "text_mask": (torch.arange(1 + number) < number).long()})
    dataset = loaders.ShardDataset(
        tmp_path / "d", loaders.Windows(pad={"text": 3}), batch_size=2, bucket=True, shuffle=False
    )
    same(next(iter(dataset))["text_mask"], torch.tensor([[True, False, False], [True, True, True]]))
    assert not dataset.fetch(3, dropout={"text": 1})["text_mask"].any()


def test_padding_the_main_tensors_time_axis_keeps_the_length_and_the_budget(tmp_path):
    with wds_tools.DatasetWriter(tmp_path / "d", time_axis={"text": 0}) as writer:
        for number in range(4):
            writer.write(number, {"text": text(number)})
    assert in_order(tmp_path / "d", loaders.Windows(9, pad={"text": None}))[0]["text"].shape == (1, 9, 2)
    batches = in_order(tmp_path / "d", loaders.Windows(pad={"text": 10}), batch_size=4, max_tokens=20)
    assert [batch["text"].shape for batch in batches] == [(2, 10, 2)] * 2
