"""What the guard does at the start of a Python, before the script runs."""

from __future__ import annotations

import os
import sys

from . import channel, errors, forks, variables, wrappers
from .settings import Settings, restore_pythonpath


class TorchWatcher:
    """An entry of `sys.meta_path` that finds no module. It installs hooks while torch is being imported."""

    def __init__(self) -> None:
        # For each hook, a function of the next import's name that returns whether torch is ready.
        self.pending = {hook_cuda: "torch.cuda".__eq__, hook_process_groups: has_group_functions}

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if not name.startswith("torch."):
            return
        for hook, is_ready in list(self.pending.items()):
            with errors.ignore_errors():
                if is_ready(name):
                    del self.pending[hook]
                    hook()
        if not self.pending:
            # A new list, because the import that called this method is iterating over the old list.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]


def hook_cuda() -> None:
    from . import cuda_init

    cuda_init.install_hooks()


def has_group_functions(name: str) -> bool:
    """This module imports these functions from native code, and then imports more modules."""
    return hasattr(sys.modules.get("torch.distributed.distributed_c10d"), "_register_process_group")


def hook_process_groups() -> None:
    if channel.server:
        from . import groups

        groups.install_hooks(on_first_group=start_reader)
        groups.turn_recorder_on()


def start_reader() -> None:
    from . import reader

    assert channel.server
    reader.start(channel.server)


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
        sys.meta_path.insert(0, TorchWatcher())
        variables.install_hooks(settings)
        # Without a GIL, reading another thread's frames can crash the process.
        is_free_threaded = "t" in sys.abiflags
        if not is_free_threaded:
            channel.start_server(settings)
            forks.hide_thread_from_fork_warning()
