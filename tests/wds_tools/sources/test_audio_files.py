"""Audio as people have it. libsndfile, given the sound original, is the judge."""

import io
import json
import tarfile

import numpy as np
import pytest
import soundfile
from judges import in_order, read_tars, run

import loaders
import wds_tools

RATE = 16000


def hiss(seconds, rate=RATE, channels=1):
    return np.random.default_rng(1).integers(-9000, 9000, (round(seconds * rate), channels)).astype(np.float32) / 32768


def hum(seconds, hertz, rate=RATE, channels=1):
    wave = np.sin(np.arange(round(seconds * rate)) * (2 * np.pi * hertz / rate)).astype(np.float32) / 4
    return np.repeat(wave[:, None], channels, 1)


def encode(wave, kind, subtype=None, rate=RATE, **options):
    file = io.BytesIO()
    soundfile.write(file, wave, rate, subtype, format=kind, **options)
    return file.getvalue()


def bare_mp3(wave, rate=RATE, mode="VARIABLE"):
    """Without the first frame, which holds the length."""
    data = encode(wave, "MP3", rate=rate, bitrate_mode=mode, compression_level=0.4)
    return data[data.index(data[:2], 24) :]


def id3(size):
    return b"ID3\x03\x00\x00" + bytes([0, 0, size >> 7, size & 127]) + (b"\xff\xfb\x90\x00" * size)[:size]


def convert(root, data, lines=({},), *options, status=0):
    (root / "take.bin").write_bytes(data)
    text = "".join(json.dumps({"audio": "take.bin", "text_ids": [1], **line}) + "\n" for line in lines)
    (root / "m.jsonl").write_text(text)
    return run("convert", root / "m.jsonl", root / "d", "--workers", 1, *options, status=status)


def loaded(root, rate=RATE):
    run("validate", root / "d", "--values", "--against", root / "m.jsonl", "--workers", 1)
    return [batch["audio_tokens"][0].numpy() for batch in in_order(root / "d", loaders.AudioText(rate))]


def durations(root):
    return wds_tools.open_dataset(root / "d").clips()["duration"].to_pylist()


def hertz(wave, rate=RATE):
    return np.abs(np.fft.rfft(wave)).argmax() * rate / len(wave)


@pytest.mark.parametrize(
    "kind, subtype",
    [("WAV", "PCM_16"), ("WAV", "PCM_24"), ("WAV", "FLOAT"), ("WAV", "ULAW"), ("WAV", "GSM610"), ("FLAC", "PCM_16")]
    + [("OGG", "VORBIS"), ("OGG", "OPUS"), ("MP3", None)],
)
def test_a_segment_has_the_samples_of_that_part_of_the_recording(tmp_path, kind, subtype):
    data = encode(hiss(4), kind, subtype)
    whole = soundfile.read(io.BytesIO(data), 4 * RATE, dtype="float32")[0]
    convert(tmp_path, data, [{"offset": 0, "duration": 0.25}, {"offset": "2.5", "duration": 1}, {"offset": 3.5}])
    tolerance = 2e-3 if subtype == "OPUS" else 1e-6 if kind == "MP3" else 0
    for got, (start, stop) in zip(loaded(tmp_path), [(0, 0.25), (2.5, 3.5), (3.5, 4)], strict=True):
        np.testing.assert_allclose(got, whole[int(start * RATE) : int(stop * RATE)], 0, tolerance)
    assert durations(tmp_path) == [0.25, 1, 0.5]


def test_a_duration_alone_cuts_nothing_and_a_rounded_end_is_no_fault(tmp_path):
    data = encode(hiss(1), "FLAC")
    convert(tmp_path, data, [{"duration": 0.5}, {"offset": 0, "duration": 1.01}, {"offset": None}])
    assert [sample["flac"] for sample in read_tars(tmp_path / "d").values()] == [data] * 3


@pytest.mark.parametrize("line", [{"offset": 1}, {"offset": 0.5, "duration": 0.6}, {"offset": -1}, {"offset": "soon"}])
def test_a_segment_outside_the_recording_is_refused_by_its_line(tmp_path, line):
    output = convert(tmp_path, encode(hiss(1), "WAV"), [{}, line], status=1)
    assert "line 2" in output and "offset" in output


