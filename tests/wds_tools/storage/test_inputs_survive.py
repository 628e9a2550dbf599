"""No command deletes or writes over its own input, however the path is spelled."""

import os
import shutil

import builders
import pytest
from judges import convert, copy_of, hashes, run
from test_stores import make_public


def refused(folder, *command):
    before = hashes(folder)
    output = run(*command, status=2)
    assert hashes(folder) == before
    return output


@pytest.fixture
def real(rows, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return copy_of(rows, tmp_path).rename(tmp_path / "real")


def linked_dataset():
    os.symlink("real", "latest")
    return "latest/train/*.tar", "real"


def linked_destination():
    os.symlink("real", "latest")
    return "real/train/*.tar", "latest"


def linked_tar():
    os.symlink("real/train/000001.tar", "one.tar")
    return "one.tar", "real"


def split_on_another_disk():
    os.symlink(os.path.abspath(shutil.move("real/train", "disk")), "real/train")
    return "disk/*.tar", "real"


def other_scheme():
    return f"local://{os.getcwd()}/real/train/000000.tar", "real"


@pytest.mark.parametrize("spell", [linked_dataset, linked_destination, linked_tar, split_on_another_disk, other_scheme])
def test_index_keeps_the_tars_that_it_adopts(real, spell):
    assert "Nothing was changed" in refused(real.parent, "index", *spell(), "--overwrite")


def test_index_keeps_the_tars_of_an_unfinished_conversion(rows, tmp_path):
    run("convert", rows.source, tmp_path / "dest", "--part", "0/1")
    assert "is an input" in refused(tmp_path, "index", tmp_path / "dest/train/*.tar", tmp_path / "dest")


def test_index_keeps_tars_that_it_reaches_by_a_buckets_web_address(rows, bucket, endpoint):
    run("copy", rows.dest, f"{bucket}/d")
    make_public(endpoint, bucket)
    address = bucket.replace("s3:/", endpoint)
    for tars in (f"{address}/d/train/000000.tar", f"{bucket}//d/train/000000.tar"):
        run("index", tars, f"{bucket}/d", "--overwrite", status=2)
    run("validate", f"{bucket}/d")


@pytest.mark.parametrize("duplicate", [shutil.copy, os.link])
def test_copies_of_a_datasets_tars_may_replace_it(real, duplicate):
    shutil.copytree(real / "train", "kept", copy_function=duplicate)
    before = hashes("kept")
    run("index", "kept", real, "--overwrite")
    assert hashes("kept") == before


def test_convert_keeps_a_source_among_the_destinations_files(real):
    shutil.copytree(builders.rows(real.parent).source, real / ".work")
    assert "is an input" in refused(real, "convert", real / ".work", real, "--overwrite")


def test_convert_keeps_a_file_that_its_source_links_to(tmp_path):
    made = builders.folder(tmp_path)
    dest = convert(made)
    caption = made.source / "set.0/take 0.txt"
    caption.unlink()
    caption.symlink_to(dest / "README.md")
    assert "take 0.txt is an input" in refused(tmp_path, "convert", made.source, dest, "--overwrite")


def test_copy_keeps_its_original(real):
    os.symlink("real", "latest")
    assert "the dataset itself" in refused(real, "copy", "real", "latest", "--overwrite")
    os.mkdir("other")
    os.symlink(real / "train", "other/train")
    assert "is an input" in refused(real, "copy", "real", "other", "--overwrite")


@pytest.mark.parametrize(
    "target, page",
    [
        ("real", "latest/dataset.json"),
        ("real", "real/train/000000.tar"),
        ("real/train/*.tar", "latest/train/000001.tar"),
    ],
)
def test_inspect_writes_no_page_over_what_it_describes(real, target, page):
    os.symlink("real", "latest")
    assert "is an input" in refused(real, "inspect", target, "--html", page)
