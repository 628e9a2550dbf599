"""examples/encode_clips.py, with its real models, under torchrun and with a kill."""

import os
import re
import runpy
import signal
import subprocess
import sys
import time

import pytest
import torch
from judges import REPOSITORY, in_order, run

import loaders
import wds_tools
from benchmarks.children import processes
from benchmarks.servers import free_port

pytestmark = pytest.mark.integration
EXAMPLE = REPOSITORY / "examples/encode_clips.py"
DOWNLOAD = """
import sys, huggingface_hub
for name in sys.argv[1:]:
    print(huggingface_hub.snapshot_download(name, allow_patterns=["*.json", "model.safetensors"]))
"""


def download(*names):
    """Into the user's own cache, so that it happens once."""
    online = {name: value for name, value in os.environ.items() if name not in ("HF_HUB_OFFLINE", "XDG_CACHE_HOME")}
    return subprocess.check_output([sys.executable, "-c", DOWNLOAD, *names], env=online, text=True, timeout=400).split()


def torchrun(*arguments):
    where = ["--master-addr", "127.0.0.1", "--master-port", free_port(), "--nproc-per-node", 2]
    return list(map(str, [sys.executable, "-m", "torch.distributed.run", *where, EXAMPLE, *arguments]))


@pytest.mark.timeout(900)
def test_two_ranks_survive_a_kill_and_a_second_pass_adds_captions(tmp_path):
    import transformers

    dino, t5 = download("facebook/dinov2-small", "google-t5/t5-small")
    example, clips, dest = runpy.run_path(str(EXAMPLE)), tmp_path / "clips", tmp_path / "latents"
    example["make_sample"](clips, 24)
    frames = ["frames", clips, dest, "--model", dino, "--size", 112, "--shard-size", "500kB"]

    with subprocess.Popen(torchrun(*frames)) as job:
        deadline = time.monotonic() + 200
        while len(list(dest.glob(".work/*/*.receipt"))) < 3 and job.poll() is None and time.monotonic() < deadline:
            time.sleep(0.01)
        for pid in list(processes(job.pid)):
            os.kill(pid, signal.SIGKILL)
    assert re.search("rank [01]", run("commit", dest, status=1))

    output = subprocess.check_output(torchrun(*frames), text=True, timeout=200)
    assert 0 < sum(map(int, re.findall(r"(\d+) of 12 clips", output))) <= 21
    subprocess.run(torchrun("captions", dest, tmp_path / "t5", "--model", t5), check=True, timeout=200)
    run("add", dest, "--tensors", tmp_path / "t5")
    assert not wds_tools.validate(dest, values=True).warnings

    batches = in_order(dest, loaders.Windows())
    assert sorted(batch["clip"][0] for batch in batches) == [f"clip{number:04d}" for number in range(24)]
    vision, text = transformers.AutoModel.from_pretrained(dino), transformers.T5EncoderModel.from_pretrained(t5)
    tokenizer = transformers.AutoTokenizer.from_pretrained(t5)
    for batch in batches[::5]:
        path = clips / batch["clip"][0]
        with torch.inference_mode():
            patches = vision(pixel_values=example["pixels_of"](path.with_suffix(".npy"), 112)).last_hidden_state[:, 1:]
            words = text(**tokenizer(path.with_suffix(".txt").read_text(), return_tensors="pt")).last_hidden_state
        torch.testing.assert_close(batch["patches"][0].float(), patches, atol=0.02, rtol=0.01)
        torch.testing.assert_close(batch["text"][batch["text_mask"]].float(), words[0], atol=0.02, rtol=0.01)
