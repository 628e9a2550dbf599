import base64
import json
import multiprocessing
import os

import builders
import numpy as np
import pytest
import soundfile
import soxr
import torch
from judges import convert, hashes, in_order, read_tars, run, same, stack

import loaders


def test_batches_equal_the_source_and_audio_is_kept_as_it_came(tmp_path):
    made = builders.audio(tmp_path)
    dest = convert(made)
    (batch,) = in_order(dest, batch_size=6)
    same(batch["audio_tokens"], stack(list(map(torch.from_numpy, made.waves.values())), fill=-100))
    same(batch, {"text_tokens": torch.tensor([[7, i] for i in range(6)], dtype=torch.int32), "is_prompts": [False] * 6})
    assert batch["dataset_ids"].tolist() == [0, 1, 2] * 2 and "ref_audio_tokens" not in batch
    assert read_tars(dest)["s1__000000-000001"]["flac"] == (tmp_path / "sounds/s1.flac").read_bytes()


@pytest.mark.parametrize(
    "name, subtype, rate, channels",
    [
        ("a.wav", "PCM_16", 44100, 2),
        ("a.wav", "PCM_24", 16000, 1),
        ("a.mp3", None, 22050, 2),
        ("a.ogg", "OPUS", 48000, 1),
    ],
)
def test_codecs_are_decoded_mixed_down_and_resampled(tmp_path, name, subtype, rate, channels):
    soundfile.write(tmp_path / name, builders.wave(0, rate // 2, channels), rate, subtype)
    builders.write_lines(tmp_path / "m.jsonl", [{"audio": name, "text": "hi"}])
    run("convert", tmp_path / "m.jsonl", tmp_path / "d")
    (batch,) = in_order(tmp_path / "d", loaders.AudioText(tokenizer=lambda text: {"input_ids": list(text.encode())}))
    want = soxr.resample(soundfile.read(tmp_path / name, always_2d=True)[0].mean(1), rate, 16000, "HQ")
    np.testing.assert_allclose(batch["audio_tokens"][0], want, atol=1e-5)
    assert batch["text_tokens"].tolist() == [[104, 105]]
    with pytest.raises(ValueError, match="tokenizer"):
        loaders.ShardDataset(tmp_path / "d")


def test_inline_audio_and_references(tmp_path):
    made = builders.audio(tmp_path, 3)
    encoded = base64.b64encode((tmp_path / "sounds/s1.flac").read_bytes()).decode()
    lines = [
        {"audio": {"array": made.waves["s0"].tolist(), "sampling_rate": 16000.0}, "ref_audio": "sounds/s2.wav"},
        {"audio": {"bytes": encoded, "path": None}},
        {"audio": {"path": "sounds/s2.wav"}, "ref_audio": "sounds\\s2.wav"},
    ]
    builders.write_lines(made.source, [line | {"text": "", "text_ids": [1]} for line in lines])
    dest, waves = convert(made), list(map(torch.from_numpy, made.waves.values()))
    (batch,) = in_order(dest, batch_size=3)
    same(batch, {"audio_tokens": stack(waves, fill=-100), "clip": ["1", "2", "s2"]})
    same(batch["ref_audio_tokens"], stack([waves[2], waves[2][:0], waves[2]], fill=-100))
    assert in_order(dest)[1]["ref_audio_tokens"].tolist() == [[-100]] and len(read_tars(dest, "shared/references")) == 1
    with pytest.warns(UserWarning, match="leaves out 1 of 3"):  # the lengths are 9, 5 and 11
        assert in_order(dest, loaders.AudioText(max_length=10), batch_size=3)[0]["clip"] == ["1", "2"]


AS_SAVED = {
    "bom and crlf": lambda text: text.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16-le"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "array": lambda text: json.dumps(list(map(json.loads, text.splitlines())), indent=2).encode(),
    "floats and case": lambda text: text.replace("[7,", "[7.0,").replace('"audio"', '"Audio "').encode(),
    "backslashes": lambda text: text.replace("/", "\\\\").encode(),
}


@pytest.mark.parametrize("form", AS_SAVED)
def test_a_manifest_as_people_save_it_gives_the_same_shards(tmp_path, form):
    made = builders.audio(tmp_path, 3)
    clean = hashes(convert(made, "clean"), "*.tar")
    made.source.write_bytes(AS_SAVED[form](made.source.read_text("utf-8")))
    assert hashes(convert(made), "*.tar") == clean


def test_each_bad_line_is_named(tmp_path):
    made = builders.audio(tmp_path, 6, lambda i: {"duration": "long"} if i == 3 else {})
    for name in ("s0.wav", "s1.flac"):
        os.truncate(tmp_path / "sounds" / name, 600)
    (tmp_path / "sounds/s2.wav").unlink()
    made.source.write_text(made.source.read_text("utf-8") + '{"audio": \n' + "[" * 100_000, "utf-8")
    assert "train.jsonl, line 1: " in run("convert", made.source, tmp_path / "d", status=1)
    output = run("convert", made.source, tmp_path / "d", "--skip-bad")
    assert [number for number in range(1, 9) if f"line {number}:" in output] == [1, 2, 3, 4, 7, 8]
    assert in_order(tmp_path / "d", batch_size=9)[0]["clip"] == ["s4", "s5"]


def test_a_scan_in_processes_gives_the_same_shards_and_the_same_first_fault(tmp_path, monkeypatch):
    monkeypatch.setattr("wds_tools.sources.audio_manifest._RUN_LINES", 2)
    monkeypatch.setattr("wds_tools.converting.run.usable_cores", lambda: 3)
    made = builders.audio(
        tmp_path, 19, change=lambda i: {"ref_audio": f"sounds/s{i % 3}.{'flac' if i % 3 == 1 else 'wav'}"}
    )
    assert hashes(convert(made, "many", workers=3)) == hashes(convert(made, "one"))
    for name in ("s7.flac", "s16.wav"):
        (tmp_path / "sounds" / name).write_bytes(b"not audio")
    others = set(multiprocessing.active_children())
    assert "line 8" in run("convert", made.source, tmp_path / "d", status=1)
    assert set(multiprocessing.active_children()) <= others
