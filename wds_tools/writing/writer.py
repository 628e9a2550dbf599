"""Writing a dataset straight from a user's own loop, on one rank or on many."""

import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from types import TracebackType
from typing import Any, TypeVar

from wds_tools.dataset.clips import Content, content_of
from wds_tools.dataset.opened import Dataset, no_dataset
from wds_tools.errors import DataError, LostClaimError, MissingFileError, StoreError, attempt
from wds_tools.format.clips import CheckedClip, Clip
from wds_tools.format.files import SHARED, check_table_name, family
from wds_tools.format.keys import Stems
from wds_tools.format.metadata import leaves_of, plain
from wds_tools.format.shard_writer import check_member_sizes
from wds_tools.format.shrinking import CastOption, Shrinking
from wds_tools.format.time_rules import TimeOption, resolve_time, time_texts
from wds_tools.storage import Location, StorageOptions, open_store
from wds_tools.units import parse_size
from wds_tools.writing.already_stored import AlreadyStored
from wds_tools.writing.held_out import GroupRules
from wds_tools.writing.rank_commit import commit_ranks, peer_has_committed
from wds_tools.writing.rank_shards import RankShards
from wds_tools.writing.roster import Roster, name_ranks
from wds_tools.writing.transaction import Transaction
from wds_tools.writing.writer_job import WriterJob
from wds_tools.writing.writer_options import WriterOptions, time_rules

T = TypeVar("T")
_WAYS = "overwrite=True to replace it or append=True to add to it"


def _for_clip(name: str, action: Callable[..., T], *arguments: Any) -> T:
    """A fault that `action` finds is raised with the clip's name."""
    result = attempt(f"Clip {name!r}", action, *arguments)
    if isinstance(result, DataError):
        raise result
    return result


