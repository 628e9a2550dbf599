"""How states of version 1 spell settings. They are still compared by this text, so never change it."""

import dataclasses
from typing import Any

from loaders.state.canonical import shortened


def text_in_version_1(value: Any) -> str:
    return shortened(_text_of(value))


def _text_of(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_text_of, value))}]"
    if isinstance(value, set | frozenset):
        return _text_of(sorted(value, key=repr))
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if hasattr(value, "plan"):
        settings = ", ".join(f"{name}={_text_of(item)}" for name, item in _settings(value).items())
        return f"{type(value).__name__}({settings})"
    if callable(value):
        return "<function>"
    return "<object>" if " at 0x" in str(value) else str(value)


def _settings(recipe: Any) -> dict[str, Any]:
    if not dataclasses.is_dataclass(recipe):
        attributes = getattr(recipe, "__dict__", {})
        return {name: item for name, item in attributes.items() if not name.startswith("_")}
    settings = {}
    for field in dataclasses.fields(recipe):
        item = getattr(recipe, field.name)
        if _text_of(item) != _text_of(field.default):
            settings[field.name] = item
    return settings
