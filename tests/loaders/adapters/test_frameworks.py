"""Under Lightning and Accelerate, a resumed run equals the uninterrupted one, and every epoch has its own order."""

from functools import partial
from itertools import islice

import pytest
import torch
from judges import keys, same_batches

import loaders

pytestmark = [pytest.mark.integration, pytest.mark.filterwarnings("ignore:::lightning")]


def fit(folder, make_loader, *, save=None, resume=None, validation=None, on_start=None, **options):
    """Each training step's epoch and keys."""
    import lightning

    steps = []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))

        def train_dataloader(self):
            return make_loader()

        def on_train_start(self):
            if on_start:
                on_start()

        def training_step(self, batch):
            steps.append((self.current_epoch, keys([batch])))
            return (self.weight * batch["vae_latent"]).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    if validation:
        Model.val_dataloader, Model.validation_step = lambda self: validation(), lambda self, batch: None
    saving = (
        [] if save is None else [lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, **save)]
    )
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "default_root_dir": folder}
    trainer = lightning.Trainer(
        accelerator="cpu", callbacks=saving, enable_checkpointing=bool(saving), **quiet, **options
    )
    trainer.fit(Model(), ckpt_path=resume and folder / f"step={resume}.ckpt")
    return steps


def by_hand(dataset, epochs, limit=None):
    steps = []
    for epoch in range(epochs):
        dataset.set_epoch(epoch)
        steps += [(epoch, keys([batch])) for batch in islice(dataset, limit)]
    return steps


def sixes(rows, **options):
    """Four steps an epoch."""
    return loaders.ShardDataset(rows.dest, batch_size=6, **options)


RUNS = {
    "plain": (sixes, 0, {}),
    "workers": (sixes, 2, {}),
    "buckets": (lambda rows: sixes(rows, bucket=True), 0, {}),
    "mix": (lambda rows: loaders.Mix([sixes(rows), sixes(rows, seed=1)], [2, 1], steps=4), 0, {}),
    "limited": (sixes, 0, {"limit_train_batches": 2}),
    "made anew": (sixes, 0, {"reload_dataloaders_every_n_epochs": 1}),
    "validating twice an epoch": (sixes, 0, {"val_check_interval": 2}),
}


@pytest.mark.parametrize("save", [{}, {"every_n_train_steps": 1}], ids=["at epoch ends", "at every step"])
@pytest.mark.parametrize("run, validates", [("plain", False), ("limited", False), *((run, True) for run in RUNS)])
def test_lightning_resumes_from_each_checkpoint_as_if_it_had_not_stopped(rows, tmp_path, run, save, validates):
    make_dataset, workers, options = RUNS[run]

    def train(**how):
        validation = (lambda: loaders.Loader(sixes(rows, shuffle=False))) if validates else None
        make_loader = lambda: loaders.Loader(make_dataset(rows), num_workers=workers)  # noqa: E731
        return fit(tmp_path, make_loader, max_epochs=3, validation=validation, **options, **how)

    want = by_hand(make_dataset(rows), 3, options.get("limit_train_batches"))
    assert train(save=save) == want
    saved = sorted(int(path.stem.removeprefix("step=")) for path in tmp_path.glob("step=*.ckpt"))
    assert len(saved) >= 3
    for step in (step for step in saved if step <= 5):
        assert train(resume=step) == want[step:], step


def test_weights_that_are_set_when_training_starts_win_over_the_checkpoints(rows, tmp_path):
    def mix():
        return loaders.Mix([sixes(rows), sixes(rows, seed=1)], [1, 0], steps=4)

    fit(tmp_path, lambda: loaders.Loader(mix()), max_epochs=1, save={"every_n_train_steps": 1})
    changed = mix()
    on_start = partial(changed.set_weights, [0, 1])
    steps = fit(tmp_path, lambda: loaders.Loader(changed), max_epochs=2, resume=2, on_start=on_start)
    assert [batch for _, batch in steps] == [batch for _, batch in by_hand(sixes(rows, seed=1), 2)][:6]


def chosen(loader):
    loader.set_epoch(5)
    return loader


def loaded(loader):
    loader.seek(3 * len(loader))
    return loader


def used(loader):
    list(loader)
    return loader


