"""Running a user's function or Dataset in a conversion: naming its faults, and noticing when it has changed."""

import multiprocessing
import os
import sys
from collections.abc import Callable, Mapping
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any, TypeVar

import numpy as np
import xxhash

from wds_tools.errors import DataError

T = TypeVar("T")
_DEPTH = 4


def call_users(what: str, function: Callable[..., T], *arguments: Any) -> T:
    """Whatever it raises becomes a fault of the clip, with the place that it came from."""
    torch = sys.modules.get("torch")
    if torch and multiprocessing.parent_process() and torch.get_num_threads() > 1:
        torch.set_num_threads(1)  # its threads do not survive a fork, and each worker has one core
    try:
        return function(*arguments)
    except MemoryError:
        raise
    except Exception as error:
        trace = error.__traceback__
        while trace and trace.tb_next:
            trace = trace.tb_next
        place = f" ({trace.tb_frame.f_code.co_filename}, line {trace.tb_lineno})" if trace else ""
        raise DataError(f"{what} raised {type(error).__name__}: {error}{place}") from error


def stamp_of_function(function: Any) -> str:
    """It changes with the function's code and with the plain values that it uses, so a resume mixes no two versions."""
    return xxhash.xxh3_64_hexdigest(ascii(_described(function, _DEPTH)).encode())


def _code(code: CodeType) -> Any:
    constants = [_code(each) if isinstance(each, CodeType) else _described(each, 2) for each in code.co_consts]
    return code.co_code, code.co_names, constants


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(each) for each in code.co_consts if isinstance(each, CodeType)))


def _described(value: Any, depth: int) -> Any:
    if value is None or isinstance(value, str | bytes | int | float):
        return value
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return xxhash.xxh3_64_hexdigest(value.tobytes())
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(type(value), "detach") and hasattr(value, "dtype"):
        return _described(value.detach().cpu().double().numpy(), depth)
    if not depth:
        return type(value).__name__
    return [_described(each, depth - 1) for each in _parts_of(value)] or type(value).__name__


def _parts_of(value: Any) -> list[Any]:
    if isinstance(value, FunctionType):
        used = [value.__globals__.get(name) for name in sorted(_names_in(value.__code__))]
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return [ascii(_code(value.__code__)), value.__defaults__, value.__kwdefaults__, *cells, *used]
    if isinstance(value, partial):
        return [value.func, *value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, Mapping):
        return [each for pair in value.items() for each in pair]
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, type | type(sys)):
        return []
    own_call = vars(type(value)).get("__call__")
    return [own_call, *getattr(value, "__dict__", {}).values()]
