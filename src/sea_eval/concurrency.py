"""Thread-based parallelism for image processing, during which Pillow and NumPy release the GIL."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

_MAX_THREADS = 32


def map_in_threads(function: Callable[..., T], *iterables: Iterable[Any]) -> list[T]:
    """Like `map`, but on one thread per usable CPU core, and returning a list."""
    # Only Linux reports the cores that this process may use.
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
    with ThreadPoolExecutor(min(_MAX_THREADS, len(cores) or os.cpu_count() or 1)) as executor:
        return list(executor.map(function, *iterables))