@pytest.mark.parametrize(
    "prepare, epochs", [(chosen, [5, 6]), (loaded, [3, 4]), (used, [1, 2]), (lambda each: each.repeat(2), [0, 1, 2, 3])]
)
def test_lightning_never_takes_a_loader_back_to_an_earlier_epoch(rows, tmp_path, prepare, epochs):
    loader = prepare(loaders.Loader(sixes(rows)))
    want = [batch for epoch, batch in by_hand(sixes(rows), 7) if epoch in epochs]
    assert [batch for _, batch in fit(tmp_path, lambda: loader, max_epochs=2)] == want


def test_a_loader_behind_to_device_resumes_from_an_epoch_that_was_chosen(rows, tmp_path):
    def train(**how):
        make_loader = lambda: loaders.to_device(chosen(loaders.Loader(sixes(rows))), "cpu")  # noqa: E731
        return [batch for _, batch in fit(tmp_path, make_loader, max_epochs=3, limit_train_batches=2, **how)]

    want = [batch for epoch, batch in by_hand(sixes(rows), 8, 2) if epoch >= 5]
    assert train(save={"every_n_train_steps": 1}) == want
    assert [train(resume=step) for step in (2, 3)] == [want[2:], want[3:]]


@pytest.mark.parametrize("workers", [0, 2])
def test_accelerate_skips_exactly_the_first_batches_and_keeps_the_loaders_stages_and_position(rows, workers):
    from accelerate import Accelerator

    def make():
        loader = loaders.Loader(sixes(rows, rank=1, world_size=2), num_workers=workers)
        loader.set_epoch(3)
        return loader.map(lambda batch: batch | {"staged": (1, 2)})

    accelerator, loader, plain, random_state = Accelerator(cpu=True), make(), make(), torch.get_rng_state()
    skipping = accelerator.skip_first_batches(accelerator.prepare(loader), 1)
    assert len(skipping) == 1
    same_batches(skipping, list(plain)[1:])
    same_batches(loader, plain)
    assert torch.equal(torch.get_rng_state(), random_state) and isinstance(loader.dataset, loaders.ShardDataset)


@pytest.mark.parametrize("own_length, want", [(None, [3, 4, 7, 8]), (5, [3, 5, 8, 10])])
def test_accelerate_synchronises_gradients_at_the_end_of_an_epoch(rows, own_length, want):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3)
    loader, is_synchronised = loaders.Loader(sixes(rows)), []
    if own_length:
        loader = loader.with_epoch(own_length)
    for _ in range(2):
        for _ in loader:
            with accelerator.accumulate():
                is_synchronised.append(accelerator.sync_gradients)
    assert [step for step, each in enumerate(is_synchronised, 1) if each] == want


@pytest.mark.parametrize("sizes", [(6, 2), (2, 6), (3, 4)])
@pytest.mark.parametrize("bucket", [False, True])
def test_lightning_resumed_with_another_batch_size_has_each_example_once_an_epoch(rows, tmp_path, sizes, bucket):
    def train(size, **how):
        make_loader = partial(loaders.Loader, loaders.ShardDataset(rows.dest, batch_size=size, bucket=bucket))
        return fit(tmp_path, make_loader, max_epochs=2, **how)

    before = train(sizes[0], save={"every_n_train_steps": 1})
    for step in (1, 3, len(before) // 2):
        steps = before[:step] + train(sizes[1], resume=step)
        for epoch in range(2):
            seen = [key for own, batch in steps if own == epoch for key in batch]
            assert len(seen) == len(set(seen)) == 21, (step, epoch)


def test_lightning_lets_a_loader_with_its_own_epochs_go_on(rows, tmp_path):
    def train(**how):
        steps = fit(tmp_path, lambda: loaders.Loader(sixes(rows)).with_epoch(3), max_epochs=4, **how)
        return [batch for _, batch in steps]

    want = [batch for _, batch in by_hand(sixes(rows), 3)]
    assert train(save={"every_n_train_steps": 1}) == want
    assert [train(resume=step) for step in (3, 5)] == [want[3:], want[5:]]


def test_a_second_split_is_refused_with_spawned_workers_too(rows):
    from accelerate.data_loader import DataLoaderShard

    dataset = loaders.ShardDataset(rows.dest, rank=0, world_size=2)
    prepared = DataLoaderShard(dataset, batch_size=None, num_workers=1, multiprocessing_context="spawn")
    with pytest.raises(ValueError, match="would split it again"):
        next(iter(prepared))