class DatasetWriter:
    """Writes clips one by one. The dataset exists once every rank's `with` block has ended, or `close()` has returned.

    A clip that is refused leaves the writer usable. Not for use from several threads. See docs/writing.md.

        with DatasetWriter("latents", time_axis={"video": 1}) as writer:
            writer.write("clip0", {"video": video}, {"fps": 24})

    Args:
        dest: The dataset's folder or URL.
        time_axis: The tensors' time axes, the main one first: `{"video": 1, "actions": "0:causal4"}`.
        span: How many steps of the main tensor a sample holds. By default, about 1 MiB of them.
        shard_size: The size to aim for, such as "512MB".
        shrink: Store float32 as bfloat16 or float16 where that is exact, and leave out trailing rows of zeros.
        cast: For some float32 tensors, "bfloat16" or "float16", to store them so although that rounds.
        overwrite: Replace the dataset that is there.
        append: Add to the dataset that is there.
        resume: Keep what an earlier run of this rank has stored, and ignore those clips if they are written again.
        rank: Which of the job's processes this is, from 0. It is not read from the environment.
        world_size: How many processes the job has. The last of them to close commits.
        job: A name that all ranks of one job share, and that the next job does not have.
        references: For each metadata column that holds numbers from `share`, the shared table.
        storage_options: Settings for the store, as docs/storage.md lists them.
    """

    def __init__(
        self,
        dest: Location,
        *,
        time_axis: TimeOption = (),
        span: int | None = None,
        shard_size: int | str | None = None,
        shrink: bool = False,
        cast: CastOption = None,
        overwrite: bool = False,
        append: bool = False,
        resume: bool = False,
        rank: int = 0,
        world_size: int = 1,
        job: str | None = None,
        references: Mapping[str, str] | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        self._options = WriterOptions(
            time_axis=list(time_texts(time_axis)),
            span=span,
            shard_size=None if shard_size is None else parse_size(shard_size),
            shrinking=Shrinking.given(shrink, cast),
            references=references or {},
            rank=rank,
            world_size=world_size,
            resume=resume,
            append=append,
            overwrite=overwrite,
            label=job,
        )
        self._is_closed = False
        self._written: Counter[str] = Counter()  # how often each id was passed to `write`
        self._numbers: dict[str, dict[Content, int]] = {}
        with ExitStack() as stack:
            store = open_store(dest, storage_options)
            self._transaction = stack.enter_context(Transaction(store, shared=world_size > 1))
            try:
                self._open()
            except (LostClaimError, MissingFileError):
                if world_size == 1:
                    raise
                self._transaction.look()  # the other ranks may have committed meanwhile
                self._open()
            self._lock = stack.pop_all()

    def _open(self) -> None:
        options, transaction = self._options, self._transaction
        dataset = self._dataset_to_go_on_with()
        self._job = options.job(dataset)
        self._rules = time_rules(self._job, dataset)
        self._shrinking = Shrinking.recorded(self._job.options)
        self._groups = GroupRules(dataset) if dataset else None
        self._reuses_rows = options.resume or options.world_size > 1 or bool(dataset and transaction.finished_job)
        self._shards = None  # stays so if the job is finished, and only being run again
        if options.append or not dataset:
            if options.resume:
                self._check_same_job()
            base = dataset.manifest if dataset else None
            self._shards = RankShards(transaction, self._job, base, options)
        self._stored = AlreadyStored(dataset, self._shards.finished if self._shards else {})
        self._stems = Stems(self._stored.stems())

    def _dataset_to_go_on_with(self) -> Dataset | None:
        options, transaction = self._options, self._transaction
        was_just_committed = transaction.finished_job == options.job(None).name
        if options.overwrite:
            goes_on = options.resume and was_just_committed
        else:
            goes_on = options.append or transaction.has_dataset and (options.resume or was_just_committed)
        if not goes_on:
            transaction.check_destination(overwrite=options.overwrite, ways=_WAYS)
            return None
        if transaction.base is None:
            raise no_dataset(transaction.store)
        return Dataset(transaction.store, transaction.base)

    def _check_same_job(self) -> None:
        earlier = WriterJob.unfinished(self._transaction.store, self._transaction.sizes)
        has_progress = any(path.endswith(".receipt") for path in self._transaction.sizes)
        if earlier and earlier != self._job and has_progress:
            raise ValueError(
                f"{self._transaction.store.url} holds the unfinished job {earlier.describe()}, which cannot be resumed "
                f"as {self._job.describe()}. Pass the same options, or throw it away with shardify abandon."
            )

    def __contains__(self, clip: object) -> bool:
        """Whether the dataset, an earlier run of this rank, or this run has a clip with this id."""
        return str(clip) in self._written or bool(self._stored.count(str(clip)))

    def write(
        self,
        clip: str | int,
        tensors: Mapping[str, Any],
        meta: Mapping[str, Any] | None = None,
        *,
        split: str = "train",
    ) -> None:
        """Store a clip. Its tensors are written before this returns, so their memory may be reused.

        Args:
            clip: Its id. Without `resume`, a stored id with other content is an error.
            tensors: torch tensors or NumPy arrays, by name.
            meta: Its metadata. If a clip brings a new column or a wider type, the earlier shards are written once more
                at the end, so give the first clip all the columns.
            split: Such as "train" or "val".
        """
        if split.startswith(SHARED):
            raise ValueError(f"{split!r} is not a split. Use share() for the rows of a shared table.")
        name = str(clip)
        checked, meta = self._checked(split, name, tensors, meta)
        if self._written[name] >= self._stored.count(name):
            self._add(split, name, name, checked, meta)
        elif not self._options.resume and not self._stored.holds(name, checked, meta):
            raise DataError(
                f"Clip {name!r} differs from the clip with that id which {self._transaction.store.url} already has. "
                "What is stored never changes: give it a new id, or skip it with `if clip not in writer`."
            )
        self._written[name] += 1

    def share(self, table: str, tensors: Mapping[str, Any], meta: Mapping[str, Any] | None = None) -> int:
        """Store a row that many clips use, and return its number for their metadata.

        With several ranks or `resume`, an identical row gets its earlier number. Rank r of w numbers its rows r, r + w,
        r + 2w and so on, so the numbers may have gaps until the dataset is repacked.

        Args:
            table: The shared table's name, such as "prompts".
            tensors: torch tensors or NumPy arrays, by name.
            meta: The row's metadata.
        """
        name = SHARED + table
        options = self._options
        number = self._next_number(name)
        checked, meta = self._checked(name, str(number), tensors, meta)
        if not self._reuses_rows:
            self._add(name, str(number), f"{table}-{number}", checked, meta)
            return number
        if name not in self._numbers:
            self._numbers[name] = self._stored.shared_numbers(name, rank=options.rank, world_size=options.world_size)
        content = content_of(checked, meta)
        if content not in self._numbers[name]:
            self._add(name, str(number), f"{table}-{number}", checked, meta)
            self._numbers[name][content] = number
        return self._numbers[name][content]

    def _next_number(self, table: str) -> int:
        own = self._shards.shared_rows[table] if self._shards else 0
        return int(self._stored.rows_in_dataset(table) + own * self._options.world_size + self._options.rank)

    def _checked(
        self, table: str, name: str, tensors: Mapping[str, Any], meta: Mapping[str, Any] | None
    ) -> tuple[CheckedClip, dict[str, Any]]:
        if self._is_closed:
            raise ValueError("This DatasetWriter is closed.")
        check_table_name(table)
        return _for_clip(name, self._check, table, name, tensors, meta)

    def _check(
        self, table: str, name: str, tensors: Mapping[str, Any], meta: Mapping[str, Any] | None
    ) -> tuple[CheckedClip, dict[str, Any]]:
        plain(name)
        clip = CheckedClip(Clip(tensors=tensors))
        values = plain(dict(meta or {}))
        is_clip = not family(table)
        if is_clip and self._rules:
            shapes = {key: tensor.shape for key, tensor in clip.tensors.items()}
            clip.set_time(resolve_time(self._rules, shapes, values))
            if not clip.time:
                raise DataError(f"it lacks the main tensor, {self._rules[0].name}. Check time_axis")
        if is_clip:
            self._check_references(values)
        self._shrinking.apply(clip)
        check_member_sizes(clip, self._job.options["span"])
        return clip, values

    def _check_references(self, meta: Mapping[str, Any]) -> None:
        """The numbers of other ranks are checked at the commit."""
        for column, table in self._job.references.items():
            own_numbers_to_come = range(self._next_number(table), 1 << 62, self._options.world_size)
            for number in leaves_of(meta.get(column)):
                is_number = type(number) is int and 0 <= number < 1 << 62
                if not is_number or number in own_numbers_to_come:
                    raise DataError(f"{column} is {number!r:.60}, but must be a number that share() gave for {table}")

    def _add(self, table: str, name: str, stem: str, clip: CheckedClip, meta: dict[str, Any]) -> None:
        if self._shards is None:
            raise ValueError(
                f"{self._transaction.store.url} already holds a dataset, which lacks {name!r} in {table}. "
                f"Choose another destination, or pass {_WAYS}."
            )
        if self._groups and not family(table):
            _for_clip(name, self._groups.check, meta, table)
        _for_clip(name, self._shards.admit, table, meta)
        try:
            self._shards.add(table, self._stems.claim(stem), name, meta, clip)
        except BaseException as error:
            is_refusal = isinstance(error, DataError) and not isinstance(error, StoreError)
            if not is_refusal:  # part of the clip may be in the shard
                self._abandon(error)
            raise

    def close(self) -> None:
        """Finish this rank's shards. The last rank commits, and any other warns of the ranks that it waits for.

        Closing twice does nothing.
        """
        if self._is_closed:
            return
        awaited: list[int] = []
        try:
            if self._shards:
                self._shards.close()
                awaited = self._commit(self._shards)
            else:
                self._transaction.finish()
        except BaseException as error:
            self._abandon(error)
            raise
        self._is_closed = True
        self._lock.close()
        if awaited:
            warnings.warn(
                f"Rank {self._options.rank} has closed. The {self._job.title} at {self._transaction.store.url} is not "
                f"committed yet, as it waits for {name_ranks(awaited)}.",
                stacklevel=2,
            )

    def _commit(self, shards: RankShards) -> list[int]:
        """The ranks that must close first, if there are any."""
        try:
            outcome = commit_ranks(self._transaction, self._job, takes_earlier_attempts=False)
        except DataError:
            if not peer_has_committed(self._transaction, shards.finished):
                raise
            return []
        if isinstance(outcome, Roster) and outcome.has_run(self._options.rank):  # or a peer has tidied up
            return outcome.open_ranks()
        return []

    def _abandon(self, error: BaseException) -> None:
        self._is_closed = True
        with self._lock:
            if self._shards:
                self._shards.discard_open(error)

    def __enter__(self) -> "DatasetWriter":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is None:
            self.close()
        else:
            self._abandon(error)
