"""Calls the CUDA driver of this process, but never loads or initialises it. Loaded on demand."""

from __future__ import annotations

import os
from ctypes import CDLL, byref, c_int, c_uint, c_void_p

CUDA_SUCCESS = 0
CAPTURE_MODE_RELAXED = 2


def loaded_driver() -> CDLL | None:
    try:
        return CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return None


def is_initialised() -> bool:
    """Whether `cuInit` has succeeded."""
    driver = loaded_driver()
    return driver is not None and driver.cuDeviceGetCount(byref(c_int())) == CUDA_SUCCESS


def has_context() -> bool:
    """Whether a primary context is active on any GPU, or this thread has a current context."""
    driver = loaded_driver()
    count, device, flags, active, current = c_int(), c_int(), c_uint(), c_int(), c_void_p()
    if driver is None or driver.cuDeviceGetCount(byref(count)) != CUDA_SUCCESS:
        return False
    for ordinal in range(count.value):
        driver.cuDeviceGet(byref(device), ordinal)
        driver.cuDevicePrimaryCtxGetState(device, byref(flags), byref(active))
        if active.value:
            return True
    driver.cuCtxGetCurrent(byref(current))
    return current.value is not None


def allow_event_queries() -> None:
    """In the default mode, a query in this thread invalidates a CUDA graph that another thread is capturing.

    The thread needs no context: a query of an event neither uses nor creates one.
    """
    driver = loaded_driver()
    if driver is None or not is_initialised():
        return
    if driver.cuThreadExchangeStreamCaptureMode(byref(c_int(CAPTURE_MODE_RELAXED))) != CUDA_SUCCESS:
        raise RuntimeError("cannot set the capture mode")
