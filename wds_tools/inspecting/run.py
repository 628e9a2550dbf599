"""`shardify inspect`."""

import json

from wds_tools.dataset.opened import Dataset
from wds_tools.dataset.targets import open_target
from wds_tools.inspecting.facts import dataset_facts, find_sample, tar_facts
from wds_tools.inspecting.page import page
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
        facts, text = find_sample(found, key, storage_options), sample_text
    else:
        facts, text = (
            dataset_facts(found) if isinstance(found, Dataset) else tar_facts(target, found, storage_options),
            facts_text,
        )
    if html:
        store, name = Files(storage_options).locate(html)
        inputs = found.files() if isinstance(found, Dataset) else map(Files(storage_options).locate, found)
        protect_inputs(inputs, store, [name])
        store.write(name, page(facts, found if isinstance(found, Dataset) else None).encode(errors="replace"))
    return json.dumps(facts, indent=1) if as_json else text(facts) + f"\n\nWrote {html}" * bool(html)
