import pyarrow as pa
import pytest

from wds_tools.dataset.cells import getter


@pytest.mark.parametrize(
    "values, kind",
    [
        ([-(1 << 63), 0, 1 << 62], pa.int64()),
        ([0.5, float("inf")], pa.float64()),
        ([True, False], pa.bool_()),
        (["", "猫", "a\0b"], pa.large_string()),
        ([""], pa.string()),
        ([[], [1, 2], [3]], pa.large_list(pa.int64())),
        ([[]], pa.list_(pa.float64())),
        ([[1, None], []], pa.list_(pa.int64())),
        ([["a"], []], pa.list_(pa.string())),
    ],
)
def test_cells_read_in_place_equal_arrows_own(values, kind):
    for whole in (values * 9, [*values, None] * 9, [None] * 12):
        for skipped in (0, 1, 8):
            array = pa.array(whole, kind)[skipped:]
            assert repr(list(map(getter(array), range(len(array))))) == repr(whole[skipped:])
