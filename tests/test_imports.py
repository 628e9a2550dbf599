"""Imports run one way, and the engine knows no layout."""

import ast

import pytest
from judges import REPOSITORY


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(
    ("files", "forbidden", "exempt"),
    [
        ("wds_tools/**/*.py", ("loaders", "shardify", "benchmarks"), ()),
        ("loaders/**/*.py", ("shardify", "benchmarks"), ()),
        ("loaders/**/*.py", ("wds_tools.sources",), ("stream_spans.py",)),
        ("wds_tools/**/*.py", ("torch",), ("torch_files.py", "tensors.py", "to_torch.py")),  # the second if given one
        ("wds_tools/format/*.py", ("wds_tools.converting", "wds_tools.sources", "wds_tools.validating"), ()),
        ("loaders/order/*.py", ("torch", "wds_tools", "os", "random"), ()),
        ("loaders/planning/*.py", ("wds_tools.storage", "os"), ()),
        ("loaders/recipes/**/*.py", ("loaders.reading", "wds_tools.storage"), ()),
    ],
)
def test_imports_run_one_way(files, forbidden, exempt):
    found = {(path.name, name) for path in REPOSITORY.glob(files) for name in imported_by(path)}
    assert found
    assert not {(file, name) for file, name in found if name.startswith(forbidden) and file not in exempt}


# From the bottom up. The files of `loaders` itself, `state` and `adapters` stand on all of them.
FOLDERS = ["order", "planning", "reading", "recipes", "delivery", "examples"]


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_folder_of_loaders_imports_only_those_below_it(folder):
    imported = {name for path in REPOSITORY.glob(f"loaders/{folder}/**/*.py") for name in imported_by(path)}
    used = {name.split(".")[1] for name in imported if name.startswith("loaders.")}
    assert folder in used and used <= {"compat", "ranks", "sharing", *FOLDERS[: FOLDERS.index(folder) + 1]}


STAGES = ["storage", "format", "dataset", "writing", "sources", "converting"]


@pytest.mark.parametrize("folder", STAGES)
def test_a_folder_of_wds_tools_imports_only_those_below_it(folder):
    imported = {name for path in REPOSITORY.glob(f"wds_tools/{folder}/**/*.py") for name in imported_by(path)}
    used = {name.split(".")[1] for name in imported if name.startswith("wds_tools.")}
    folders = {name for name in used if (REPOSITORY / "wds_tools" / name).is_dir()}
    assert folder in folders and folders <= set(STAGES[: STAGES.index(folder) + 1])


def test_only_compat_reaches_into_another_objects_private_names():
    reaching = set()
    for path in REPOSITORY.glob("loaders/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            is_private = isinstance(node, ast.Attribute) and node.attr.startswith("_") and not node.attr.endswith("__")
            if is_private and getattr(node.value, "id", "") != "self" and node.attr != "_replace":  # NamedTuple's
                reaching.add(path.name)
    assert reaching == {"compat.py"}
