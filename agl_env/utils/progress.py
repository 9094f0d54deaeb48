"""Progress bars on stderr, drawn only when it is a terminal."""

import sys
from collections.abc import Iterable, Iterator
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console


def track_progress[T](items: Iterable[T], label: str, total: int | None = None) -> Iterable[T]:
    """Iterate over `items` with a progress bar. `total` is the count, if `items` has no length."""
    return _iterate_with_bar(items, label, total) if sys.stderr.isatty() else items


@cache
def _get_console() -> Console:
    """Bars nest only on a shared console. rich's global console is left to the caller."""
    from rich.console import Console

    return Console(stderr=True)


def _iterate_with_bar[T](items: Iterable[T], label: str, total: int | None) -> Iterator[T]:
    from rich.markup import escape
    from rich.progress import Progress

    # rich redirects stdout to the bar's console by default, even if stdout is a file or a pipe.
    redirect = sys.stdout.isatty()
    with Progress(console=_get_console(), transient=True, redirect_stdout=redirect) as bar:
        yield from bar.track(items, total, description=escape(label))