@pytest.mark.parametrize("rate, channels", [(8000, 1), (16000, 1), (22050, 2), (44100, 1), (48000, 2)])
@pytest.mark.parametrize("loud_first", [True, False])
def test_an_mp3_without_a_length_comes_whole(tmp_path, rate, channels, loud_first):
    first = hiss(0.5, rate, channels) if loud_first else 0 * hiss(0.5, rate, channels)
    wave = np.concatenate([first, hum(3, 200, rate, channels), hum(0.7, 1000, rate, channels)])
    convert(tmp_path, id3(300) + bare_mp3(wave, rate) + b"TAG" + bytes(125), [{}, {"offset": 3.8, "duration": 0.3}])
    whole, end = loaded(tmp_path, rate)
    assert len(whole) / rate == pytest.approx(4.2, abs=0.25) and len(whole) / rate == pytest.approx(
        durations(tmp_path)[0]
    )
    assert hertz(whole[-rate // 2 :], rate) == pytest.approx(1000, abs=10) == hertz(end, rate)


JOINS = {
    "mp3": lambda a, b: encode(a, "MP3") + encode(b, "MP3"),
    "tagged mp3": lambda a, b: id3(90) + encode(a, "MP3") + b"TAG" + bytes(125) + id3(70) + encode(b, "MP3"),
    "mp3, then bare": lambda a, b: encode(a, "MP3") + bare_mp3(b),
    "bare, then mp3": lambda a, b: bare_mp3(a) + encode(b, "MP3"),
    "vorbis": lambda a, b: encode(a, "OGG") + encode(b, "OGG"),
    "opus": lambda a, b: encode(a, "OGG", "OPUS") + encode(b, "OGG", "OPUS"),
}


@pytest.mark.parametrize("join", JOINS)
def test_joined_recordings_keep_every_part(tmp_path, join):
    convert(tmp_path, JOINS[join](hum(1, 200), hum(2, 800)))
    (wave,) = loaded(tmp_path)
    assert len(wave) / RATE == durations(tmp_path)[0] == pytest.approx(3, abs=0.15)
    assert [hertz(wave[: RATE // 2]), hertz(wave[-RATE:])] == pytest.approx([200, 800], abs=10)


@pytest.mark.parametrize("kind, second_rate", [("WAV", RATE), ("FLAC", RATE), ("MP3", 44100), ("OGG", 44100)])
def test_what_cannot_be_joined_is_refused(tmp_path, kind, second_rate):
    data = encode(hiss(1), kind) + encode(hiss(1), kind, rate=second_rate)
    assert "take.bin" in convert(tmp_path, data, status=1)


@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24"])
def test_a_flac_from_a_pipe_is_measured(tmp_path, subtype):
    data = bytearray(encode(hiss(5.5), "FLAC", subtype))
    data[22:42] = bytes(20)
    convert(tmp_path, data, [{}, {"offset": 5}])
    assert [wave.tolist() for wave in loaded(tmp_path)] == [hiss(5.5)[start:, 0].tolist() for start in (0, 5 * RATE)]
    assert durations(tmp_path) == [5.5, 0.5]


@pytest.mark.parametrize("kind", ["WAV", "FLAC", "MP3", "OGG", "AIFF", "AU", "CAF", "RF64", "W64", "NIST"])
def test_a_cut_off_file_is_refused_and_a_whole_one_is_stored_as_it_is(tmp_path, kind):
    data = encode(hiss(4), kind)
    assert "take.bin" in convert(tmp_path, data[: len(data) * 3 // 4], status=1)
    assert "take.bin" not in convert(tmp_path, data)
    assert data in next(iter(read_tars(tmp_path / "d").values())).values()


@pytest.mark.parametrize(
    "cut", [lambda: bare_mp3(hiss(2))[:-50], lambda: encode(hiss(6), "OGG").rpartition(b"OggS")[0]]
)
def test_a_file_that_may_be_cut_off_is_named_and_what_is_left_loads(tmp_path, cut):
    assert "take.bin" in convert(tmp_path, cut())
    assert len(loaded(tmp_path)[0]) / RATE == pytest.approx(durations(tmp_path)[0], abs=0.08)


@pytest.mark.parametrize("before, after", [(0, 9000), (1500, 0), (3, 100_000)])
@pytest.mark.parametrize("has_length", [True, False])
def test_a_padded_mp3_loads(tmp_path, before, after, has_length):
    data = encode(hum(2, 500), "MP3") if has_length else bare_mp3(hum(2, 500), mode="CONSTANT")
    assert "take.bin" not in convert(tmp_path, bytes(before) + data + bytes(after))
    assert len(loaded(tmp_path)[0]) / RATE == pytest.approx(2, abs=0.1) == durations(tmp_path)[0]


def test_values_finds_audio_that_cannot_be_decoded_in_any_tar(tmp_path):
    data = bytearray(encode(hiss(4), "FLAC"))
    data[30_000:30_300] = bytes(300)
    convert(tmp_path, data)
    assert "cannot be decoded" in run("validate", tmp_path / "d", "--values", status=1)
    with tarfile.open(tmp_path / "theirs.tar", "w") as tar:
        tar.add(tmp_path / "take.bin", "song.flac")
    assert "song.flac" in run("validate", tmp_path / "theirs.tar", "--values", status=1)
