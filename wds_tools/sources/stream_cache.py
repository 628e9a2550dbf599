"""The stream-cache layout: a folder for each clip, with a stream and its start frames.

A clip's folder has `stream.safetensors`, with `target` and `duv`. For each start frame it has `anchorn_cMM.safetensors`
and `staticn_cMM.text.safetensors`, where MM is the frame's chunk. A chunk is 17 frames and 5 latents.

`bad_windows.json` flags windows, and window w covers the frames [90w, 90w+124). Spans that touch a flagged window are
not listed, and start frames in one are not stored. A clip without a stream or without start frame 0 is left out and
reported. Clips without `target` go to the split `eval`, whatever the lists say. The clips that have a span are sorted
and shuffled by `random.Random(seed)`, and the first so many are held out. Appended clips go to `train`.
"""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from wds_tools.dataset.opened import Dataset
from wds_tools.errors import DataError, attempt
from wds_tools.format.clips import Clip, check_steps
from wds_tools.format.timing import TimeAxis
from wds_tools.number_text import whole_numbers
from wds_tools.sources.base import Entry, Layout, option
from wds_tools.sources.files import SourcePath, in_or_beside, is_clutter, matching, relative_name, split_folders
from wds_tools.sources.json_files import JsonReader
from wds_tools.sources.tensor_files import TensorFile
from wds_tools.units import counted, require_integer, some

CHUNK_FRAMES = 17
CHUNK_LATENTS = 5
START_FRAMES = "shared/start_frames"
SILENCE = "shared/silence"
_START_CHUNKS = range(0, 49, 3)  # those that may have a start frame
_STREAM = "stream.safetensors"
_SILENCE_FILE = "silence_audio.safetensors"


def is_flagged(windows: Sequence[int], first_frame: int, frames: int) -> bool:
    return any(90 * window < first_frame + frames and first_frame < 90 * window + 124 for window in windows)


@dataclass
class _Scanned:
    """A clip's own entry and those of its start frames; or why it is left out."""

    entries: list[Entry] = field(default_factory=list)
    left_out: str = ""


