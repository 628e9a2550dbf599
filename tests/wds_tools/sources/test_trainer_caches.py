"""The layouts musubi, sd-scripts and files, with their recipes."""

import os
import shutil

import builders
import numpy as np
import pytest
import torch
import trainer_caches as caches
from judges import hashes, in_order, keys, run, same
from stand_in import LateLink
from torch.utils.data import default_collate

import loaders
import wds_tools
from loaders.delivery import device
from wds_tools.storage import open_store


def converted(source, *flags, status=0):
    dest = source.with_name("dest")
    output = run("convert", source, dest, "--workers", 1, *flags, status=status)
    return dest if not status else output


def same_nested(got, want):
    assert type(got) is type(want)
    if isinstance(want, dict):
        assert list(got) == list(want)
    if isinstance(want, dict | list | tuple):
        pairs = zip(*(each.values() if isinstance(want, dict) else each for each in (got, want)), strict=True)
        for one, other in pairs:
            same_nested(one, other)
    else:
        same(got, want)


def test_musubi_gives_its_trainers_batch(tmp_path):
    clips = caches.musubi(tmp_path / "s")
    dataset = loaders.ShardDataset(converted(tmp_path / "s"), batch_size=4, bucket=True)
    batches = list(dataset)
    assert sorted(len(batch["clip_"]) for batch in batches) == [1, 2, 2, 4] and len(dataset.shared("text")) == 3
    for batch in batches:
        want = [clips[clip] for clip in batch["clip_"]]
        assert batch.keys() == {*want[0], "timesteps", "clip_", "__key__", "__filler__"}
        same_nested(batch["t5"], [each["t5"] for each in want])
        same(batch, {name: torch.stack([each[name] for each in want]) for name in want[0] if name != "t5"})
    first = dataset.clips().to_pylist()[1]
    assert (first["stem"], first["frame_start"], first["caption"]) == ("a.b_0064x0064", 0, "of a.b_0064x0064")


def test_only_the_header_tells_a_musubi_image_from_a_range(tmp_path):
    builders.save(
        tmp_path / "s/a_001-002_0064x0064_newer2.safetensors",
        {"latents_8x8_bfloat16": torch.ones(4, 8, 8)},
        {"architecture": "n"},
    )
    builders.save(tmp_path / "s/a_001-002_newer2_te.safetensors", {"varlen_ids_int64": torch.arange(3)})
    (batch,) = in_order(converted(tmp_path / "s"))
    assert batch["clip"] == ["a_001-002_0064x0064_newer2"] and batch["latents"].shape == (1, 4, 8, 8)


def test_musubi_names_what_is_missing_repeated_or_of_another_architecture(tmp_path):
    source = tmp_path / "s"
    caches.musubi(source)
    caches.musubi(source, "hv15", ["cat"])
    assert "hv15, wan. Choose one with --architecture" in converted(source, status=2)
    (source / "dog_wan_te.safetensors").unlink()
    builders.save(source / "set/dog_wan_te.safetensors", {"clip_float32": torch.ones(1)})
    assert "both be clip" in converted(source, "--architecture", "wan", status=1)
    output = run("convert", source, tmp_path / "d", "--architecture", "wan", "--skip-bad")
    assert "no text file: dog_00000-005" in output and "Skipped 3" in output
    assert "Nothing is new" in run("convert", source, tmp_path / "d", "--append", "--skip-bad")


