"""What can go wrong, and whose fault it is. A wrong call is a plain ValueError."""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

from wds_tools.units import printable

T = TypeVar("T")


class DataError(Exception):
    """The data, or the store that holds it, is at fault. The message says where."""


class StoreError(DataError):
    """The bytes could not be reached. `--skip-bad` never skips this: the data may be fine."""


class MissingFileError(StoreError):
    """The store answered, and has no such file."""


class BeingReplacedError(DataError):
    """One dataset's files are being exchanged for another's, or have been since it was opened."""


class LostClaimError(StoreError):
    """Another writer came between. Nothing of this one's was committed."""


def attempt(origin: str, action: Callable[..., T], *arguments: Any) -> T | DataError:
    """The result of `action`, or the fault in the data that stopped it. I/O errors still raise."""
    try:
        return action(*arguments)
    except StoreError:
        raise
    except DataError as error:
        text = str(error).rstrip(".")
        if not text.startswith(origin):
            text = f"{origin}: {text}"
        return DataError(printable(f"{text}."))


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ValueError(missing_extra(module, extra)) from error


def missing_extra(what: str, extra: str) -> str:
    return f'{what} is not installed. In a checkout of wds-tools, run: pip install ".[{extra}]"'
