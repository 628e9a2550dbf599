import json

import pytest
from fuzz import Targets
from hypothesis import given, settings
from hypothesis import strategies as st

EDITS = st.lists(
    st.tuples(st.integers(0, 1 << 16), st.binary(min_size=1, max_size=3) | st.sampled_from([b"9", b"-", b"x", b"L"])),
    max_size=4,
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 1 << 70) | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=3,
)


@pytest.fixture(scope="module")
def targets(tmp_path_factory):
    return Targets(tmp_path_factory.mktemp("fuzz"))


@pytest.mark.parametrize("name", Targets.NAMES)
@settings(max_examples=250)
@given(edits=EDITS, lost=st.sampled_from([0, 0, 0, 1, 40]))
def test_changed_bytes_give_only_clean_errors(targets, name, edits, lost):
    data = bytearray(targets.seeds[name])
    places = [place for place, byte in enumerate(data) if byte]
    for number, new in edits:
        place = places[number % len(places)]
        data[place : place + len(new)] = new
    getattr(targets, name)(bytes(data[: len(data) - lost]))


def slots(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from slots(value[key])


@pytest.mark.parametrize("name", ["manifest", "state", "safetensors"])
@settings(max_examples=250)
@given(number=st.integers(0, 999), value=VALUES)
def test_json_of_the_wrong_kind_gives_only_clean_errors(targets, name, number, value):
    seed = targets.seeds[name]
    begin, end = (8, 8 + int.from_bytes(seed[:8], "little")) if name == "safetensors" else (0, len(seed))
    places = list(slots(document := json.loads(seed[begin:end])))
    tensor_table, key = places[number % len(places)]
    tensor_table[key] = value
    text = json.dumps(document).encode()
    getattr(targets, name)(len(text).to_bytes(8, "little")[:begin] + text + seed[end:])
