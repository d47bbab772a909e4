import os
import signal
import sys

import pytest
from support.sandbox import wait_until

pytestmark = pytest.mark.gpu

# A rank and a daemon that it starts both hold GPU memory.
HOLDER = """
    import os, subprocess, sys, time, torch
    if len(sys.argv) == 1:
        subprocess.Popen([sys.executable, __file__, "daemon"], start_new_session=True)
    held = torch.ones(2**30, dtype=torch.uint8, device="cuda")
    torch.cuda.synchronize()
    os.write(1, b"holding\\n")
    time.sleep(600)
"""


def test_gpu_memory_is_freed_when_the_process_group_of_the_launcher_is_killed(box):
    def used_mib():
        query = ["--query-gpu=memory.used", "--format=csv,noheader,nounits"]
        return sum(map(int, box.run(*query, program="nvidia-smi").stdout.split()))

    holder = box.write("holder.py", HOLDER)
    launcher = box.start("--nproc-per-node", 1, "--", sys.executable, holder, start_new_session=True)
    assert [launcher.stdout.readline() for _ in range(2)] == ["holding\n"] * 2
    held = used_mib()
    os.killpg(launcher.pid, signal.SIGKILL)
    launcher.wait()
    wait_until(lambda: not box.survivors() and used_mib() <= held - 2048, "the GPU memory to be freed")
