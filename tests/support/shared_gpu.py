"""Runs several real NCCL ranks on one GPU, under gpulaunch, torchrun or accelerate launch.

NCCL refuses two ranks only if both their host and their device are equal, so each rank claims to be
on a host of its own. The ranks then communicate over sockets. This tests NCCL's start, collectives
and failures. It does not test NVLink, shared memory or speed.
"""

import textwrap

# Pre-flight refuses such a job: the first code on one launcher, the second across launchers.
ALLOW_SHARING = ["--allow", "too-few-gpus", "--allow", "shared-gpu"]

# torch and accelerate select the device by LOCAL_RANK.
PRELUDE = """\
import os
os.environ.update(
    NCCL_HOSTID=f"host-of-rank-{os.environ['RANK']}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1",
    LOCAL_RANK="0",
)
"""


def write_script(box, name, body):
    """Writes a training script whose ranks all use GPU 0."""
    return box.write(name, PRELUDE + textwrap.dedent(body))
