"""Captions, JSON and CSV in the encodings and dialects that people save them in."""

import gzip
import json

import pytest
import torch
from judges import in_order, run
from safetensors.torch import save_file

import loaders
import wds_tools


def captioned(root, **sidecars):
    """A clip for each name, with a sidecar: `a_txt=b"..."` writes `a.txt`."""
    (root / "s").mkdir(exist_ok=True)
    for name, data in sidecars.items():
        save_file({"x": torch.ones(2)}, root / "s" / f"{name[0]}.safetensors")
        (root / "s" / name.replace("_", ".")).write_bytes(data)


def table(root, columns, lines, delimiter=","):
    """`lines` hold the cells of `columns`, which follow those that the layout needs."""
    (root / "s").mkdir(exist_ok=True)
    save_file({"latents": torch.ones(8, 1, 2, 1, 1)}, root / "s/l.safetensors")
    text = [delimiter.join(["global_idx", "latent_file", "latent_row", "source_file", *columns])]
    text += [delimiter.join([str(row), "l.safetensors", str(row), "film", line]) for row, line in enumerate(lines)]
    (root / "s/latents_256_manifest.csv").write_text("\n".join(text))


def convert(root, *options, status=0):
    return run("convert", root / "s", root / "d", "--workers", 1, *options, status=status)


def column(root, name):
    return wds_tools.open_dataset(root / "d").clips()[name].to_pylist()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("text", ["£5", "Müller", "Déjà vu à Noël"])
def test_western_text_keeps_its_letters(tmp_path, encoding, text):
    captioned(
        tmp_path, a_txt=text.encode(encoding), a_json=json.dumps({"t": text}, ensure_ascii=False).encode(encoding)
    )
    output = convert(tmp_path)
    assert column(tmp_path, "text") == column(tmp_path, "t") == [text]
    assert ("--encoding" in output and "a.txt" in output) == (encoding == "cp1252")


@pytest.mark.parametrize(
    "encoding, text",
    [("cp1250", "Żółć"), ("cp1251", "Привет"), ("shift_jis", "猫の動画"), ("gbk", "猫的视频"), ("iso2022_jp", "猫")],
)
def test_a_named_encoding_is_used_and_remembered(tmp_path, encoding, text):
    captioned(tmp_path, a_txt=text.encode(encoding), b_txt=b"plain")
    assert "Windows-1252" not in convert(tmp_path, "--encoding", encoding)
    assert "0 warnings" in run("validate", tmp_path / "d", "--against", tmp_path / "s")
    captioned(tmp_path, c_txt=text.encode(encoding))
    convert(tmp_path, "--append")
    assert column(tmp_path, "text") == [text, "plain", text]


def test_unicode_files_beside_others_stay_unicode(tmp_path):
    captioned(tmp_path, a_txt="Да".encode("cp1251"), b_txt="Да".encode(), c_txt="Да".encode("utf-16"))
    output = convert(tmp_path, "--encoding", "cp1251")
    assert column(tmp_path, "text") == ["Да"] * 3
    assert "not read as cp1251" in output and "b.txt" in output and "c.txt" not in output


@pytest.mark.parametrize(
    "data, options, message",
    [
        (gzip.compress(b"words", mtime=0), [], "gzip"),
        (b"\xef\xbb\xbfcaf\xe9", [], "--encoding"),
        (b"\x81\x8d\x90", [], "--encoding"),
        (b"caf\xe9", ["--encoding", "utf-8"], "not text in utf-8"),
        (b"ab\x00\x01\x02", [], "not text"),
    ],
)
def test_what_is_not_text_is_refused_by_name(tmp_path, data, options, message):
    captioned(tmp_path, a_txt=data)
    output = convert(tmp_path, *options, status=1)
    assert "a.txt" in output and message in output


@pytest.mark.parametrize("name", ["klingon", "hex"])
def test_an_unknown_encoding_is_a_wrong_call(tmp_path, name):
    captioned(tmp_path, a_txt=b"words")
    assert "--encoding" in convert(tmp_path, "--encoding", name, status=2)


def test_sidecars_may_be_upper_case_and_nan_is_missing(tmp_path):
    captioned(tmp_path, a_TXT=b"one", a_JSON=b'{"by": NaN, "tags": [NaN]}', b_json=b'{"by": "nan", "tags": ["x"]}')
    convert(tmp_path)
    assert [column(tmp_path, name) for name in ("text", "by", "tags")] == [
        ["one", None],
        [None, "nan"],
        [[None], ["x"]],
    ]


@pytest.mark.parametrize(
    "cells, delimiter, want",
    [
        (["8", "-24", ""], ",", [8, -24, None]),
        (["1.5", "2", "nan", "1e-05"], ",", [1.5, 2, None, 1e-5]),
        (["23,976", "25"], ";", [23.976, 25]),
        (['"1,000"', "2"], ",", ["1,000", "2"]),
        (["007", "8"], ",", None),
        (["NA", "8"], ",", None),
        (["+4930", "8"], ",", None),
        (["12345678901234567890123", "8"], ",", None),
        (["", ""], ",", None),
    ],
)
def test_a_column_is_numbers_only_if_every_cell_is(tmp_path, cells, delimiter, want):
    table(tmp_path, ["v"], cells, delimiter)
    convert(tmp_path)
    assert column(tmp_path, "v") == (want or cells)


@pytest.mark.parametrize(
    "condition, want",
    [
        (("fps", ">", 9), "12"),
        (("fps", "==", "24"), "1"),
        (("fps", "in", ["8", "120"]), "02"),
        (("fps", "==", ""), "3"),
        (("fps", "!=", ""), "012"),
    ],
)
def test_a_filter_may_give_its_number_as_text(tmp_path, condition, want):
    table(tmp_path, ["fps"], ["8", "24", "120", ""])
    convert(tmp_path)
    batches = in_order(tmp_path / "d", loaders.LatentBlocks(mode="clip"), where=[condition])
    assert [batch["clip"][0] for batch in batches] == list(want)


@pytest.mark.parametrize(
    "lines, want",
    [
        (['"Stay', "here", 'now"'], None),
        (['"Stay" he said', '5" tall', '"never closed'], None),
        (['"two\nlines"', '"a ""word"""'], ["two\nlines", 'a "word"']),
    ],
)
def test_tab_separated_quotes_are_text_unless_they_enclose_a_cell(tmp_path, lines, want):
    table(tmp_path, ["note"], lines, "\t")
    convert(tmp_path)
    assert column(tmp_path, "note") == (want or lines)


def test_a_quote_that_swallows_comma_separated_rows_is_refused_but_a_long_caption_is_not(tmp_path):
    table(tmp_path, ["note"], ["fine", '"Stay', 'now"'])
    assert "line 3" in convert(tmp_path, status=1)
    table(tmp_path, ["note"], ['"a, b\nc, d, e, f, g, h"'])
    convert(tmp_path)
    assert column(tmp_path, "note") == ["a, b\nc, d, e, f, g, h"]
