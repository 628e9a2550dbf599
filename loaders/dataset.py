"""ShardDataset: batches from one split of one dataset."""

import operator
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from loaders.adapters.map_style import MapOfBatches, MapOfExamples
from loaders.batches import Batches
from loaders.examples.bucket_sizes import SizeOfShape
from loaders.examples.fetching import plan_fetch
from loaders.examples.settings import Settings
from loaders.pipeline import read_now
from loaders.planning.field import Field
from loaders.ranks import GivenRanks
from loaders.reading.disk_cache import DiskCache
from loaders.reading.file_reader import make_reader
from loaders.recipes import default_recipe
from loaders.recipes.recipe import AnyRecipe, completed
from loaders.split_schedule import SplitSchedule
from wds_tools.dataset.extents import small_samples_advice
from wds_tools.dataset.opened import open_dataset
from wds_tools.dataset.table import Table
from wds_tools.dataset.where import Condition
from wds_tools.names import renamed_apart
from wds_tools.storage import Location, StorageOptions
from wds_tools.units import parse_size, require_integer


class ShardDataset(Batches):
    """Whole batches of one split, in a global shuffle. Give it to `Loader`, or to any loader with `batch_size=None`.

    Each example comes once an epoch, on any number of ranks and workers, and `len()` is the batches of each rank.

        dataset = ShardDataset("s3://bucket/latents", Windows(length=8), batch_size=4, bucket=True)
        for batch in Loader(dataset, device="cuda"):
            ...

    Args:
        location: The dataset's folder or URL.
        recipe: What says which examples there are and shapes the batch. By default it is that of the dataset's layout.
        split: Such as "train" or "val".
        batch_size: On each rank. With `bucket`, it may be a function, which is called once for each shape that the main
            tensor has in a batch, without the batch axis. With `max_tokens`, it caps the count.
        shuffle: False gives the source's order, or goes group by group where there are buckets or a token budget.
            "blocks" reads neighbours together, which suits small samples on object storage.
        lanes: For "blocks", how many blocks a step draws on: a multiple of the world size, up to 65,536. By default it
            is the first such multiple from 64 up.
        seed: It fixes the order and the random draws of every epoch.
        drop_last: Drop incomplete steps.
        even: Fill short batches to full size with other examples of their step, which are flagged in `__filler__`.
        rank: The data-parallel rank. By default it comes from `torch.distributed`, or else from RANK.
        world_size: The number of data-parallel ranks, which is found in the same way.
        group: The data-parallel ProcessGroup or one-dimensional DeviceMesh, in place of `rank` and `world_size`.
        bucket: Make each step of examples that have one shape.
        max_tokens: A budget for a batch's count times its longest example. An example over it goes alone.
        pack: Fill `max_tokens` with examples of any shapes, which come as lists and without padding.
        weights: A column of numbers that says how often each example comes in an epoch, on average. Their sum must be
            below 2³², and a null or negative one is refused.
        where: Conditions that a clip must meet, such as `[("score", ">", 0.5)]`. The column may also be `clip` or
            `steps`. If your metadata has a column `steps`, that is `steps_` and ours is `__steps__`; plain `steps` then
            means yours, with a warning. The same goes for `clip` and `key`.
        skip_bad: How many damaged examples a rank may replace in an epoch before it raises. Each dataset of a mix
            counts for itself, and a resumed process counts from 0. The stand-in is from the same batch, or else from
            the same bucket and within the token budget, and is the same in every run. A pack without room for one goes
            without. If a whole bucket is damaged, the batch is one example of another.
        cache_dir: A local folder that keeps what was fetched from a store. All ranks of a machine may share it.
        cache_size: Its limit, such as "200GB", in disk blocks. By default it is half of the disk's free space.
        verify: Check each tensor against its checksum.
        revision: An earlier revision, or "newest" to take up edits in a resumed epoch at once.
        storage_options: Settings for the store, as docs/storage.md lists them.
    """

    schedule: SplitSchedule

    def __init__(
        self,
        location: Location,
        recipe: AnyRecipe | None = None,
        *,
        split: str = "train",
        batch_size: int | Callable[[tuple[int, ...]], int] = 1,
        shuffle: bool | Literal["blocks"] = True,
        lanes: int | None = None,
        seed: int = 0,
        drop_last: bool = False,
        even: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        bucket: bool = False,
        max_tokens: int | None = None,
        pack: bool = False,
        weights: str | None = None,
        where: Sequence[Condition] | None = None,
        skip_bad: int = 0,
        cache_dir: Location | None = None,
        cache_size: int | str | None = None,
        verify: bool = True,
        revision: int | Literal["newest"] | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        if not callable(batch_size):
            require_integer("batch_size", batch_size, 1)
        require_integer("skip_bad", skip_bad, 0)
        require_integer("seed", seed, -(1 << 63))
        if max_tokens is not None:
            require_integer("max_tokens", max_tokens, 1)
        if recipe is not None:
            completed(recipe)  # refuses anything else before the dataset is opened
        if isinstance(shuffle, str) and shuffle != "blocks":
            raise ValueError(f'shuffle must be True, False or "blocks", got {shuffle!r}')
        if isinstance(revision, str) and revision != "newest":
            raise ValueError(f'revision must be a number or "newest", got {revision!r}')
        if cache_size is not None and cache_dir is None:
            raise ValueError("cache_size needs a cache_dir.")
        cache_limit = None if cache_size is None else parse_size(cache_size)
        ranks = GivenRanks.of(rank, world_size, group)

        number = None if isinstance(revision, str) else revision
        stored = open_dataset(location, revision=number, storage_options=storage_options, cache_dir=cache_dir)
        settings = Settings(
            split=split,
            recipe=default_recipe(stored) if recipe is None else recipe,
            batch_size=SizeOfShape(batch_size) if callable(batch_size) else int(batch_size),
            shuffle=bool(shuffle),
            in_blocks=shuffle == "blocks",
            lanes=lanes,
            seed=int(seed),
            drop_last=bool(drop_last),
            even=bool(even),
            bucket=bool(bucket),
            max_tokens=None if max_tokens is None else int(max_tokens),
            pack=bool(pack),
            weights=weights,
            where=where,
            skip_bad=int(skip_bad),
            follows_job=number is None,
            takes_up_edits=revision == "newest",
        )
        disk = DiskCache.open(stored.cache_dir, cache_limit) if stored.cache_dir else None
        reader = make_reader(stored, verify=bool(verify), disk=disk)
        stored.preload(split)
        super().__init__(SplitSchedule(stored, settings, ranks, reader))
        if ranks.world_size:
            settings.lanes_for(ranks.world_size)  # refuses a world size that does not divide the lanes
        could_use_blocks = settings.shuffle and settings.suits_blocks and not (settings.in_blocks or settings.bucket)
        if reader.remote and could_use_blocks and (advice := small_samples_advice(stored.table(split))):
            warnings.warn(advice, stacklevel=2)

    @property
    def num_examples(self) -> int:
        """Examples in an epoch, over all ranks, with the copies that weights make."""
        catalog = self.schedule.catalog()
        return catalog.grouping(catalog.batching(1)).line.count

    def clips(self) -> Any:
        """An Arrow table of the split's clips: `clip`, `key`, `steps` and the metadata."""
        return self.schedule.catalog().index.table.clips()

    def examples(self) -> Any:
        """An Arrow table of the examples in the source's order: `key`, `start`, `stop`, and their clips' columns."""
        catalog = self.schedule.catalog()
        examples, table = catalog.examples, catalog.index.table
        clips = table.clips().take(examples.clip)
        own = {
            "key": pa.array(catalog.keys(examples), pa.large_string()),
            "start": examples.starts(),
            "stop": examples.stops(table),
            "clip": clips["clip"],
            "steps": clips["steps"],
        }
        metadata = {name: clips[shown] for name, shown in table.metadata_names().items()}
        return pa.table(own | renamed_apart(own, metadata))

    def fetch(self, clip: str | int | Iterable[str | int], **draws: Any) -> dict[str, Any]:
        """A batch of chosen examples, as in `fetch(["a", "b"], start=[3, 5])`. It searches the index each time.

        Args:
            clip: A clip's id or an example's key, or a list of them.
            draws: Values for what the recipe would draw at random, one for all or a list; or options of the recipe.
        """
        plan = plan_fetch(self.schedule.catalog(), _as_names(clip), self.epochs.current.epoch, draws)
        return read_now(self.schedule, plan)

    def as_map(self, *, batches: bool = False) -> MapOfExamples | MapOfBatches:
        """A map-style torch Dataset, for a trainer that brings its own sampler. It is the same on every rank.

        Item i is row i of `examples()`, without the batch axis, `meta`, or keys whose value is None. `skip_bad`, `pack`
        and the other options for batches do not apply, and `weights` is refused. Until its `set_epoch` is first called,
        each item draws afresh from torch's generator.

        Args:
            batches: Make item i batch i of a single rank's epoch instead, with all the options. Until `set_epoch` is
                called, the batches have the members that they have in epoch 0.
        """
        if len(self.pipeline) > 1:
            raise ValueError("as_map() would leave out this dataset's stages. Call it on the dataset without them.")
        return (MapOfBatches if batches else MapOfExamples)(self.schedule, self.epochs)

    def shared(self, table: str) -> "SharedTable":
        """A shared table, which has `len()`, and `[row]` as a dict of tensors and metadata.

        Args:
            table: Its name, such as "prompts".
        """
        return SharedTable(self.schedule, table)


def _as_names(clips: Any) -> list[str]:
    if hasattr(clips, "tolist"):  # an array, or a tensor
        clips = clips.tolist()
    if isinstance(clips, str) or not isinstance(clips, Iterable):
        return [str(clips)]
    return [str(clip) for clip in clips]


def _as_bytes(data: memoryview, extension: str) -> bytes:
    return bytes(data)


class SharedTable:
    def __init__(self, schedule: SplitSchedule, name: str) -> None:
        self._name = name
        self._schedule = schedule
        len(self)  # refuses a wrong name now

    @property
    def _table(self) -> Table:
        return self._schedule.catalog().index.shared(self._name)

    def __len__(self) -> int:
        return len(self._table)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        table = self._table
        return map(self.__getitem__, np.flatnonzero(~table.is_gap(np.arange(len(table)))).tolist())

    def __getitem__(self, row: int) -> dict[str, Any]:
        table = self._table
        row = operator.index(row)
        if not -len(table) <= row < len(table):
            raise IndexError(f"{table.name} has {len(table):,} rows, so no row {row}.")
        rows = np.array([row % len(table)])
        if table.is_gap(rows)[0]:
            raise IndexError(f"{table.name} has no row {row}: none of the ranks that wrote it gave that number out.")
        plan = {}
        for name in table.tensors:
            if table.has(name, rows)[0]:
                is_tensor = table.over_types(name, bool, rows)[0]
                plan[name] = Field(table, rows, name, decode=None if is_tensor else _as_bytes)
        tensors = {name: batch[0] for name, batch in read_now(self._schedule, plan).items()}
        return renamed_apart(tensors, table.meta(rows)[0]) | tensors