def test_sd_scripts_gives_its_trainers_batch_with_flips_and_repeats(tmp_path):
    clips = caches.sd_scripts(tmp_path / "s")
    recipe = loaders.SdLatents(flip=True, tokenizer=lambda text: [torch.tensor([len(text)]), torch.ones(2)])
    dataset = loaders.ShardDataset(converted(tmp_path / "s"), recipe, batch_size=6, bucket=True)
    (batch,) = dataset
    assert len(set(batch["__key__"])) == 6 and len(set(batch["flippeds"])) == 2
    for row, (clip, flipped) in enumerate(zip(batch["clip"], batch["flippeds"], strict=True)):
        arrays, outputs = clips[clip]
        same(batch["latents"][row], torch.from_numpy(arrays["latents_flipped" if flipped else "latents"]))
        mask = torch.from_numpy(arrays.get("alpha_mask", np.ones((16, 24), np.float32)))
        same(batch["alpha_masks"][row], mask.flip(1) if flipped else mask)
        assert batch["crop_top_lefts"][row].tolist() == [2, 3 if flipped else 1]
        assert batch["captions"][row] == ("première ligne" if "/0_" in clip else "red cat")
        assert batch["input_ids_list"][0][row] == len(batch["captions"][row])
        for got, want in zip(batch["text_encoder_outputs_list"], outputs, strict=True):
            same(got[row, : len(want)], torch.from_numpy(want).float())
            assert not got[row, len(want) :].any()
        assert dataset.fetch(batch["__key__"][row])["flippeds"] == [flipped]
    assert batch["original_sizes_hw"].tolist() == [[140, 200]] * 6 and batch["target_sizes_hw"][0].tolist() == [16, 24]


def test_an_older_sd_cache_wins_and_one_without_its_image_is_left_out(tmp_path):
    source = tmp_path / "3_toy"
    source.mkdir()
    for name in ("a", "a_0200x0140_sd", "b_0200x0140_sd", "gone_0200x0140_sd"):
        np.savez(source / f"{name}.npz", **caches.sd_latents(name, flipped=False))
    for name, text in (("a.jpg", ""), ("b.webp", ""), ("a.caption", "one"), ("b.caption", "no"), ("b.txt", "two")):
        (source / name).write_text(text)
    output = run("convert", source, tmp_path / "d")
    assert "deleted: gone_0200x0140_sd.npz" in output and "3_toy: 2 clips x 3" in output
    (batch,) = in_order(tmp_path / "d", loaders.SdLatents(repeats=False), batch_size=9)
    assert (batch["clip"], batch["captions"]) == (["a", "b_0200x0140_sd"], ["one", "two"])
    assert batch["text_encoder_outputs_list"] is batch["alpha_masks"] is None
    with pytest.raises(wds_tools.DataError, match="--flip_aug"):
        loaders.ShardDataset(tmp_path / "d", loaders.SdLatents(flip=True))


def test_an_unknown_sd_architecture_keeps_its_files_order_and_needs_text_for_all(tmp_path):
    (source := tmp_path / "s").mkdir()
    for stem in "ab":
        np.savez(source / f"{stem}_0200x0140_new.npz", **caches.sd_latents(stem, ending="_2x3"))
    np.savez(source / "a_new_te.npz", z=np.ones(2), apply_mask=True, rate=np.float32(0.5))
    assert "b_new_te.npz is missing" in converted(source, status=1)
    (batch,) = in_order(converted(source, "--skip-bad"))
    same_nested(batch["text_encoder_outputs_list"], [torch.ones(1, 2), torch.tensor([0.5])])


@pytest.mark.parametrize("unpack", [False, True])
def test_ltx_gives_what_default_collate_does(tmp_path, unpack):
    clips = caches.ltx(tmp_path / "s")
    dest = converted(tmp_path / "s")
    batches = list(loaders.ShardDataset(dest, loaders.Collated(unpack=unpack), batch_size=3, bucket=True))
    assert [len(batch["clip"]) for batch in batches] == [2, 2]
    for batch in batches:
        want = default_collate([clips[clip] for clip in batch["clip"]])
        if unpack:
            want["latents"]["latents"] = want["latents"]["latents"].mT.reshape(2, 4, 2, 2, 3)
        for name, value in (want | {"video_latents": want["latents"]}).items():
            same_nested(batch[name], value)
        assert batch["idx"].tolist() == [int(clip[2:]) for clip in batch["clip"]]
    with pytest.raises(ValueError, match="bucket=True"):
        in_order(dest, batch_size=2)


class Picture:
    def __init__(self):
        self.size = (4, 4)


