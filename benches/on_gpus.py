"""The rows that need a GPU. They use one."""

from __future__ import annotations

import socket
import subprocess
import sys
import time
from typing import Iterator

import hangs
from measure import TORCHRUN, Bench, Row, medians, shown, wall_time

# Prints how long it takes to load and initialise the driver, which no launcher can avoid.
CU_INIT = """
import ctypes, time
began = time.perf_counter()
assert ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
print(time.perf_counter() - began)
"""

ALL_REDUCE = """
import torch, torch.distributed as dist
torch.cuda.set_device(0)
dist.init_process_group("nccl")
ones = torch.ones(1, device="cuda")
dist.all_reduce(ones)
assert ones.item() == 1
dist.destroy_process_group()
"""


def settled(seconds: float) -> float:
    """Waits for the driver to clean up after a process. That would change the time of the next run."""
    time.sleep(0.4)
    return seconds


def gpu_start(bench: Bench) -> Iterator[Row]:
    def cu_init() -> float:
        return settled(float(subprocess.check_output([sys.executable, "-c", CU_INIT])))

    launch = wall_time([str(bench.binary), "--nproc-per-node", "1", "--", "/bin/true"])
    ours, driver = medians(11, lambda: settled(launch()), cu_init)
    others = [wall_time(launcher(1, "/bin/true")) for launcher in (bench.torchrun, bench.accelerate)]
    torchrun, accelerate = medians(2, *others)
    beside = (
        f"torchrun {shown(torchrun)} ({torchrun / ours:.0f}×), "
        f"accelerate {shown(accelerate)} ({accelerate / ours:.0f}×)"
    )
    yield Row("`/bin/true` on a GPU, with all checks", shown(ours), beside, "250 ms", ours <= 0.25)
    added = ours - driver
    yield Row("what that adds to `cuInit`", shown(added), f"`cuInit` {shown(driver)}", "50 ms", added <= 0.05)


def refusal(bench: Bench) -> Iterator[Row]:
    config = bench.scratch / "large.yaml"
    config.write_text("distributed_type: MULTI_GPU\nnum_processes: 800\n")
    refuse = wall_time([str(bench.binary), "--config_file", str(config), "--", "/bin/true"], code=78)
    (ours,) = medians(5, lambda: settled(refuse()))
    yield Row("refusing more workers than GPUs", shown(ours), "", "500 ms", ours < 0.5)


def all_reduce(bench: Bench) -> Iterator[Row]:
    script = bench.scratch / "step.py"
    script.write_text(ALL_REDUCE)
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        port = held.getsockname()[1]
        rank = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        by_hand = wall_time([sys.executable, str(script)], 0, **rank)
        launch = wall_time([str(bench.binary), "--nproc-per-node", "1", str(script)])
        ours, bare = medians(7, lambda: settled(launch()), lambda: settled(by_hand()))
    (torchrun,) = medians(2, wall_time([*TORCHRUN, str(script)]))
    beside = f"by hand {shown(bare)}, torchrun {shown(torchrun)} ({torchrun / bare - 1:+.0%})"
    ours_shown = f"{shown(ours)} ({ours / bare - 1:+.1%})"
    yield Row("launch to a finished NCCL all-reduce", ours_shown, beside, "+3%", ours <= 1.03 * bare)


ROWS = [gpu_start, refusal, all_reduce, hangs.step_time, hangs.mismatch]
