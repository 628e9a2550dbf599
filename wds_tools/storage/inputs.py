"""Keeping a command from deleting or writing over what it reads.

One file has many spellings: through links, `..`, bind mounts and URLs. So files are compared by `Store.identity`.
"""

from collections.abc import Iterable

from wds_tools.storage.base import Store

StoredPath = tuple[Store, str]


def protect_inputs(inputs: Iterable[StoredPath], dest: Store, replaced: Iterable[str]) -> None:
    """Refuse if one of `inputs` is among the paths of `dest` that are about to be replaced or deleted.

    `inputs` is only looked at if one of those paths exists.
    """
    at_risk = {dest.identity(path): path for path in replaced}
    at_risk.pop(None, None)
    if not at_risk:
        return
    for store, path in inputs:
        same = at_risk.get(store.identity(path))
        if same is not None:
            raise ValueError(
                f"{store.name(path)} is an input of this command, but it would be replaced or deleted as "
                f"{dest.name(same)}. Nothing was changed. Choose another destination."
            )
