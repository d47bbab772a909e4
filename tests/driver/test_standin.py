"""The stand-in driver reads the mask like the real driver (measured with driver 580 and one GPU)."""

import sys

import pytest
from support.driver import gpu_uuid, standin

ASK = """
import ctypes, uuid
cuda, count, raw = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.create_string_buffer(16)
print(cuda.cuInit(0))
cuda.cuDeviceGetCount(ctypes.byref(count))
for device in range(count.value):
    cuda.cuDeviceGetUuid_v2(raw, device)
    print(f"GPU-{uuid.UUID(bytes=raw.raw)}")
"""
UUID = gpu_uuid(0)
BARE = UUID[4:]
ONE_GPU = ["0", " 0", "0 ", "0,", "00", "+0", "0\r", "0 1", "0;1", "0-3", "0.5", "0abc", "0，1", "0,1"]
ONE_GPU += ["0, 1", "0,-1", "0,1,0", UUID, UUID[:8], f"GPU-{BARE.upper()}", f"MIG-{BARE}"]
ONE_GPU += [f"0,{UUID}", f"{UUID},0"]
NO_DEVICE = ["1", "1,0", "-1", ",0", "", " ", "all", "none", "NoDevFiles", "cuda:0", "[0]", "'0'", '"0"']
NO_DEVICE += ["GPU-", f"gpu-{BARE}", BARE, gpu_uuid(1)]


def ask(box, env, **variables):
    result = box.run("-IS", "-c", ASK, program=sys.executable, env={**env, **variables})
    code, *uuids = result.stdout.split()
    return int(code), uuids


@pytest.mark.parametrize(
    ("masks", "answer"),
    [(ONE_GPU, (0, [UUID])), (NO_DEVICE, (100, [])), (["0,0", f"{UUID},{UUID}"], (101, []))],
)
def test_masks(box, masks, answer):
    answers = {mask: ask(box, standin(gpus=1), CUDA_VISIBLE_DEVICES=mask) for mask in masks}
    assert answers == dict.fromkeys(masks, answer)


def test_device_order(box):
    mixed = standin(gpus=2, capability={0: 75})
    assert ask(box, mixed) == (0, [gpu_uuid(1), gpu_uuid(0)])
    assert ask(box, mixed, CUDA_DEVICE_ORDER="PCI_BUS_ID") == (0, [gpu_uuid(0), gpu_uuid(1)])
    for order in ["pci_bus_id", "bogus", ""]:
        assert ask(box, mixed, CUDA_DEVICE_ORDER=order) == (101, [])


def test_hosts_differ(box):
    cluster = standin(gpus=1, on={"node2": {"init": 802}})
    assert ask(box, cluster, SLURMD_NODENAME="node1") == (0, [gpu_uuid(0, "node1")])
    assert ask(box, cluster, SLURMD_NODENAME="node2") == (802, [])
    assert gpu_uuid(0, "node1") != gpu_uuid(0, "node2")
