"""MP3 frames. Decoders guess an MP3's length from its first frame and stop there, so we count the frames."""

import re
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from wds_tools.errors import DataError

_KILOBITS_MPEG1 = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0)
_KILOBITS_MPEG2 = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0)
_RATES = {3: (44100, 48000, 32000), 2: (22050, 24000, 16000), 0: (11025, 12000, 8000)}  # by the version's bits
_FRAME_OR_TAG = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]|ID3[\x02-\x04]\x00")
_HARMLESS = re.compile(rb"\x00*(?:\Z|TAG|APETAGEX|LYRICSBEGIN)")
_ROOMY_BITRATE = 0x90  # large enough for a length header at any rate


class Frame(NamedTuple):
    size: int
    samples: int
    rate: int
    tag_at: int  # where a length header would begin, which also differs between mono and stereo


@dataclass
class EncoderRun:
    """Frames that one run of an encoder wrote."""

    kind: Frame
    stated: int | None = None  # the number of frames that its length header gives
    frames: int = 0
    runs: list[list[int]] = field(default_factory=list)  # [start, stop] of its frames in the file

    @property
    def samples(self) -> int:
        return self.frames * self.kind.samples

    def playable(self, data: bytes) -> bytes:
        """Its frames alone, behind a length header."""
        frames = b"".join(data[start:stop] for start, stop in self.runs)
        if self.stated is not None:
            return frames
        header = bytes([0xFF, frames[1] | 1, frames[2] & 0x0C | _ROOMY_BITRATE, frames[3]])
        empty = _frame(header)
        assert empty is not None
        tag = b"Xing" + (1).to_bytes(4, "big") + self.frames.to_bytes(4, "big")
        return (header.ljust(empty.tag_at, b"\0") + tag).ljust(empty.size, b"\0") + frames


class Mp3(NamedTuple):
    parts: list[EncoderRun]
    warning: str


@lru_cache(4096)
def _frame(header: bytes) -> Frame | None:
    """What four bytes say, if they begin a Layer III frame."""
    if len(header) < 4 or header[0] != 0xFF or header[1] & 0xE6 != 0xE2:
        return None
    version = header[1] >> 3 & 3
    rate_number = header[2] >> 2 & 3
    is_mpeg1 = version == 3
    is_mono = header[3] >> 6 == 3
    kilobits = (_KILOBITS_MPEG1 if is_mpeg1 else _KILOBITS_MPEG2)[header[2] >> 4]
    if version not in _RATES or rate_number == 3 or not kilobits:
        return None
    rate = _RATES[version][rate_number]
    if is_mpeg1:
        samples = 1152
        side_info = 17 if is_mono else 32
    else:
        samples = 576
        side_info = 9 if is_mono else 17
    padding = header[2] >> 1 & 1
    return Frame(samples * kilobits * 125 // rate + padding, samples, rate, 4 + side_info)


def _stated_frames(data: bytes, at: int, frame: Frame) -> int | None:
    tag = data[at + frame.tag_at : at + frame.tag_at + 12]
    if tag[:4] in (b"Xing", b"Info") and tag[7] & 1:
        return int.from_bytes(tag[8:], "big") or None
    return None


def _next_frame(data: bytes, at: int) -> tuple[int, bool]:
    """Where frames go on, and whether anything but tags and zeros lies before that."""
    has_junk = False
    start = at
    while found := _FRAME_OR_TAG.search(data, at):
        at = found.start()
        frame = _frame(data[at : at + 4])
        is_tag = found[0].startswith(b"ID3")
        # Other bytes can look like one header, but hardly like two in a row.
        if not is_tag and not (frame and _frame(data[at + frame.size : at + frame.size + 4])):
            at += 1
            continue
        has_junk |= not _HARMLESS.match(data[start:at])
        if not is_tag:
            return at, has_junk
        size = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(reversed(data[at + 6 : at + 10])))
        at = start = at + 10 + size
    return len(data), False


def read_mp3(data: bytes) -> Mp3:
    """The parts of a file; none if it is not Layer III."""
    parts: list[EncoderRun] = []
    warning = ""
    at, _ = _next_frame(data, 0)
    while at < len(data):
        frame = _frame(data[at : at + 4])
        if frame is None:
            at, has_junk = _next_frame(data, at)
            if has_junk:
                warning = "has damage between its frames, which was left out"
            continue
        if at + frame.size > len(data):
            warning = "ends in the middle of a frame, so it may be cut off"
            break
        _add_frame(parts, frame, at, _stated_frames(data, at, frame))
        at += frame.size
    for part in parts:
        if part.stated is not None and part.frames < part.stated - 1:  # some encoders count the header too
            raise DataError(f"is cut off or damaged: it has {part.frames:,} of {part.stated:,} frames. Copy it again")
    return Mp3([part for part in parts if part.frames], warning)


def _add_frame(parts: list[EncoderRun], frame: Frame, at: int, stated: int | None) -> None:
    if stated is not None or not parts or not _continues(parts[-1], frame):
        parts.append(EncoderRun(frame, stated))
    part = parts[-1]
    if stated is None:
        part.frames += 1
    if part.runs and part.runs[-1][1] == at:
        part.runs[-1][1] += frame.size
    else:
        part.runs.append([at, at + frame.size])


def _continues(part: EncoderRun, frame: Frame) -> bool:
    return part.frames != part.stated and frame.rate == part.kind.rate and frame.tag_at == part.kind.tag_at
