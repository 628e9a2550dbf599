"""The small programs in examples/ learn what only the right actions, prompts and pairs can teach."""

import runpy

import pytest
from judges import REPOSITORY


@pytest.mark.parametrize("name", ["world_model", "prompted_speech", "preference_pairs"])
def test_its_loss_falls_to_a_twentieth(name, tmp_path, capsys):
    runpy.run_path(str(REPOSITORY / f"examples/{name}.py"))["main"](tmp_path)
    first, *_, last = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines())
    assert last < first / 20
