"""`help()` explains every argument of what users call, and the reference page names the same arguments."""

import inspect
import re

import pytest
from judges import REPOSITORY

import loaders
import wds_tools

MODULES = [wds_tools, loaders, loaders.flow, loaders.parts]
NAMES = {name: getattr(module, name) for module in MODULES for name in module.__all__}
CALLED = {name: each for name, each in NAMES.items() if callable(each) and name not in ("DataError", "Source")}
METHODS = {
    wds_tools.DatasetWriter: ["write", "share"],
    type(wds_tools.edit("anywhere")): ["add_columns", "add_tensors", "drop", "split", "revert"],
    loaders.ShardDataset: ["fetch", "as_map", "shared", "decode", "set_epoch", "load_state_dict"],
    loaders.Loader: ["set_epoch", "load_state_dict", "seek", "with_epoch", "decode", "stats"],
    loaders.Mix: ["set_weights"],
}
CALLED |= {f"{owner.__name__}.{name}": getattr(owner, name) for owner, names in METHODS.items() for name in names}


def arguments_of(function):
    return [name for name in inspect.signature(function).parameters if name != "self"]


@pytest.mark.parametrize("name", CALLED)
def test_each_argument_is_explained_and_no_other(name):
    summary, _, arguments = inspect.cleandoc(CALLED[name].__doc__).partition("Args:")
    assert summary and not summary.startswith(f"{name}(")  # which a dataclass makes up
    assert sorted(re.findall(r"^    (\w+):", arguments, re.M)) == sorted(arguments_of(CALLED[name]))


def test_the_reference_has_every_public_name_with_its_real_arguments():
    page = (REPOSITORY / "docs/reference.md").read_text("utf-8")
    assert [name for name in NAMES if f"`{name}" not in page] == []
    shown = dict(re.findall(r"`([\w.]+)\(([^)]*)\)`", page))
    listed = {name: shown[name].split(", ") for name in shown.keys() & CALLED.keys()}
    assert "ShardDataset" in listed and "convert" in listed
    for name, arguments in listed.items():
        assert [each.lstrip("*") for each in arguments if each != "*"] == arguments_of(CALLED[name])
