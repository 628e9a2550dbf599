"""The names by which people's folders and files say which split they hold.

`split=val` counts too, and so does a numbered `val`, such as `val2017`. A name such as `test2017` or `latents_val`
counts if one such as `train2017` lies beside it. In an append, the name of the source's own folder counts too. Where a
manifest lists the clips, folders count only if one of them is named `train`.
"""

import re
from collections.abc import Sequence
from functools import cache

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training", "training_dataset"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validation_dataset", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "test_dataset"), "test"),
    **dict.fromkeys(("eval", "evaluation"), "eval"),
}
_SPLIT_KEYS = ("split", "set", "subset", "partition", "fold")


def without_key(name: str) -> str:
    """In lower case. `split=val` gives `val`, and a partition by anything else gives empty text."""
    key, is_partition, value = name.lower().partition("=")
    if not is_partition:
        return key
    return value if key in _SPLIT_KEYS or key.endswith("_split") else ""


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub(r"\d+-of-\d+", "", name))


def split_in_words(name: str) -> str | None:
    """The split whose name this one begins or ends with, as `val2017` and `latents_val` do."""
    words = _words(name)
    return next((SPLIT_NAMES[word] for word in words[:1] + words[-1:] if word in SPLIT_NAMES), None)


def splits_of_folders(paths: Sequence[Sequence[str]]) -> list[str | None]:
    """For each list of nested names, the split that the innermost telling one gives, or None.

    A name that only begins or ends with a split's counts beside one that does so with train's. Otherwise `crash_test`
    or `dev_diaries` would be taken out of training. A numbered `val` can mean nothing else, so it always counts.
    """
    distinct = set(map(tuple, paths))
    parents_of_train = set()
    for path in distinct:
        for depth, name in enumerate(path):
            if split_in_words(without_key(name)) == "train":
                parents_of_train.add(path[:depth])

    @cache
    def split_of(path: tuple[str, ...]) -> str | None:
        if not path:
            return None
        name = without_key(path[-1])
        split = SPLIT_NAMES.get(name)
        is_numbered_val = _words(name) in (["val"], ["valid"], ["validation"])
        if split is None and (is_numbered_val or path[:-1] in parents_of_train):
            split = split_in_words(name)
        outer = split_of(path[:-1])
        return split if split not in (None, "train") else outer or split  # val/train holds pictures of trains

    return [split_of(tuple(path)) for path in paths]
