"""Hooks on `os.environ`, for the variables that the CUDA driver reads only once."""

from __future__ import annotations

import os

from .errors import ignore_errors
from .settings import CUDA_VARIABLES, Settings

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def install_hooks(settings: Settings) -> None:
    environ = os.environ
    environ_class: Any = type(environ)
    original_setitem, original_setdefault = environ_class.__setitem__, environ_class.setdefault
    # The value of each variable that the driver has read, or will read.
    effective = {name: environ.get(name) for name in CUDA_VARIABLES}

    def __setitem__(self: object, key: str, value: str) -> None:
        original_setitem(self, key, value)
        if self is environ and key in CUDA_VARIABLES:
            with ignore_errors():
                on_change(key, value)

    def on_change(name: str, value: str) -> None:
        settings.defaults.pop(name, None)
        if value == effective[name]:
            return
        from . import late_variables

        if late_variables.driver_has_read(name):
            late_variables.warn_once(name, value, settings)
        else:
            effective[name] = value

    def setdefault(self: object, key: str, value: str) -> object:
        # Under torchrun the variable would be unset, so the script's default replaces the launcher's.
        if self is environ and key in CUDA_VARIABLES and environ.get(key) == settings.defaults.get(key):
            environ[key] = value
        return original_setdefault(self, key, value)

    environ_class.__setitem__, environ_class.setdefault = __setitem__, setdefault
