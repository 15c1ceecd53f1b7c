"""Run independent jobs on all cores. JAX, NumPy and Pillow release the interpreter's lock."""

import itertools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

WORKERS = min(os.process_cpu_count() or 1, 8)


def thread_map[T, R](function: Callable[[T], R], items: Iterable[T], alone: int = 1) -> Iterator[R]:
    """`map`, in order, with only a few results held at a time.

    The first `alone` items run alone, so that what they compile is not compiled by every thread.
    """
    items = iter(items)
    yield from map(function, itertools.islice(items, alone))
    with ThreadPoolExecutor(WORKERS) as pool:
        pending: deque[Future[R]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > WORKERS:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
