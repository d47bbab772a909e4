import pytest
from support import ROOT
from support.masks import ON_ONE_GPU, assert_mask_result
from support.workers import assert_trained

pytestmark = pytest.mark.gpu


@pytest.fixture
def gpus(box):
    return len(box.check()["gpus"])


def test_the_ddp_example_trains_over_nccl(box, gpus):
    assert_trained(box.run("--", "python", ROOT / "examples/ddp.py"), gpus, "nccl")


def test_the_accelerate_example_trains_over_nccl(box, gpus):
    options = ["--config_file", ROOT / "configs/multi_gpu.yaml", "--fit"]
    assert_trained(box.run(*options, "--", "python", ROOT / "examples/with_accelerate.py"), gpus, "nccl")


def test_a_config_from_a_larger_machine_is_refused_in_a_few_lines(box, gpus):
    box.write("big.yaml", f"distributed_type: MULTI_GPU\nnum_processes: {8 * gpus}\n")
    result = box.run("--config_file", "big.yaml", "--", "python", ROOT / "examples/ddp.py")
    assert result.returncode == 78 and "big.yaml:2" in result.stderr and result.stderr.count("\n") <= 10


@pytest.mark.parametrize("mask, shown, code, exit_code", ON_ONE_GPU)
def test_each_mask_gets_the_finding_that_matches_the_real_driver(box, gpus, mask, shown, code, exit_code):
    if gpus > 1:
        pytest.skip("the table is for a machine with one GPU")
    assert_mask_result(box, {}, mask, shown, code, exit_code)
