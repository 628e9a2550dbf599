"""webdataset's `decode`, for whole batches of adopted tars. It has none of webdataset's handlers that unpickle."""

from collections.abc import Callable, Sequence
from typing import Any

from webdataset import autodecode

from wds_tools.errors import DataError, import_extra

Handler = Callable[[str, bytes], Any]
_POSTSCRIPT = (b"%!PS", b"\xc5\xd0\xd3\xc6")


class _Images(autodecode.ImageHandler):
    def __call__(self, key: str, data: bytes) -> Any:
        is_image = key.rpartition(".")[2].lower() in self.extensions
        if is_image and data.startswith(_POSTSCRIPT):  # Pillow would have Ghostscript run it, whatever its name
            raise DataError("it is a PostScript program")
        return super().__call__(key, data)


def _handler(given: str | Handler) -> Handler:
    if not isinstance(given, str):
        return given
    import_extra("PIL", "images")
    return _Images(given)


class BatchDecoder:
    """Each member that is still bytes goes to the handlers in turn, and stays bytes if none takes it."""

    def __init__(self, handlers: Sequence[str | Handler], only: str | Sequence[str] | None) -> None:
        self._decoder = autodecode.Decoder(list(map(_handler, handlers)), pre=[], post=[])
        self._only = only.split() if isinstance(only, str) else only

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        decoded = dict(batch)
        for name, values in batch.items():
            is_wanted = self._only is None or name in self._only
            if is_wanted and isinstance(values, list) and any(isinstance(value, bytes) for value in values):
                keys = batch.get("__key__", range(len(values)))
                decoded[name] = [self._decoded(key, name, value) for key, value in zip(keys, values, strict=True)]
        return decoded

    def _decoded(self, key: object, name: str, value: Any) -> Any:
        if not isinstance(value, bytes):
            return value
        try:
            return self._decoder.decode1(name.removesuffix(".gz"), value)  # it was unzipped when it was read
        except Exception as error:
            raise DataError(
                f"The {name} of key {key} cannot be decoded: {error}. Leave it out with shardify drop --clips."
            ) from error
