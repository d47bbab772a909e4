"""Recognises a Python program that only starts the real worker, such as `conda run`."""

from __future__ import annotations

import os

from .errors import ignore_errors

WRAPPER_TOOLS = ("conda", "mamba", "poetry", "pipenv", "pdm", "hatch", "pipx", "tox", "nox")


def is_wrapper(argv: list[str]) -> bool:
    """Whether this is a tool that runs commands, or a script with a Python command in its arguments."""
    program, *arguments = argv
    if program == "-m":
        with ignore_errors():
            program = module_name(arguments)
    return os.path.basename(program) in WRAPPER_TOOLS or has_python_command(arguments)


def module_name(arguments: list[str]) -> str:
    """The NAME of `python -m NAME ARGUMENTS`, which is not in `sys.argv` yet."""
    with open("/proc/self/cmdline", "rb") as file:
        command = file.read().split(b"\0")[:-1]
    return os.fsdecode(command[-len(arguments) - 1])


def has_python_command(arguments: list[str]) -> bool:
    return any(
        os.path.basename(argument).rstrip("0123456789.") == "python"
        and (following.endswith(".py") or following in ("-m", "-c", "-u"))
        for argument, following in zip(arguments, arguments[1:])
    )