def test_a_single_file_comes_back_as_it_was_less_its_objects(tmp_path):
    contents = [
        (
            {"a.b": torch.ones(1, n + 1), "scale": scale, "size": (1, 2), 3: None, "dtype": torch.half},
            {},
            [torch.ones(())],
        )
        for n, scale in enumerate([1, 2.5, "auto"])
    ]
    for number, (shared, *rest) in enumerate(contents):
        caches.save_torch(tmp_path / f"s/{number}.pth", (shared | {3: Picture()}, *rest))
    assert "--drop-objects" in converted(tmp_path / "s", status=1)
    assert "None under: 0.3" in run("convert", tmp_path / "s", tmp_path / "d", "--drop-objects")
    same_nested([batch["inputs"] for batch in in_order(tmp_path / "d", loaders.Collated(single=True))], contents)
    assert "single=True" in run("inspect", tmp_path / "d")
    with pytest.raises(ValueError, match="batch_size must be 1"):
        loaders.ShardDataset(tmp_path / "d", loaders.Collated(single=True), batch_size=2)


def test_arrays_of_any_order_merge_with_their_partners_and_sidecars(tmp_path):
    (source := tmp_path / "s").mkdir()
    values = np.arange(6, dtype=">f4").reshape(2, 3)
    np.save(source / "a.1.npy", np.asfortranarray(values))
    np.savez_compressed(source / "a.1.npz", label=np.int64(3), name=np.array("cat"))
    torch.save({"deep": {"view": torch.arange(6).view(2, 3).T}}, source / "a.1.pt")
    for name, text in (("a.1.TXT", "wins"), ("a.1.caption", "loses"), ("a.1.json", '{"name": 1}'), ("b.pt.tmp.12", "")):
        (source / name).write_text(text)
    (batch,) = in_order(converted(source))
    same(batch, {"tensor": torch.arange(6.0).view(1, 2, 3), "label": torch.tensor([3]), "name": ["cat"]})
    same(batch["deep"]["view"][0], torch.arange(6).view(2, 3).T)
    assert batch["meta"] == [{"name": "cat", "text": "wins", "json_name": 1}]
    torch.save({"label": torch.ones(1)}, source / "a.1.pth")
    assert "both have label" in converted(source, "--overwrite", status=1)


def test_collated_follows_edits(tmp_path):
    caches.ltx(tmp_path / "s", 1)
    dest = converted(tmp_path / "s")
    with wds_tools.DatasetWriter(tmp_path / "more") as writer:
        writer.write("v/0", {"depth": torch.ones(2)})
    with wds_tools.edit(dest) as change:
        change.add_tensors(tmp_path / "more")
        change.drop(columns=["latents.fps"], tensors=["conditions.prompt_embeds"])
    (batch,) = in_order(dest)
    assert list(batch["conditions"]) == ["prompt_attention_mask"] and "fps" not in batch["latents"] and "depth" in batch


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.makedirs, (str(self.path),)


@pytest.mark.parametrize("flags", [[], ["--drop-objects"]])
@pytest.mark.parametrize("name", ["a.pt", "legacy.pt", "a.npy", "a.npz"])
def test_nothing_in_a_file_runs(tmp_path, name, flags):
    (source := tmp_path / "s").mkdir()
    trap = MakesAFolder(tmp_path / "ran")
    if name.endswith(".pt"):
        torch.save({"x": torch.ones(1), "y": trap}, source / name, _use_new_zipfile_serialization=name == "a.pt")
    else:
        {"a.npy": np.save, "a.npz": np.savez}[name](source / name, np.array([trap]))
    assert name in converted(source, *flags, status=1) and not trap.path.exists()


