"""The dataset's README.md. Its front matter tells Hugging Face `datasets` which files are which split."""

import json
import re
from typing import Any

from wds_tools.format.files import SHARED, family
from wds_tools.format.index import AUDIO
from wds_tools.format.manifest import ADOPTED, Manifest
from wds_tools.format.metadata import Type
from wds_tools.units import show_size

_DTYPES = {"null": "null", "bool": "bool", "int": "int64", "uint": "uint64", "float": "float64", "duration": "int64"}
# JSON allows these as they are, but YAML refuses them or takes them for line ends.
_NOT_IN_YAML = re.compile("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")
_TIME = [{"name": "text", "axis": "int", "a": "int", "b": "int", "c": "int"}]


def _feature(kind: Type) -> dict[str, Any]:
    if isinstance(kind, dict):
        return {"struct": [{"name": name, **_feature(each)} for name, each in kind.items()]}
    if isinstance(kind, list):
        item = _feature(kind[0])
        return {"list": item.get("dtype") or item.get("struct") or item}
    return {"dtype": _DTYPES.get(kind, "string")}


def _front_matter(manifest: Manifest, members: list[str]) -> str:
    columns = {name: kind for split in manifest.written_splits for name, kind in manifest.tables[split].columns.items()}
    about = {"clip": "text", "start": "int", "stop": "int", "time": _TIME} | ({"meta": columns} if columns else {})
    features = [{"name": "json", **_feature(about)}, *({"name": name, "dtype": "binary"} for name in members)]
    features += [{"name": name, "dtype": "string"} for name in ("__key__", "__url__")]
    files = [{"split": split, "path": f"{split}/*.tar"} for split in manifest.written_splits]
    # JSON is YAML, and keeps users' column names from being read as anything but text.
    configs = json.dumps([{"config_name": "default", "data_files": files}])
    info = json.dumps({"features": features}, ensure_ascii=False)
    info = _NOT_IN_YAML.sub(lambda found: f"\\u{ord(found[0]):04x}", info)
    return f"---\nconfigs: {configs}\ndataset_info: {info}\n---\n\n"


def dataset_card(manifest: Manifest, members: list[str]) -> bytes:
    """`members` are the extensions that follow the samples' JSON."""
    rows = [
        f"| {name.removeprefix(SHARED)} | {family(name).partition('/')[0] or 'split'} | {len(table.shards):,} "
        f"| {table.samples:,} | {show_size(table.size)} |\n"
        for name, table in manifest.tables.items()
    ]
    if manifest.layout == ADOPTED:
        front = ""
        about = "An index of WebDataset tars that lie elsewhere. `dataset.json` says where."
    else:
        front = _front_matter(manifest, members)
        about = (
            f"WebDataset shards, converted from the `{manifest.layout}` layout. A sample is one span of one clip: "
            f"`KEY.json`, then its tensors or its {AUDIO}."
        )
    if manifest.edits:
        about += " It has edits, which only wds-tools applies. `shardify repack` writes them into new shards."
    return f"""{front}# Dataset {manifest.fingerprint}

{about}

| table | kind | shards | samples | size |
|---|---|---|---|---|
{"".join(rows)}
With wds-tools, check it by `shardify validate LOCATION` and load it by:

```python
import loaders

for batch in loaders.Loader(loaders.ShardDataset("LOCATION", split="{next(iter(manifest.splits), "train")}")):
    ...
```
""".encode()
