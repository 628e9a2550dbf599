"""The claim: one small file that says who may write a dataset. It changes only by a conditional write.

Nobody can tell a dead writer from a slow one, so the newest writer takes the claim over. An earlier one finds that
out before any further file of its own gets a name.
"""

import json
import uuid
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from wds_tools.errors import LostClaimError
from wds_tools.format.files import staged_path
from wds_tools.storage import Store
from wds_tools.storage.base import Sink

WORK = ".work"
CLAIM = f"{WORK}/claim.json"


def new_token() -> str:
    return uuid.uuid4().hex


@dataclass(frozen=True, kw_only=True)
class Claim:
    token: str = ""  # the same for all parts or ranks of one run
    job: str = ""  # equal whenever the same work is asked for
    nonce: str = ""  # changed to stop a commit that is being prepared
    decision: str = ""  # names the decision's file, once the commit is certain
    as_stored: bytes | None = field(default=None, compare=False)

    @classmethod
    def read(cls, store: Store, path: str = CLAIM) -> "Claim":
        """A missing or damaged file gives a claim that belongs to nobody."""
        data = store.read_if_there(path)
        try:
            document = json.loads(data or b"")
            return cls(as_stored=data, **{name: str(document[name]) for name in _FIELDS})
        except (ValueError, KeyError, TypeError, RecursionError):
            return cls(as_stored=data)

    def encode(self) -> bytes:
        return json.dumps({name: getattr(self, name) for name in _FIELDS}).encode()

    def is_held_by(self, token: str) -> bool:
        return self.token == token and not self.decision


_FIELDS = ("token", "job", "nonce", "decision")


def lost_claim(store: Store) -> LostClaimError:
    return LostClaimError(
        f"Another writer has taken over {store.url}, so nothing of this one's was committed. "
        "Let that one finish, and then run this again."
    )


@dataclass(frozen=True, kw_only=True)
class NewFiles:
    """Writes files only while its claims hold. It can be sent to workers on other machines."""

    store: Store
    tokens: dict[str, str]  # by the path of each claim
    is_staged: bool = False

    def place(self, path: str) -> str:
        """Where to write the file that is to be called `path`."""
        return staged_path(path) if self.is_staged else path

    def check(self) -> None:
        for path, token in self.tokens.items():
            if not Claim.read(self.store, path).is_held_by(token):
                raise lost_claim(self.store)

    def create(self, path: str) -> AbstractContextManager[Sink]:
        return self.store.create(path, self.check)

    def write(self, path: str, data: Any) -> None:
        with self.create(path) as sink:
            sink.write(data)

    def delete(self, path: str) -> None:
        self.check()
        self.store.delete(path)
