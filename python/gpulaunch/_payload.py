"""Pickles a function for `_worker.py`, or reports which of its variables cannot be pickled."""

from __future__ import annotations

import contextlib
import linecache
import marshal
import os
import pickle
import sys
from types import CodeType, FunctionType
from typing import IO, Any, Callable, Iterator

import cloudpickle


class FunctionPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Rejects objects that work only in this process, and records what a forked worker would inherit."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        #: The notebook's classes and functions, which `torch.save` looks up in `__main__`.
        self.definitions: dict[str, object] = {}
        #: The source of the notebook's cells, for tracebacks and for Triton and TorchScript.
        self.cells: dict[str, list[str]] = {}

    def reducer_override(self, value: object) -> Any:
        reject_process_local(value)
        if isinstance(value, (type, FunctionType)):
            name = value.__name__
            if vars(sys.modules["__main__"]).get(name) is value:
                self.definitions[name] = value
        elif isinstance(value, CodeType):
            if not os.path.exists(value.co_filename):
                self.cells[value.co_filename] = linecache.getlines(value.co_filename)
            # cloudpickle would remove the file name, and tracebacks would then show no source lines.
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def reject_process_local(value: object) -> None:
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor) and value.is_cuda:
        raise TypeError(
            "it holds a CUDA tensor, which every worker would load onto the same GPU; "
            "move it with `.cpu()`, or create it inside the function"
        )
    if type(value).__module__ in ("accelerate.accelerator", "accelerate.state"):
        raise TypeError("it holds an `Accelerator` for one process; create it inside the function")


def write(file: IO[bytes], function: Callable[..., object], args: tuple[object, ...]) -> None:
    pickle.dump([os.path.abspath(entry) for entry in sys.path], file)
    pickler = FunctionPickler(file)
    try:
        pickler.dump((function, args))
    except (TypeError, pickle.PicklingError) as error:
        raise TypeError(f"cannot send {find_unpicklable(function, args)} to the workers: {error}") from None
    # Use the same pickler, so that the worker gets the same objects that the function uses, not copies.
    pickler.dump((dict(pickler.definitions), dict(pickler.cells)))


def find_unpicklable(function: Callable[..., object], args: tuple[object, ...]) -> str:
    candidates = [*variables(function, set()), *((f"args[{index}]", arg) for index, arg in enumerate(args))]
    for name, value in candidates:
        try:
            with open(os.devnull, "wb") as discard:
                FunctionPickler(discard).dump(value)
        except (TypeError, pickle.PicklingError):
            return f"`{name}`"
    return "the function"


def variables(function: object, seen: set[object]) -> Iterator[tuple[str, object]]:
    """The global and closure variables of a function. A function comes after the variables that it uses."""
    if not isinstance(function, FunctionType) or function in seen:
        return
    seen.add(function)
    outer = function.__globals__
    used = {name: outer[name] for name in names(function.__code__) if name in outer}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):
            used[name] = cell.cell_contents
    for name, value in used.items():
        if getattr(value, "__globals__", None) is outer:
            yield from variables(value, seen)
        if value is not function:
            yield name, value


def names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names(constant)
