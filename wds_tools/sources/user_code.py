"""Running a user's function or Dataset in a conversion: naming its faults, and noticing when it has changed."""

import fcntl
import multiprocessing
import os
import pkgutil
import random
import stat
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any, TypeVar

import numpy as np
import xxhash

from wds_tools.errors import DataError

T = TypeVar("T")
_DEPTH = 4
_OPEN_FILES = "/proc/self/fd"  # workers are forked only on Linux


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


def seed_everything(seed: int) -> None:
    """Python's, NumPy's and torch's global generators."""
    random.seed(seed)
    np.random.seed(seed % (1 << 32))
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


@contextmanager
def keeping_random_states() -> Iterator[None]:
    """Afterwards the generators of `seed_everything` go on as if nothing had happened."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_rng_state, torch.get_rng_state())
        yield


def own_file_positions() -> None:
    """Forked workers share the position in each open file, so one's seek would move another's read."""
    for number in map(int, os.listdir(_OPEN_FILES)):
        with suppress(OSError):  # it was the listing's own, or cannot be opened again
            is_read_only = fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
            if is_read_only and stat.S_ISREG(os.fstat(number).st_mode):
                own = os.open(f"{_OPEN_FILES}/{number}", os.O_RDONLY)
                os.lseek(own, os.lseek(number, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(own, number, inheritable=False)
                os.close(own)


class NamedFunction:
    """`package.module:function` or `path/file.py:function`. It is imported when it is called, on any machine."""

    def __init__(self, name: str) -> None:
        module, _, self._function = name.rpartition(":")
        if not module or not self._function:
            raise ValueError(f"--dataset should look like my_module:make_dataset, got {name!r}.")
        is_path = module.endswith(".py")
        self._folder = os.path.abspath(os.path.dirname(module))
        self._module = os.path.basename(module).removesuffix(".py") if is_path else module
        self._found()

    def _found(self) -> Any:
        if self._folder not in sys.path:
            sys.path.insert(0, self._folder)
        try:
            return pkgutil.resolve_name(f"{self._module}:{self._function}")
        except Exception as error:  # importing runs the module, which may raise anything
            raise ValueError(
                f"--dataset {self._module}:{self._function} cannot be imported from {self._folder}: "
                f"{type(error).__name__}: {error}"
            ) from error

    def __call__(self) -> Any:
        found = self._found()
        return found() if callable(found) else found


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
