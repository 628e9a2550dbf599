"""Hugging Face's Trainer."""

from loaders import compat


def epoch_being_resumed() -> int | None:
    """After `skip_first_batches`, the Trainer tells its epoch only to what that returns, which has no `set_epoch`."""
    for frame in compat.calling_frames("transformers.trainer"):
        if type(frame.f_locals.get("epoch")) is int:
            return int(frame.f_locals["epoch"])
    return None
