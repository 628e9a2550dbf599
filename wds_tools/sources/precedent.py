"""What a dataset already has. A source that is appended to it, or compared with it, keeps to that."""

from dataclasses import dataclass

from wds_tools.dataset.opened import Dataset
from wds_tools.format.metadata import Columns
from wds_tools.format.tensors import parse_type

_SAMPLED = 64


@dataclass(frozen=True, kw_only=True)
class Precedent:
    columns: Columns  # of the splits, which all have the same
    flat_tensors: frozenset[str]  # those that are stored with one axis

    @classmethod
    def of(cls, dataset: Dataset) -> "Precedent":
        table = dataset.written_table(dataset.manifest.written_splits[0])
        flat = set()
        for sample in table.samples(0, min(_SAMPLED, len(table.index))):
            flat |= {name for name, stored in sample.tensors.items() if _has_one_axis(stored.type)}
        return cls(columns=table.info.columns, flat_tensors=frozenset(flat))


def _has_one_axis(type_text: str) -> bool:
    tensor_type = parse_type(type_text)
    return tensor_type is not None and len(tensor_type.shape) == 1
