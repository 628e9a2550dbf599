"""Tensors in the cells of Arrow rows: three columns, or nested lists."""

import json
import math
import pickletools
import re
from typing import Any

import numpy as np
import pyarrow as pa

from wds_tools.errors import DataError
from wds_tools.format.tensors import DTYPES_BY_NAME, Dtype, RawTensor, TensorType, is_shape

_SHORT_NAMES = {"float": "float32", "double": "float64", "half": "float16", "long": "int64", "int": "int32"}
_SHORT_NAMES |= {"short": "int16", "bool_": "bool", "halffloat": "float16"}
_RAY_FIXED = ("ray.data.arrow_tensor", "ray.data.arrow_tensor_v2")
_RAY_VARYING = "ray.data.arrow_variable_shaped_tensor"
_BFLOAT16 = "lance.bfloat16"
_LIST_KINDS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)


def dtype_named(label: object) -> Dtype | None:
    name = re.sub(r"^(torch|numpy|np)\.", "", str(label).strip().lower())
    return DTYPES_BY_NAME.get(_SHORT_NAMES.get(name, name))


def _storage(kind: Any) -> Any:
    return getattr(kind, "storage_type", kind)


def _is_list(kind: Any) -> bool:
    return isinstance(kind, _LIST_KINDS)


def _extension(field: Any) -> str:
    """Arrow keeps an extension's name in the type if its library is imported, and otherwise beside it."""
    beside = (field.metadata or {}).get(b"ARROW:extension:name", b"")
    return str(getattr(field.type, "extension_name", beside.decode(errors="replace")))


def _innermost(field: Any) -> Any:
    while _is_list(_storage(field.type)):
        field = _storage(field.type).value_field
    return field


def triplet_names(schema: Any) -> list[str]:
    binary = [each.name for each in schema if "binary" in str(each.type) and each.name.endswith("_bytes")]
    return [name for name in (each.removesuffix("_bytes") for each in binary) if f"{name}_shape" in schema.names]


def is_nested_numbers(field: Any) -> bool:
    item = _innermost(field).type
    is_number = pa.types.is_integer(item) or pa.types.is_floating(item) or item == pa.bool_()
    return _is_list(_storage(field.type)) and bool(is_number)


def is_marked_tensor(field: Any) -> bool:
    """Whether Ray Data or Lance wrote this column as a tensor."""
    if _extension(field) in _RAY_FIXED:
        return is_nested_numbers(field)
    if _extension(field) == _RAY_VARYING:
        return is_nested_numbers(_storage(field.type).field("data"))
    return _is_list(field.type) and _extension(_innermost(field)) == _BFLOAT16


def cell_buffer(cell: Any) -> Any:
    if isinstance(cell, pa.DictionaryScalar):
        cell = cell.value
    return cell.as_buffer() if cell is not None else None


def triplet_size(shape: Any, label: object) -> int:
    """What the tensor should take, for planning. Faults wait until its bytes are read."""
    return math.prod(shape) * (dtype_named(label) or DTYPES_BY_NAME["float32"]).width if is_shape(shape) else 0


def triplet_tensor(name: str, data: Any, shape: Any, label: object) -> RawTensor | None:
    size = 0 if data is None else data.size
    if not size and not shape:
        return None
    if not is_shape(shape):
        raise DataError(f"{name}_shape must be a list of sizes, but is {str(shape)[:80]}. Mend the column")
    dtype = dtype_named(label) or (None if size else DTYPES_BY_NAME["float32"])
    if dtype is None:
        raise DataError(f"{name}_dtype is {str(label)[:40]!r}, which is not one of {', '.join(DTYPES_BY_NAME)}")
    kind = TensorType(dtype, tuple(shape))
    if kind.size != size:
        likely = [each for each in ("uint8", "float16", "float32", "float64") if triplet_size(shape, each) == size > 0]
        advice = f"Is it {likely[0]}? Fix the dtype column" if likely else "Write the row again"
        raise DataError(f"{name} has {size:,} bytes, but shape {shape} of {dtype.name} needs {kind.size:,}. {advice}")
    return RawTensor.from_buffer(data if size else b"", kind)


def nested_tensor(field: Any, column: Any, row: int, *, keep_flat: bool = False) -> RawTensor | None:
    """`keep_flat` ignores the shape that Ray Data notes beside a flat list."""
    cell = getattr(column, "storage", column).slice(row, 1)
    if cell.null_count:
        return None
    true_shape = None
    if _extension(field) == _RAY_VARYING:
        true_shape = cell.field("shape")[0].as_py() or []
        cell = cell.field("data")
    elif _extension(field) in _RAY_FIXED and not keep_flat:
        true_shape = _ray_shape(field)
    values, shape = _unnest(field.name, cell)
    if true_shape is not None:
        if not is_shape(true_shape) or math.prod(true_shape) != len(values):
            raise DataError(f"{field.name} has {len(values):,} values for shape {true_shape!s:.80}. Write it again")
        shape = list(true_shape)
    if _extension(_innermost(field)) == _BFLOAT16:
        values = getattr(values, "storage", values)
        bfloat16 = TensorType(DTYPES_BY_NAME["bfloat16"], tuple(shape))
        return RawTensor.from_buffer(values.buffers()[1] or b"", bfloat16, 2 * values.offset)
    array = values.to_numpy(zero_copy_only=False).reshape(shape)
    if isinstance(column.type, pa.FixedShapeTensorType):
        array = array.reshape(column.type.shape).transpose(column.type.permutation or range(len(column.type.shape)))
    return RawTensor.of(array)


def _unnest(name: str, values: Any) -> tuple[Any, list[int]]:
    shape = []
    while _is_list(values.type) and not values.null_count:
        lengths = _list_lengths(values)
        if lengths.min() != lengths.max():
            break
        shape.append(int(lengths[0]))
        values = values.flatten()
    if _is_list(values.type) or values.null_count:
        raise DataError(
            f"{name} is ragged or has nulls, so it is no tensor. Pass --metadata {name} to keep it as it is"
        )
    return values, shape


def _list_lengths(lists: Any) -> np.ndarray:
    if pa.types.is_fixed_size_list(lists.type):
        return np.array([lists.type.list_size])
    if not len(lists):
        return np.array([0])
    if isinstance(lists.type, pa.ListViewType | pa.LargeListViewType):
        return np.asarray(lists.sizes)
    return np.diff(lists.offsets.to_numpy())


def _ray_shape(field: Any) -> Any:
    if hasattr(field.type, "shape"):
        return list(field.type.shape)
    noted = field.metadata.get(b"ARROW:extension:metadata", b"")
    try:
        if not noted.startswith(b"\x80"):
            return json.loads(noted)
        # Ray 2.49 to 2.54 pickled the tuple. Its numbers are read off the opcodes, so nothing in it runs.
        opcodes = [(opcode.name, argument) for opcode, argument, _ in pickletools.genops(noted)]
    except (ValueError, RecursionError):
        opcodes = [("GLOBAL", None)]
    if any("GLOBAL" in name for name, _ in opcodes):
        raise DataError(f"the shape that Ray noted for {field.name} cannot be read. Write it again with a newer Ray")
    return [argument for name, argument in opcodes if name.startswith(("BININT", "LONG1"))]
