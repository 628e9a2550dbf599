"""Random edits, appends, reverts and repacks, against a plain dict."""

import copy
import itertools
import tempfile
from pathlib import Path

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from small_datasets import contents, video, write, write_texts

import wds_tools


class Edits(RuleBasedStateMachine):
    """`self.clips` is what `contents` should give. `self.history` has it for each revision."""

    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.paths = (Path(self.folder.name, str(number)) for number in itertools.count())
        self.dest = write(next(self.paths), range(6))
        self.clips = {f"c{number}": self.new_clip(number) for number in range(6)}
        self.numbers = itertools.count(6)
        self.history = []
        self.stored_columns, self.hidden = {"film"}, set()
        self.commit()

    def teardown(self):
        self.folder.cleanup()

    def new_clip(self, number):
        return {"split": "train", "video": video(number).tolist(), "film": number // 3}

    def commit(self):
        self.history.append(copy.deepcopy((self.clips, self.hidden)))

    def has(self, name):
        return any(name in clip for clip in self.clips.values())

    @rule(data=st.data(), name=st.sampled_from(["score", "film"]))
    def add_column(self, data, name):
        values = data.draw(st.dictionaries(st.sampled_from(sorted(self.clips)), st.integers(0, 3), min_size=1))
        with wds_tools.edit(self.dest) as change:
            change.add_columns({"clip": list(values), name: list(values.values())}, replace=True)
        for clip_id, clip in self.clips.items():
            clip.pop(name, None)
            clip.update({name: values[clip_id]} if clip_id in values else {})
        self.hidden = self.hidden | {name}
        self.commit()

    @rule(offset=st.integers(0, 2))
    def add_tensor(self, offset):
        texts = write_texts(next(self.paths), [int(clip[1:]) for clip in sorted(self.clips)], offset=offset)
        with wds_tools.edit(self.dest) as change:
            change.add_tensors(texts, replace=True)
        for clip_id, clip in self.clips.items():
            clip["text"] = [float(clip_id[1:]) + offset] * 3
        self.commit()

    @rule(name=st.sampled_from(["score", "film", "text"]))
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

    @precondition(lambda self: len(self.clips) > 1)
    @rule(data=st.data())
    def drop_clip(self, data):
        clip_id = data.draw(st.sampled_from(sorted(self.clips)))
        with wds_tools.edit(self.dest) as change:
            change.drop(clips=[clip_id])
        del self.clips[clip_id]
        self.commit()

    @rule(name=st.sampled_from(["val", "test"]), seed=st.integers(0, 9))
    def split(self, name, seed):
        train = {clip_id for clip_id, clip in self.clips.items() if clip["split"] == "train"}
        if len(train) > 2:
            with wds_tools.edit(self.dest) as change:
                change.split({name: 0.4}, seed=seed)
            moved = train - set(wds_tools.open_dataset(self.dest).clips()["clip"].to_pylist())
            assert len(moved) == round(0.4 * len(train))
            for clip_id in moved:
                self.clips[clip_id]["split"] = name
            self.commit()

    @precondition(lambda self: not self.has("text"))
    @rule(splits=st.lists(st.sampled_from(["train", "val"]), min_size=1, max_size=3))
    def append(self, splits):
        with wds_tools.DatasetWriter(self.dest, append=True) as writer:
            for split, number in zip(splits, self.numbers, strict=False):
                meta = dict.fromkeys(self.stored_columns & {"film"}, number // 3)
                writer.write(f"c{number}", {"video": video(number)}, meta, split=split)
                shown = {name: value for name, value in meta.items() if name not in self.hidden}
                self.clips[f"c{number}"] = {"split": split, "video": video(number).tolist()} | shown
        self.commit()

    @precondition(lambda self: len(self.history) > 1)
    @rule(data=st.data())
    def revert(self, data):
        revision = data.draw(st.integers(1, len(self.history) - 1))
        with wds_tools.edit(self.dest) as change:
            change.revert(revision)
        self.clips, self.hidden = copy.deepcopy(self.history[revision - 1])
        self.commit()

    @precondition(lambda self: len(self.history) > 3)
    @rule(seed=st.none() | st.integers(0, 3), data=st.data())
    def check_the_past_and_repack(self, seed, data):
        revision = data.draw(st.integers(1, len(self.history)))
        assert contents(self.dest, revision=revision) == self.history[revision - 1][0]
        assert not wds_tools.validate(self.dest, workers=1).warnings
        source, self.dest = self.dest, next(self.paths)
        wds_tools.repack(source, self.dest, shuffle=seed, workers=1)
        self.stored_columns = set(
            wds_tools.open_dataset(self.dest).clips(self.clips[min(self.clips)]["split"]).column_names
        )
        self.history, self.hidden = [], set()
        self.commit()

    @invariant()
    def the_dataset_equals_the_dict(self):
        assert contents(self.dest) == self.clips
        assert wds_tools.open_dataset(self.dest).revision == len(self.history)


Edits.TestCase.settings = settings(max_examples=8, stateful_step_count=20)
test_any_sequence_of_edits = Edits.TestCase
