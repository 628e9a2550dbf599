"""Every built-in recipe packs: each example of a pack is what it would be alone."""

import builders
import pytest
import torch
import trainer_caches

import loaders
import wds_tools

# Each with the name of its latents, and the tokens in those of one example.
RECIPES = {
    "musubi": (loaders.MusubiLatents(patch=(1, 2, 2)), "latents", lambda shape: shape[1] * 2 * 2),
    "sd-scripts": (loaders.SdLatents(flip=True), "latents", lambda shape: shape[1] * shape[2]),
    "files": (loaders.Collated(folders=["latents", "conditions"]), "latents", lambda shape: 12),
    "files, unpacked": (
        loaders.Collated(unpack=True, folders=["latents", "conditions"], patch=(1, 2, 2)),
        "latents",
        lambda shape: 2 * 1 * 2,
    ),
    "latent-table": (loaders.LatentBlocks(patch=(1, 2, 2)), "latents", lambda shape: shape[1]),
    "teacher-latents": (loaders.TeacherLatents(4), "latents", lambda shape: 4 * 3 * 3),
    "stream-cache": (loaders.StreamSpans(), "x", lambda shape: shape[1:].numel()),
}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    root = tmp_path_factory.mktemp("packed")
    return builders.every_layout(root) | {name: (path, {}) for name, path in trainer_caches.every_cache(root).items()}


def tensors_of(value, place):
    """One example's tensors in a value of a batch, whether they are stacked or listed."""
    if isinstance(value, dict):
        return [tensor for each in value.values() for tensor in tensors_of(each, place)]
    if isinstance(value, list) and value and isinstance(value[0], list):
        return [tensor for each in value for tensor in tensors_of(each, place)]
    has_tensors = isinstance(value, torch.Tensor) or (isinstance(value, list) and torch.is_tensor(value[0]))
    return [value[place]] if has_tensors else []


@pytest.mark.parametrize("name", RECIPES)
def test_a_packed_example_is_what_it_is_alone(sources, tmp_path, name):
    recipe, main, count_tokens = RECIPES[name]
    source, options = sources[name.partition(",")[0]]
    wds_tools.convert(source, tmp_path / "d", workers=1, **options)
    where = [("stem", "!=", "dog")] if name == "musubi" else None  # only those have control latents
    alone = {batch["__key__"][0]: batch for batch in loaders.ShardDataset(tmp_path / "d", recipe, where=where)}
    packs = list(loaders.ShardDataset(tmp_path / "d", recipe, where=where, pack=True, max_tokens=10_000, batch_size=3))
    assert sorted(key for pack in packs for key in pack["__key__"]) == sorted(alone) and len(packs) < len(alone)

    for pack in packs:
        for place, key in enumerate(pack["__key__"]):
            assert pack["cu_seqlens"].diff()[place] == count_tokens(tensors_of(pack[main], place)[0].shape)
            for each in (alone[key].keys() & pack.keys()) - {"text_encoder_outputs_list"}:
                for got, want in zip(tensors_of(pack[each], place), tensors_of(alone[key][each], 0), strict=False):
                    assert got.dtype == want.dtype and torch.equal(got.float(), want.float()), each
