"""A shrunk dataset is smaller, and gives the batches that the plain one gives.

Never change tests/frozen/version-3/shrunk, which `write_frozen` wrote.
"""

import json
import shutil

import builders
import pytest
import torch
import trainer_caches
import webdataset as wds
from builders import noise
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from judges import REPOSITORY, hashes, hold, in_order, read_tars, run, same, same_batches
from safetensors.torch import load_file, save_file
from stand_in import LateLink

import loaders
import wds_tools
from loaders.delivery import device

FROZEN = REPOSITORY / "tests/frozen/version-3/shrunk"
INFINITY = float("inf")
VALUES = {
    "bfloat16": lambda name, shape: noise(name, *shape).bfloat16().float(),
    "float16": lambda name, shape: noise(name, *shape).half().float(),
    "inexact": lambda name, shape: noise(name, *shape),
    "zeros": lambda name, shape: torch.zeros(shape),
    "nan": lambda name, shape: torch.full(shape, float("nan")),
    "infinities": lambda name, shape: noise(name, *shape).sign() * INFINITY,
    "subnormal": lambda name, shape: torch.full(shape, 1e-45),
    "subnormal in bfloat16": lambda name, shape: torch.full(shape, 2.0**-130),
    "subnormal in float16": lambda name, shape: torch.full(shape, 1023 * 2.0**-24),
    "minus zero": lambda name, shape: torch.where(noise(name, *shape) > 0, -0.0, 1.0).index_fill(
        -1, torch.tensor(0), 2
    ),
}
PADDED = {"text": None}
PART = loaders.parts.Partner(loaders.Windows(2, pad=PADDED), same="film")
WAYS = {
    "whole clips": {"recipe": loaders.Windows(pad=PADDED)},
    "windows": {"recipe": loaders.Windows(3, pad={"text": 9}, pad_value=-2, join=["prompt"])},
    "parts": {
        "recipe": loaders.Windows(2, pad=PADDED, add={"past": loaders.parts.Steps("video", [-2, -1]), "other": PART})
    },
    "buckets": {"recipe": loaders.Windows(), "bucket": True},
    "packs": {"recipe": loaders.Windows(pad=PADDED, count=["text"]), "pack": True, "max_tokens": 200},
    "blocks": {"recipe": loaders.Windows(2, pad=PADDED), "shuffle": "blocks"},
    "collated": {"recipe": loaders.Collated(), "bucket": True},
}
KINDS = st.sampled_from(list(VALUES))
CLIPS = st.lists(
    st.tuples(KINDS, KINDS, st.integers(2, 7), st.integers(0, 4), st.integers(0, 3)), min_size=4, max_size=9
)


def padded_text(kind, name, rows, zero_rows):
    return torch.cat([VALUES[kind](name, (rows, 4)), torch.zeros(zero_rows, 4)])


def write(dest, clips, first=0, **options):
    with wds_tools.DatasetWriter(
        dest, time_axis={"video": 1}, span=3, references={"prompt": "prompts"}, **options
    ) as writer:
        for number, (video_kind, text_kind, steps, rows, zero_rows) in enumerate(clips, first):
            video = VALUES[video_kind](number, (2, steps, 2, 2))
            video[:, -1] = 0  # which must not be trimmed
            prompt = writer.share("prompts", {"emb": padded_text(text_kind, -number, rows, 5 - rows)})
            tensors = {"video": video, "text": padded_text(text_kind, number, rows, zero_rows)}
            writer.write(f"c{number}", tensors, {"prompt": prompt, "film": number % 2})
    return dest


ORDINARY = [("bfloat16", "bfloat16", 5, 1, 3), ("inexact", "float16", 4, 2, 2), ("float16", "inexact", 7, 0, 4)] * 2


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return write(tmp_path_factory.mktemp("shrinking") / "plain", ORDINARY)


def whole(dest, **options):
    return in_order(dest, loaders.Windows(join=["prompt"]), **options)


def stored_types(dest, name):
    samples = [sample["safetensors"] for sample in read_tars(dest).values()]
    return {(tensors[name].dtype, len(tensors[name])) for tensors in samples if name in tensors}


