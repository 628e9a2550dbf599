"""What a validation found."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

from wds_tools.errors import DataError
from wds_tools.units import counted, printable, show_size

RESTORE = "Copy the shard again, or convert again."
REBUILD = "Rebuild the index with: shardify index DATASET"


@dataclass(frozen=True)
class Fault:
    shard: str | None
    key: str | None
    problem: str
    remedy: str = ""
    warning: bool = False

    def __str__(self) -> str:
        where = ", ".join(filter(None, [self.shard, self.key and f"key {self.key}"]))
        text = f"{self.problem.rstrip('.')}. {self.remedy}".strip()
        return printable(f"{where}: {text}" if where else text)


@dataclass
class Report:
    """`str()` of it is what the command prints."""

    target: str
    checked: str
    shards: int = 0
    samples: int = 0
    size: int = 0
    faults: list[Fault] = field(default_factory=list)

    @property
    def errors(self) -> list[Fault]:
        return [fault for fault in self.faults if not fault.warning]

    @property
    def warnings(self) -> list[Fault]:
        return [fault for fault in self.faults if fault.warning]

    @property
    def ok(self) -> bool:
        return not self.errors

    def to_json(self) -> dict[str, Any]:
        def plain(faults: list[Fault]) -> list[dict[str, Any]]:
            return [{name: value for name, value in asdict(each).items() if name != "warning"} for each in faults]

        counts = {name: getattr(self, name) for name in ("target", "ok", "checked", "shards", "samples", "size")}
        return counts | {"errors": plain(self.errors), "warnings": plain(self.warnings)}

    def __str__(self) -> str:
        lines = [f"error: {each}" for each in self.errors] + [f"warning: {each}" for each in self.warnings]
        held = f"{counted(self.shards, 'shard')}, {counted(self.samples, 'sample')}, {show_size(self.size)}"
        found = f"{counted(len(self.errors), 'error')}, {counted(len(self.warnings), 'warning')}"
        verdict = "OK" if self.ok else "FAILED"
        lines.append(f"{verdict}: {self.target}: {held}; {found}. Checked {self.checked}.")
        return "\n".join(lines)


class InvalidError(DataError):
    """A validation found errors. `report` has them all."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report


def refuse_errors(faults: Iterable[Fault], what: str) -> None:
    """Raise if any is more than a warning. `what` says what cannot be done."""
    if errors := [str(fault) for fault in faults if not fault.warning]:
        raise DataError("\n".join([f"{what}. shardify validate lists every fault; the first are:", *errors[:5]]))
