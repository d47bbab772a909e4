"""Runs gpulaunch, shows its output in the notebook cell, and stops it when the cell is stopped."""

from __future__ import annotations

import codecs
import os
import selectors
import signal
import subprocess
import sys
from typing import Mapping

STDERR_TAIL_LENGTH = 2000

# This script asks Linux to send SIGTERM if the notebook kernel dies, and then executes the launcher. A
# `preexec_fn` would do the same in a fork of the kernel, which is unsafe because the kernel has threads.
EXEC_WITH_DEATH_SIGNAL = """
import ctypes, os, signal, sys
PR_SET_PDEATHSIG = 1
ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGTERM))
for ignored_by_python in signal.SIGPIPE, signal.SIGXFSZ:
    signal.signal(ignored_by_python, signal.SIG_DFL)
if os.getppid() == int(sys.argv[1]):
    os.execv(sys.argv[2], sys.argv[2:])
"""


def run(command: list[str], variables: Mapping[str, str]) -> tuple[int, str]:
    """Returns the exit code and the end of stderr."""
    with subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", EXEC_WITH_DEATH_SIGNAL, str(os.getpid()), *command],
        env=variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        # Jupyter interrupts the kernel's whole process group. If the launcher were in that group, the SIGINT
        # that `stop` sends would be its second, and it would kill the workers without letting them finish.
        start_new_session=True,
    ) as launcher:
        try:
            stderr_tail = relay(launcher)
        except KeyboardInterrupt:
            stop(launcher)
            raise
        except BaseException:
            launcher.terminate()
            raise
        code = launcher.wait()
    return (code if code >= 0 else 128 - code), stderr_tail


def stop(launcher: subprocess.Popen[bytes]) -> None:
    """Forwards this interrupt and any later interrupts, until the workers have exited."""
    while launcher.returncode is None:
        try:
            launcher.send_signal(signal.SIGINT)
            relay(launcher)
            launcher.wait()
        except KeyboardInterrupt:
            continue


def relay(launcher: subprocess.Popen[bytes]) -> str:
    # A notebook shows what is written to `sys.stdout`, which may not be descriptor 1.
    stderr_tail = ""
    with selectors.DefaultSelector() as selector:
        for pipe, stream in ((launcher.stdout, sys.stdout), (launcher.stderr, sys.stderr)):
            assert pipe is not None
            decoder = codecs.getincrementaldecoder("utf-8")("replace")
            selector.register(pipe, selectors.EVENT_READ, (decoder, stream))
        while selector.get_map():
            for key, _ in selector.select():
                decoder, stream = key.data
                data = os.read(key.fd, 1 << 16)
                text = decoder.decode(data, final=not data)
                stream.write(text)
                stream.flush()
                if key.fileobj is launcher.stderr:
                    stderr_tail = (stderr_tail + text)[-STDERR_TAIL_LENGTH:]
                if not data:
                    selector.unregister(key.fileobj)
    return stderr_tail
