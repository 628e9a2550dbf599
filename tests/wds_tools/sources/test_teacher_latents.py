import pathlib

import builders
import pytest
import torch
from judges import convert, in_order, run, same

import loaders
from loaders import flow


@pytest.mark.parametrize("frames, span", [(None, None), (5, 2)])
def test_batches_equal_the_source(tmp_path, frames, span):
    made = builders.teacher(tmp_path)
    torch.save(made.clips["p0"], made.source / "p0.pt", _use_new_zipfile_serialization=False)
    dest, rows = convert(made, span=span), torch.arange(5) % 3
    (batch,) = in_order(dest, loaders.TeacherLatents(frames), batch_size=5)
    same(batch["latents"], torch.stack([clip["latents"][:, :frames].float() for clip in made.clips.values()]))
    same(batch, {"text_embedding": made.bank["pos"][rows].float(), "prompt_idx": rows, "prompt": list("abcab")})
    same(loaders.ShardDataset(dest).shared("negative")[0]["neg"], made.bank["neg"][0])


def test_code_in_a_file_never_runs_and_a_missing_prompt_is_named(tmp_path):
    class Touches:
        def __reduce__(self):
            return pathlib.Path.touch, (tmp_path / "touched",)

    made = builders.teacher(tmp_path)
    torch.save(made.clips["p1"] | {"note": Touches()}, made.source / "p1.pt")
    torch.save(made.clips["p2"] | {"prompt_idx": 3}, made.source / "p2.pt")
    output = run("convert", made.source, tmp_path / "d", "--skip-bad")
    assert "p1.pt: it holds more" in output and "p2.pt: prompt_idx is 3" in output
    assert (
        in_order(tmp_path / "d", batch_size=5)[0]["clip"] == ["p0", "p3", "p4"] and not (tmp_path / "touched").exists()
    )


def test_a_level_for_each_frame_goes_on_the_frame_axis():
    clean, t = builders.noise(0, 2, 3, 3, 4, 4), torch.tensor([[0.0, 1.0, 0.5]] * 2)
    noised, velocity, noise = flow.add_noise(clean, t)
    same(noised[:, :, :2], torch.stack([clean[:, :, 0], noise[:, :, 1]], 2))
    torch.testing.assert_close(flow.x0_from_velocity(noised, velocity, t), clean)


def test_shifted_levels_have_the_shifted_median():
    t = flow.shifted_uniform_t(20_001, shift=3.0, generator=torch.Generator().manual_seed(0))
    assert t.median() == pytest.approx(0.75, abs=0.01) and 0 <= t.min() <= t.max() < 1
