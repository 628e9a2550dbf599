"""Random ranks, appends, edits, reverts, repacks and kills, against a plain dict."""

import copy
import itertools
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from small_datasets import contents, video, write, write_texts

import wds_tools

REFUSALS = (ValueError, wds_tools.DataError)
FILMS = 5
pytestmark = pytest.mark.filterwarnings("ignore:This append")


class Killed(BaseException):
    pass


class Life(RuleBasedStateMachine):
    """`clips` is what `contents` should give, and `history` has it for each revision.

    `closed` has, by rank, the clips whose writer closed without an error but whose job is not committed. They must be
    there once it is. Clips of a writer that failed are in `doubtful`: they may come, but only with their own values.
    """

    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.paths = (Path(self.folder.name, str(number)) for number in itertools.count())
        self.dest = write(next(self.paths), range(12))
        self.clips = {f"c{n}": {"split": "train", "video": video(n).tolist(), "film": n // 3} for n in range(12)}
        self.numbers = itertools.count(12)
        self.closed, self.doubtful, self.job = {}, {}, None
        self.hidden, self.is_grouped = set(), False
        self.history = []
        self.commit()

    def teardown(self):
        self.folder.cleanup()

    def commit(self):
        self.history.append(copy.deepcopy((self.clips, self.hidden, self.is_grouped)))

    def has(self, name):
        return any(name in clip for clip in self.clips.values())

    def in_train(self):
        return {clip_id for clip_id, clip in self.clips.items() if clip["split"] == "train"}

    def take_splits(self, may_move):
        """The product chooses where these go. `no_group_is_in_two_splits` judges that."""
        for clip_id, clip in contents(self.dest).items():
            if clip_id in may_move:
                self.clips[clip_id]["split"] = clip["split"]

    # Writing

    def write_clips(self, films, dies, **options):
        """The clips, if the writer closed without an error."""
        written = {}
        try:
            with wds_tools.DatasetWriter(self.dest, append=True, **options) as writer:
                for film, number in zip(films, self.numbers, strict=False):
                    meta = {"film": film, "score": number % 4} | ({"note": "new"} if film % 2 else {})
                    tensors = {"video": video(number), "text": torch.full((3,), -float(number))}
                    writer.write(f"c{number}", tensors, meta)
                    written[f"c{number}"] = {"split": "train"} | meta | {n: t.tolist() for n, t in tensors.items()}
                if dies:
                    raise Killed
        except (Killed, *REFUSALS):
            self.doubtful |= written
            return None
        return written

    def take_commit(self, own):
        """If a write was committed, every clip that was closed is in it."""
        if wds_tools.open_dataset(self.dest).revision == len(self.history):
            return False
        new = own | {clip_id: clip for clips in self.closed.values() for clip_id, clip in clips.items()}
        new |= {clip_id: self.doubtful[clip_id] for clip_id in self.doubtful.keys() & contents(self.dest).keys()}
        for clip_id, clip in new.items():
            self.clips[clip_id] = {name: value for name, value in clip.items() if name not in self.hidden}
        self.take_splits(new if self.is_grouped else ())
        self.closed, self.doubtful = {}, {}
        self.commit()
        return True

    @rule(films=st.lists(st.integers(0, FILMS), min_size=1, max_size=3), dies=st.sampled_from([False, False, True]))
    def append(self, films, dies):
        if (written := self.write_clips(films, dies)) is not None:
            assert self.take_commit(written)

    @rule(
        rank=st.integers(0, 1),
        films=st.lists(st.integers(0, FILMS), min_size=1, max_size=3),
        resume=st.booleans(),
        job=st.sampled_from([None, None, None, "named"]),
        dies=st.sampled_from([False, False, False, True]),
    )
    def append_on_a_rank(self, rank, films, resume, job, dies):
        written = self.write_clips(films, dies, rank=rank, world_size=2, resume=resume, job=job)
        if written is not None and not self.take_commit(written):
            self.closed[rank] = self.closed.get(rank, {}) | written
            self.job = job

    @precondition(lambda self: self.closed)
    @rule()
    def finish_the_job(self):
        for rank in range(2):
            self.write_clips([], False, rank=rank, world_size=2, resume=True, job=self.job)
            if self.take_commit({}):
                return
        raise AssertionError("the job cannot be finished")

    # Editing

    @rule(data=st.data(), update=st.booleans())
    def add_column(self, data, update):
        values = data.draw(st.dictionaries(st.sampled_from(sorted(self.clips)), st.integers(0, 3), min_size=1))
        with wds_tools.edit(self.dest) as change:
            change.add_columns(
                {"clip": list(values), "score": list(values.values())}, replace=not update, update=update
            )
        for clip_id, clip in self.clips.items():
            if not update:
                clip.pop("score", None)
            clip.update({"score": values[clip_id]} if clip_id in values else {})
        self.hidden = self.hidden - {"score"}
        self.commit()

    @rule(offset=st.integers(0, 2))
    def add_tensor(self, offset):
        texts = write_texts(next(self.paths), [int(clip[1:]) for clip in sorted(self.clips)], offset=offset)
        with wds_tools.edit(self.dest) as change:
            change.add_tensors(texts, replace=True)
        for clip_id, clip in self.clips.items():
            clip["text"] = [float(clip_id[1:]) + offset] * 3
        self.hidden = self.hidden - {"text"}
        self.commit()

    @rule(name=st.sampled_from(["score", "note", "text"]))
    def hide(self, name):
        if self.has(name):
            with wds_tools.edit(self.dest) as change:
                change.drop(**{"tensors" if name == "text" else "columns": [name]})
            for clip in self.clips.values():
                clip.pop(name, None)
            self.hidden = self.hidden | {name}
            self.commit()

    @rule(name=st.sampled_from(["score", "film"]), value=st.integers(0, 3))
    def drop_where(self, name, value):
        kept = {clip_id: clip for clip_id, clip in self.clips.items() if clip.get(name) != value}
        if 0 < len(kept) < len(self.clips):
            with wds_tools.edit(self.dest) as change:
                change.drop(where=[(name, "==", value)])
            self.clips = kept
            self.commit()

    @rule(name=st.sampled_from(["val", "test"]), seed=st.integers(0, 9))
    def split(self, name, seed):
        train = self.in_train()
        films = {self.clips[clip_id]["film"] for clip_id in train}
        if len(films) > 1:
            with wds_tools.edit(self.dest) as change:
                change.split({name: 0.4}, group_by=None if self.is_grouped else "film", seed=seed)
            self.take_splits(train)
            moved = [self.clips[clip_id] for clip_id in train - self.in_train()]
            assert len({clip["film"] for clip in moved if clip["split"] == name}) == round(0.4 * len(films))
            self.is_grouped = True
            self.commit()

    @rule(name=st.sampled_from(["val", "test"]), data=st.data())
    def split_by_list(self, name, data):
        listed = data.draw(st.sampled_from(sorted(self.clips)))
        film = {clip_id for clip_id, clip in self.clips.items() if clip["film"] == self.clips[listed]["film"]}
        if self.clips[listed]["split"] != name and self.in_train() - film:
            with wds_tools.edit(self.dest) as change:
                change.split({name: [listed]}, group_by=None if self.is_grouped else "film")
            for clip_id in film:
                self.clips[clip_id]["split"] = name
            self.is_grouped = True
            self.commit()

    @precondition(lambda self: len(self.history) > 1)
    @rule(data=st.data())
    def revert(self, data):
        revision = data.draw(st.integers(1, len(self.history) - 1))
        with wds_tools.edit(self.dest) as change:
            change.revert(revision)
        self.clips, self.hidden, self.is_grouped = copy.deepcopy(self.history[revision - 1])
        self.commit()

    @precondition(lambda self: len(self.history) > 3 and not self.closed)
    @rule(seed=st.none() | st.integers(0, 3), data=st.data())
    def check_the_past_and_repack(self, seed, data):
        revision = data.draw(st.integers(1, len(self.history)))
        assert contents(self.dest, revision=revision) == self.history[revision - 1][0]
        wds_tools.validate(self.dest, workers=1)
        source, self.dest = self.dest, next(self.paths)
        wds_tools.repack(source, self.dest, shuffle=seed, workers=1)
        self.history, self.hidden, self.doubtful = [], set(), {}
        self.commit()

    @invariant()
    def the_dataset_equals_the_dict(self):
        assert contents(self.dest) == self.clips
        assert wds_tools.open_dataset(self.dest).revision == len(self.history)

    @invariant()
    def no_group_is_in_two_splits(self):
        places = {(clip["film"], clip["split"]) for clip in self.clips.values()}
        assert len(places) == len({film for film, _ in places})


Life.TestCase.settings = settings(max_examples=12, stateful_step_count=25, phases=["explicit", "generate"])
test_any_life_of_a_dataset = Life.TestCase
