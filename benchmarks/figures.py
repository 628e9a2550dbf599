"""The command line of a benchmark that is a list of figures, each of which yields its lines."""

import argparse
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

Figure = Callable[[Path], Iterator[str]]


def print_figures(
    description: str | None, figures: Sequence[Figure], prepare: Callable[[Path], None] | None = None
) -> None:
    """Each figure gets an empty folder, which `prepare` is given first."""
    by_name = {figure.__name__: figure for figure in figures}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", nargs="+", choices=list(by_name), default=list(by_name))
    for chosen in parser.parse_args().only:
        with tempfile.TemporaryDirectory() as folder:
            if prepare:
                prepare(Path(folder))
            for line in by_name[chosen](Path(folder)):
                print(f"{chosen}: {line}", flush=True)
