"""The rows about hangs. All but the analysis need a GPU, on which several NCCL ranks take turns."""

from __future__ import annotations

import re
import subprocess
import time
from pathlib import Path
from typing import Iterator

from measure import TORCHRUN, Bench, Row, medians, shown

TORCH_TIMEOUT = 600
SHARE_THE_GPU = """
import datetime, os, sys, time
RANK = int(os.environ["RANK"])
os.environ.update(NCCL_HOSTID=f"host-{RANK}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
import torch, torch.distributed as dist
torch.cuda.set_device(0)
"""

# Prints the mean time of a step over 8 s, in which the counters are read four times.
STEPS = """
dist.init_process_group("nccl")
layers = [torch.nn.Linear(1024, 1024) for _ in range(8)]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers).cuda())
batch = torch.ones(8192, 1024, device="cuda")
def run(seconds):
    began, steps = time.perf_counter(), 0
    while time.perf_counter() - began < seconds:
        loss = model(batch).sum()
        loss.backward()
        loss.item()
        steps += 1
    return (time.perf_counter() - began) / steps
run(1)
print("result:", run(8))
dist.destroy_process_group()
"""

# Rank 2 calls one extra `broadcast` while the others call `all_reduce`. Prints when that happens.
MISMATCH = """
dist.init_process_group("nccl", timeout=datetime.timedelta(seconds=int(sys.argv[1])))
data = torch.ones(1, device="cuda")
for step in range(1000):
    if step == 3 and RANK == 2:
        print("result:", time.time(), flush=True)
        dist.broadcast(data, src=2)
    dist.all_reduce(data)
    data.sum().item()
"""


def result_of(command: list[str]) -> float:
    output = subprocess.run(command, capture_output=True, text=True)
    found = re.search(r"(?:result|seconds): (\S+)", output.stdout)
    assert found, output.stderr
    return float(found[1])


def write(bench: Bench, body: str) -> str:
    script = bench.scratch / "job.py"
    script.write_text(SHARE_THE_GPU + body)
    return str(script)


def analysis(_: Bench) -> Iterator[Row]:
    test = ["--lib", "benchmark_8192_ranks", "--", "--ignored", "--nocapture"]
    manifest = str(Path(__file__).parent.parent / "Cargo.toml")
    seconds = result_of(["cargo", "test", "--manifest-path", manifest, *test])
    yield Row(
        "analysing the collectives of 8,192 ranks, in a debug build", shown(seconds), "", "2 s", seconds < 2
    )


def step_time(bench: Bench) -> Iterator[Row]:
    launch, script = [str(bench.binary), "--nproc-per-node", "1"], write(bench, STEPS)
    watched, bare = medians(
        3, lambda: result_of([*launch, script]), lambda: result_of([*launch, "--no-guard", script])
    )
    ours = f"{watched * 1000:.3f} ms ({watched / bare - 1:+.2%})"
    beside = f"`--no-guard` {bare * 1000:.3f} ms"
    yield Row("a DDP step with the watch for hangs", ours, beside, "+0.5%", watched <= 1.005 * bare)


def mismatch(bench: Bench) -> Iterator[Row]:
    def until_free(launcher: list[str], timeout: int) -> float:
        planted = result_of([*launcher, "--nproc-per-node", "3", write(bench, MISMATCH), str(timeout)])
        return time.time() - planted

    ours = until_free([str(bench.binary), "--allow", "too-few-gpus", "--on-hang", "kill"], TORCH_TIMEOUT)
    # Waiting for the default timeout would only add its length to the result.
    short_timeout = 10
    torchrun = until_free(list(TORCHRUN), short_timeout)
    beside = (
        f"torchrun {shown(torchrun)} with a timeout of {short_timeout} s, "
        f"so {torchrun - short_timeout + TORCH_TIMEOUT:.0f} s with the default"
    )
    yield Row("from a mismatch to free GPUs, with `--on-hang kill`", shown(ours), beside, "30 s", ours <= 30)
