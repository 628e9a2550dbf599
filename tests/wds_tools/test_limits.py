"""Input past a limit is refused quickly and by name, and names stay text."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import yaml
from judges import run
from safetensors.torch import save_file

import wds_tools
from wds_tools.converting import matching
from wds_tools.format import shard_writer
from wds_tools.storage.patterns import expand_braces


@pytest.mark.parametrize(
    "pattern", ["{0..99999999999}", "{a,{5..-9999999999..2}}", "{a,b}" * 40, "{" * 500 + "a" + "}" * 500, "{a..z}" * 9]
)
def test_a_huge_brace_pattern_is_refused_unexpanded(pattern):
    assert "pattern" in run("validate", f"{pattern}.tar", status=2)


def test_a_wide_range_with_a_wide_step_is_no_huge_pattern():
    assert expand_braces("{0..9000000..3000000}{a,b}")[-2:] == ["9000000a", "9000000b"]


def test_an_empty_tensor_cannot_have_endless_steps(tmp_path):
    save_file({"x": torch.empty(0, 1 << 40)}, tmp_path / "a.safetensors")
    options = ["--time-axis", "x=1", "--span", 4]
    assert "holds no values" in run("convert", tmp_path / "a.safetensors", tmp_path / "d", *options, status=1)
    writer = wds_tools.DatasetWriter(tmp_path / "w", time_axis={"x": 1}, span=4)
    with pytest.raises(wds_tools.DataError, match="holds no values"), writer:
        writer.write("a", {"x": torch.empty(0, 1 << 40)})


@pytest.mark.parametrize("scores", [[1] * 200, range(200)])
def test_rows_that_share_an_id_are_each_looked_at_twice_on_an_append(tmp_path, monkeypatch, scores):
    table = pa.table({"id": ["film"] * 200, "score": scores, "x": [[float(row % 150)] for row in range(200)]})
    pq.write_table(table[:180], tmp_path / "a.parquet")
    run("convert", tmp_path / "a.parquet", tmp_path / "d")
    pq.write_table(table, tmp_path / "a.parquet")
    calls, digest = [], matching._meta_digest
    monkeypatch.setattr(matching, "_meta_digest", lambda *arguments: calls.append(1) or digest(*arguments))
    run("convert", tmp_path / "a.parquet", tmp_path / "d", "--append", "--workers", 1)
    assert len(wds_tools.open_dataset(tmp_path / "d").clips()) == 200 and len(calls) == 380


@pytest.mark.parametrize("meta", [dict.fromkeys(map(str, range(1025)), 1), {"text": "x" * 5000}], ids=["wide", "long"])
def test_skip_bad_leaves_out_a_clip_with_too_much_metadata(tmp_path, monkeypatch, meta):
    monkeypatch.setattr(shard_writer, "MAX_JSON_BYTES", 4000)
    (tmp_path / "s").mkdir()
    for name in "abc":
        save_file({"x": torch.ones(2)}, tmp_path / f"s/{name}.safetensors")
    (tmp_path / "s/b.json").write_text(json.dumps(meta))
    assert "b.safetensors" in run("convert", tmp_path / "s", tmp_path / "d", "--workers", 1, status=1)
    assert "b.safetensors" in run("convert", tmp_path / "s", tmp_path / "d", "--workers", 1, "--skip-bad")
    assert wds_tools.open_dataset(tmp_path / "d").clips()["clip"].to_pylist() == ["a", "c"]
    run("validate", tmp_path / "d")


def test_no_command_prints_a_names_control_characters(tmp_path):
    name = "a\x1b[2J\x07\x9b\r"
    source, dest = tmp_path / f"s{name}", tmp_path / f"d{name}"
    source.mkdir()
    save_file({"x": torch.ones(2)}, source / f"{name}.safetensors", {name: name})
    (source / f"bad{name}.safetensors").write_bytes(b"")
    output = run("convert", source, dest, status=1) + run("convert", source, dest, "--skip-bad")
    output += run("inspect", dest) + run("inspect", dest, name) + run("validate", dest, "--against", source, status=1)
    output += run("copy", dest, tmp_path / f"c{name}") + run("commit", dest, name, status=2)
    assert output.replace("\n", "").isprintable() and "\\x1b[2J" in output


@pytest.mark.parametrize("name", ["a\x7f", "b\x85c", "\x92", "d\u2028", "\ufeff", "\uffff", "e: [#", "😀", "f\n---\n"])
def test_the_card_is_yaml_that_keeps_a_columns_name(tmp_path, name):
    with wds_tools.DatasetWriter(tmp_path) as writer:
        writer.write("a", {"x": torch.ones(1)}, {name: 1})
    card = yaml.safe_load((tmp_path / "README.md").read_text().split("\n---\n")[0])
    assert card["dataset_info"]["features"][0]["struct"][-1]["struct"][0]["name"] == name
