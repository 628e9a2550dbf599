"""Caches and tables with the leftovers and habits that real ones have."""

import json

import numpy as np
import pytest
import torch
import trainer_caches
from judges import flip, flip_tensor, in_order, run
from PIL import Image
from safetensors.torch import save_file
from small_datasets import ids, write

import loaders
import wds_tools


def column(dest, name):
    return wds_tools.open_dataset(dest).clips()[name].to_pylist()


def sd_cache(folder, name, values=None):
    """`values` has one for each ending of the keys."""
    folder.mkdir(parents=True, exist_ok=True)
    arrays = {}
    for ending, value in (values or {"_8x8": 1}).items():
        arrays[f"latents{ending}"] = np.full((4, 8, 8), value, np.float32)
        arrays |= {f"original_size{ending}": np.array([64, 64]), f"crop_ltrb{ending}": np.array([0, 0, 64, 64])}
    np.savez(folder / f"{name}.npz", **arrays)


def flux_cache(folder):
    for stem in "abc":
        sd_cache(folder, f"{stem}_0064x0064_flux")
        outputs = {"l_pooled": np.ones(8), "t5_out": np.ones((64, 64)), "t5_attn_mask": np.ones(4)}
        np.savez(folder / f"{stem}_flux_te.npz", txt_ids=np.zeros((4, 3)), **outputs)


def test_latents_under_the_older_and_the_newer_key_are_one_clip_with_the_newer_values(tmp_path):
    sd_cache(tmp_path / "s", "a_0064x0064_sdxl", {"": 1, "_8x8": 2})
    run("convert", tmp_path / "s", tmp_path / "d")
    assert [batch["latents"].unique().item() for batch in in_order(tmp_path / "d")] == [2]


def test_of_an_images_caches_the_one_of_its_size_is_taken(tmp_path):
    for size in ("0064x0032", "0128x0128"):
        sd_cache(tmp_path / "s", f"a_{size}_flux")
    assert "Delete those that are stale" in run("convert", tmp_path / "s", tmp_path / "d", status=1)
    Image.new("RGB", (64, 32)).save(tmp_path / "s/a.png")
    assert "replaced by ones of another size: a_0128x0128" in run("convert", tmp_path / "s", tmp_path / "d")
    assert column(tmp_path / "d", "clip") == ["a_0064x0032_flux@8x8"]


@pytest.mark.parametrize(
    ("folder", "repeats"),
    [("20240115_shoot", 1), ("240115_x", 1), ("2024_01_15", 1), ("202401_x", 1), ("100_cat", 100), ("2000_cat", 2000)],
)
def test_a_date_in_a_folders_name_is_no_count(tmp_path, folder, repeats):
    sd_cache(tmp_path / "s" / folder, "a_0064x0064_flux")
    run("convert", tmp_path / "s", tmp_path / "d")
    assert column(tmp_path / "d", "repeats") == [repeats]


def test_skip_bad_leaves_out_the_clips_of_a_damaged_shared_row(tmp_path):
    flux_cache(tmp_path / "s")
    run("convert", tmp_path / "s", tmp_path / "whole")
    assert "0 warnings" in run("validate", tmp_path / "whole", "--values")
    flip(tmp_path / "s/b_flux_te.npz", 20_000)
    assert "b_flux_te.npz" in run("convert", tmp_path / "s", tmp_path / "d", "--skip-bad")
    assert column(tmp_path / "d", "stem") == ["a", "c"] and column(tmp_path / "d", "text") == [0, 1]
    flip_tensor(tmp_path / "whole/shared/text/000000.tar")
    run("repack", tmp_path / "whole", tmp_path / "packed", "--skip-bad")
    assert column(tmp_path / "packed", "stem") == ["b", "c"]


def test_dropping_the_keys_that_validate_names_mends_a_dataset(tmp_path):
    for stem, text, start in (("a", 1.0, 0), ("b", float("inf"), 0), ("b", float("inf"), 5), ("c.1", 1.0, -1)):
        trainer_caches.musubi_video(tmp_path / "s", stem, max(start, 0), text=text)
    latents = {"latents_2x3x4_float32": torch.full((2, 2, 3, 4), float("nan"))}
    save_file(latents, tmp_path / "s/c.1_00000-005_0064x0048_wan.safetensors", {"frame_count": "5"})
    run("convert", tmp_path / "s", tmp_path / "d")
    faults = json.loads(run("validate", tmp_path / "d", "--values", "--json", status=1))["errors"]
    (tmp_path / "bad.txt").write_text("".join(fault["key"] + "\n" for fault in faults))
    run("drop", tmp_path / "d", "--clips", tmp_path / "bad.txt")
    assert column(tmp_path / "d", "stem") == ["a"] and "0 warnings" in run("validate", tmp_path / "d", "--values")


def test_a_musubi_clips_audio_is_stored_and_other_files_are_named(tmp_path):
    clip = trainer_caches.musubi_video(tmp_path / "s", "a", architecture="ltx2")
    audio = torch.arange(6.0).view(1, 2, 3)
    save_file({"audio_latents_2x3x1_float32": audio}, tmp_path / f"s/{clip}_audio.safetensors")
    save_file({"x": audio}, tmp_path / f"s/{clip}_depth.safetensors")
    assert f"{clip}_depth.safetensors" in run("convert", tmp_path / "s", tmp_path / "d")
    assert torch.equal(in_order(tmp_path / "d")[0]["audio_latents"][0], audio)


