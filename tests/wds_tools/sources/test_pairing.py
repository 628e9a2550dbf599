"""Files that are halves of clips, and folders that are named as splits."""

import base64
import hashlib
import re
import shlex
import shutil

import builders
import numpy as np
import pytest
import torch
import trainer_caches
import webdataset as wds
from judges import REPOSITORY, in_order, run
from safetensors.torch import save_file

import loaders
import wds_tools


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".safetensors":
        save_file(content, path)
    else:
        torch.save(content, path)


def splits(dest):
    dataset = wds_tools.open_dataset(dest)
    return {split: dataset.clips(split)["clip"].to_pylist() for split in dataset.splits}


IDS = ["clip_1", "clip_1_b", "my.v2"]
HASHES = iter(f"{number}{'_-x'[number % 3]}q{'x_'[number % 2]}{number % 7}" for number in range(100, 999))


@pytest.mark.parametrize(
    ("video", "text", "folders"),
    [
        ("{id}.latent.pt", "{id}.embed.pt", [""]),
        ("{id}.pt", "{id}.embed.pt", ["a/", "b/"]),
        ("latent-{id}.pt", "condition-{id}.pt", ["", "b/"]),
        ("latents/{id}.pt", "text/{id}.safetensors", [""]),
        ("_latent_cache/{id}_*.safetensors", "_t_e_cache/{id}_*.safetensors", ["cats/", "dogs/"]),
    ],
)
def test_the_refusal_gives_the_patterns_that_pair_the_files(tmp_path, video, text, folders):
    for number, (folder, clip) in enumerate((folder, clip) for folder in folders for clip in IDS):
        for pattern, name in ((video, "latent"), (text, "embeds")):
            path = tmp_path / "s" / folder / pattern.format(id=clip).replace("*", next(HASHES))
            save(path, {name: torch.full((2,), float(number))})
    refusal = run("convert", tmp_path / "s", tmp_path / "d", "--layout", "files", status=2)
    flags = shlex.split(re.search(r"pair them: (.*)\. If each", refusal)[1])
    assert {flag.partition("=")[2] for flag in flags[1::2]} == {video, text}
    run("convert", tmp_path / "s", tmp_path / "d", "--match", f"video={video}", "--match", f"text={text}")
    want = {folder + clip: float(n) for n, (folder, clip) in enumerate((f, c) for f in folders for c in IDS)}
    for batch in in_order(tmp_path / "d"):
        assert batch["video"]["latent"][0, 0] == batch["text"]["embeds"][0, 0] == want.pop(batch["clip"][0])
    assert not want and "0 warnings" in run("validate", tmp_path / "d", "--against", tmp_path / "s")


def test_safetensors_of_two_kinds_convert_as_they_are_only_when_told(tmp_path):
    for name in ("latent", "embed"):
        save(tmp_path / f"s/x.{name}.safetensors", {name: torch.ones(1)})
    assert "--match latent='{id}.latent.safetensors'" in run("convert", tmp_path / "s", tmp_path / "d", status=2)
    run("convert", tmp_path / "s", tmp_path / "d", "--unpaired")
    assert "Nothing is new" in run("convert", tmp_path / "s", tmp_path / "d", "--append")


@pytest.mark.parametrize(("second", "status"), [("{}.embed.npy", 2), ("video{}.npy", 0)])
def test_bare_arrays_are_halves_only_if_their_names_pair_up(tmp_path, second, status):
    (tmp_path / "s").mkdir()
    for number in range(3):
        np.save(tmp_path / f"s/{number}.latent.npy", np.ones((2, 2, 2)))
        np.save(tmp_path / "s" / second.format(number), np.ones((2, 2)))
    run("convert", tmp_path / "s", tmp_path / "d", status=status)


@pytest.mark.parametrize(
    ("extra", "message", "status"),
    [("v/b_h1.pt", "has no file for the clip b", 1), ("v/a_h9.pt", "several files", 1), ("x.pt", "no pattern", 0)],
)
def test_a_file_without_a_partner_is_named(tmp_path, extra, message, status):
    for name in ("v/a_h1.pt", "t/a_h2.pt", "v/c_h3.pt", "t/c_h4.pt", extra):
        save(tmp_path / "s" / name, torch.ones(1))
    flags = ["--match", "v=v/{id}_*.pt", "--match", "t=t/{id}_*.pt"]
    assert message in run("convert", tmp_path / "s", tmp_path / "d", *flags, status=status)


@pytest.mark.parametrize("pattern", ["v=x.pt", "v={id}{id}.pt", "{id}.pt", "v={id}.nothing"])
def test_a_pattern_that_cannot_work_is_a_wrong_call(tmp_path, pattern):
    save(tmp_path / "s/x.pt", torch.ones(1))
    assert "--match" in run("convert", tmp_path / "s", tmp_path / "d", "--match", pattern, status=2)


