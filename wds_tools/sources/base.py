"""The protocol between a layout and the converter."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import Field, dataclass, field, fields
from functools import cached_property
from typing import Any, ClassVar, Protocol

from wds_tools.dataset.opened import Dataset
from wds_tools.errors import DataError
from wds_tools.format.clips import Clip
from wds_tools.format.files import family
from wds_tools.number_text import Notation, is_missing, number_column
from wds_tools.sources.files import SourceFiles, SourcePath
from wds_tools.sources.json_files import JsonReader
from wds_tools.sources.precedent import Precedent
from wds_tools.sources.split_names import splits_of_folders
from wds_tools.sources.text import TextReader


@dataclass(kw_only=True, slots=True)
class Entry:
    """What a scan knows of one clip or shared row.

    Args:
        id: The clip's id.
        size: About how many bytes it will take, for planning shards.
        table: A split, or `shared/NAME`.
        meta: Its metadata.
        ref: Anything that `read` needs to find it.
        origin: The file and the row, for messages.
        stamp: Text that changes when the data does, so that a resumed conversion notices.
        links: For each column that holds the id, or a list of ids, of shared rows: their table. They are stored as
            numbers.
        group: Neighbours with an equal group are read by one worker, as a Parquet row group must be.
        memory: The bytes that reading needs beyond the clip, for the default number of workers.
        id_may_repeat: In an append, a stored id with other content is a new clip.
        table_if_appended: Where it goes in an append, if not to `table`.
    """

    id: str
    size: int
    table: str = "train"
    meta: dict[str, Any] = field(default_factory=dict)
    ref: Any = None
    origin: str = ""
    stamp: str = ""
    links: Mapping[str, str] | None = None
    group: Hashable = None
    memory: int = 0
    id_may_repeat: bool = False
    table_if_appended: str | None = None


class LeftOut(DataError):
    """What `read` gives for a clip that is left out on purpose. It is no fault, and is not listed."""


class Source(Protocol):
    """Teaches `convert` another way of keeping data. docs/extending.md has an example.

    It and its entries must pickle. It may set `layout`, a name for the manifest, and `fork_safe = False` to get spawned
    workers.
    """

    def scan(self) -> Iterator[Entry | DataError | str]:
        """Every entry in a fixed order, a DataError for each bad one, and notes for the summary. Reads no payload."""

    def read(self, entries: Sequence[Entry]) -> Iterator[Clip | DataError]:
        """One result for each entry, in turn. Entries come from one table, in the scan's order."""


def option(default: Any, metavar: str, about: str, parse: Callable[[str], Any] = str, **marks: bool) -> Any:
    """A layout's option.

    Its marks are `repeated`; `switch`; `file` for a location, which may differ between runs; and `if_given` for one
    that the manifest leaves out while it is unused, so that such datasets keep their bytes.
    """
    return field(default=default, metadata={"metavar": metavar, "about": about, "parse": parse, **marks})


@dataclass(kw_only=True)
class Layout(ABC):
    """A source that the command line knows. Its fields after `path` are its options."""

    layout: ClassVar[str]
    looks_for: ClassVar[str]
    # Known by its own file names, so it outranks layouts that are known by an extension.
    distinctive: ClassVar[bool] = True
    needs_listing: ClassVar[bool] = True  # so that it cannot be read from a web server
    telling_options: ClassVar[tuple[str, ...]] = ()  # those that `evidence` looks at
    # For a source that no layout fits: files that suggest this one, and what it lacks if they are all there is.
    near_extensions: ClassVar[tuple[str, ...]] = ()
    near_advice: ClassVar[str] = ""
    lists_its_clips: ClassVar[bool] = False  # in a manifest
    has_checked_rows: ClassVar[bool] = False  # whether reading a shared row can find damage that the scan cannot

    scan_workers = 1  # processes that its scan may use; not an option, as it changes no result

    path: str
    storage_options: Mapping[str, Any] | None = None
    precedent: Precedent | None = None
    listing: SourceFiles | None = None  # from detecting the layout
    encoding: str | None = option(
        None, "NAME", "of text files that are not Unicode, such as cp1251 or shift_jis", if_given=True
    )

    @cached_property
    def files(self) -> SourceFiles:
        return self.listing or SourceFiles(self.path, self.storage_options)

    @property
    def root(self) -> SourcePath:
        return self.files.root

    def prepare(self) -> None:  # noqa: B027
        """Settle options that the files decide, before the manifest records them."""

    def last_evidence(self) -> str | None:
        """Like `evidence`, but asked only when no layout has any."""
        return None

    @staticmethod
    def trainer_lines(dataset: Dataset, split: str) -> str | None:
        """The lines that `inspect` suggests, if the usual ones do not suit this layout's trainers."""
        return None

    @cached_property
    def text(self) -> TextReader:
        return TextReader(self.encoding)

    @cached_property
    def json(self) -> JsonReader:
        return JsonReader(self.text)

    def settle(self, entries: Sequence[Entry]) -> Iterator[str]:
        """Called with the whole scan, to decide what no single entry can. Yields notes for the summary."""
        yield from self.text.notes()

    def path_of(self, entry: Entry) -> str:
        """Of the clip's file within the source. Folders in it that are named as splits decide the clip's split."""
        return entry.id

    def split_by_folders(
        self, entries: Sequence[Entry], within: Sequence[str] = (), earlier_paths: Iterable[str] = ()
    ) -> None:
        """`within` are folders above the source that count too, and `earlier_paths` those of stored clips."""
        clips = [entry for entry in entries if not family(entry.table)]
        paths = [*map(self.path_of, clips), *earlier_paths]
        splits = splits_of_folders([[*within, *path.split("/")[:-1]] if path else [] for path in paths])[: len(clips)]
        if self.lists_its_clips and "train" not in splits:
            return  # the user has listed these for training, whatever their folder was once for
        for entry, split in zip(clips, splits, strict=True):
            if split not in (None, "train"):
                entry.table = split
                entry.table_if_appended = None

    def record_of(self, meta: Mapping[str, Any]) -> Hashable:
        """Where ids may repeat: what tells a record from the others with its id, or None if nothing does."""
        return None

    def make_numbers(
        self, entries: Sequence[Entry], names: Iterable[str], notation: Notation = Notation.POINTS
    ) -> None:
        """Turn these columns of text into numbers, each only if all of its cells allow it."""
        stored = self.precedent.columns if self.precedent else {}
        for name in names:
            metas = [entry.meta for entry in entries if name in entry.meta]
            cells = [meta[name] for meta in metas]
            is_stored_as_numbers = stored.get(name) in ("int", "float")
            if not is_stored_as_numbers and (stored.get(name, "null") != "null" or all(map(is_missing, cells))):
                continue
            numbers = number_column(cells, notation)
            for meta, number in zip(metas, numbers or (), strict=False):
                meta[name] = number

    @staticmethod
    def size_as_examples(dataset: Dataset) -> int | None:
        """Bytes if every example were stored whole, for a layout whose clips give several."""
        return None

    @abstractmethod
    def evidence(self) -> str | None:
        """A file that shows the source to be of this layout."""

    @abstractmethod
    def scan(self) -> Iterator[Entry | DataError | str]: ...

    @abstractmethod
    def read(self, entries: Sequence[Entry]) -> Iterator[Clip | DataError]: ...


def options_of(layout: type[Layout]) -> dict[str, Field[Any]]:
    return {each.name: each for each in fields(layout) if each.metadata}