def test_a_stem_that_several_folders_have_needs_its_folder(tmp_path):
    for folder, stem in (("cats", "001"), ("dogs", "001"), ("dogs", "002")):
        trainer_caches.musubi_video(tmp_path / "s" / folder, stem)
    run("convert", tmp_path / "s", tmp_path / "d")
    command = ["add", tmp_path / "d", "--columns", tmp_path / "s.csv", "--on", "stem"]
    (tmp_path / "s.csv").write_text("stem,score\n001,1\n002,2\n")
    assert "cats/001, dogs/001" in run(*command, status=1)
    (tmp_path / "s.csv").write_text("stem,score\ndogs/001,1\n002,2\n")
    run(*command)
    assert column(tmp_path / "d", "score") == [None, 1, 2]


def test_an_ltx_recipe_keeps_the_clips_that_have_its_folders(tmp_path):
    for folder, clips in (("latents", "abc"), ("conditions", "abc"), ("audio_latents", "ac"), ("video_masks", "a")):
        for clip in clips:
            trainer_caches.save_torch(tmp_path / f"s/{folder}/{clip}.pt", {"latents": torch.ones(2), "fps": 24})
    run("convert", tmp_path / "s", tmp_path / "d")
    folders = {"latents": "latent_conditions", "conditions": "conditions", "audio_latents": "audio_latents"}
    (batch,) = in_order(tmp_path / "d", loaders.Collated(folders=folders), batch_size=3, bucket=True)
    assert batch["clip"] == ["a", "c"] and set(folders.values()) <= set(batch) and "video_masks" not in batch
    (batch,) = in_order(tmp_path / "d", loaders.Collated(folders=["latents", "conditions"]), batch_size=3)
    assert batch["idx"].tolist() == [0, 1, 2] and "audio_latents" not in batch
    with pytest.raises(ValueError, match="'audio', but train has only"):
        loaders.ShardDataset(tmp_path / "d", loaders.Collated(folders=["audio"]))


@pytest.mark.parametrize(
    ("text", "want"),
    [
        ("clip;score;v\nc0;5,25;121\nc1;4;1.200", [121, 1200]),
        ("clip;v\nc0;1.200,5\nc1;1.000.000", [1200.5, 1e6]),
        ("clip;score;v\nc0;5,25;0.5\nc1;4;1.200", [0.5, 1.2]),
        ("clip;score;v\nc0;5;25\nc1;4;23.976", [25, 23.976]),
        (
            'clip,n,v\nc0,1,"A clip.\nOn March 3, 2021, it rains."\nc1,2,x',
            ["A clip.\nOn March 3, 2021, it rains.", "x"],
        ),
        ('clip,n,v\nc0,1,"A clip.\nIt costs 1,200, or so"\nc1,2,x', ["A clip.\nIt costs 1,200, or so", "x"]),
    ],
)
def test_a_cell_is_read_as_its_file_means_it(tmp_path, text, want):
    (tmp_path / "s.csv").write_text(text)
    run("add", write(tmp_path / "d", range(2)), "--columns", tmp_path / "s.csv")
    assert column(tmp_path / "d", "v") == want


def test_true_and_false_in_a_csv_are_filtered_as_truths(tmp_path):
    (tmp_path / "s.csv").write_text("clip,nsfw\nc0,False\nc1,TRUE\nc2,\n")
    run("add", dest := write(tmp_path / "d", range(3)), "--columns", tmp_path / "s.csv")
    assert ids(dest, where=[("nsfw", "==", False)]) == [0]
    run("drop", dest, "--where", "nsfw == true")
    assert ids(dest) == [0, 2]


def test_a_list_of_clips_under_another_name_is_told_what_drop_takes(tmp_path):
    (tmp_path / "s.jsonl").write_text('{"video": "c0"}\n')
    output = run("drop", write(tmp_path / "d"), "--clips", tmp_path / "s.jsonl", status=1)
    assert "Call the column of ids clip" in output and "--on" not in output


def test_json_that_breaks_when_read_in_the_wrong_code_page_names_the_flag(tmp_path):
    (tmp_path / "s").mkdir()
    save_file({"x": torch.ones(1)}, tmp_path / "s/a.safetensors")
    (tmp_path / "s/a.json").write_bytes('{"text": "\u8868\u793a"}'.encode("shift_jis"))
    assert "--encoding" in run("convert", tmp_path / "s", tmp_path / "d", status=1)
    run("convert", tmp_path / "s", tmp_path / "d", "--encoding", "shift_jis")
    assert column(tmp_path / "d", "text") == ["\u8868\u793a"]


@pytest.mark.parametrize(
    "url", ["https://me:hunter2@host/d", "s3://KEY:hun/ter2@bucket/d", "https://host/d?sig=hunter2"]
)
def test_a_usage_error_shows_no_password(url):
    for arguments in ([url], ["log", "d", url], ["revert", "d", url], ["log", "d", f"--to={url}"]):
        output = run(*arguments, status=2)
        assert "ter2" not in output and "/d" in output