@pytest.mark.parametrize("layout", ["musubi", "sd-scripts", "files"])
def test_each_has_what_the_other_layouts_have(tmp_path, layout, monkeypatch):
    source = caches.every_cache(tmp_path)[layout]
    files = sorted(path for path in source.rglob("*") if path.suffix in (".safetensors", ".npz", ".pt"))
    whole = tmp_path / "whole"
    assert f"The layout is {layout}" in run("convert", source, whole, "--workers", 2, "--shard-size", "9kB")
    for number, path in enumerate(files[-2:]):
        data = path.read_bytes()
        path.write_bytes(data[: len(data) * 2 // 3])
        assert path.name in run("convert", source, tmp_path / str(number), status=1)
        assert "Skipped" in run("convert", source, tmp_path / str(number), "--skip-bad")
        path.write_bytes(data)
    run("validate", whole, "--against", source)
    assert "Nothing is new" in run("convert", source, whole, "--append")
    run("repack", whole, tmp_path / "repacked")
    assert hashes(tmp_path / "repacked", "*.tar") == hashes(whole, "*.tar")

    assert "checksums on" in run("bench", whole, "--seconds", 0.01, "--batch-size", 2)

    lines = run("inspect", whole).partition("To load it:\n")[2]
    exec("if True:\n" + lines, names := {})
    want = list(names["dataset"])
    assert len(keys(want)) >= 4
    monkeypatch.setitem(device.LINKS, "cpu", LateLink)
    for options in ({"num_workers": 2}, {"device": "cpu"}, {"device": "cpu", "num_workers": 2}):
        loader = loaders.Loader(names["dataset"], **options)
        loader.set_epoch(0)
        same_nested(list(loader), want)


def test_every_layout_converts_from_a_store_to_the_same_tars(tmp_path, bucket):
    root = tmp_path / "sources"
    sources = builders.every_layout(root) | {name: (path, {}) for name, path in caches.every_cache(root).items()}
    for path in hashes(root):
        open_store(bucket).write(path, (root / path).read_bytes())

    def remote(value):
        return f"{bucket}/{value.relative_to(root)}" if isinstance(value, os.PathLike) else value

    for layout, (source, options) in sources.items():
        wds_tools.convert(source, tmp_path / layout, workers=1, **options)
    shutil.rmtree(root)
    for layout, (source, options) in sources.items():
        dest = tmp_path / f"remote {layout}"
        summary = wds_tools.convert(
            remote(source), dest, workers=2, **{key: remote(each) for key, each in options.items()}
        )
        assert f"The layout is {layout}" in str(summary) and hashes(dest) == hashes(tmp_path / layout), layout
        assert not wds_tools.validate(tmp_path / layout, against=remote(source), workers=1).errors


@pytest.mark.parametrize(
    ("names", "said"),
    [
        (["a.png", "b.jpg", "a.txt"], "nearest is sd-scripts: there are images, but no cached latents"),
        (["a.wav", "train.jsonl"], "nearest is audio-manifest"),
        (["a.tar"], "shardify index"),
        (["a.h5", "b.h5"], "It has 2 .h5"),
    ],
)
def test_a_source_without_a_layout_is_told_what_it_has_and_lacks(tmp_path, names, said):
    (tmp_path / "s").mkdir()
    for name in names:
        (tmp_path / "s" / name).write_bytes(b"")
    output = converted(tmp_path / "s", status=1)
    assert said in output and "--layout files" in output and "DatasetWriter" in output


def test_ltx_keeps_captions_names_what_has_no_latents_and_needs_some(tmp_path):
    caches.ltx(tmp_path / "s", 2)
    latents = tmp_path / "s/.precomputed/latents/v"
    (latents / "0.txt").write_text("words")
    (latents / "1.pt").unlink()
    assert "in audio_latents but not in latents: v/1" in run("convert", tmp_path / "s", tmp_path / "d")
    assert in_order(tmp_path / "d")[0]["meta"][0]["text"] == "words"
    (latents / "0.pt").unlink()
    shutil.rmtree(tmp_path / "s/.precomputed/audio_latents")
    assert "no .pt file in latents/" in converted(tmp_path / "s", status=1)


def test_a_caption_extension_may_have_dots_and_folders_outrank_detection(tmp_path):
    caches.sd_scripts(source := tmp_path / "s", 1)
    (source / "1_red cat/0.wd14.txt").write_text("tags")
    assert "ends in that" in converted(source, "--caption-extension", ".wd41.txt", status=2)
    assert in_order(converted(source, "--caption-extension", ".wd14.txt"))[0]["captions"] == ["tags"]
    assert "layout is files" in run("convert", source, tmp_path / "d", "--folder", "a=1_red cat", "--dry-run")
