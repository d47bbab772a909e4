"""Four ranks train with DDP. `job_script.py BACKEND SCENARIO` plants a fault, or pauses a healthy job."""

import contextlib
import datetime
import os
import signal
import sys
import threading
import time

BACKEND, SCENARIO = sys.argv[1:]
RANK = int(os.environ["RANK"])
is_starting = True


def log_in_background():
    """So that a slow start on a busy machine does not count as silence."""
    while is_starting or SCENARIO == "sleeps_while_logging":
        print("still here", flush=True)
        time.sleep(0.5)


threading.Thread(target=log_in_background, daemon=True).start()

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from torch.nn.parallel import DistributedDataParallel  # noqa: E402

DEVICE = torch.device("cuda:0" if BACKEND == "nccl" else "cpu")
if BACKEND == "nccl":
    torch.cuda.set_device(DEVICE)
dist.init_process_group(BACKEND)
model = DistributedDataParallel(torch.nn.Linear(64, 64).to(DEVICE))


def ones(size=1):
    return torch.ones(size, device=DEVICE)


def reduce(size=1, group=None):
    metric = ones(size)
    dist.all_reduce(metric, group=group)
    return metric.sum().item()


def step():
    model(ones(64)).sum().backward()
    reduce()


def groups(*members):
    """Each is used once, because NCCL connects a group at its first call."""
    made = [dist.new_group(ranks) for ranks in members]
    for group, ranks in zip(made, members):
        if RANK in ranks:
            reduce(group=group)
    return made


def load_batch():
    time.sleep(3600)


def pause(rank):
    """Holds one rank until the launcher has examined the waiting job."""
    while rank == RANK and not os.path.exists("resume"):
        time.sleep(0.1)


def on_rank_2(fault):
    def scenario():
        if RANK == 2:
            fault()
        step()
        step()

    return scenario


def leave_for_barrier():
    dist.barrier()
    load_batch()


def skip_backward():
    reduce()
    load_batch()


def use_another_size():
    step_without_metric()
    reduce(size=8)


def step_without_metric():
    model(ones(64)).sum().backward()


def extra_broadcast():
    step_without_metric()
    dist.broadcast(ones(), src=2)


def times_out():
    dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=3))
    on_rank_2(load_batch)()


def chain_of_subgroups():
    rows, columns = groups([0, 1], [2, 3]), groups([0, 2], [1, 3])
    if RANK == 3:
        load_batch()
    reduce(group=rows[RANK // 2])
    reduce(group=columns[RANK % 2])
    reduce()


def barrier_in_a_new_group():
    """NCCL connects an algorithm at its first use, and blocks in that call until all ranks do."""
    group = dist.new_group([0, 1, 2])
    for number in range(3 if RANK < 3 else 0):
        if (RANK, number) == (2, 2):
            dist.barrier(group)
        reduce(size=4160, group=group)
    load_batch()


def cycle_of_groups():
    first, second = groups([1, 2], [1, 2])
    if RANK in (1, 2):
        reduce(group=first if RANK == 1 else second)
    reduce()


def exchange(partner):
    data = ones()
    for call in (dist.send, dist.recv) if partner > RANK else (dist.recv, dist.send):
        call(data, partner)
    return data.item()


def cycle_of_receives():
    exchange(RANK ^ 1)
    if RANK < 2:
        data = ones()
        dist.recv(data, RANK ^ 1)
        data.item()
    reduce()


def raises_before_a_barrier():
    try:
        if RANK == 2:
            raise ValueError("a bad batch")
        step()
    finally:
        dist.barrier()


def catches_a_timeout():
    group = dist.new_group(timeout=datetime.timedelta(seconds=5))
    with contextlib.suppress(RuntimeError):
        if RANK == 0:
            reduce(group=group)
    dist.barrier()
    for _ in range(80):
        print("evaluating", flush=True)
        time.sleep(0.25)


def quiet():
    """Longer than the tests' hang timeout, with no output."""
    for _ in range(80):
        time.sleep(0.25)
        step()


def checkpoint_on_rank_0():
    pause(0)
    dist.barrier()


def uneven_all_to_all():
    received = torch.empty(10, device=DEVICE)
    for _ in range(2):
        dist.all_to_all_single(received, ones(4 * (RANK + 1)), [1, 2, 3, 4], [RANK + 1] * 4)
        pause(3)


def pipeline():
    for micro_batch in range(3):
        data = ones()
        if RANK > 0:
            dist.recv(data, RANK - 1)
        if micro_batch == 1:
            pause(1)
        if RANK < 3:
            dist.send(data, RANK + 1)


def fsdp():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(DEVICE.type, (4,))
    sharded = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(3))).to(DEVICE)
    for module in [*sharded, sharded]:
        fully_shard(module, mesh=mesh)
    for number in range(3):
        loss = sharded(ones(64)).sum()
        if number == 2:
            pause(1)
        loss.backward()


def ddp_join():
    with model.join():
        for number in range(2 + RANK):
            if number == 4:
                pause(3)
            step_without_metric()


def group_made_again():
    for round_number in range(2):
        (group,) = groups([0, 1, 2, 3])
        for _ in range(3 - round_number):
            reduce(size=1 + round_number, group=group)
        if round_number == 1:
            pause(2)
        reduce(group=group)
        dist.destroy_process_group(group)


def recorder_wrapped_round():
    """The test makes the recorder small. Ranks 0 and 1 push the world's calls out of theirs."""
    (pair,) = groups([0, 1])
    for _ in range(40 if RANK < 2 else 0):
        reduce(group=pair)
    pause(0)


FAULTS_OF_RANK_2 = {
    "sleeps": load_batch,
    "sleeps_while_logging": load_batch,
    "is_stopped": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "exits": lambda: os._exit(0),
    "leaves_for_barrier": leave_for_barrier,
    "extra_broadcast": extra_broadcast,
    "skips_backward": skip_backward,
    "another_size": use_another_size,
    "endless_kernel": lambda: torch.cuda._sleep(2**60),
}

for _ in range(3):
    step()
is_starting = False
(on_rank_2(FAULTS_OF_RANK_2[SCENARIO]) if SCENARIO in FAULTS_OF_RANK_2 else globals()[SCENARIO])()
step()
dist.destroy_process_group()
