"""These tests fail if a new release of torchrun or accelerate has a flag that gpulaunch lacks."""

import pytest

# Values for the flags that do not accept `1`.
SAMPLES = {
    "fp8_override_linear_precision": "1,0,1",
    "rdzv_conf": "timeout=5",
    "rdzv_endpoint": "localhost:0",
    "signals_to_handle": "SIGTERM",
}


@pytest.mark.parametrize("launcher", ["torchrun", "accelerate"])
def test_every_spelling_of_every_flag_is_accepted(box, reference_launchers, launcher):
    assert len(reference_launchers.flags[launcher]) > 40
    rejected = {}
    for flag, value in reference_launchers.flags[launcher].items():
        value = SAMPLES.get(flag.lstrip("-").replace("-", "_"), value)
        result = box.run("check", "--assume-gpus", 1, flag, *([] if value is None else [value]))
        # A flag may be refused as unsupported (78), but is never a usage error.
        if result.returncode not in (0, 78):
            rejected[flag] = result.stderr + result.stdout
    assert not rejected


def test_a_flag_that_neither_torchrun_nor_accelerate_has_is_a_usage_error(box):
    assert box.run("check", "--assume-gpus", 1, "--fsdp_colour", "1").returncode == 2
