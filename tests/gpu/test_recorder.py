"""Reading the flight recorder does not harm a real NCCL job."""

import json
import sys

import pytest
from support.recorder import HANDLERS, READ_DURING_TRAINING, assert_unharmed
from support.shared_gpu import ALLOW_SHARING, write_script

pytestmark = pytest.mark.gpu

# Each run captures a CUDA graph while a collective is outstanding, so that a reading queries its event.
TRAINING = """
dist.init_process_group("nccl")
loss_of = torch.compile(lambda outputs, inputs: (outputs - inputs).square().mean())
stream = torch.cuda.Stream()

def train():
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8).cuda())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    inputs, losses = torch.randn(2, 16, 8)[RANK].cuda(), []
    for _ in range(3):
        loss = loss_of(model(inputs), inputs)
        loss.backward()
        optimizer.step()
        graph, doubled = torch.cuda.CUDAGraph(), loss.detach().clone()
        work = dist.all_reduce(torch.ones(4, device="cuda"), async_op=True)
        with torch.cuda.stream(stream):
            graph.capture_begin()
            doubled *= 2
            time.sleep(0.02)
            graph.capture_end()
        graph.replay()
        work.wait()
        optimizer.zero_grad()
        losses.append(doubled.item())
    return losses

read_during(train, 10000, "cuda")
dist.destroy_process_group()
"""


def test_ten_thousand_readings_change_no_loss_with_compile_and_cuda_graphs(box):
    write_script(box, "train.py", HANDLERS + READ_DURING_TRAINING + TRAINING)
    env = {"PYTHON_EXEC": sys.executable, "TORCH_FR_BUFFER_SIZE": 16}
    result = box.run(*ALLOW_SHARING, "--nproc-per-node", 2, "train.py", env=env)
    assert result.returncode == 0, result.stderr
    print(result.stdout)
    assert_unharmed([json.loads(line) for line in result.stdout.splitlines()], 10000)


def test_entries_can_be_read_while_the_main_thread_is_blocked_in_the_driver(box):
    body = """
dist.init_process_group("nccl")
tensor = torch.ones(4, device="cuda")
dist.all_reduce(tensor), tensor.add_(1), torch.cuda.synchronize()
launches = 0

def read():
    earlier = None
    while earlier != launches or not handle("counters")["is_waiting"]:
        earlier = launches
        time.sleep(1)
    print(handle("entries")["buffers"]["old-nccl"]["entries"][-1]["state"], flush=True)
    open("read", "w").close()

if RANK == 0:
    threading.Thread(target=read).start()
else:
    until(lambda: os.path.exists("read"))
dist.all_reduce(tensor)
# These launches fill the GPU's queue, so that one of them blocks until the collective has completed.
for launches in range(10000):
    tensor.add_(1)
dist.destroy_process_group()
"""
    write_script(box, "train.py", HANDLERS + body)
    env = {"PYTHON_EXEC": sys.executable, "TORCH_DIST_USE_NCCL2": 0}
    result = box.run(*ALLOW_SHARING, "--nproc-per-node", 2, "train.py", env=env)
    assert (result.returncode, result.stdout) == (0, "scheduled\n"), result.stderr
