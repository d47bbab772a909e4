"""TCP ports that nothing else takes between a test's choice and a launcher's `bind`.

The test cannot keep the port bound, because the launcher would report it as in use. So the port is
outside the range from which the kernel assigns ports, and a lock keeps other tests away from it.
"""

import contextlib
import socket
from pathlib import Path

# Below 29400 and 29500, the default ports of torchrun and accelerate.
CANDIDATES = range(10000, 29000)
KERNEL_RANGE, LINUX_DEFAULT = Path("/proc/sys/net/ipv4/ip_local_port_range"), (32768, 60999)

_locks = contextlib.ExitStack()


def free_port():
    """A free port, reserved until the end of the test."""
    low, high = map(int, KERNEL_RANGE.read_text().split()) if KERNEL_RANGE.exists() else LINUX_DEFAULT
    # Ports in the kernel's range come last, for machines where that range includes every candidate.
    for port in sorted(CANDIDATES, key=lambda port: low <= port <= high):
        with contextlib.suppress(OSError), contextlib.ExitStack() as claim, socket.socket() as probe:
            # An abstract socket name is a lock with the same scope as a port: the network namespace.
            claim.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0gpulaunch-test-port-{port}")
            # Without SO_REUSEADDR, this also fails while an earlier test's connections are closing.
            probe.bind(("", port))
            _locks.push(claim.pop_all())
            return port
    raise AssertionError(f"no free port in {CANDIDATES}")


def release_ports():
    _locks.close()
