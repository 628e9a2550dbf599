"""The JSON member of a sample."""

import json
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from json.encoder import encode_basestring
from typing import Any

from wds_tools.errors import DataError
from wds_tools.format.metadata import Columns, is_plain_json, to_json
from wds_tools.format.tensors import SHRUNK_MARK, ShrunkType, TensorType, parse_type
from wds_tools.format.timing import time_from_json, time_to_text

MAX_JSON_BYTES = 64 << 20
_JSON = json.JSONEncoder(ensure_ascii=False, allow_nan=False, check_circular=False, separators=(",", ":"))


class SampleJson:
    """For the samples of a table with these columns."""

    def __init__(self, columns: Columns) -> None:
        self._columns = columns
        self._is_plain_json = is_plain_json(columns)

    def of_clip(self, clip: str, time: str, meta: Mapping[str, Any], absent: list[str]) -> tuple[bytes, bytes]:
        """What comes before and after the span, in which alone a clip's samples differ. `meta` has been conformed."""
        meta_text, nonfinite = self._meta_text(meta)
        after = f'"time":{_time_json(time)},"meta":{meta_text}'
        if absent:
            after += f',"absent":{_JSON.encode(absent)}'
        if nonfinite:
            after += f',"nonfinite":{_JSON.encode(nonfinite)}'
        return encode_basestring(clip).encode(), after.encode()

    def _meta_text(self, meta: Mapping[str, Any]) -> tuple[str, list[list[Any]]]:
        if not self._columns:
            return "{}", []
        if self._is_plain_json and list(meta) == list(self._columns):
            with suppress(ValueError):  # it has a NaN or an infinity
                return _JSON.encode(meta), []
        spelled, nonfinite = to_json(meta, self._columns)
        return _JSON.encode(spelled), nonfinite


def with_span(of_clip: tuple[bytes, bytes], start: int, stop: int, originals: bytes = b"") -> bytes:
    return b'{"clip":%b,"start":%d,"stop":%d,%b%b}' % (of_clip[0], start, stop, of_clip[1], originals)


def originals_json(types: Mapping[str, TensorType]) -> bytes:
    """For `with_span`: what a sample says of those of its tensors that were shrunk."""
    originals = {name: str(each.original) for name, each in sorted(types.items()) if isinstance(each, ShrunkType)}
    return f',"original":{_JSON.encode(originals)}'.encode() if originals else b""


def originals_in(about: Mapping[str, Any]) -> dict[str, Any]:
    """Of a sample's parsed JSON."""
    originals = about.get("original", {})
    if not isinstance(originals, dict):
        raise DataError("original must give each shrunk tensor's type")
    return dict(originals)


def indexed_type(stored: TensorType, original: Any) -> TensorType:
    """Of a tensor that has this entry in `originals_in`, or None."""
    if original is None:
        return stored
    with suppress(ValueError):
        if isinstance(tensor_type := parse_type(f"{stored}{SHRUNK_MARK}{original}"), ShrunkType):
            return tensor_type
    raise DataError(f"a tensor of the type {original!r:.80} cannot be stored as {stored}")


@lru_cache(256)
def _time_json(index_text: str) -> str:
    """The index spells a tensor's name in ASCII, and a sample in UTF-8."""
    axes = time_from_json(json.loads(index_text))
    if time_to_text(axes) != index_text:
        raise DataError(f"{index_text[:80]} is not a list of time axes")
    return _JSON.encode([each.as_json() for each in axes])
