"""One rank of `gpulaunch check --smoke`: python -c THIS nccl|gloo [RESULT_FILE]"""

import sys

if sys.path[0] == "":
    del sys.path[0]  # a file in the working directory must not be imported instead of a module

import json
import os
import time

os.dup2(2, 1)  # NCCL logs to stdout, which is reserved for the report

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

ROUNDS = 5
# Large enough to show the links' speed, and small enough for any GPU.
BYTES = {"nccl": 128 << 20, "gloo": 8 << 20}


def join(backend: str) -> torch.device:
    device = torch.device("cpu")
    if backend == "nccl":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        torch.cuda.set_device(device)
    if "RANK" not in os.environ:  # distributed_type: NO
        os.environ.update(RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    dist.init_process_group(backend)
    return device


def synchronized_time(device: torch.device) -> float:
    """The time, after the device has finished all queued work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def main(backend: str, result_file: str = "") -> None:
    device = join(backend)
    rank, ranks = dist.get_rank(), dist.get_world_size()

    # Whole numbers add up exactly in any order. They differ by position and by rank.
    pattern = torch.arange(BYTES[backend] // 4, dtype=torch.int32, device=device) % 251
    values = pattern + (rank + 1)
    dist.all_reduce(values)
    wrong = int((values != pattern * ranks + ranks * (ranks + 1) // 2).sum())
    if wrong:
        raise RuntimeError(f"the all-reduce gave {wrong} wrong values of {values.numel()} on rank {rank}")

    # Every rank has checked its sum once this returns, so they also start the clock together.
    dist.all_reduce(values.zero_())
    began = synchronized_time(device)
    for _ in range(ROUNDS):
        dist.all_reduce(values)
    seconds = (synchronized_time(device) - began) / ROUNDS

    if result_file:
        with open(result_file, "w") as file:
            json.dump({"backend": backend, "ranks": ranks, "bytes": BYTES[backend], "seconds": seconds}, file)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
