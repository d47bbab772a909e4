"""Keeps the guard's errors away from the script, and prints them if the launcher runs with `-v`."""

from __future__ import annotations

import os

is_verbose = False


class ignore_errors:
    """Like `contextlib.suppress(Exception)`, but it passes the exception to `print_if_verbose`."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception):
            return False
        print_if_verbose(error)
        return True


def print_if_verbose(error: BaseException) -> None:
    if not is_verbose:
        return
    try:  # noqa: SIM105
        write_to_stderr(describe(error).encode(errors="replace"))
    except Exception:
        # There is nowhere left to report this.
        pass


def write_to_stderr(text: bytes) -> None:
    # If the script closed stderr, a file that it opened can have the number 2. Python makes such a
    # descriptor non-inheritable, unlike a descriptor that `dup2` redirected.
    if os.get_inheritable(2):
        os.write(2, text)


def describe(error: BaseException) -> str:
    """The error and its traceback, with the innermost call last.

    This is not Python's format, because the failure report would take that for an error of the script.
    """
    text = f"gpulaunch: the guard ignored an error in process {os.getpid()}: {error!r}\n"
    entry = error.__traceback__
    while entry:
        code = entry.tb_frame.f_code
        text += f"    at {code.co_filename}:{entry.tb_lineno} in {code.co_name}\n"
        entry = entry.tb_next
    return text
