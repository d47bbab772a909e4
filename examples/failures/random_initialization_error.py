"""A DataLoader worker aborts with "CUDA error: initialization error", seemingly at random.

    torchrun random_initialization_error.py [event|pinned|stream]     aborts
    gpulaunch random_initialization_error.py [event|pinned|stream]    finishes

The DataLoader workers are forked. If a CUDA object is in a reference cycle when they start, their
garbage collector frees it. Its destructor calls CUDA, which is not allowed in a forked process. In a
real job it can take hours until the collector runs at such a moment. This example forces it to.
"""

import gc
import sys

import torch
from torch.utils.data import DataLoader, Dataset


def recorded_event() -> object:
    event = torch.cuda.Event()  # type: ignore[no-untyped-call]
    event.record()
    return event


def pinned_tensor() -> object:
    tensor = torch.ones(1024).pin_memory()
    tensor.to("cuda", non_blocking=True)
    return tensor


def tensor_on_two_streams() -> object:
    tensor = torch.ones(1024, device="cuda")
    tensor.record_stream(torch.cuda.Stream())  # type: ignore[no-untyped-call]
    return tensor


CASES = {"event": recorded_event, "pinned": pinned_tensor, "stream": tensor_on_two_streams}


class Cycle:
    def __init__(self, held: object) -> None:
        self.held = held
        self.itself = self


class Samples(Dataset[int]):
    def __len__(self) -> int:
        return 8

    def __getitem__(self, index: int) -> int:
        gc.collect()
        return index


gc.disable()
Cycle(CASES[sys.argv[1] if len(sys.argv) > 1 else "stream"]())
batches = list(DataLoader(Samples(), num_workers=2, multiprocessing_context="fork"))
print(f"finished {len(batches)} batches")
