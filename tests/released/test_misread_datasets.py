"""Release 0.1 misread some sources. What it made of them still opens, and gains no double.

tests/frozen/misread-1 was made by that release with: python tests/released/test_misread_datasets.py FOLDER
"""

import json
import shutil
import sys
import tempfile
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
import torch
from judges import REPOSITORY, hashes, run
from safetensors.torch import save_file

import loaders
import wds_tools

FROZEN = REPOSITORY / "tests/frozen/misread-1"


def tables(root, count):
    for number in range(count):
        for name in (f"lang=de/valid/{number}", f"lang=fr/{number}"):
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            marks = {"ARROW:extension:name": "ray.data.arrow_tensor", "ARROW:extension:metadata": "[1, 2]"}
            table = pa.table({"x": [[1.0, number]], "id": [name], "score": [Decimal("9.50")]})
            table = table.cast(table.schema.set(0, table.schema.field(0).with_metadata(marks)))
            pq.write_table(table, root / f"{name}.parquet")
    return root


def csv(root, count):
    save_file({"latents": torch.ones(4, 1, 2, 1, 1)}, root / "l.safetensors")
    lines = [f"{row},l.safetensors,{row},film,{8 + 10 * row}\n" for row in range(count)]
    (root / "latents_256_manifest.csv").write_text(
        "global_idx,latent_file,latent_row,source_file,fps\n" + "".join(lines)
    )
    return root


def speech(root, count):
    soundfile.write(root / "a.wav", np.arange(80, dtype=np.int16), 80)
    lines = [{"text": float("nan"), "offset": 0.0}, {"text": "b", "offset": 0.5}, {"text": "c", "offset": 0.25}]
    (root / "m.jsonl").write_text("".join(json.dumps({"audio": "a.wav"} | line) + "\n" for line in lines[:count]))
    return root / "m.jsonl"


def sidecars(root, count):
    for number in range(count):
        save_file({"x": torch.ones(2)}, root / f"{number}.safetensors")
        (root / f"{number}.TXT").write_text("caption")
        (root / f"{number}.json").write_text('{"score": NaN}')
    return root


@pytest.mark.parametrize(
    ("source", "difference"),
    [
        (tables, "lang is 'de' in the source but None stored"),
        (speech, "duration is 0.5 in the source but 1.0 stored"),
        (sidecars, "text is 'caption' in the source but None stored"),
    ],
)
def test_it_opens_whole_says_how_it_differs_and_takes_no_append(tmp_path, source, difference):
    dest = shutil.copytree(FROZEN / source.__name__, tmp_path / "d")
    (tmp_path / "s").mkdir()
    before = hashes(dest)
    assert wds_tools.validate(dest, values=True, workers=1).samples == len(wds_tools.open_dataset(dest).clips())
    assert difference in run("validate", dest, "--against", source(tmp_path / "s", 2), status=1)
    assert "convert again with --overwrite" in run("convert", source(tmp_path / "s", 3), dest, "--append", status=1)
    assert hashes(dest) == before


def test_a_segment_that_was_stored_as_its_whole_recording_is_not_appended_again(tmp_path):
    dest = shutil.copytree(FROZEN / "speech", tmp_path / "d")
    manifest = speech(tmp_path, 2)
    manifest.write_text(manifest.read_text().splitlines()[1])
    assert "convert again" in run("convert", manifest, dest, "--append", status=1)


def test_numbers_that_it_stored_as_text_stay_text_under_an_append(tmp_path):
    dest = shutil.copytree(FROZEN / "csv", tmp_path / "d")
    (tmp_path / "s").mkdir()
    run("convert", csv(tmp_path / "s", 3), dest, "--append")
    assert wds_tools.open_dataset(dest).clips()["fps"].to_pylist() == ["8", "18", "28"]


def test_its_numbers_in_text_can_be_filtered_either_way():
    for condition in (("fps", ">", 9), ("fps", "==", "18")):
        dataset = loaders.ShardDataset(FROZEN / "csv", loaders.LatentBlocks(mode="clip"), where=[condition])
        assert [batch["clip"] for batch in dataset] == [["1"]]


if __name__ == "__main__":
    for each in (tables, csv, speech, sidecars):
        with tempfile.TemporaryDirectory() as folder:
            wds_tools.convert(each(Path(folder), 2), Path(sys.argv[1], each.__name__))
