"""One recipe for each layout."""

from collections.abc import Callable

from loaders.recipes.audio_text import AudioText
from loaders.recipes.collated import Collated
from loaders.recipes.latent_blocks import LatentBlocks
from loaders.recipes.members import Members
from loaders.recipes.musubi_latents import MusubiLatents
from loaders.recipes.recipe import Recipe
from loaders.recipes.sd_latents import SdLatents
from loaders.recipes.stream_spans import StreamSpans
from loaders.recipes.teacher_latents import TeacherLatents
from loaders.recipes.tensor_rows import TensorRows
from loaders.recipes.windows import Windows, WindowsAndMembers
from wds_tools.dataset.opened import Dataset

_DEFAULTS: dict[str, Callable[[], Recipe]] = {
    "stream-cache": StreamSpans,
    "arrow-rows": TensorRows,
    "latent-table": LatentBlocks,
    "teacher-latents": TeacherLatents,
    "audio-manifest": AudioText,
    "musubi": MusubiLatents,
    "sd-scripts": SdLatents,
    "files": Collated,
    "dataset": Collated,
    "adopted": Members,
}


def default_recipe(dataset: Dataset) -> Recipe:
    if dataset.manifest.adoption:
        return WindowsAndMembers()
    return _DEFAULTS.get(dataset.layout, Windows)()
