"""The common failures that the guard prevents or explains, on a real GPU."""

import sys

import pytest
from support import BINARY, ROOT

pytestmark = pytest.mark.gpu

EXAMPLES = ROOT / "examples/failures"
ONE = ("--nproc-per-node", 1)


@pytest.mark.parametrize("case", ["event", "pinned", "stream"])
def test_a_script_that_aborts_under_torchrun_finishes(box, case):
    job = (*ONE, EXAMPLES / "random_initialization_error.py", case)
    theirs = box.run("-m", "torch.distributed.run", "--standalone", *job, program=sys.executable)
    assert theirs.returncode != 0
    assert "initialization error" in theirs.stderr
    ours = box.run(*job)
    assert (ours.returncode, ours.stdout) == (0, "finished 8 batches\n"), ours.stderr


def test_both_variables_set_too_late_get_a_warning(box):
    result = box.run(*ONE, EXAMPLES / "variable_set_too_late.py")
    assert result.stdout == "every GPU was hidden, yet this tensor is on cuda:0\n", result.stderr
    assert "late.py:12 sets CUDA_VISIBLE_DEVICES='' too late" in result.stderr
    assert "late.py:11" in result.stderr
    assert "late.py:15 sets CUDA_LAUNCH_BLOCKING=1 too late" in result.stderr


def test_a_mask_set_in_time_works_with_no_warning(box):
    box.write(
        "job.py",
        """
        import os, torch
        torch.cuda.device_count()
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        print(torch.cuda.is_available())
        """,
    )
    result = box.run(*ONE, "job.py")
    assert result.stdout == "False\n", result.stderr
    assert "set-too-late" not in result.stderr


def test_launch_blocking_set_in_time_works_with_no_warning_and_with_torch_compile(box):
    box.write(
        "job.py",
        """
        import os, torch, torch._dynamo
        torch.cuda.is_available()
        os.environ.setdefault("CUDA_LAUNCH_BLOCKING", "1")
        double = torch.compile(lambda x: x * 2 * torch.cuda.is_available(), backend="eager", fullgraph=True)
        print(double(torch.ones(1, device="cuda")).item())
        torch.cuda._sleep(10**9)
        print(torch.cuda.current_stream().query())
        """,
    )
    result = box.run(*ONE, "job.py")
    assert result.stdout == "2.0\nTrue\n", result.stderr
    assert "set-too-late" not in result.stderr


@pytest.mark.parametrize(
    ("first", "sample"),
    [("torch.cuda.is_available()", "torch.ones(1).cuda()"), ("data = torch.ones(4).cuda()", "data + 1")],
)
def test_the_line_that_first_initialised_cuda_is_named(box, first, sample):
    box.write(
        "job.py",
        f"""
        import torch
        {first}
        list(torch.utils.data.DataLoader([0], num_workers=1, collate_fn=lambda _: {sample}))
        """,
    )
    result = box.run(*ONE, "job.py")
    assert result.returncode == 1
    assert "job.py:2, before this process was forked" in result.stderr


def test_a_rank_that_waits_for_its_gpu_shows_its_stack(box):
    box.write(
        "job.py",
        """
        import torch
        torch.cuda._sleep(10**11)
        print("waiting", flush=True)
        torch.cuda.synchronize()
        """,
    )
    result = box.run(*ONE, "--hang-timeout", 15, "--on-hang", "kill", "job.py")
    assert result.returncode == 124
    assert "rank 0 is in synchronize at job.py:4" in result.stderr


def notebook(box, *args):
    pytest.importorskip("cloudpickle")
    env = {
        "PYTHONPATH": f"{ROOT / 'python'}:{box.env.get('PYTHONPATH', '')}",
        "PATH": f"{BINARY.parent}:{box.env['PATH']}",
    }
    return box.run(*args, program=sys.executable, env=env)


def test_notebook_launcher_works_after_cuda_was_used(box):
    result = notebook(box, EXAMPLES / "notebook_after_cuda.py")
    assert result.returncode == 0, result.stderr
    assert "the sum on the GPU is 3.0" in result.stdout


def test_notebook_launcher_names_a_captured_cuda_tensor(box):
    cell = "import torch, gpulaunch; w = torch.ones(1).cuda(); gpulaunch.notebook_launcher(lambda: w + 1)"
    assert "cannot send `w` to the workers: it holds a CUDA tensor" in notebook(box, "-c", cell).stderr