@pytest.mark.parametrize(
    "want",
    [
        {"train": ["train/a"], "test": ["Test/a"], "val": ["validation/cats/a"]},
        {"train": ["a"], "val": ["val/train/a"]},
        {"train": ["train2017/a"], "val": ["val2017/a"]},
        {"train": ["crash_test/a", "dev_diaries/a", "val"]},
    ],
)
@pytest.mark.parametrize("extension", ["pt", "safetensors"])
def test_folders_named_as_splits_are_splits(tmp_path, want, extension):
    for number, clip in enumerate(clip for clips in want.values() for clip in clips):
        save(tmp_path / f"s/{clip}.{extension}", {"x": torch.full((1,), float(number))})
    run("convert", tmp_path / "s", tmp_path / "d")
    assert splits(tmp_path / "d") == want


def test_they_are_in_the_other_layouts_too(tmp_path):
    def held_out(source, *flags):
        run("convert", source, tmp_path / "d", "--overwrite", *flags)
        return splits(tmp_path / "d")["val"]

    trainer_caches.musubi_video(tmp_path / "musubi/train", "a")
    clip = trainer_caches.musubi_video(tmp_path / "musubi/val", "b")
    assert held_out(tmp_path / "musubi") == [f"val/{clip}"]

    teacher = builders.teacher(tmp_path).source
    moved = min(path for path in teacher.glob("*.pt") if path.name != "prompts.pt")
    (teacher / "val").mkdir()
    shutil.move(moved, teacher / "val")
    assert held_out(teacher) == [f"val/{moved.stem}"]

    stream = builders.stream_cache(tmp_path).source
    moved = min(stream.glob("*/stream.safetensors")).parent
    (stream / "val").mkdir()
    shutil.move(moved, stream / "val")
    assert held_out(stream, "--val-clips", 0) == [moved.name]


@pytest.mark.parametrize(("folders", "want"), [(["train", "dev"], ["train", "val"]), (["test", "dev"], ["train"])])
def test_a_manifest_is_split_by_folders_only_if_one_is_train(tmp_path, folders, want):
    soundfile = pytest.importorskip("soundfile")
    for folder in folders:
        (tmp_path / folder).mkdir()
        soundfile.write(tmp_path / f"{folder}/{folder}.wav", np.arange(80, dtype=np.int16), 80)
    (tmp_path / "m.jsonl").write_text("".join(f'{{"audio": "{each}/{each}.wav", "text": "a"}}\n' for each in folders))
    run("convert", tmp_path / "m.jsonl", tmp_path / "d")
    assert list(splits(tmp_path / "d")) == want


def test_a_dataset_that_trains_on_its_val_folder_takes_no_append(tmp_path):
    save(tmp_path / "s/val/a.safetensors", {"x": torch.ones(1)})
    with wds_tools.DatasetWriter(tmp_path / "earlier") as writer:
        writer.write("val/a", {"x": torch.ones(1)})
    manifest = tmp_path / "earlier/dataset.json"
    text = manifest.read_text().replace('"custom"', '"safetensors"').replace('"span"', '"val_fraction": 0.0, "span"')
    manifest.write_text(text)
    assert "convert again" in run("convert", tmp_path / "s", tmp_path / "earlier", "--append", status=1)
    assert "belongs to val" in run("validate", tmp_path / "earlier", "--against", tmp_path / "s", status=1)


@pytest.mark.parametrize(
    "names",
    [["train/0", "val/0"], ["train-000", "val-000"], ["shard-0", "val-0"], ["my-train-0-of-1", "my-val-0-of-1"]],
)
@pytest.mark.parametrize("flags", [[], ["--columns"]])
def test_adopted_tars_are_split_by_their_names_and_get_keys_of_their_own(tmp_path, names, flags):
    for number, name in enumerate([*names, f"{names[0]}1"]):
        (tmp_path / "t" / name).parent.mkdir(parents=True, exist_ok=True)
        with wds.TarWriter(f"{tmp_path}/t/{name}.tar") as tar:
            tar.write({"__key__": "0000", "npy": np.full(2, number + 1.0)})
    run("index", tmp_path / "t", tmp_path / "d", *flags)
    assert splits(tmp_path / "d") == {"train": ["0000", "0000"], "val": ["0000"]}
    run("index", tmp_path / "d")
    run("validate", tmp_path / "d", "--values")
    dataset = loaders.ShardDataset(tmp_path / "d")
    assert sorted(float(dataset.fetch(batch["__key__"][0])["npy"][0][0]) for batch in dataset) == [1, 3]


