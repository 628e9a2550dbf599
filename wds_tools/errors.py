"""What can go wrong, and whose fault it is. A wrong call is a plain ValueError."""

import importlib
from types import ModuleType


class DataError(Exception):
    """The data, or the store that holds it, is at fault. The message says where."""


class StoreError(DataError):
    """The bytes could not be reached. `--skip-bad` never skips this: the data may be fine."""


class MissingFileError(StoreError):
    """The store answered, and has no such file."""


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ValueError(missing_extra(module, extra)) from error


def missing_extra(what: str, extra: str) -> str:
    return f'{what} is not installed. In a checkout of wds-tools, run: pip install ".[{extra}]"'