@settings(max_examples=20, phases=[Phase.generate])
@given(clips=CLIPS)
def test_every_order_and_way_of_delivery_gives_the_same_bits(tmp_path_factory, clips):
    folder = tmp_path_factory.mktemp("pair")
    pair = write(folder / "plain", clips), write(folder / "shrunk", clips, shrink=True)
    assert wds_tools.validate(pair[1], workers=1).ok
    for options in WAYS.values():
        want, got = (loaders.ShardDataset(each, **{"batch_size": 3} | options) for each in pair)
        batches = list(loaders.Loader(want))
        same_batches(loaders.Loader(got), batches)
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(device.LINKS, "cpu", LateLink)
            got.set_epoch(0)
            same_batches(loaders.Loader(got, device="cpu"), batches)
    want, got = (loaders.ShardDataset(each, loaders.Windows(2, pad=PADDED)) for each in pair)
    same(got.fetch(["c1", "c0"], start=0), want.fetch(["c1", "c0"], start=0))


def make_shrinkable(folder):
    """Round the float32 tensors of its safetensors files, and end them with zeros."""
    for path in folder.rglob("*.safetensors"):
        with open(path, "rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        tensors = {name: each.clone() for name, each in load_file(path).items()}
        for name, tensor in tensors.items():
            if tensor.dtype == torch.float32:
                tensors[name] = tensor.bfloat16().float()
            if tensor.dtype in (torch.float32, torch.bfloat16) and len(tensor) > 1:
                tensors[name][-1] = 0
        save_file(tensors, path, header.get("__metadata__"))


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    root = tmp_path_factory.mktemp("sources")
    with pytest.MonkeyPatch.context() as patch:
        for module in (builders, trainer_caches):
            patch.setattr(module, "noise", lambda *shape, dtype=torch.float32: rounded(noise(*shape, dtype=dtype)))
        found = builders.every_layout(root) | {
            name: (path, {}) for name, path in trainer_caches.every_cache(root).items()
        }
    make_shrinkable(root)
    return found


def rounded(tensor):
    if tensor.is_floating_point():
        tensor = tensor.bfloat16().to(tensor.dtype)
        tensor[1:][-1:] = 0
    return tensor


LAYOUTS = ["stream-cache", "arrow-rows", "latent-table", "teacher-latents", "audio-manifest", "safetensors"]


@pytest.mark.parametrize("layout", [*LAYOUTS, "musubi", "sd-scripts", "files"])
def test_each_layouts_own_recipe_gives_the_same_bits(sources, tmp_path, layout):
    source, options = sources[layout]
    wds_tools.convert(source, tmp_path / "plain", workers=1, **options)
    wds_tools.convert(source, tmp_path / "shrunk", workers=1, shrink=True, **options)
    assert wds_tools.validate(tmp_path / "shrunk", against=source, workers=1).ok
    want, got = (loaders.ShardDataset(tmp_path / name, batch_size=2, bucket=True) for name in ("plain", "shrunk"))
    same_batches(loaders.Loader(got, num_workers=1), want)
    was_shrunk = json.loads((tmp_path / "shrunk/dataset.json").read_text())["format_version"] == 3
    assert was_shrunk or layout == "audio-manifest"


def test_the_tars_hold_narrow_trimmed_safetensors_and_join_spans_restores_them(plain, tmp_path):
    shrunk = write(tmp_path / "d", ORDINARY, shrink=True)
    assert {(torch.bfloat16, 1), (torch.float16, 2)} < stored_types(shrunk, "text")
    assert stored_types(shrunk, "video") >= {(torch.bfloat16, 2), (torch.float32, 2), (torch.float16, 2)}
    assert stored_types(plain, "text") == {(torch.float32, 4)}
    stock = (wds.WebDataset(str(each / "train/000000.tar"), shardshuffle=False) for each in (shrunk, plain))
    got, want = (each.compose(wds_tools.join_spans).decode(loaders.decode) for each in stock)
    same_batches((clip["safetensors"] for clip in got), (clip["safetensors"] for clip in want))


def test_a_repack_shrinks_on_request_and_otherwise_keeps_what_is_stored(plain, tmp_path):
    run("repack", plain, tmp_path / "shrunk", "--shrink")
    run("repack", tmp_path / "shrunk", tmp_path / "again")
    run("repack", plain, tmp_path / "still plain")
    assert stored_types(tmp_path / "again", "text") == stored_types(tmp_path / "shrunk", "text")
    assert stored_types(tmp_path / "shrunk", "text") != stored_types(tmp_path / "still plain", "text")
    assert json.loads((tmp_path / "still plain/dataset.json").read_text())["format_version"] == 1
    same_batches(whole(tmp_path / "again"), whole(plain))


def test_appends_edits_and_a_rebuilt_index_know_the_original_types(tmp_path):
    for name, shrink in (("plain", False), ("shrunk", True)):
        dest = write(tmp_path / name, ORDINARY, shrink=shrink)
        write(dest, ORDINARY[:2], first=6, append=True)
        with wds_tools.DatasetWriter(tmp_path / f"{name}-pose", shrink=shrink) as writer:
            for number in range(8):
                writer.write(f"c{number}", {"pose": padded_text("bfloat16", number, 2, 2)})
        with wds_tools.edit(dest) as change:
            change.add_tensors(tmp_path / f"{name}-pose")
            change.drop(clips=["c1"])
            change.split({"val": 0.3})
        for index in dest.glob("train/*.parquet"):
            index.unlink()
        run("index", dest)
        run("validate", dest)
    assert read_tars(tmp_path / "shrunk")["c6__000000-000003"]["safetensors"]["video"].dtype == torch.bfloat16
    for split in ("train", "val"):
        same_batches(whole(tmp_path / "shrunk", split=split), whole(tmp_path / "plain", split=split))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_cast_rounds_as_torch_does_and_tells_its_largest_error(plain, tmp_path, dtype):
    summary = wds_tools.repack(plain, tmp_path / "d", cast={"video": dtype}, workers=1)
    errors = []
    for got, want in zip(whole(tmp_path / "d"), whole(plain), strict=True):
        same(got["video"], want["video"].to(dtype).float())
        errors.append(float((got["video"] - want["video"]).abs().max()))
    assert f"{max(errors):.3g}" in str(summary)
    assert {each for each, _ in stored_types(tmp_path / "d", "video")} == {dtype}


def test_a_cast_that_overflows_is_refused_and_names_the_clip(tmp_path):
    builders.save(tmp_path / "s/big.safetensors", {"x": torch.tensor([1.0, INFINITY, 70_000.0])})
    assert "big" in (said := run("convert", tmp_path / "s", tmp_path / "d", "--cast", "x=float16", status=1))
    assert "70000" in said and "overflows" in said
    assert "video=bfloat16" in run("convert", tmp_path / "s", tmp_path / "e", "--cast", "x=int8", status=2)


def test_inspect_tells_what_shrinking_would_save(tmp_path):
    for name, shrink in (("plain", False), ("shrunk", True)):
        with wds_tools.DatasetWriter(tmp_path / name, shrink=shrink) as writer:
            for number in range(4):
                writer.write(number, {"x": VALUES["bfloat16"](number, (256, 256))})
    assert "--shrink" in run("inspect", tmp_path / "plain") and "50%" in run("inspect", tmp_path / "plain")
    assert "--shrink would" not in run("inspect", tmp_path / "shrunk")


def frozen_clip(number):
    video = (torch.arange(10.0) + 16 * number).view(2, 5)
    text = torch.tensor([[0.5, number], [0, 0], [0, 0]])
    return {"video": video, "audio": torch.arange(26.0) + 1 / 3, "text": text}


def write_frozen(dest):
    time_axis = {"video": "1:causal4:rate=16", "audio": "0:rate=25"}
    with wds_tools.DatasetWriter(dest, time_axis=time_axis, span=2, shrink=True) as writer:
        for number in range(3):
            writer.write(f"c{number}", frozen_clip(number))
    return dest


def test_the_frozen_shrunk_dataset_opens_and_is_written_alike(tmp_path):
    frozen = shutil.copytree(FROZEN, tmp_path / "frozen")
    assert wds_tools.validate(frozen, workers=1).ok
    batches = in_order(frozen, loaders.Windows())
    hold(batches, [{name: each[None] for name, each in frozen_clip(n).items()} for n in range(3)])
    assert hashes(write_frozen(tmp_path / "d"), "*.tar") == hashes(frozen, "*.tar")
