"""The page of `inspect --html`, as a real browser lays it out on a wide screen and on a phone."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest
import torch
from judges import run

import wds_tools

BROWSER = next(filter(shutil.which, ("chromium", "chromium-browser", "google-chrome")), None)
pytestmark = [pytest.mark.integration, pytest.mark.skipif(not BROWSER, reason="needs Chromium")]

MARKUP = "</pre><script>document.title='ran'</script><img src=x onerror=alert(1)><marquee>"
LONG = "a_very_long_name_" * 12
# The page allows no script, so another page holds it in a frame and measures it.
HOLDER = """<iframe src="page.html" style="width:WIDTHpx;height:800px;border:0"></iframe><pre id=found></pre><script>
onload = () => {
  const page = frames[0].document, boxes = name => [...page.querySelectorAll(name)].map(e => e.getBoundingClientRect());
  found.textContent = JSON.stringify({
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    cardsAbreast: new Set(boxes("section").map(box => box.left)).size,
    longestBars: [...page.querySelectorAll(".bars")].map(
      card => Math.max(...[...card.querySelectorAll(".bar")].map(bar => bar.offsetWidth))),
    pictures: [...page.images].map(image => image.naturalWidth),
    tags: [...new Set([...page.querySelectorAll("*")].map(e => e.localName))],
    added: [...page.querySelectorAll(".added")].map(e => e.previousSibling.textContent.replace(/^,/, "").trim()),
    title: page.title,
    text: page.body.innerText,
  });
};
</script>"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("page")
    with (
        wds_tools.DatasetWriter(root / "<b>clips", time_axis={"video": 1}) as clips,
        wds_tools.DatasetWriter(root / "more") as more,
    ):
        for number in range(12):
            video = torch.randn(4, 5 + number, 8, 6 if number % 3 else 16)
            clips.write(f"{MARKUP}{number}", {"video": video, LONG: torch.ones(2)}, {"caption": MARKUP + LONG})
            more.write(f"{MARKUP}{number}", {MARKUP: torch.ones(3)})
    with wds_tools.edit(root / "<b>clips") as change:
        change.add_columns({"clip": [f"{MARKUP}0"], f"score{MARKUP}": [0.5]})
        change.add_tensors(root / "more")
    run("drop", root / "<b>clips", "--where", "steps < 7")
    run("revert", root / "<b>clips", 2)
    run("inspect", root / "<b>clips", "--html", root / "page.html")
    return root


def laid_out(folder, width):
    (folder / "holder.html").write_text(HOLDER.replace("WIDTH", str(width)))
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    quiet += ["--no-first-run", "--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={folder}/profile{width}"]
    if os.geteuid() == 0:
        quiet.append("--no-sandbox")
    command = [BROWSER, "--headless", "--disable-gpu", "--allow-file-access-from-files", *quiet, "--dump-dom"]
    shown = subprocess.run([*command, (folder / "holder.html").as_uri()], capture_output=True, text=True, timeout=90)
    return json.loads(html.unescape(re.search(r'<pre id="found">(.*?)</pre>', shown.stdout, re.S)[1]))


@pytest.mark.parametrize("width, cards_abreast", [(1280, 3), (340, 1)])
def test_the_page_fits_shows_the_edits_and_keeps_text_as_text(folder, width, cards_abreast):
    page = laid_out(folder, width)
    assert page["overflow"] == 0 and page["cardsAbreast"] == cards_abreast
    assert min(page["longestBars"]) > 40 and len(page["pictures"]) == 3 and all(page["pictures"])

    assert page["added"] == [MARKUP, f"score{MARKUP}"]
    assert re.search(r"Buckets by the shape of video\s+float32 \[4, T, 8, 6\]\s+8\s+.*16\]\s+4", page["text"])
    assert re.search(r"Went back to revision 2.*Dropped 2 clips.* reverted.*Added.*Wrote 12", page["text"], re.S)

    assert page["title"] == "<b>clips" and not {"script", "marquee"} & set(page["tags"])
    assert f"{MARKUP}11" in page["text"] and MARKUP + LONG in page["text"]
