"""Tensors in the cells of Arrow rows: three columns, or nested lists."""

import math
import re
from typing import Any

import numpy as np
import pyarrow as pa

from wds_tools.errors import DataError
from wds_tools.format.tensors import DTYPES_BY_NAME, Dtype, RawTensor, TensorType, is_shape

_SHORT_NAMES = {"float": "float32", "double": "float64", "half": "float16", "long": "int64", "int": "int32"}
_SHORT_NAMES |= {"short": "int16", "bool_": "bool", "halffloat": "float16"}


def dtype_named(label: object) -> Dtype | None:
    name = re.sub(r"^(torch|numpy|np)\.", "", str(label).strip().lower())
    return DTYPES_BY_NAME.get(_SHORT_NAMES.get(name, name))


def _storage(kind: Any) -> Any:
    return getattr(kind, "storage_type", kind)


def _is_list(kind: Any) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def triplet_names(schema: Any) -> list[str]:
    binary = [each.name for each in schema if "binary" in str(each.type) and each.name.endswith("_bytes")]
    return [name for name in (each.removesuffix("_bytes") for each in binary) if f"{name}_shape" in schema.names]


def is_nested_numbers(kind: Any) -> bool:
    kind = _storage(kind)
    if not _is_list(kind):
        return False
    item = kind.value_type
    return is_nested_numbers(item) or bool(
        pa.types.is_integer(item) or pa.types.is_floating(item) or item == pa.bool_()
    )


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


def nested_tensor(name: str, column: Any, row: int) -> RawTensor | None:
    values, shape = getattr(column, "storage", column).slice(row, 1), []
    if values.null_count:
        return None
    while _is_list(values.type) and not values.null_count:
        if pa.types.is_fixed_size_list(values.type):
            lengths = np.array([values.type.list_size])
        else:
            lengths = np.diff(values.offsets.to_numpy()) if len(values) else np.array([0])
        if lengths.min() != lengths.max():
            break
        shape.append(int(lengths[0]))
        values = values.flatten()
    if _is_list(values.type) or values.null_count:
        raise DataError(
            f"{name} is ragged or has nulls, so it is no tensor. Pass --metadata {name} to keep it as it is"
        )
    array = values.to_numpy(zero_copy_only=False).reshape(shape)
    if isinstance(column.type, pa.FixedShapeTensorType):
        array = array.reshape(column.type.shape).transpose(column.type.permutation or range(len(column.type.shape)))
    return RawTensor.of(array)
