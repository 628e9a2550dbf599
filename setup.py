"""Builds the C kernel. Everything else about the package is in pyproject.toml."""

import importlib.util
import os
from pathlib import Path

from setuptools import Extension, setup

FOLDER = Path("loaders/reading/c")


def xxhash_folder() -> str:
    """pyarrow's wheel ships xxHash as a single header, so the build needs no other library."""
    pyarrow = Path(importlib.util.find_spec("pyarrow").origin).parent
    return str(pyarrow / "include/arrow/vendored/xxhash")


kernel = Extension(
    "loaders.reading._kernel",
    sources=sorted(map(str, FOLDER.glob("*.c"))),
    depends=sorted(map(str, FOLDER.glob("*.h"))),
    extra_compile_args=["-O3", "-std=c11", "-Wall", "-Wextra", "-fvisibility=hidden", "-isystem", xxhash_folder()],
    py_limited_api=True,
    # Where it cannot be compiled, its NumPy twin runs. The Makefile's checks insist on it.
    optional=not os.environ.get("WDS_TOOLS_NEED_KERNEL"),
)

setup(ext_modules=[kernel], options={"bdist_wheel": {"py_limited_api": "cp310"}})
