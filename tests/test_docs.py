"""The manual's snippets run, in order, and its links lead somewhere."""

import re
import shlex
import shutil
import subprocess
import sys
import types

import builders
import numpy as np
import pytest
import torch
import trainer_caches
import webdataset as wds
from judges import REPOSITORY, run

import loaders
import wds_tools

PAGES = [REPOSITORY / "README.md", REPOSITORY / "CONTRIBUTING.md", *sorted(REPOSITORY.glob("docs/*.md"))]
WITH_SNIPPETS = [page for page in PAGES if re.search(r"^```(sh|python)$", page.read_text("utf-8"), re.M)]
WITH_SNIPPETS.remove(REPOSITORY / "docs/frameworks.md")  # test_framework_snippets.py runs those


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """What the pages take for granted."""
    root = tmp_path_factory.mktemp("docs")
    run("demo", root)
    builders.rows(root).source.rename(root / "parquet_rows")
    wds_tools.convert(root / "parquet_rows", root / "rows", workers=1)
    builders.latent_table(root).source.rename(root / "bora")
    builders.folder(root).source.rename(root / "clips")
    builders.teacher(root)
    builders.audio(root)
    trainer_caches.musubi(root / "musubi_cache")
    wds_tools.convert(root / "musubi_cache", root / "scored", workers=1)
    clips = wds_tools.open_dataset(root / "scored").clips()["clip"].to_pylist()
    (root / "scores.csv").write_text("clip,score\n" + "".join(f"{clip},{n / 4}\n" for n, clip in enumerate(clips)))
    trainer_caches.sd_scripts(root / "kohya_images")
    trainer_caches.ltx(root / "ltx_data")
    trainer_caches.save_torch(root / "diffsynth_cache/0/0.pth", ({"input_latents": torch.ones(1, 2)}, {}, {}))
    (root / "tars").mkdir()
    with wds.ShardWriter(f"{root}/tars/shard-%03d.tar", maxcount=3, verbose=0) as writer:
        for number in range(6):
            sample = {"json": {"score": number / 6}, "txt": "a cat", "npy": np.zeros((2, 9, 4), np.float16)}
            writer.write({"__key__": f"s{number}", "png": np.zeros((8, 8, 3), np.uint8), **sample})
    return root


def run_page(page, files, folder, bucket, monkeypatch, *, heavy=False):
    monkeypatch.chdir(shutil.copytree(files, folder / "here"))
    if page.stem == "layouts":
        shutil.rmtree("rows")
    monkeypatch.setitem(sys.modules, "snippets", module := types.ModuleType("snippets"))
    ran = 0
    for kind, text in re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S):
        text = text.replace("s3://bucket", bucket)
        if kind == "python" and (heavy or "import wids" not in text):
            exec(compile(text, page.name, "exec"), vars(module))
            ran += 1
            for value in list(vars(module).values()):
                if isinstance(value, loaders.ShardDataset | loaders.Mix):
                    assert next(iter(loaders.Loader(value)))["__key__"]
        for words in (shlex.split(line, comments=True) for line in text.splitlines() if kind == "sh"):
            if words[0] == "shardify":
                ran += bool(run(*words[1:]))
            elif words[0] == "tar":
                ran += bool(subprocess.check_output(words))
    return ran


@pytest.mark.parametrize("page", WITH_SNIPPETS, ids=lambda page: page.stem)
def test_snippets_run(page, files, tmp_path, bucket, monkeypatch):
    assert run_page(page, files, tmp_path, bucket, monkeypatch)


@pytest.mark.integration
def test_the_lines_for_other_readers_run(files, tmp_path, bucket, monkeypatch):
    assert run_page(REPOSITORY / "docs/format.md", files, tmp_path, bucket, monkeypatch, heavy=True) == 4


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            titles = [re.sub(r"\]\(.*\)", "", title) for title in titles]
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def test_the_errors_that_are_explained_exist():
    page = (REPOSITORY / "docs/troubleshooting.md").read_text("utf-8")
    explained = re.findall(r"^\| `([^`]*)` \|", page.partition("## What an error means")[2], re.M)
    files = [*REPOSITORY.glob("wds_tools/**/*.py"), *REPOSITORY.glob("loaders/**/*.py")]
    source = "".join(path.read_text("utf-8") for path in files)
    assert explained and not [message for message in explained if message not in source]


def test_the_reference_has_every_flag():
    pages = {page.stem: page.read_text("utf-8") for page in PAGES}
    reference, layouts = pages["reference"], pages["layouts"] + pages["trainers"]
    for command in re.findall(r"^    (\w+)  ", run("--help"), re.M):
        (line,) = (line for line in reference.splitlines() if line.startswith(f"| `{command} "))
        for flag in set(re.findall(r"^  (--[\w-]+)", run(command, "--help"), re.M)):
            assert f"`{flag}" in line + layouts * (command == "convert")
