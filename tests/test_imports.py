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
        ("loaders/*.py", ("wds_tools.sources",), ()),
        ("wds_tools/**/*.py", ("torch",), ("teacher_latents.py", "tensors.py")),  # the second if given a tensor
        ("wds_tools/format/*.py", ("wds_tools.converting", "wds_tools.sources", "wds_tools.validating"), ()),
        ("loaders/order.py", ("torch", "wds_tools", "os", "random"), ()),
        ("loaders/recipes/*.py", ("loaders.reading", "loaders.assembly", "wds_tools.storage"), ()),
    ],
)
def test_imports_run_one_way(files, forbidden, exempt):
    found = {(path.name, name) for path in REPOSITORY.glob(files) for name in imported_by(path)}
    assert found
    assert not {(file, name) for file, name in found if name.startswith(forbidden) and file not in exempt}
