"""Progress bars, on standard error, where someone is watching."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn

from cmodel_jax.parallel import thread_map


@contextmanager
def bar(label: str, total: float | None) -> Iterator[Callable[[float], None]]:
    """Show a bar, and yield the function that advances it."""
    console = Console(stderr=True)
    with Progress(
        *Progress.get_default_columns()[:-1],
        TimeElapsedColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not (console.is_terminal or console.is_jupyter),
    ) as progress:
        task = progress.add_task(label, total=total)
        yield lambda amount: progress.advance(task, amount)


def track[T](items: Iterable[T], label: str, total: int) -> Iterator[T]:
    with bar(label, total) as advance:
        for item in items:
            yield item
            advance(1)


def map_with_bar[T, R](label: str, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """`map` on all cores."""
    return list(track(thread_map(function, items), label, len(items)))
