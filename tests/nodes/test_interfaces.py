"""The addresses on which the coordinator listens."""

import ipaddress
import os
import socket
from pathlib import Path

import pytest
from support.sandbox import wait_until


def listening_addresses(pid):
    sockets = {os.path.basename(os.path.realpath(file)) for file in Path(f"/proc/{pid}/fd").iterdir()}
    found = []
    for table in Path("/proc/net").glob("tcp*"):
        for fields in map(str.split, table.read_text().splitlines()[1:]):
            if fields[3] == "0A" and f"socket:[{fields[9]}]" in sockets:
                packed = bytes.fromhex(fields[1].partition(":")[0])
                words = (packed[start : start + 4][::-1] for start in range(0, len(packed), 4))
                found.append(ipaddress.ip_address(b"".join(words)))
    return found


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.mark.parametrize(
    ("host", "is_loopback"),
    [
        ("127.0.0.1", True),
        ("localhost", True),
        pytest.param("::1", True, marks=pytest.mark.skipif(not has_ipv6(), reason="no IPv6")),
        # The resolver turns this into 127.0.1.1, as it does with the host's own name on Debian.
        ("127.257", False),
    ],
)
def test_only_a_literal_loopback_endpoint_limits_the_interfaces(job, host, is_loopback):
    flags = ["--nnodes=2", f"--master-addr={host}", f"--master-port={job.port}"]
    pid = job.start(*flags, "--node-rank=0").process.pid
    wait_until(lambda: len(listening_addresses(pid)) == 2, "the endpoint and the port for reconnecting")
    for address in listening_addresses(pid):
        assert (address.is_loopback, address.is_unspecified) == (is_loopback, not is_loopback)
    job.start(*flags, "--node-rank=1")
    job.finish()
    assert job.exits() == [0, 0]
