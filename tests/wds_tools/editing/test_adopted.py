"""Other people's tars as full datasets: `shardify index --columns`, and `decode`."""

import io
import json
import pickle
import shutil
import tarfile

import numpy as np
import PIL.Image
import pytest
import safetensors.torch
import torch
import webdataset as wds
from judges import REPOSITORY, flip, hashes, in_order, keys, run, same, same_batches

import loaders
import wds_tools

COUNT = 12


def video(number):
    return (100 * number + np.arange(2 * (4 + number % 3) * 3, dtype=np.float32)).reshape(2, -1, 3)


def text(number):
    return torch.full((1 + number % 2, 4), number + 1, dtype=torch.bfloat16)


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def pack(path, members):
    with tarfile.open(path, "w") as tar:
        for name, data in members.items():
            header = tarfile.TarInfo(name)
            header.size = len(data)
            tar.addfile(header, io.BytesIO(data))
    return path


def adopt(tars, *flags):
    run("index", tars, dest := tars.with_name("adopted"), *flags)
    return dest


@pytest.fixture
def tars(tmp_path):
    """As webdataset's own writer makes them. Scores are whole in the first tar, and every other array is transposed."""
    (tmp_path / "tars").mkdir()
    with wds.ShardWriter(f"{tmp_path}/tars/%03d.tar", maxcount=5, verbose=0) as writer:
        for number in range(COUNT):
            about = {"score": number if number < 5 else number + 0.5, "video": {"id": number // 4}}
            writer.write(
                {
                    "__key__": f"clips/{number}",
                    "npy": np.asfortranarray(video(number)) if number % 2 else video(number),
                    "safetensors": safetensors.torch.save({"text": text(number), "mask": torch.ones(2, dtype=bool)}),
                    "json": about | ({"late": True} if number == 11 else {}),
                    "cls": number % 3,
                    "txt": f"caption {number} é",
                }
            )
    return tmp_path / "tars"


@pytest.fixture
def images(tmp_path):
    """As img2dataset leaves its folder: a tar, a table and statistics for each shard."""
    (tmp_path / "images").mkdir()
    for shard in range(2):
        with wds.TarWriter(f"{tmp_path}/images/{shard:05d}.tar") as tar:
            for number in range(3):
                key, file = f"{shard:05d}{number:04d}", io.BytesIO()
                PIL.Image.new("RGB", (8 + number, 6), (40 * number, 90, 200)).save(file, "JPEG")
                about = {"caption": "a cat", "url": "cat.jpg", "key": key, "status": "success", "error_message": None}
                about |= {"width": 8 + number, "height": 6, "exif": "{}", "similarity": number or float("nan")}
                tar.write({"__key__": key, "jpg": file.getvalue(), "txt": "a cat", "json": json.dumps(about, indent=4)})
        (tmp_path / f"images/{shard:05d}.parquet").write_bytes(b"PAR1")
        (tmp_path / f"images/{shard:05d}_stats.json").write_text("{}")
    return tmp_path / "images"


def test_members_become_columns_and_tensors_and_no_tar_changes(tars):
    before = hashes(tars)
    dest = adopt(tars, "--columns")
    assert hashes(tars) == before and not list(dest.rglob("*.tar"))
    clips = wds_tools.open_dataset(dest).clips().to_pydict()
    assert clips["score"] == [number + 0.5 * (number > 4) for number in range(COUNT)]
    assert clips["late"] == [None] * 11 + [True] and clips["video"][5] == {"id": 1}
    for number, batch in enumerate(in_order(dest)):
        want = {"npy": torch.from_numpy(video(number))[None], "safetensors.text": text(number)[None]}
        same(batch, want | {"txt": [f"caption {number} é"], "cls": [number % 3], "__key__": [f"clips/{number}"]})
    assert json.loads((dest / "dataset.json").read_text())["format_version"] == 2


def test_without_columns_nothing_changes(tars):
    dest = adopt(tars)
    assert json.loads((dest / "dataset.json").read_text())["format_version"] == 1
    (batch,) = in_order(dest, batch_size=COUNT)
    assert set(batch) == {"npy", "safetensors", "json", "cls", "txt", "__key__", "clip", "__filler__"}
    with pytest.raises(ValueError, match="--columns"):
        loaders.ShardDataset(dest, loaders.Windows())
    assert "go with --columns" in run("index", tars, dest, "--time-axis", "npy=1", status=2)


def test_windows_buckets_weights_and_filters_work(tars):
    dest = adopt(tars, "--columns", "--time-axis", "npy=1")
    recipe = loaders.Windows(3, random_start=False, tensors=["npy", "txt"], columns=["cls"])
    dataset = loaders.ShardDataset(dest, recipe, batch_size=4, where=[("score", ">", 2)])
    batches = list(loaders.Loader(dataset, num_workers=2))
    assert len(set(keys(batches))) == sum(2 + number % 3 for number in range(3, COUNT))
    for batch in batches:
        for place, clip in enumerate(batch["clip"]):
            number, start = int(clip.removeprefix("clips/")), int(batch["start"][place])
            same(batch["npy"][place], torch.from_numpy(video(number)[:, start : start + 3]))
            assert (batch["cls"][place], batch["txt"][place]) == (number % 3, f"caption {number} é")
    same(dataset.fetch(batches[0]["__key__"]), batches[0])

    weighted = in_order(dest, loaders.Windows(), batch_size=3, bucket=True, weights="cls")
    assert sum(len(batch["clip"]) for batch in weighted) == 12 and "json" not in weighted[0]
    assert len(keys(loaders.ShardDataset(dest, loaders.Windows(2, tensors=["npy"]), shuffle="blocks"))) == COUNT


def test_edits_apply_and_a_repack_keeps_them(tars, tmp_path):
    dest = adopt(tars, "--columns", "--time-axis", "npy=1")
    with wds_tools.DatasetWriter(tmp_path / "t5") as writer:
        for number in range(COUNT):
            writer.write(f"clips/{number}", {"t5": torch.full((2,), number + 1)})
    with wds_tools.edit(dest) as change:
        change.add_tensors(tmp_path / "t5")
        change.drop(where=[("cls", "=", 0)])
        change.split({"val": 0.25})
    wds_tools.validate(dest, values=True)
    wds_tools.repack(dest, tmp_path / "repacked", workers=1)
    assert len(in_order(dest)) == 6 and len(in_order(dest, split="val")) == 2
    for ours, repacked in zip(in_order(dest), in_order(tmp_path / "repacked"), strict=True):
        same(repacked, {name: ours[name] for name in ("clip", "npy", "safetensors.text", "t5", "meta")})
        assert ours["t5"][0, 0] == 1 + int(ours["clip"][0].removeprefix("clips/"))


def test_the_index_is_checked_and_rebuilt(tars, tmp_path):
    dest = adopt(tars, "--columns", "--time-axis", "npy=1")
    before = in_order(dest)
    (dest / "index/train.parquet").unlink()
    run("index", dest)
    same_batches(in_order(dest), before)
    run("inspect", dest, "--html", tmp_path / "page.html")
    with tarfile.open(tars / "001.tar") as tar:
        member = tar.getmember("clips/6.npy")
    flip(tars / "001.tar", member.offset_data + member.size - 1)
    assert "key clips/6: npy fails its checksum" in run("validate", dest, status=1)
    with pytest.raises(wds_tools.DataError, match="clips/6"):
        in_order(dest)


@pytest.mark.parametrize("flags", [[], ["--columns"]])
def test_decode_gives_what_webdataset_gives(images, flags):
    want = list(wds.WebDataset(sorted(map(str, images.glob("*.tar"))), shardshuffle=False).decode("rgb"))
    dataset = loaders.ShardDataset(adopt(images, *flags), batch_size=4, shuffle=False)
    for loader in (loaders.Loader(dataset.decode("rgb"), num_workers=2), loaders.Loader(dataset).decode("rgb")):
        got = [image for batch in loader for image in batch["jpg"]]
        assert all(np.array_equal(image, sample["jpg"]) for image, sample in zip(got, want, strict=True))
        assert len(loader) == 2 and loader.state_dict()["epoch"] == 1


def test_img2dataset_gives_columns_and_its_images_are_never_lost(images, tmp_path):
    dest = adopt(images, "--columns")
    (batch,) = in_order(dest, batch_size=9, where=[("width", ">", 8), ("similarity", "<", 2)])
    assert batch["clip"] == ["000000001", "000010001"] and batch["jpg"][0].startswith(b"\xff\xd8")
    assert wds_tools.open_dataset(dest).clips()["similarity"].null_count == 2
    assert "--tensors jpg" in run("repack", dest, tmp_path / "repacked", status=2)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_decode_runs_nothing(tmp_path, rows):
    trap = pickle.dumps(Trap(tmp_path / "sprung"))
    members = {f"a.{extension}": trap for extension in ("pyd", "pkl", "pickle", "pth", "pt")}
    members |= {"a.npy": npy(np.array([Trap(tmp_path / "sprung")])), "b.jpg": b"%!PS-Adobe-3.0 EPSF-3.0"}
    dest = adopt(pack(tmp_path / "a.tar", members), "--columns")
    batches = iter(loaders.ShardDataset(dest, shuffle=False).decode("rgb"))
    batch = next(batches)
    assert batch["pyd"] == batch["pth"] == [trap] and batch["npy"] == [members["a.npy"]]
    with pytest.raises(wds_tools.DataError, match="jpg of key b .* PostScript"):
        next(batches)
    assert not (tmp_path / "sprung").exists()
    with pytest.raises(ValueError, match="map"):
        loaders.ShardDataset(rows.dest).decode("rgb")


@pytest.mark.parametrize(
    "name, data",
    [
        ("b.npy", npy(np.ones(9))[:-8]),
        ("b.npy", npy(np.ones(9)) + b"\0"),
        ("b.safetensors", safetensors.torch.save({"x": torch.ones(9)})[:-4]),
        ("b.json", b"{"),
    ],
    ids=["short", "long", "safetensors", "json"],
)
def test_a_member_that_disagrees_with_its_header_is_named(tmp_path, name, data):
    tar = pack(tmp_path / "a.tar", {"a.npy": npy(np.ones(9)), name: data})
    assert f"key b: {name} is broken" in run("index", tar, tmp_path / "dest", "--columns", status=1)
    assert not (tmp_path / "dest/dataset.json").exists()


def test_an_array_that_is_no_tensor_is_named_and_can_be_dropped(tmp_path):
    tar = pack(tmp_path / "a.tar", {"a.npy": npy(np.ones(2, "<f4")), "b.npy": npy(np.ones(2, ">f4"))})
    assert "b.npy is not an array of little-endian" in run("index", tar, tmp_path / "dest", "--columns")
    with pytest.raises(wds_tools.DataError, match="clip b"):
        loaders.ShardDataset(tmp_path / "dest")
    with wds_tools.edit(tmp_path / "dest") as change:
        change.drop(clips=["b"])
    assert in_order(tmp_path / "dest")[0]["npy"].tolist() == [[1, 1]]
    assert "no clip has" in run("index", tar, tmp_path / "other", "--columns", "--time-axis", "x=0", status=2)
    assert "key a: npy has shape" in run("index", tar, tmp_path / "other", "--columns", "--time-axis=npy=3", status=1)


def test_text_as_people_save_it_gives_the_same_columns(tmp_path):
    saved = ["café".encode(), "café\r\n".encode("utf-8-sig"), "café".encode("utf-16"), "café".encode("cp1252")]
    members = {f"{number}.txt": data for number, data in enumerate(saved)}
    members |= {"4.cls": b"7\r\n", "4.info.json": b'{"a": 1}', "4.json": b'{"cls": "x"}', "5.json": b"[1]"}
    tar = pack(tmp_path / "a.tar", members)
    assert "Windows-1252: 3.txt" in run("index", tar, tmp_path / "dest", "--columns")
    clips = wds_tools.open_dataset(tmp_path / "dest").clips().to_pydict()
    assert clips["txt"][:4] == ["café"] * 4
    assert (clips["cls"][4], clips["info.a"][4], clips["json.cls"][4], clips["json"][5]) == (7, 1, "x", [1])

    run("index", tar, tmp_path / "dest", "--columns", "--encoding", "cp1251", "--overwrite")
    assert wds_tools.open_dataset(tmp_path / "dest").clips()["txt"][3].as_py() == "cafй"
    wds_tools.validate(tmp_path / "dest")


def test_a_frozen_adoption_loads_and_is_what_indexing_still_gives(tmp_path):
    """Never change tests/frozen/adopted_columns."""
    frozen = shutil.copytree(REPOSITORY / "tests/frozen/adopted_columns", tmp_path / "frozen")
    wds_tools.validate(frozen / "index")
    for number, batch in enumerate(in_order(frozen / "index", loaders.Windows(3, random_start=False, stride=9))):
        meta = {"score": number / 2, "txt": f"caption {number}"}
        same(batch, {"npy": torch.from_numpy(video(number)[None, :, :3]), "meta": [meta]})
    assert number == 1
    run("index", frozen / "a.tar", frozen / "again", "--columns", "--time-axis", "npy=1")
    assert len({wds_tools.open_dataset(frozen / name).fingerprint for name in ("index", "again")}) == 1
