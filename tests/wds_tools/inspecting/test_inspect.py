import base64
import json
import re
import zlib

import builders
import numpy as np
import torch
from judges import convert, run

from wds_tools.format.tensors import RawTensor
from wds_tools.inspecting.pictures import picture


def test_every_layout_is_described_and_its_snippet_runs(tmp_path, capsys):
    for layout, (source, options) in builders.every_layout(tmp_path).items():
        made = type("Made", (), {"source": source, "root": tmp_path})
        dest = convert(made, f"{layout}'s", **options)
        facts = json.loads(run("inspect", dest, "--json", "--html", tmp_path / "page.html"))
        assert facts["layout"] == layout and facts["splits"]["train"]["first_key"] in run("inspect", dest)
        assert ("<img" in (tmp_path / "page.html").read_text()) == (layout != "audio-manifest")
        exec(facts["snippet"], {})
        assert "__filler__" in capsys.readouterr().out


def test_shapes_are_counted_for_whole_clips_and_a_key_gives_one_sample(tmp_path):
    dest = convert(builders.folder(tmp_path, (6, 9, 6)), time_axis=builders.FOLDER_TIME, span=4)
    train = json.loads(run("inspect", dest, "--json"))["splits"]["train"]
    assert train["tensors"]["actions"] == [
        {"dtype": "float32", "shape": [n, 2], "count": c} for n, c in ((21, 2), (33, 1))
    ]
    assert (train["clips"], train["samples"], train["steps"]) == (3, 7, {"6": 2, "9": 1})
    sample = json.loads(run("inspect", dest, train["first_key"].replace("000000-000004", "000004-000006"), "--json"))
    assert sample["tensors"]["video"]["shape"] == [2, 2, 3] and sample["meta"]["camera"] == "0"
    assert "span 0-9" in run("inspect", dest, "set.1/take 1") and "no key" in run("inspect", dest, "typo", status=2)


def test_the_bytes_saved_by_sharing(tmp_path):
    made = builders.teacher(tmp_path, 5)  # five clips use three prompts
    assert json.loads(run("inspect", convert(made), "--json"))["saved_by_sharing"] == 2 * made.bank["pos"][0].nbytes


def test_anyones_tars_are_described(rows):
    output = run("inspect", rows.dest / "train/*.tar")
    assert "21 samples" in output and "float32 [4, 4, 32, 32]" in output
    assert "safetensors" in run("inspect", rows.dest / "train/*.tar", "r7__000000-000001")


def test_the_page_needs_nothing_else_and_users_text_stays_text(tmp_path):
    text = '"><script src=//example.invalid/x></script>'
    made = builders.rows(
        tmp_path, 2, change=lambda i: {"id": text, "caption": text, text: 1, f"{text}2": torch.ones(2)}
    )
    run("inspect", convert(made, "<b>"), "--html", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "<script" not in page and "/<b>" not in page and page.count("&lt;script") >= 6
    assert all(
        base64.b64decode(data).startswith(b"\x89PNG")
        for data in re.findall(r'src="data:image/png;base64,([^"]+)', page)
    )


def test_a_picture_has_channels_down_time_across_and_marks_nan():
    tensor = builders.noise(0, 5, 2, 3, 4, dtype=torch.bfloat16)  # time first
    tensor[4, 1, 0, 0] = torch.nan
    data = picture(RawTensor.of(tensor), 0)
    pixels = np.frombuffer(zlib.decompressobj().decompress(data[data.index(b"IDAT") + 4 :]), np.uint8)
    pixels = pixels.reshape(2 * 4, -1)[:, 1:].reshape(2 * 4, 5 * 5, 3)
    assert np.argwhere((pixels == (255, 0, 255)).all(2)).tolist() == [[4, 20]]
