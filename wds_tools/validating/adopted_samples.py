"""Reading anyone's tar for `index --columns`: small members become metadata, and arrays become tensors."""

from contextlib import suppress
from typing import Any

from wds_tools.errors import DataError
from wds_tools.format.index import Sample, Stored
from wds_tools.format.manifest import Adoption
from wds_tools.format.members import COLUMN_EXTENSIONS, parse_json
from wds_tools.format.metadata import Columns, conform, plain
from wds_tools.format.sample_json import MAX_JSON_BYTES
from wds_tools.format.tar_reader import Member
from wds_tools.format.tensors import parse_type
from wds_tools.format.time_rules import parse_time_rules, resolve_time
from wds_tools.format.timing import time_to_text
from wds_tools.sources.text import TextReader
from wds_tools.validating.any_samples import AnySamples
from wds_tools.validating.shard import Payload


class AdoptedSamples(AnySamples):
    """Once the dataset's `columns` are known, each sample's metadata is given as the index holds it."""

    def __init__(self, shown: str, adoption: Adoption, columns: Columns | None = None, *, values: bool = False) -> None:
        super().__init__(shown, values=values)
        self.text = TextReader(adoption.encoding)
        self._rules = parse_time_rules(adoption.time_axis)
        self._columns = columns

    def found_tensors(self, sample: Sample, suffix: str, tensors: dict[str, Stored]) -> None:
        del sample.tensors[suffix]
        for name, stored in tensors.items():
            if name in sample.tensors or not name.isprintable():
                raise DataError(f"{name!r} cannot name a tensor, as it is taken or has control characters")
            sample.tensors[name] = stored

    def look_inside(self, payload: Payload, member: Member, suffix: str, sample: Sample) -> dict[str, Stored]:
        extension = suffix.rpartition(".")[2]
        if extension not in COLUMN_EXTENSIONS:
            tensors = super().look_inside(payload, member, suffix, sample)
            if extension == "npy" and not tensors:
                problem = f"{member.name} is not an array of little-endian numbers, and so is no tensor"
                self.fault(problem, "Save it as one, or drop its clip.", warning=True)
            return tensors
        if member.size > MAX_JSON_BYTES:
            raise DataError(f"it has {member.size:,} bytes, and metadata can have {MAX_JSON_BYTES:,}")
        data = payload.take(member.size)
        value = parse_json(data, nan_is_null=True) if extension == "json" else data
        try:
            sample.meta[suffix] = plain(value) if extension == "json" else self._text_value(data, member, extension)
        except DataError as error:
            self.fault(f"{member.name} gives no metadata: {error}", "", warning=True)
        return {}

    def _text_value(self, data: bytes, member: Member, extension: str) -> str | int:
        text = self.text.decode(data, member.name).strip()
        if extension == "cls":
            with suppress(ValueError):  # a class may be a name
                return int(text)
        return text

    def finish_sample(self, sample: Sample) -> None:
        sample.meta = _as_columns(sample.meta)
        if self._columns is not None:
            with suppress(ValueError, TypeError, AttributeError):  # the tar has changed, which its checksum shows
                sample.meta = conform(sample.meta, self._columns)
        if self._rules:
            self._set_time(sample)

    def _set_time(self, sample: Sample) -> None:
        types = {name: parse_type(stored.type) for name, stored in sample.tensors.items()}
        shapes = {name: tensor_type.shape for name, tensor_type in types.items() if tensor_type}
        try:
            axes = resolve_time(self._rules, shapes, sample.meta)
        except DataError as error:
            self.fault(str(error), "")
            return
        if axes:
            sample.time = time_to_text(axes)
            sample.stop = shapes[axes[0].name][axes[0].axis]


def _as_columns(by_suffix: dict[str, Any]) -> dict[str, Any]:
    """A JSON object gives its fields: `score` from `json`, and `info.score` from `info.json`."""
    objects = {suffix: value for suffix, value in by_suffix.items() if isinstance(value, dict)}
    columns = {suffix: value for suffix, value in by_suffix.items() if suffix not in objects}
    for suffix, fields in sorted(objects.items()):
        for field, value in fields.items():
            name = suffix.removesuffix("json") + field
            columns[f"{suffix}.{field}" if name in columns else name] = value
    return columns
