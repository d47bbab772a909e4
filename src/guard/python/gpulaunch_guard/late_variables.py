"""Reports a CUDA variable that the script set after the driver had read it. Loaded on demand."""

from __future__ import annotations

import sys

from . import channel, cuda_init, driver, stacks
from .settings import Settings

already_warned: set[str] = set()


def driver_has_read(name: str) -> bool:
    """The driver reads `CUDA_VISIBLE_DEVICES` in `cuInit`, and `CUDA_LAUNCH_BLOCKING` for a new context."""
    return driver.is_initialised() if name == "CUDA_VISIBLE_DEVICES" else driver.has_context()


def warn_once(name: str, value: str, settings: Settings) -> None:
    if name in already_warned:
        return
    already_warned.add(name)
    change = {
        "variable": name,
        "value": value,
        "place": assignment_line(),
        "initialised_at": cuda_init.initialised_at,
    }
    channel.send_event(settings, {"too_late": change})


def assignment_line() -> str:
    """`FILE:LINE` of the code that changed `os.environ`."""
    frame = sys._getframe()
    while frame.f_back and (
        stacks.is_guard_frame(frame) or frame.f_globals.get("__name__") in ("os", "collections.abc")
    ):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
