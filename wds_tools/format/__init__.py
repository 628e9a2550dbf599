"""The stored format, as docs/format.md describes it."""