@dataclass(kw_only=True)
class StreamCache(Layout):
    layout = "stream-cache"
    looks_for = f"{_SILENCE_FILE}, or CLIP/{_STREAM}"

    lists: str | None = option(
        None, "DIR", "folder of clips.json and bad_windows.json (default: data_lists)", file=True
    )
    res: str = option("native", "native|2048", "which start-frame files to take")
    val_clips: int = option(12, "N", "clips to hold out", int)
    seed: int = option(0, "N", "seed that picks the held-out clips", int)
    span_chunks: int = option(6, "N", "chunks in a listed span", int)

    def __post_init__(self) -> None:
        self.res = str(self.res)
        if self.res not in ("native", "2048"):
            raise ValueError(f"--res must be native or 2048, got {self.res!r}")
        require_integer("--val-clips", self.val_clips, 0)
        require_integer("--span-chunks", self.span_chunks, 1)

    @staticmethod
    def size_as_examples(dataset: Dataset) -> int:
        frames = dataset.table(START_FRAMES).info
        total = 0
        for table in map(dataset.table, dataset.splits):
            metas = table.meta(range(len(table)), ["chunks", "spans", "span_chunks"])
            chunk = table.info.size // sum(meta["chunks"] for meta in metas)
            total += sum(
                len(meta["spans"]) * (meta["span_chunks"] * chunk + frames.size // frames.samples) for meta in metas
            )
        return total

    def evidence(self) -> str | None:
        root = self.root
        if not root.is_dir():
            return None
        found = [root / _SILENCE_FILE] if (root / _SILENCE_FILE).exists() else matching(root, f"*/{_STREAM}")
        return next((relative_name(path, root) for path in found), None)

    def scan(self) -> Iterator[Entry | DataError | str]:
        root = self.root
        silence = TensorFile(root / _SILENCE_FILE)
        silence.need("audio", 1)
        yield _entry(SILENCE, "silence", [silence])
        lists = self.files.at(self.lists) if self.lists else in_or_beside(root, "data_lists")
        folders = self._clip_folders()
        if lists and lists.parent == root:
            folders.pop(lists.name, None)
        keep, flagged = _read_lists(self.json, lists) if lists else (set(folders), {})
        yield f"Lists: {lists}." if lists else "No data_lists folder was found, so all clips are kept."

        clips: list[Entry] = []
        left_out: dict[str, list[str]] = {}
        candidates = []
        for name in sorted(folders.keys() | keep):
            folder = folders.get(name, root / name)
            found = attempt(str(folder), self._scan_clip, folder, name in keep, flagged.get(name, []))
            if isinstance(found, DataError) and name in keep:
                # It still takes part in the draw, or skipping it would change which other clips are held out.
                candidates.append(name)
                yield found
            elif isinstance(found, DataError):
                yield f"Not in the keep list, and unreadable: {found}"
            elif found.left_out:
                left_out.setdefault(found.left_out, []).append(name)
            else:
                clip, *start_frames = found.entries
                yield from start_frames
                clips.append(clip)
                if clip.table == "train" and clip.meta["spans"]:
                    candidates.append(name)

        random.Random(self.seed).shuffle(candidates)
        held_out = set(candidates[: self.val_clips])
        for clip in clips:
            if clip.id in held_out:
                clip.table = "val"
                clip.table_if_appended = "train"
            yield clip
        yield from (f"Left out, {why}: {some(names, 50)}." for why, names in left_out.items())
        listed = sum(len(clip.meta["spans"]) for clip in clips)
        possible = sum(max(clip.meta["chunks"] - self.span_chunks + 1, 0) for clip in clips)
        yield f"{counted(listed, 'span')} listed; {possible - listed:,} dropped for touching a flagged window."

    def _clip_folders(self) -> dict[str, SourcePath]:
        """By name. They lie in the source itself, or in its folders that are named as splits."""
        parents = [folder for folder in split_folders(self.root) if not (folder / _STREAM).exists()]
        found: dict[str, SourcePath] = {}
        for parent in (self.root, *parents):
            for path in parent.iterdir():
                if path.is_dir() and not is_clutter(path.name, folder=True) and path not in parents:
                    if path.name in found:
                        raise DataError(f"{found[path.name]} and {path} would be one clip. Rename or remove one.")
                    found[path.name] = path
        return found

    def path_of(self, entry: Entry) -> str:
        """Evaluation clips stay apart wherever they lie, as they have no target."""
        return "" if entry.table == "eval" else relative_name(entry.ref[0].parent, self.root)

    def _scan_clip(self, folder: SourcePath, kept: bool, flagged: list[int]) -> _Scanned:
        if not (folder / _STREAM).exists() and not (folder / _STREAM).is_symlink():
            return _Scanned(left_out="with no stream" if kept else "not in the keep list")
        stream = TensorFile(folder / _STREAM)
        evaluation = "target" not in stream.shapes
        if not kept and not evaluation:
            return _Scanned(left_out="not in the keep list")
        if evaluation:
            flagged = []
        chunks = _chunks_in(stream)
        start_frames = self._start_frames(folder, flagged)
        if not start_frames:
            return _Scanned(left_out=f"without a usable start frame 0 at --res {self.res}")

        span_starts = range(chunks - self.span_chunks + 1)
        span_frames = CHUNK_FRAMES * self.span_chunks
        clip = _entry("eval" if evaluation else "train", folder.name, [stream])
        clip.links = {"start_frame_rows": START_FRAMES}
        clip.meta = {
            "chunks": chunks,
            "span_chunks": self.span_chunks,
            "spans": [chunk for chunk in span_starts if not is_flagged(flagged, CHUNK_FRAMES * chunk, span_frames)],
            "flagged_windows": flagged,
            "start_frames": list(start_frames),
            "start_frame_rows": [entry.id for entry in start_frames.values()],
        }
        return _Scanned([clip, *start_frames.values()])

    def _start_frames(self, folder: SourcePath, flagged: list[int]) -> dict[int, Entry]:
        """By chunk. There are none unless the one at chunk 0 is usable."""
        mark = "n" if self.res == "native" else ""
        found = {}
        for chunk in _START_CHUNKS:
            anchor_path = folder / f"anchor{mark}_c{chunk:02d}.safetensors"
            text_path = folder / f"static{mark}_c{chunk:02d}.text.safetensors"
            if not is_flagged(flagged, CHUNK_FRAMES * chunk, 1) and anchor_path.exists() and text_path.exists():
                anchor = TensorFile(anchor_path)
                text = TensorFile(text_path)
                anchor.need("latents_ref_000_image")
                if text.need("hidden", 2)[0] != text.need("tags", 1)[0]:
                    raise DataError(f"{text.path}: hidden and tags differ in length")
                found[chunk] = _entry(START_FRAMES, f"{folder.name}_c{chunk:02d}", [anchor, text])
            elif chunk == 0:
                break
        return found

    def read(self, entries: Sequence[Entry]) -> Iterator[Clip | DataError]:
        return (attempt(entry.origin, _read, entry) for entry in entries)


def _chunks_in(stream: TensorFile) -> int:
    latents = stream.need("duv", 4)[1]
    check_steps("duv", stream.shapes["duv"], 1)
    is_whole = latents > 0 and latents % CHUNK_LATENTS == 0
    if not is_whole or ("target" in stream.shapes and stream.need("target", 2)[1] != latents):
        shapes = {name: list(shape) for name, shape in stream.shapes.items()}
        raise DataError(f"{stream.path}: axis 1 must be one multiple of {CHUNK_LATENTS} in all of {shapes}")
    return latents // CHUNK_LATENTS


def _entry(table: str, name: str, files: list[TensorFile]) -> Entry:
    paths = [each.path for each in files]
    size = sum(each.size for each in files)
    stamp = [each.stamp for each in files]
    return Entry(table=table, id=name, size=size, ref=paths, origin=str(paths[0]), stamp=" ".join(stamp))


def _read(entry: Entry) -> Clip:
    tensors = {name: tensor for path in entry.ref for name, tensor in TensorFile(path).tensors().items()}
    if entry.table in (SILENCE, START_FRAMES):
        return Clip(tensors=tensors)
    time = [TimeAxis(name, 1) for name in ("target", "duv") if name in tensors]
    return Clip(tensors=tensors, time=time, span=CHUNK_LATENTS)


def _read_lists(reader: JsonReader, folder: SourcePath) -> tuple[set[str], dict[str, list[int]]]:
    clips = folder / "clips.json"
    windows = folder / "bad_windows.json"
    listed = reader.read(clips)
    flagged = reader.read(windows)
    keep = listed.get("keep") if isinstance(listed, dict) else None
    if not isinstance(keep, list) or not all(type(name) in (str, int) and "/" not in str(name) for name in keep):
        raise DataError(f'{clips}: it must look like {{"keep": ["clip_0001", ...]}}. Mend it.')
    if not isinstance(flagged, dict):
        raise DataError(f'{windows}: it must look like {{"clip_0001": [4, 5]}}. Mend it.')
    numbers = {name.strip(): whole_numbers(each, f"{windows}: the windows of {name}") for name, each in flagged.items()}
    return {str(name).strip() for name in keep}, {name: sorted(set(each)) for name, each in numbers.items()}
