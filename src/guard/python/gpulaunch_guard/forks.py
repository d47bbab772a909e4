"""The hooks that concern forks. `fork_warning` does the work that is rarely needed."""

from __future__ import annotations

import atexit
import gc
import os
import sys

from . import channel
from .errors import ignore_errors


def protect_parent_objects() -> None:
    """Stops a child from garbage-collecting its parent's objects, whose destructors may call CUDA."""
    worker_pid = os.getpid()

    def unfreeze_in_child() -> None:
        # A child that exits normally needs the final collection, which flushes its open files.
        if os.getpid() != worker_pid:
            gc.unfreeze()

    os.register_at_fork(after_in_child=gc.freeze)
    atexit.register(unfreeze_in_child)


def hide_thread_from_fork_warning() -> None:
    """From Python 3.12, `os.fork` warns if the process has threads. The guard's threads must not count."""
    worker_pid = os.getpid()

    def before_fork() -> None:
        with ignore_errors():
            from . import fork_warning

            fork_warning.update_filter(guard_threads=channel.thread_count if os.getpid() == worker_pid else 0)

    if sys.version_info >= (3, 12):
        os.register_at_fork(before=before_fork)
