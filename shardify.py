"""The shardify command. It parses, calls and prints; each command imports only what it needs."""

import argparse
import importlib
import json
import os
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from wds_tools.errors import DataError
from wds_tools.units import printable

__all__ = ["main"]

Options = dict[str, Any]
_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+]*://.*", re.DOTALL)


class _UsageError(Exception):
    """It may repeat any argument, so it is printed like the other errors."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise _UsageError(f"{self.format_usage()}{self.prog}: error: {printable(message)}")


def _show(text: object, *, file: Any = None) -> None:
    print(printable(str(text), keep="\n"), file=file, flush=True)


def _show_problem(text: object, arguments: Sequence[str]) -> None:
    """Without the password or the signature of any URL among the arguments."""
    from wds_tools.storage.base import redact

    message = str(text)
    for url in filter(None, map(_URL.search, arguments)):
        for spelling in (str, printable, lambda text: repr(text)[1:-1]):
            message = message.replace(spelling(url[0]), spelling(redact(url[0])))
    _show(message, file=sys.stderr)


def _convert(options: Options) -> object:
    from wds_tools.converting.run import convert
    from wds_tools.sources.user_code import NamedFunction

    if name := options.pop("dataset"):
        options["source"] = NamedFunction(name)
    return convert(**options)


def _commit(options: Options) -> object:
    from wds_tools.writing.commit import commit

    return commit(**options)


def _abandon(options: Options) -> object:
    from wds_tools.writing.commit import abandon

    return abandon(**options)


def _validate(options: Options) -> object:
    from wds_tools.sources.user_code import NamedFunction
    from wds_tools.validating.run import InvalidError, validate

    if name := options.pop("dataset"):
        if options["against"]:
            raise ValueError("--against and --dataset each name the source. Pass one of them.")
        options["against"] = NamedFunction(name)
    as_json = options.pop("json")
    try:
        report = validate(**options)
    except InvalidError as invalid:
        report = invalid.report
    _show(json.dumps(report.to_json(), indent=1) if as_json else report)
    return 0 if report.ok else 1


def _inspect(options: Options) -> object:
    from wds_tools.inspecting.run import inspect

    return inspect(as_json=options.pop("json"), **options)


def _index(options: Options) -> object:
    from wds_tools.editing.indexing import index

    return index(**options)


def _copy(options: Options) -> object:
    from wds_tools.editing.copying import copy_dataset

    return copy_dataset(**options)


def _export(options: Options) -> object:
    from wds_tools.editing.exporting import export

    return export(**options)


def _stats(options: Options) -> object:
    from wds_tools.inspecting.statistics import stats

    as_json = options.pop("json")
    found = stats(**options)
    return json.dumps(found.to_json()) if as_json else found


def _conditions(texts: list[str] | None) -> list[Any] | None:
    from wds_tools.dataset.where import parse_condition

    return list(map(parse_condition, texts)) if texts else None


def _editing(step: Callable[[Any, Options], None]) -> Callable[[Options], object]:
    def run(options: Options) -> object:
        from wds_tools.editing.change import edit

        with edit(options.pop("location"), dry_run=options.pop("dry_run")) as change:
            step(change, options)
        return change.summary

    return run


def _add(change: Any, options: Options) -> None:
    columns = options.pop("columns")
    tensors = options.pop("tensors")
    on = options.pop("on")
    if columns is not None:
        change.add_columns(columns, on=on or "clip", **options)
    elif on or options["encoding"] or options["update"]:
        raise ValueError("--on, --update and --encoding go with --columns. Tensors are joined by clip id.")
    else:
        change.add_tensors(tensors, replace=options["replace"])


def _drop(change: Any, options: Options) -> None:
    change.drop(where=_conditions(options.pop("where")), **options)


def _split(change: Any, options: Options) -> None:
    pairs = options.pop("fractions")
    clips = options.pop("clips")
    where = _conditions(options.pop("where"))
    bare_names = [name for name, fraction in pairs if fraction is None]
    if len(dict(pairs)) < len(pairs):
        raise ValueError("A split is named twice.")
    if len(bare_names) != bool(clips or where) or (where and len(pairs) > 1):
        raise ValueError("A split should look like val=0.02, or like val with either --clips or --where.")
    if where:
        change.split(bare_names[0], where=where, **options)
    else:
        change.split(dict(pairs) | dict.fromkeys(bare_names, clips), **options)


def _fraction(text: str) -> tuple[str, float | None]:
    name, has_fraction, fraction = text.partition("=")
    try:
        return name, float(fraction) if has_fraction else None
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} should look like val=0.02") from None


def _revert(change: Any, options: Options) -> None:
    change.revert(**options)


def _log(options: Options) -> object:
    from wds_tools.editing.history import log

    return log(**options)


def _repack(options: Options) -> object:
    from wds_tools.editing.repacking import repack

    return repack(where=_conditions(options.pop("where")), **options)


def _from_loaders(name: str) -> Callable[[Options], object]:
    def run(options: Options) -> object:
        try:
            module = importlib.import_module(f"loaders.commands.{name}")
        except ModuleNotFoundError as error:
            if error.name != "loaders.commands":
                raise
            raise ValueError("Another module named loaders hides ours. Take its folder off PYTHONPATH.") from None
        return getattr(module, name)(**options)

    return run


def _add_layout_options(parser: argparse.ArgumentParser) -> None:
    from wds_tools.sources import LAYOUTS, flag
    from wds_tools.sources.base import Layout, options_of

    parser.add_argument("--layout", metavar="NAME", help=f"{', '.join(LAYOUTS)} (default: detected)")
    common = options_of(Layout)  # type: ignore[type-abstract]
    for name, field in common.items():
        parser.add_argument(flag(name), metavar=field.metadata["metavar"], help=field.metadata["about"])
    added = set()
    for layout, source in LAYOUTS.items():
        group = parser.add_argument_group(f"options of {layout}")
        repeated = []
        for name, field in options_of(source).items():
            if name in common:
                continue
            if name in added:
                repeated.append(flag(name))
                group.description = f"also {', '.join(repeated)}, as above"
                continue
            added.add(name)
            about = field.metadata
            if about.get("switch"):
                group.add_argument(flag(name), action="store_true", default=None, help=about["about"])
                continue
            default = "" if field.default in (None, ()) else f" (default: {field.default})"
            action = "append" if about.get("repeated") else "store"
            group.add_argument(
                flag(name), action=action, type=about["parse"], metavar=about["metavar"], help=about["about"] + default
            )


def _add_writing_options(add: Callable[..., object]) -> None:
    add("--shard-size", metavar="SIZE", help="the size to aim for (default: 512MB)")
    add("--span", type=int, metavar="N", help="steps of the main tensor in a sample (default: the layout's choice)")
    add("--shrink", action="store_true", help="store in fewer bytes what can be, with the same batches")
    add("--cast", action="append", metavar="NAME=DTYPE", help="store a float32 tensor as bfloat16 or float16, rounded")
    add("--workers", type=int, metavar="N", help="processes (default: one a core, as far as memory allows)")
    add("--skip-bad", action="store_true", help="leave out and list clips whose data is at fault")
    add("--append", action="store_true", help="add the clips that the dataset at DEST lacks")
    add("--overwrite", action="store_true", help="replace the dataset at DEST; other files there stay")
    add("--dry-run", action="store_true", help="print the plan and write nothing")
    add("--ray", metavar="ADDRESS", help="run the tasks on Ray: auto, HOST:PORT, or local to start one")
    add("--part", metavar="I/N", help="write one share of N, counted from 0 or 1; then run commit")


def _add_editing_commands(command: Callable[..., argparse.ArgumentParser]) -> None:
    def editing(name: str, step: Callable[[Any, Options], None], about: str, example: str) -> argparse.ArgumentParser:
        parser = command(name, _editing(step), about, example)
        parser.add_argument("location", metavar="DATASET")
        parser.add_argument("--dry-run", action="store_true", help="say what would change, and write nothing")
        return parser

    where: Options = {
        "action": "append",
        "metavar": "CONDITION",
        "help": "such as 'score < 0.3'; if several, all must hold",
    }
    encoding: Options = {"metavar": "NAME", "help": "of a text file that is not Unicode, such as cp1251"}

    parser = editing("add", _add, "Add columns or tensors, without touching a tar.", "latents --columns scores.csv")
    either = parser.add_mutually_exclusive_group(required=True).add_argument
    either("--columns", metavar="FILE", help="CSV, JSON Lines or Parquet")
    either("--tensors", metavar="DATASET", help="a dataset with the same clip ids")
    add = parser.add_argument
    add("--on", metavar="THEIRS=OURS", help="the file's column and the dataset's, or one name for both (default: clip)")
    add("--update", action="store_true", help="change existing columns only in the clips that have a row")
    add("--replace", action="store_true", help="replace columns or tensors of the same name")
    add("--encoding", **encoding)

    add = editing("drop", _drop, "Drop clips, columns or tensors.", "latents --where 'score < 0.3'").add_argument
    add("--where", **where)
    add("--clips", metavar="FILE", help="an id or a key on each line, or a table with a clip column")
    add("--columns", nargs="+", action="extend", metavar="NAME")
    add("--tensors", nargs="+", action="extend", metavar="NAME")
    add("--encoding", **encoding)

    parser = editing("split", _split, "Hold some train clips out.", "latents val=0.02 --group-by video")
    add = parser.add_argument
    add("fractions", nargs="+", type=_fraction, metavar="SPLIT[=FRACTION]")
    either = parser.add_mutually_exclusive_group().add_argument
    either("--clips", metavar="FILE", help="the clips of the split that has no fraction, listed as for drop")
    either("--where", **where)
    add("--encoding", **encoding)
    add(
        "--group-by",
        metavar="COLUMN",
        help="clips with one value of it stay together (default: the source video, if known)",
    )
    add("--seed", type=int, default=0, metavar="N", help="(default: 0)")

    command("log", _log, "List a dataset's revisions.", "latents").add_argument("location", metavar="DATASET")

    add = editing("revert", _revert, "Make a new revision that equals an earlier one.", "latents 1").add_argument
    add("revision", type=int, metavar="N")

    about = "Merge, subset, reshard or shuffle datasets into new tars, with their edits."
    add = command("repack", _repack, about, "january february both --shuffle 0").add_argument
    add("sources", nargs="+", metavar="DATASET")
    add("dest", metavar="DEST", help="a new folder or URL")
    add("--where", action="append", metavar="CONDITION", help="keep only clips that match, as in 'score >= 0.3'")
    add("--shuffle", type=int, metavar="SEED", help="write the clips in a random order")
    add("--by-shape", action="store_true", help='store clips of one shape together, for shuffle="blocks" with buckets')
    _add_writing_options(add)


def _parser(arguments: Sequence[str]) -> argparse.ArgumentParser:
    def settings(about: str, example: str) -> dict[str, Any]:
        shape = {"formatter_class": argparse.RawDescriptionHelpFormatter, "allow_abbrev": False}
        return {"description": about, "epilog": f"example:\n  shardify {example}", **shape}

    about = "Turn latents into WebDataset shards, and check them. A location is a path or a URL."
    parser = _Parser(
        "shardify", **settings(f"{about}\nExit 0: fine. 1: the data or the store is at fault. 2: the call is.", "demo")
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Callable[[Options], object], about: str, example: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=about, **settings(about, f"{name} {example}"))
        added.set_defaults(run=run)
        return added

    convert = command(
        "convert",
        _convert,
        "Write a source as shards. Run it again to go on after a crash.",
        "train_cache s3://bucket/latents",
    )
    add = convert.add_argument
    if not any(each.partition("=")[0] == "--dataset" for each in arguments):
        add("source", metavar="SOURCE", help="a folder, or for audio a manifest")
    add("dest", metavar="DEST", help="a new folder or URL")
    add("--dataset", metavar="MODULE:FUNCTION", help="in place of SOURCE: a function that returns a torch Dataset")
    add("--id", metavar="KEY", help="the key of a Dataset's items that holds their ids (default: their numbers)")
    _add_writing_options(add)
    if "convert" in arguments[:1]:
        _add_layout_options(convert)

    add = command(
        "commit",
        _commit,
        "Finish a conversion after every --part has run, or name the ranks that a writer waits for.",
        "s3://bucket/latents",
    ).add_argument
    add("dest", metavar="DEST")

    about = "Delete an unfinished write, with what its ranks have closed. The dataset stays."
    command("abandon", _abandon, about, "s3://bucket/latents").add_argument("dest", metavar="DEST")

    _add_editing_commands(command)

    target = {"metavar": "TARGET", "help": "a dataset, a tar, a folder of tars, a glob or a brace pattern"}
    add = command(
        "validate", _validate, "Check a dataset, or anyone's tars.", "latents --values --against train_cache"
    ).add_argument
    add("target", **target)  # type: ignore[arg-type]
    add("--quick", action="store_true", help="use sizes and the index only")
    add("--values", action="store_true", help="also find NaN, Inf, all-zero tensors and odd shapes")
    add("--against", metavar="SOURCE", help="also prove that every tensor equals the source's")
    add("--dataset", metavar="MODULE:FUNCTION", help="the same, for the torch Dataset that this function returns")
    add("--encoding", metavar="NAME", help="of the source's text files (default: the one it was converted with)")
    add("--workers", type=int, metavar="N", help="processes (default: one a core)")
    add("--json", action="store_true", help="print the report as JSON")

    add = command(
        "inspect", _inspect, "Show what a dataset, or one sample, holds.", "latents --html latents.html"
    ).add_argument
    add("target", **target)  # type: ignore[arg-type]
    add("key", metavar="KEY", nargs="?", help="a sample's key, or a clip's id")
    add("--json", action="store_true", help="print JSON")
    add("--html", metavar="FILE", help="also write a page with charts and pictures")

    add = command(
        "index", _index, "Adopt tars where they lie, or rebuild a dataset's index.", "'shard-{000..099}.tar' adopted"
    ).add_argument
    add("tars", metavar="TARS", help="a folder, a glob or a brace pattern; or a dataset")
    add("dest", metavar="DEST", nargs="?", help="where the index of adopted tars goes")
    add(
        "--columns",
        action="store_true",
        help="make metadata of .json, .cls and .txt, and tensors of .npy and .safetensors",
    )
    add(
        "--time-axis",
        action="append",
        metavar="NAME=AXIS",
        help="a tensor's time axis; the first named is the main one",
    )
    add("--encoding", metavar="NAME", help="of .txt and .cls members that are not Unicode, such as cp1251")
    add("--overwrite", action="store_true", help="replace the dataset at DEST")

    add = command(
        "copy", _copy, "Upload or download a dataset, checked and resumable.", "latents s3://bucket/latents"
    ).add_argument
    add("location", metavar="DATASET")
    add("dest", metavar="DEST")
    add("--overwrite", action="store_true", help="replace the dataset at DEST")

    add = command("stats", _stats, "Find a tensor's mean and spread for each channel.", "latents video").add_argument
    add("dataset", metavar="DATASET")
    add("tensor", metavar="TENSOR")
    add("--axis", type=int, default=0, metavar="N", help="whose indexes are told apart (default: 0)")
    add("--split", default="train", help="or shared/NAME (default: train)")
    add("--workers", type=int, metavar="N", help="processes (default: one a core)")
    add("--json", action="store_true", help="print JSON")

    add = command("export", _export, "Write whole clips as plain files or tars.", "latents files").add_argument
    add("dataset", metavar="DATASET")
    add("dest", metavar="DEST", help="a new folder or URL")
    add("--to", default="files", metavar="FORM", help="files or webdataset (default: files)")
    add("--workers", type=int, metavar="N", help="processes (default: one a core)")

    add = command(
        "bench",
        _from_loaders("bench"),
        "Measure how fast this machine loads a dataset, stage by stage.",
        "latents --batch-size 4",
    ).add_argument
    add("location", metavar="DATASET")
    add("--split", help="(default: the first)")
    add("--batch-size", type=int, default=1, metavar="N", help="(default: 1)")
    add("--workers", type=int, default=0, metavar="N", help="DataLoader workers (default: 0)")
    add("--device", help="such as cuda (default: none)")
    add("--seconds", type=float, default=2.0, metavar="S", help="time for each stage (default: 2)")

    add = command(
        "demo", _from_loaders("demo"), "Make a small source, convert it, validate it and load it.", "playground"
    ).add_argument
    add("folder", metavar="DIR", nargs="?", help="a new folder to keep the files in (default: a temporary one)")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        options = vars(_parser(arguments).parse_args(arguments))
    except _UsageError as error:
        _show_problem(error, arguments)
        sys.exit(2)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: _show_problem(f"Warning: {message}", arguments)
            result = options.pop("run")(options)
        if not isinstance(result, int):
            _show(result)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (DataError, OSError, ValueError) as error:
        _show_problem(f"shardify: {error}", arguments)
        return 2 if isinstance(error, ValueError) else 1
    except KeyboardInterrupt:
        print("shardify: stopped. Run the same command again to go on.", file=sys.stderr)
        return 130
    return result if isinstance(result, int) else 0


if __name__ == "__main__":
    sys.exit(main())
