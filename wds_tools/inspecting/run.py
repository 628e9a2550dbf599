"""`shardify inspect`."""

import json

from wds_tools.dataset.opened import Dataset
from wds_tools.dataset.targets import open_target
from wds_tools.inspecting.facts import Facts, dataset_facts, tar_facts
from wds_tools.inspecting.page import page
from wds_tools.inspecting.samples import find_sample
from wds_tools.inspecting.text import facts_text, sample_text
from wds_tools.storage import Files, StorageOptions
from wds_tools.storage.inputs import protect_inputs


def inspect(
    target: str,
    key: str | None = None,
    *,
    as_json: bool = False,
    html: str | None = None,
    storage_options: StorageOptions = None,
) -> str:
    if key is not None and html:
        raise ValueError("--html describes the whole target. Leave KEY out.")
    found = open_target(target, storage_options)
    if key is not None:
        facts = find_sample(found, key, storage_options)
        return json.dumps(facts, indent=1) if as_json else sample_text(facts)

    facts = dataset_facts(found) if isinstance(found, Dataset) else tar_facts(target, found, storage_options)
    text = facts_text(facts)
    if html:
        _write_page(html, facts, found, Files(storage_options))
        text += f"\n\nWrote {html}"
    return json.dumps(facts, indent=1) if as_json else text


def _write_page(location: str, facts: Facts, target: Dataset | list[str], files: Files) -> None:
    store, name = files.locate(location)
    if isinstance(target, Dataset):
        protect_inputs(target.files(), store, [name])
        text = page(facts, target)
    else:
        protect_inputs(map(files.locate, target), store, [name])
        text = page(facts, None)
    store.write(name, text.encode(errors="replace"))
