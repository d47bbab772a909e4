"""Filters Python's warning about a fork with threads, if the guard's threads cause it. Loaded on demand."""

from __future__ import annotations

import _thread
import re
import warnings

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

MESSAGE = re.compile(r"This process \(pid=\d+\) is multi-threaded, use of fork")
FILTER = ("ignore", MESSAGE, DeprecationWarning, None, 0)


def update_filter(guard_threads: int) -> None:
    # `warnings.filterwarnings` would make Python forget which warnings it has shown, and repeat them.
    filters: Any = warnings.filters
    if FILTER in filters:
        filters.remove(FILTER)
    # This counts only Python's threads. Native thread pools, such as OpenBLAS's, stop before a fork.
    if guard_threads and _thread._count() <= guard_threads:
        filters.insert(0, FILTER)
