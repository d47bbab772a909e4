"""Training with two real NCCL ranks, which share one GPU."""

import json
import signal
import sys

import pytest
from support import ROOT
from support.job import finish
from support.sandbox import free_port
from support.shared_gpu import ALLOW_SHARING, write_script

pytestmark = pytest.mark.gpu

ENV = {"PYTHON_EXEC": sys.executable}
STEPS = 12

# Each rank has different data, so the losses depend on the exchange of gradients.
COMMON = f"""
import json, sys
import torch, torch.distributed as dist

STEPS = {STEPS}

class Block(torch.nn.Sequential):
    def __init__(self):
        super().__init__(torch.nn.Linear(16, 16), torch.nn.Tanh())

class Model(torch.nn.Sequential):
    _no_split_modules = ["Block"]

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(Block(), Block(), torch.nn.Linear(16, 2))

def loss_of(model):
    inputs = torch.randn(64, 16, generator=torch.Generator().manual_seed(dist.get_rank())).to("cuda")
    return torch.nn.functional.mse_loss(model(inputs).float(), inputs[:, :2])

def of_every_rank(loss):
    losses = [torch.zeros(1, device="cuda") for _ in range(dist.get_world_size())]
    dist.all_gather(losses, loss.detach().reshape(1))
    return torch.cat(losses).tolist()

def write_result(model, **fields):
    weight = next(model.parameters())
    fields.update(
        # accelerate can name a backend for each device type, as in `cuda:nccl,cpu:gloo`.
        backend=dist.group.WORLD._get_backend(weight.device).name(),
        world_size=dist.get_world_size(),
        model=type(model).__name__,
        sharded=hasattr(weight, "to_local") and weight.to_local().numel() < weight.numel(),
    )
    if dist.get_rank() == 0:
        with open(sys.argv[1], "w") as file:
            json.dump(fields, file)
    dist.barrier()
    dist.destroy_process_group()
"""

WITH_TORCH = """
from torch.distributed.fsdp import fully_shard

dist.init_process_group("nccl")
model = Model().to("cuda")
if sys.argv[2] == "fsdp":
    for module in [*model, model]:
        fully_shard(module)
else:
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
losses = []
for _ in range(STEPS):
    loss = loss_of(model)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(of_every_rank(loss))
write_result(model, losses=losses)
"""

WITH_ACCELERATE = """
from accelerate import Accelerator

accelerator = Accelerator()
model = Model()
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=0.01))
losses = []
for _ in range(STEPS):
    loss = loss_of(model)
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    losses.append(of_every_rank(loss))
write_result(model, losses=losses, precision=accelerator.mixed_precision)
"""

WITH_CHECKPOINTS = """
dist.init_process_group("nccl")
model = torch.nn.parallel.DistributedDataParallel(Model().to("cuda"))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
checkpoint, losses = f"{sys.argv[1]}.pt", []
if os.path.exists(checkpoint):
    weights, moments, losses = torch.load(checkpoint)
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
first_step = len(losses)
for step in range(first_step, STEPS):
    if (str(step), dist.get_rank(), first_step) == (os.environ.get("KILL_AT_STEP"), 1, 0):
        os.kill(os.getpid(), 9)
    loss = loss_of(model)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(of_every_rank(loss))
    if dist.get_rank() == 0:
        torch.save([model.state_dict(), optimizer.state_dict(), losses], checkpoint)
    dist.barrier()
write_result(model, losses=losses, first_step=first_step)
"""


def wait_for_success(*launchers):
    results = [finish(launcher) for launcher in launchers]
    errors = "\n".join(result.stderr for result in results)
    assert [result.returncode for result in results] == [0] * len(results), errors
    return errors


def result_of(box, name, strategy):
    """What a job wrote, after checking that it trained with this strategy on two NCCL ranks."""
    result = json.loads((box.path / name).read_text())
    print(name, result)
    assert (result["backend"], result["world_size"]) == ("nccl", 2)
    expected = {"ddp": ("DistributedDataParallel", False), "fsdp": ("FSDPModel", True)}[strategy]
    assert (result["model"], result["sharded"]) == expected
    first, *_, last = result["losses"]
    assert len(result["losses"]) == STEPS and first[0] != first[1] and sum(last) < sum(first)
    return result


def compare(box, module, flags, strategy):
    """Runs train.py under gpulaunch and under `python -m module`. The flags end with a port's option."""
    ours = [*ALLOW_SHARING, *flags, free_port(), "train.py", "ours.json", strategy]
    theirs = ["-m", module, *flags, free_port(), "train.py", "theirs.json", strategy]
    wait_for_success(box.start(*ours, env=ENV), box.start(*theirs, program=sys.executable, env=ENV))
    result = result_of(box, "ours.json", strategy)
    assert result == result_of(box, "theirs.json", strategy)
    return result


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_the_losses_equal_those_under_torchrun(box, strategy):
    write_script(box, "train.py", COMMON + WITH_TORCH)
    compare(box, "torch.distributed.run", ["--nproc_per_node", 2, "--master_port"], strategy)


@pytest.mark.parametrize(("strategy", "config"), [("ddp", "multi_gpu"), ("fsdp", "fsdp")])
def test_the_losses_equal_those_under_accelerate_launch(box, strategy, config):
    write_script(box, "train.py", COMMON + WITH_ACCELERATE)
    flags = ["--config_file", ROOT / f"configs/{config}.yaml", "--num_processes", 2, "--main_process_port"]
    assert compare(box, "accelerate.commands.launch", flags, strategy)["precision"] == "bf16"


def test_two_launchers_restart_after_a_rank_is_killed_and_resume_from_the_checkpoint(box):
    def start_two_launchers(name, **env):
        flags = [*ALLOW_SHARING, "--nnodes", 2, "--nproc-per-node", 1, "--max-restarts", 1]
        flags += ["--master-addr", "127.0.0.1", "--master-port", free_port()]
        nodes = [["--node-rank", node, "--report", f"{name}.report{node}"] for node in range(2)]
        return [box.start(*flags, *node, "train.py", name, env={**ENV, **env}) for node in nodes]

    def restarts(name):
        reports = [json.loads((box.path / f"{name}.report{node}").read_text()) for node in range(2)]
        return [report["outcome"]["restarts"] for report in reports]

    write_script(box, "train.py", COMMON + WITH_CHECKPOINTS)
    launchers = start_two_launchers("undisturbed") + start_two_launchers("killed", KILL_AT_STEP=5)
    assert signal.SIGKILL.name in wait_for_success(*launchers)

    undisturbed, killed = (result_of(box, name, "ddp") for name in ("undisturbed", "killed"))
    assert (undisturbed["first_step"], restarts("undisturbed")) == (0, [0, 0])
    assert (killed["first_step"], restarts("killed")) == (5, [1, 1])
    assert killed["losses"] == undisturbed["losses"]
