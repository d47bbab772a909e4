"""Pre-flight accepts the same values of PYTORCH_CUDA_ALLOC_CONF as torch's first CUDA call."""

import sys

import pytest
from support.allocator import COMMON, is_accepted

pytestmark = pytest.mark.gpu


def test_pre_flight_rejects_what_torch_rejects(box):
    first_call = "import torch; torch.ones(1, device='cuda')"
    runs = {
        value: box.start("-c", first_call, program=sys.executable, env={"PYTORCH_CUDA_ALLOC_CONF": value})
        for value in COMMON
    }
    errors = {value: process.communicate()[1] for value, process in runs.items()}
    torch_accepts = {value: process.returncode == 0 for value, process in runs.items()}
    assert {value: is_accepted(box, value) for value in COMMON} == torch_accepts, errors
