"""Bytes in motion: batches from a wds-tools dataset, in one order on any number of ranks and workers."""

from loaders import flow, parts
from loaders.dataset import ShardDataset
from loaders.loader import Loader, to_device
from loaders.mix import Mix
from loaders.planning.field import Built, Field
from loaders.recipes.audio_text import AudioText
from loaders.recipes.base import Examples
from loaders.recipes.collated import Collated
from loaders.recipes.decoding import decode
from loaders.recipes.latent_blocks import LatentBlocks
from loaders.recipes.musubi_latents import MusubiLatents
from loaders.recipes.recipe import Recipe
from loaders.recipes.sd_latents import SdLatents
from loaders.recipes.stream_spans import StreamSpans
from loaders.recipes.teacher_latents import TeacherLatents
from loaders.recipes.tensor_rows import TensorRows
from loaders.recipes.windows import Windows

__all__ = [
    "AudioText",
    "Built",
    "Collated",
    "Examples",
    "Field",
    "LatentBlocks",
    "Loader",
    "Mix",
    "MusubiLatents",
    "Recipe",
    "SdLatents",
    "ShardDataset",
    "StreamSpans",
    "TeacherLatents",
    "TensorRows",
    "Windows",
    "decode",
    "flow",
    "parts",
    "to_device",
]
