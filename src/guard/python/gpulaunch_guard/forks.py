"""The hooks that concern forks. `cuda_init` and `fork_warning` do the work that is rarely needed."""

from __future__ import annotations

import atexit
import gc
import os
import sys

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


class TorchWatcher:
    """An entry of `sys.meta_path` that finds no module. It waits for the import of `torch.cuda`."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "torch.cuda":
            with ignore_errors():
                # A new list, because the import that called this method is iterating over the old list.
                sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
                from . import cuda_init

                cuda_init.install_hooks()


def watch_for_torch() -> None:
    sys.meta_path.insert(0, TorchWatcher())


def hide_thread_from_fork_warning() -> None:
    """From Python 3.12, `os.fork` warns if the process has threads. The guard's thread must not count."""
    worker_pid = os.getpid()

    def before_fork() -> None:
        with ignore_errors():
            from . import fork_warning

            fork_warning.update_filter(has_guard_thread=os.getpid() == worker_pid)

    if sys.version_info >= (3, 12):
        os.register_at_fork(before=before_fork)
