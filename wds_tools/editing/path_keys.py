"""Matching a table's keys with the dataset's where they name one file in two ways, as `videos/abc.mp4` and `abc` do."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wds_tools.dataset.cells import repeated_values
from wds_tools.errors import DataError
from wds_tools.units import some

_EXTENSION = r"\.([A-Za-z][A-Za-z0-9]{1,4}|3gp|safetensors)$"
_MOST_FOLDERS = 32
_UNMATCHED = -1


class _Names(NamedTuple):
    """Some keys in one spelling, and the place of each among all keys."""

    texts: Any
    places: np.ndarray

    def where(self, is_kept: Any) -> "_Names":
        is_kept = np.asarray(is_kept)
        return _Names(self.texts.filter(is_kept), self.places[is_kept])

    def without(self, pattern: str) -> "_Names":
        return _Names(pc.replace_substring_regex(self.texts, pattern, "", max_replacements=1), self.places)

    def tails(self) -> Iterator["_Names"]:
        """The names themselves, then those that have a folder without the first one, and so on."""
        names = self
        for _ in range(_MOST_FOLDERS):
            if not len(names.places):
                return
            yield names
            names = names.where(pc.match_substring(names.texts, "/")).without("^[^/]*/")


class _Matching:
    def __init__(self, ours: Any, theirs: Any, table_name: str) -> None:
        self._ours = ours
        self._theirs = theirs
        self._table_name = table_name
        self.rows = np.array(pc.index_in(ours, value_set=theirs, skip_nulls=True).fill_null(_UNMATCHED))
        self._is_used = np.array(theirs.is_null())
        self._is_used[self.rows[self.rows != _UNMATCHED]] = True

    def open_ours(self) -> _Names:
        is_open = (self.rows == _UNMATCHED) & np.asarray(self._ours.is_valid())
        return _with_slashes(_Names(self._ours, np.arange(len(self._ours))).where(is_open))

    def open_theirs(self) -> _Names:
        return _with_slashes(_Names(self._theirs, np.arange(len(self._theirs))).where(~self._is_used))

    def match_tails(self, ours: _Names, theirs: _Names) -> None:
        """Where one is the end of the other. The longest ends come first."""
        for tails in theirs.tails():
            self.match(ours, tails)
            if self.is_done():
                return
        for tails in ours.tails():
            self.match(tails, theirs)

    def is_done(self) -> bool:
        return bool(self._is_used.all() or (self.rows != _UNMATCHED).all())

    def match(self, ours: _Names, theirs: _Names) -> None:
        ours = ours.where(self.rows[ours.places] == _UNMATCHED)
        theirs = theirs.where(~self._is_used[theirs.places])
        theirs = theirs.where(pc.is_in(theirs.texts, ours.texts))
        found = pc.index_in(ours.texts, value_set=theirs.texts)
        ours = ours.where(found.is_valid())
        self._refuse_doubt(ours, theirs)
        rows = theirs.places[np.asarray(found.drop_null())]
        self.rows[ours.places] = rows
        self._is_used[rows] = True

    def _refuse_doubt(self, ours: _Names, theirs: _Names) -> None:
        for names in (theirs, ours):
            for name in repeated_values(names.texts)[:1]:
                rows = self._theirs.take(theirs.where(pc.equal(theirs.texts, name)).places).to_pylist()
                clips = self._ours.take(ours.where(pc.equal(ours.texts, name)).places).to_pylist()
                raise DataError(
                    f"{self._table_name}: it is not certain which of {some(rows, 4)} goes with which of the dataset's "
                    f"{some(clips, 4)}. Write each row's key as the dataset does, with its folder."
                )


def _with_slashes(names: _Names) -> _Names:
    return _Names(pc.replace_substring(names.texts, "\\", "/"), names.places)


def rows_by_path(ours: Any, theirs: Any, table_name: str, *, are_paths: bool = False) -> Any:
    """For each of our values, the row of the table whose key is the same, or the same path; or else null.

    Once some keys are the same as ours, the table speaks our language. Its other keys are then taken for paths only if
    they have an extension, or if `are_paths` says so.
    """
    distinct = ours.dictionary_encode()
    matching = _Matching(distinct.dictionary, theirs, table_name)
    if not matching.is_done():
        _match_the_rest(matching, are_paths)
    return pa.array(matching.rows, mask=matching.rows == _UNMATCHED).take(distinct.indices)


def _match_the_rest(matching: _Matching, are_paths: bool) -> None:
    had_matches = (matching.rows != _UNMATCHED).any()
    theirs = matching.open_theirs()
    if had_matches and not are_paths:
        theirs = theirs.where(pc.match_substring_regex(theirs.texts, _EXTENSION))
    if not len(theirs.places):
        return
    ours = matching.open_ours()
    spellings = [(ours, theirs.without(_EXTENSION)), (ours, theirs), (ours.without(_EXTENSION), theirs)]
    for our_names, their_names in spellings:
        if not matching.is_done():
            matching.match_tails(our_names, their_names)
    # Last, the two may lie in different folders, such as videos/ and latents/.
    for our_names, their_names in spellings:
        if (matching.rows == _UNMATCHED).all():
            matching.match(our_names.without("^.*/"), their_names.without("^.*/"))
