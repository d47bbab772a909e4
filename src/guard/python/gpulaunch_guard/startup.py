"""What the guard does at the start of a Python, before the script runs."""

from __future__ import annotations

import os
import sys

from . import channel, errors, forks, variables, wrappers
from .settings import Settings, restore_pythonpath


def start(archive: str, is_verbose: bool) -> None:
    """Installs the hooks if this Python is a worker. `archive` is the guard's entry in `PYTHONPATH`."""
    errors.is_verbose = is_verbose
    with errors.ignore_errors():
        # A wrapper keeps the variables, so that the guard loads in the Python that the wrapper starts.
        if wrappers.is_wrapper(sys.argv):
            return
        settings = Settings(os.environ.pop("GPULAUNCH_GUARD", ""))
        restore_pythonpath(archive, settings.original_pythonpath)
        if settings.rank is None:
            return
        forks.protect_parent_objects()
        forks.watch_for_torch()
        variables.install_hooks(settings)
        # Without a GIL, reading another thread's frames can crash the process.
        is_free_threaded = "t" in sys.abiflags
        if not is_free_threaded:
            channel.start_server(settings)
            forks.hide_thread_from_fork_warning()
