import os
import re
import shlex
import subprocess
import sys

import builders
import pytest
from judges import COMMAND, REPOSITORY, run

import shardify
import wds_tools
from loaders.reading.kernel import Kernel

COMMANDS = ["convert", "commit", "validate", "inspect", "index", "copy", "bench", "demo"]


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example_that_parses(command):
    assert command in run("--help")
    words = shlex.split(re.search(r"example:\n  shardify (.*)", run(command, "--help"))[1])
    assert words[0] == command and shardify._parser(words).parse_args(words).run


def test_help_imports_nothing_heavy():
    imports = subprocess.run([sys.executable, "-X", "importtime", COMMAND[1], "--help"], capture_output=True, text=True)
    assert "argparse" in imports.stderr and not re.search(r"\| +(numpy|pyarrow|torch|boto3)\b", imports.stderr)


def test_output_is_quiet_and_plain_off_a_terminal(tmp_path):
    for words in (["convert", builders.rows(tmp_path).source, tmp_path / "dest"], ["validate", tmp_path / "dest"]):
        done = subprocess.run([*COMMAND, *words], capture_output=True, check=True, timeout=60)
        assert done.stdout and not done.stderr and not re.search(rb"[\r\x1b]", done.stdout)


def test_the_demo_keeps_its_files_and_never_writes_over_them(tmp_path):
    assert "each equal to its source" in run("demo", tmp_path)
    assert "Choose another DIR" in run("demo", tmp_path, status=2)
    assert wds_tools.validate(tmp_path / "shards", against=tmp_path / "train_cache").ok


def test_bench_names_the_slowest_stage_of_every_layout(tmp_path):
    for layout, (source, options) in builders.every_layout(tmp_path).items():
        wds_tools.convert(source, tmp_path / layout, workers=1, **options)
        output = run("bench", tmp_path / layout, "--batch-size", 4, "--seconds", 0.02, "--device", "cpu")
        shares = {stage: int(share) for stage, share in re.findall(r"(\w+) +[\d.]+ ms +(\d+)%", output)}
        assert list(shares) == ["plan", "fetch", "check", "assemble", "device"] and 97 <= sum(shares.values()) <= 103
        assert f"Read with {Kernel()}, checksums on" in output
        assert shares[re.search(r"slowest stage is (\w+)", output)[1]] == max(shares.values())


def test_a_module_named_loaders_does_not_stop_the_commands(tmp_path):
    (tmp_path / "loaders.py").write_text("")
    source, dest = builders.rows(tmp_path).source, tmp_path / "dest"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (tmp_path, REPOSITORY)))}
    for *words, status in (["convert", source, dest, 0], ["validate", dest, 0], ["inspect", dest, 0], ["demo", 2]):
        command = [sys.executable, "-m", "shardify", *words]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=60)
        assert done.returncode == status, done.stderr
    assert "hides ours" in done.stderr and "Traceback" not in done.stderr
