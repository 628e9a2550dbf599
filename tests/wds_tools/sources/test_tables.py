"""Tables as Spark, Ray Data, Lance and people write them."""

import datetime as dt
import json
import pickle
import subprocess
import sys
from decimal import Decimal

import lance
import lance.arrow
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from judges import REPOSITORY, in_order, run, same

import wds_tools
from wds_tools.sources.arrow.paths import split_of


def rows(ids, **columns):
    return pa.table({"id": list(ids), "x": [[0.5, number] for number in range(len(ids))], **columns})


def save(root, files, **options):
    for name, table in files.items():
        (root / "s" / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(table, root / "s" / name, **options)


def convert(root, *options, status=0):
    return run("convert", root / "s", root / "d", "--workers", 1, *options, status=status)


def clips(root, split="train"):
    return wds_tools.open_dataset(root / "d").clips(split).to_pydict()


def kept(root, *where):
    return [batch["clip"][0] for batch in in_order(root / "d", where=list(where))]


SPLITS = {
    "train": ["latest.parquet", "contest/0.parquet", "interval.parquet", "train/test_0.parquet", "device=dev/0.pq"],
    "val": ["validation.parquet", "Valid/0.parquet", "split=valid/a=1/0.pq", "dev-001.parquet", "coco_val2017.pq"],
    "test": ["test.parquet", "data/test.snappy.parquet", "train/test.arrow", "test.lance/_versions", "a_test/0.pq"],
    "eval": ["eval.parquet"],
}


@pytest.mark.parametrize("split, path", [(split, path) for split, paths in SPLITS.items() for path in paths])
def test_a_path_names_its_split(split, path):
    assert split_of(path) == split


def test_partitions_come_back_with_their_types(tmp_path):
    table = rows("abc", year=[9, 10, None], place=["a/b=c", "é %", None], code=["007", "8", "9"])
    pq.write_to_dataset(table, tmp_path / "s", ["year", "place", "code"])
    save(tmp_path, {"_temporary/0/p.parquet": rows("z"), ".hidden.parquet": rows("y")})
    assert "_temporary" in convert(tmp_path)
    got = wds_tools.open_dataset(tmp_path / "d").clips().sort_by("clip")
    assert got.select(["year", "place", "code"]).to_pydict() == table.select(["year", "place", "code"]).to_pydict()


@pytest.mark.parametrize("log", ["_delta_log/0.json", "metadata/v1.metadata.json", ".hoodie/hoodie.properties"])
def test_a_table_with_a_log_is_refused_even_with_skip_bad(tmp_path, log):
    save(tmp_path, {"0.parquet": rows("a"), log: rows("a")})
    assert "Export its current rows" in convert(tmp_path, "--skip-bad", status=1)


def test_decimals_are_numbers_unless_that_would_lose_digits(tmp_path):
    long = [Decimal(10**30 + 1), Decimal(5)]
    save(tmp_path, {"0.parquet": rows("ab", score=[Decimal("9.5"), Decimal("10.25")], serial=long)})
    convert(tmp_path)
    assert clips(tmp_path)["score"] == [9.5, 10.25] and clips(tmp_path)["serial"] == list(map(str, long))
    for bound in (10, Decimal(10), "10"):
        assert kept(tmp_path, ("score", ">", bound)) == ["b"]


def test_int96_times_keep_their_year(tmp_path):
    times = [dt.datetime(1, 1, 1), dt.datetime(9999, 12, 31, 23, 59)]
    save(tmp_path, {"0.parquet": rows("ab", at=times)}, use_deprecated_int96_timestamps=True, store_schema=False)
    convert(tmp_path)
    assert clips(tmp_path)["at"] == times


def test_nanoseconds_need_no_pandas(tmp_path):
    nanoseconds = pa.array([1_000_001_999], pa.timestamp("ns", "Asia/Tokyo"))
    nested = pa.array([[{"took": 2001}]], pa.list_(pa.struct([("took", pa.duration("ns"))])))
    save(tmp_path, {"0.parquet": rows("a", at=nanoseconds, steps_taken=nested)})
    (tmp_path / "pandas.py").write_text("raise ImportError")
    script = f"import sys, shardify; sys.path.insert(0, {str(tmp_path)!r}); sys.exit(shardify.main(sys.argv[1:]))"
    command = [sys.executable, "-c", script, "convert", tmp_path / "s", tmp_path / "d"]
    subprocess.run(command, cwd=REPOSITORY, check=True, timeout=100)
    assert clips(tmp_path)["at"] == [dt.datetime(1970, 1, 1, 0, 0, 1, 1, dt.timezone.utc)]
    assert clips(tmp_path)["steps_taken"] == [[{"took": dt.timedelta(microseconds=2)}]]


@pytest.mark.parametrize("kind, far", [(pa.timestamp("ms"), 1 << 55), (pa.date32(), 1 << 30)])
def test_a_date_past_9999_names_its_row_and_column_and_can_be_skipped(tmp_path, kind, far):
    save(tmp_path, {"0.parquet": rows("abc", seen=pa.array([0, far, 0], kind))})
    assert "row 1: seen" in convert(tmp_path, status=1)
    convert(tmp_path, "--skip-bad")
    assert [batch["x"][0, 1].item() for batch in in_order(tmp_path / "d")] == [0, 2]


WANT = torch.arange(24.0).reshape(2, 3, 4)


def marked(name, note, column):
    marks = {"ARROW:extension:name": name, "ARROW:extension:metadata": note}
    return pa.table([column], schema=pa.schema([pa.field("x", column.type, metadata=marks)]))


def triplet(cells):
    return pa.table({"x_bytes": cells, "x_shape": [[3, 4]] * 2, "x_dtype": ["float32"] * 2})


FLAT, BYTES = WANT.flatten(1).tolist(), [each.numpy().tobytes() for each in WANT]
VARYING = pa.struct([("data", pa.large_list(pa.float32())), ("shape", pa.list_(pa.int64()))])
TENSOR_COLUMNS = {
    "dictionary": lambda: triplet(pa.array(BYTES).dictionary_encode()),
    "list views": lambda: pa.table({"x": pa.array(WANT.tolist(), pa.large_list_view(pa.list_view(pa.float32())))}),
    "ray 1": lambda: marked("ray.data.arrow_tensor", json.dumps([3, 4]), pa.array(FLAT, pa.list_(pa.float32()))),
    "ray 2, pickled shape": lambda: marked(
        "ray.data.arrow_tensor_v2", pickle.dumps((3, 4)), pa.array(FLAT, pa.large_list(pa.float32()))
    ),
    "ray, varying": lambda: marked(
        "ray.data.arrow_variable_shaped_tensor", "2", pa.array([(each, [3, 4]) for each in FLAT], VARYING)
    ),
}


@pytest.mark.parametrize("form", TENSOR_COLUMNS)
def test_these_columns_are_tensors(tmp_path, form):
    table = TENSOR_COLUMNS[form]()
    with pa.ipc.new_file(tmp_path / "s.arrow", table.schema) as writer:
        writer.write_table(table)
    run("convert", tmp_path / "s.arrow", tmp_path / "d")
    same(in_order(tmp_path / "d", batch_size=2)[0]["x"], WANT)


def test_a_pickle_in_place_of_a_shape_never_runs(tmp_path):
    class Makes:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    save(tmp_path, {"0.parquet": marked("ray.data.arrow_tensor", pickle.dumps(Makes()), pa.array(FLAT))})
    assert "cannot be read" in convert(tmp_path, status=1) and not (tmp_path / "ran").exists()


@pytest.mark.parametrize("version", ["2.0", "2.2"])
def test_lance_blobs_and_bfloat16_are_tensors(tmp_path, version):
    table = triplet(lance.blob_array(BYTES) if version == "2.2" else pa.array(BYTES, pa.large_binary()))
    if version == "2.0":
        blob = table.schema.field(0).with_metadata({"lance-encoding:blob": "true"})
        table = table.cast(table.schema.set(0, blob))
    halves = pa.FixedSizeListArray.from_arrays(lance.arrow.bfloat16_array(WANT.flatten().tolist()), 12)
    lance.write_dataset(table.append_column("y", halves), tmp_path / "s", data_storage_version=version)
    convert(tmp_path)
    same(in_order(tmp_path / "d", batch_size=2)[0], {"x": WANT, "y": WANT.flatten(1).bfloat16()})
