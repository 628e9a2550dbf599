"""Anyone's tars, with no manifest to go by."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from wds_tools.errors import DataError
from wds_tools.format.shard_writer import BLOCK
from wds_tools.processes import map_shards
from wds_tools.storage import Files, StorageOptions
from wds_tools.storage.base import redact
from wds_tools.units import counted, some
from wds_tools.validating.any_samples import AnySamples
from wds_tools.validating.report import RESTORE, Fault, Report
from wds_tools.validating.shard import ShardScan
from wds_tools.validating.values import TypeCensus

Fields = tuple[str, ...]


@dataclass
class Survey:
    """What is learnt of a set of tars, or of one."""

    sizes: list[int] = field(default_factory=list)
    keys: dict[str, Any] = field(default_factory=dict)  # shard -> Arrow array
    fields: Counter[Fields] = field(default_factory=Counter)
    first_with: dict[Fields, tuple[str, str]] = field(default_factory=dict)
    faults: list[Fault] = field(default_factory=list)
    census: TypeCensus = field(default_factory=TypeCensus)

    @classmethod
    def of(cls, scan: ShardScan, shown: str) -> "Survey":
        survey = cls(sizes=[scan.size], faults=scan.faults, census=scan.census)
        survey.keys[shown] = pa.array([sample.key for sample in scan.samples], pa.large_string())
        for sample in scan.samples:
            names = tuple(sorted({_member_of(name) for name in sample.tensors}))
            survey.fields[names] += 1
            survey.first_with.setdefault(names, (shown, sample.key))
        if scan.whole and not scan.samples:
            survey.faults.append(Fault(shown, None, "the tar holds no sample", "Leave it out.", True))
        return survey

    @classmethod
    def of_all(cls, parts: Iterable["Survey"]) -> "Survey":
        survey = cls()
        for part in parts:
            survey.sizes += part.sizes
            survey.keys |= part.keys
            survey.fields += part.fields
            survey.first_with = part.first_with | survey.first_with
            survey.faults += part.faults
            survey.census.merge(part.census)
        return survey

    def member_counts(self) -> Counter[str]:
        """How many samples have each kind of member."""
        counts: Counter[str] = Counter()
        for names, count in self.fields.items():
            counts.update(dict.fromkeys(names, count))
        return counts

    def faults_between_samples(self) -> Iterator[Fault]:
        yield from repeated_keys({shard: pc.unique(keys) for shard, keys in self.keys.items()})
        if not self.fields:
            return
        usual, usual_count = self.fields.most_common(1)[0]
        half = self.fields.total() / 2
        common = {name for name, count in self.member_counts().items() if count > half}
        for names, count in self.fields.items():
            shard, key = self.first_with[names]
            if _are_merged(names, common):
                problem = f"dots in names have merged different samples into one, with the members {some(names)}"
                yield Fault(shard, key, problem, "A key ends at its first dot: rename the files without dots.")
            elif names != usual:
                problem = f"uneven fields: {some(names)} in {counted(count, 'sample')}, "
                problem += f"but {some(usual)} in {usual_count:,}"
                yield Fault(shard, key, problem, "Readers must allow for missing members.", warning=True)


def _member_of(name: str) -> str:
    """With `index --columns`, a safetensors member stands under the name of each of its tensors."""
    before, extension, _ = name.partition("safetensors.")
    return before + extension.rstrip(".")


def _are_merged(names: Fields, common: set[str]) -> bool:
    """Whether these look like `c_1.5-3.json` beside `c_1.7-4.json`, and not like the images of one product.

    `common` are those of the names that most samples have.
    """
    dotted = [name for name in names if "." in name]
    suspects = [name for name in dotted if name not in common or _is_number_tail(name)]
    plain = [name for name in names if "." not in name]
    extensions = [name.rpartition(".")[2] for name in suspects + plain]
    if len(set(extensions)) == len(extensions):
        return False
    if any(map(_is_number_tail, suspects)):
        return True
    kinds = {name.rpartition(".")[2] for name in dotted}
    has_member_for_all = any(name not in kinds for name in plain)  # as one .json for several images
    has_more_of_the_usual = len(kinds) == 1 and bool(common.intersection(names))
    return len(suspects) > 1 and not has_member_for_all and not has_more_of_the_usual


def _is_number_tail(suffix: str) -> bool:
    middle = suffix.rpartition(".")[0]
    return middle[:1].isdigit() and not middle.isalnum()


def repeated_keys(keys: dict[str, Any]) -> Iterator[Fault]:
    """`keys` holds an Arrow array for each place."""
    counts = pc.value_counts(pa.chunked_array(list(keys.values()), pa.large_string()))
    repeated = counts.field("values").filter(pc.greater(counts.field("counts"), 1))
    if not len(repeated):
        return
    first_place: dict[str, str] = {}
    for place, array in keys.items():
        for key in array.filter(pc.is_in(array, repeated)).to_pylist():
            if key in first_place:
                problem = f"the key is repeated: {first_place[key]} has it too"
                yield Fault(place, key, problem, "Give each sample its own key.")
            first_place.setdefault(key, place)


def _survey_one(files: Files, quick: bool, values: bool, location: str) -> Survey:
    shown = redact(location)
    store, path = files.locate(location)
    if not quick:
        return Survey.of(AnySamples(shown, values=values).read(store, path), shown)
    try:
        size = store.size(path)
        zipped = size >= 2 and store.read_range(path, 0, 2) == b"\x1f\x8b"
        if zipped:
            return Survey([size], faults=[Fault(shown, None, "a gzip file has no end to check", "Drop --quick.", True)])
        if size % BLOCK or size < 2 * BLOCK or any(store.read_range(path, size - 2 * BLOCK, 2 * BLOCK)):
            return Survey([size], faults=[Fault(shown, None, "the tar has no end marker, so it is cut off", RESTORE)])
    except DataError as error:
        return Survey(faults=[Fault(shown, None, str(error))])
    return Survey([size])


def survey_tars(
    locations: Sequence[str], options: StorageOptions, *, quick: bool, values: bool, workers: int, progress: bool
) -> Survey:
    survey_one = partial(_survey_one, Files(options), quick, values)
    return Survey.of_all(map_shards("read", survey_one, locations, progress, workers))


def check_tars(
    report: Report, locations: Sequence[str], options: StorageOptions, *, values: bool, **settings: Any
) -> None:
    survey = survey_tars(locations, options, values=values, **settings)
    report.shards = len(locations)
    report.samples = survey.fields.total()
    report.size = sum(survey.sizes)
    report.faults += survey.faults
    report.faults += survey.faults_between_samples()
    if values:
        report.faults += survey.census.oddities()
