import csv
import io
import zlib

import builders
import pytest
import torch
from judges import convert, hashes, in_order, run, same

import loaders
import wds_tools


@pytest.fixture
def table(tmp_path):
    made = builders.latent_table(tmp_path)
    made.manifest = made.source / "latents_256_manifest.csv"
    return made


def test_blocks_captions_and_statistics_equal_the_source(table):
    dest = convert(table, text_embeds=table.root / "embeds.safetensors", val_mod=3)
    for split in ("train", "val"):
        clips = [i for i in range(12) if (zlib.crc32(f"vidéo{i // 2}".encode()) % 3 == 0) == (split == "val")]
        (batch,) = in_order(dest, loaders.LatentBlocks(random_block=False), split=split, batch_size=99)
        first = torch.tensor([1 + i % 3 for i in clips for _ in range(3)])
        same(batch["latents"], torch.stack([table.latents[i, :, s : s + 4].float() for i in clips for s in (0, 3, 6)]))
        same(
            batch,
            {"caption_id": first, "text_emb": table.embeds["emb"][first], "text_mask": table.embeds["mask"][first]},
        )
        assert batch["text"] == [table.captions[i] for i in first] and batch["global_idx"][::3].tolist() == [
            10 * i for i in clips
        ]
    dataset = loaders.ShardDataset(dest, split="val")
    same(dataset.shared("stats")[0]["latents_std"], torch.tensor([1, 2, 0.25]).view(1, 3, 1, 1, 1))
    fetched = dataset.fetch(10 * clips[0], block_index=2, caption_id=0)
    same(fetched, {"latents": table.latents[clips[:1], :, 6:].float(), "text": [""]})


def test_blocks_and_captions_are_drawn_in_proportion(table):
    dataset, batches = (
        loaders.ShardDataset(convert(table, val_mod=10**9), loaders.LatentBlocks(primary_p=0.2), batch_size=12),
        [],
    )
    for epoch in range(150):
        dataset.set_epoch(epoch)
        batches += dataset
    blocks, captions = (torch.cat([batch[name] for batch in batches]) for name in ("block_index", "caption_id"))
    assert (blocks.bincount() / len(blocks)).tolist() == pytest.approx([1 / 3] * 3, abs=0.04)
    assert (captions == 4).float().mean() == pytest.approx(0.4, abs=0.04)
    with pytest.raises(ValueError, match="no clips in a split 'val'"):
        loaders.ShardDataset(table.root / "dest", split="val")


def delimited(text, delimiter):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter).writerows(csv.reader(io.StringIO(text)))
    return out.getvalue().encode()


AS_SAVED = {
    "bom and crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "semicolons": lambda text: delimited(text, ";"),
    "tabs": lambda text: delimited(text, "\t"),
    "header": lambda text: text.replace("global_idx,latent_file", " Global Idx , LATENT_FILE").encode(),
    "title and blanks": lambda text: ("My latents\n\n" + text.replace("\n", "\n,,,,,\n\n")).encode(),
    "floats": lambda text: text.replace("0,parts", "0.0,parts").replace(", 4]", ", 4.0]").encode(),
    "backslashes": lambda text: text.replace("/", "\\").encode(),
}


@pytest.mark.parametrize("form", AS_SAVED)
def test_a_manifest_as_people_save_it_gives_the_same_shards(table, form):
    clean = hashes(convert(table, "clean"), "*.tar")
    table.manifest.write_bytes(AS_SAVED[form](table.manifest.read_text("utf-8")))
    assert hashes(convert(table), "*.tar") == clean


def test_another_code_page_is_read_by_its_name(table):
    table.manifest.write_bytes(table.manifest.read_text("utf-8").replace("vidéo", "猫の動画").encode("cp932"))
    run("convert", table.source, table.root / "d", "--encoding", "cp932")
    assert "猫の動画" in str(wds_tools.open_dataset(table.root / "d").clips().to_pylist())


def test_files_that_disagree_on_statistics_or_captions_are_refused(table):
    builders.save(table.root / "short.safetensors", {name: value[:4].clone() for name, value in table.embeds.items()})
    with pytest.raises(wds_tools.DataError, match="4 rows for 5 captions"):
        convert(table, text_embeds=table.root / "short.safetensors")
    stats = {"latents_mean": "[0, 0, 0]", "latents_std": "[1, 2, 0.25]"}
    builders.save(table.source / "parts/1.safetensors", {"latents": table.latents[8:].clone()}, stats)
    with pytest.raises(wds_tools.DataError, match="disagree"):
        convert(table, skip_bad=True)


def test_lines_that_name_no_video_are_held_out_together_and_reported(table):
    table.manifest.write_text(table.manifest.read_text("utf-8").replace("vidéo1,", ","), "utf-8")
    assert "No video is named on 2 lines" in run("convert", table.source, table.root / "dest", "--val-mod", 10**9)
    assert wds_tools.open_dataset(table.root / "dest").clips("val")["clip"].to_pylist() == ["20", "30"]
