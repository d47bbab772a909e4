"""The last rank is stuck in its DataLoader, and the others wait for it. Needs no GPU.

torchrun --nproc-per-node 3 silent_hang.py
    prints nothing for 30 minutes
gpulaunch --cpu --nproc-per-node 3 --hang-timeout 20 --on-hang kill silent_hang.py
    shows where each rank is, and ends the job
"""

import threading

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset


class Samples(Dataset[float]):
    def __len__(self) -> int:
        return 4

    def __getitem__(self, index: int) -> float:
        if index == 2 and dist.get_rank() == dist.get_world_size() - 1:
            threading.Event().wait()  # Simulates a read that never returns.
        return float(index)


dist.init_process_group("gloo")
for step, batch in enumerate(DataLoader(Samples())):
    loss = torch.sum(batch)
    dist.all_reduce(loss)
    if dist.get_rank() == 0:
        print(f"step {step}", flush=True)