@pytest.mark.parametrize(
    ("latent", "text"),
    [
        (torch.ones(2, 3), torch.ones(4, 5)),
        ({"x": torch.ones(1), "mask": torch.ones(1)}, {"y": torch.ones(1), "mask": torch.ones(1)}),
    ],
)
def test_halves_that_look_alike_are_refused_too(tmp_path, latent, text):
    for clip in "ab":
        save(tmp_path / f"s/{clip}.latent.pt", latent)
        save(tmp_path / f"s/{clip}.embed.pt", text)
    assert "--match latent='{id}.latent.pt'" in run("convert", tmp_path / "s", tmp_path / "d", status=2)


def test_a_number_is_not_taken_for_a_hash(tmp_path):
    for name in ["lat/cat_1", "lat/dog_1", "txt/cat_2", "txt/dog_3"]:
        save(tmp_path / f"s/{name}.pt", {name[:3]: torch.ones(1)})
    assert "_*" not in run("convert", tmp_path / "s", tmp_path / "d", status=2)


@pytest.mark.parametrize(
    ("first", "later", "source", "want"),
    [("train2017/a", "test2017/b", "", {"test": ["test2017/b"]}), ("train/a", "val/b", "val", {"val": ["b"]})],
)
def test_a_split_folder_that_is_appended_alone_is_held_out(tmp_path, first, later, source, want):
    save(tmp_path / f"s/{first}.pt", {"x": torch.ones(1)})
    save(tmp_path / f"more/{later}.pt", {"x": torch.zeros(1)})
    run("convert", tmp_path / "s", tmp_path / "d")
    run("convert", tmp_path / "more" / source, tmp_path / "d", "--append")
    assert splits(tmp_path / "d") == {"train": [first]} | want


def test_a_file_that_was_moved_to_val_is_not_appended_beside_its_clip_in_train(tmp_path):
    for number, clip in enumerate("ab"):
        save(tmp_path / f"s/train/{clip}.pt", {"x": torch.full((1,), float(number))})
    run("convert", tmp_path / "s", tmp_path / "d")
    (tmp_path / "s/val").mkdir()
    shutil.move(tmp_path / "s/train/b.pt", tmp_path / "s/val")
    assert "has its tensors in train" in run("convert", tmp_path / "s", tmp_path / "d", "--append", status=1)


def ai_toolkit(folder, resolutions):
    """Its hashes are 22 characters of URL-safe base64, which has the very `_` that parts them from the name."""
    for number in range(12):
        files = [("_latent_cache", "latent", size) for size in resolutions] + [("_t_e_cache", "text_embed", 0)]
        for cache, name, size in files:
            digest = base64.urlsafe_b64encode(hashlib.md5(f"{number} {size}".encode()).digest()).decode()[:22]
            builders.save(folder / f"{cache}/p_{number}_{digest}.safetensors", {name: torch.full((2,), number)})
    return "--match latent='_latent_cache/{id}_*.safetensors' --match text='_t_e_cache/{id}_*.safetensors'"


def finetrainers(folder):
    for number in range(12):
        latent = {"latents": torch.full((1, 2), number), "num_frames": 3}
        trainer_caches.save_torch(folder / f"latent-{number}.pt", latent)
        trainer_caches.save_torch(folder / f"condition-{number}.pt", {"states": torch.full((1, 2), number)})
    return "--match latent='latent-{id}.pt' --match condition='condition-{id}.pt'"


@pytest.mark.parametrize("write", [lambda folder: ai_toolkit(folder, [512]), finetrainers])
def test_the_refusal_suggests_the_patterns_that_the_manual_gives(tmp_path, write):
    flags = write(tmp_path / "s")
    assert flags in run("convert", tmp_path / "s", tmp_path / "d", status=2)
    assert flags in (REPOSITORY / "docs/trainers.md").read_text("utf-8")
    run("convert", tmp_path / "s", tmp_path / "d", *shlex.split(flags))
    batches = in_order(tmp_path / "d", loaders.Windows())
    for batch in batches:
        number = int(batch["clip"][0].removeprefix("p_"))
        assert [value.unique().tolist() for name, value in batch.items() if "." in name] == [[number]] * 2
    assert len(batches) == 12


def test_several_resolutions_of_an_image_are_never_taken_for_other_images(tmp_path):
    flags = ai_toolkit(tmp_path / "s", [512, 768, 1024])
    assert flags in run("convert", tmp_path / "s", tmp_path / "d", status=2)
    said = run("convert", tmp_path / "s", tmp_path / "d", *shlex.split(flags), "--skip-bad", status=1)
    assert "several files for the clip p_0:" in said and "--dataset" in said
