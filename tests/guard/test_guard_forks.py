"""A forked child that fails on CUDA warned which line of its parent is to blame."""

import pytest
from support.driver import standin

# The parts of torch that the guard touches, over the stand-in driver, on which torch cannot run.
FAKE_TORCH = {
    "__init__.py": "from . import _C, cuda",
    "_C.py": """
        import ctypes, os
        initialised_in = []
        def _cuda_getDeviceCount():
            initialised_in.append(os.getpid())
            return 1 - ctypes.CDLL("libcuda.so.1").cuInit(0)
        _cuda_init = _cuda_getDeviceCount
        def _cuda_isInBadFork():
            return bool(initialised_in) and initialised_in[0] != os.getpid()
        """,
    "cuda.py": """
        from . import _C
        _is_in_bad_fork = _C._cuda_isInBadFork
        def is_available():
            return _C._cuda_getDeviceCount() > 0
        def seed():
            _is_in_bad_fork() or _lazy_init()
        def _lazy_init():
            if _is_in_bad_fork():
                raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
            _C._cuda_init()
        """,
}


def run(box, first, in_child, parent="multiprocessing.Pool(1).apply(child)"):
    for name, text in FAKE_TORCH.items():
        box.write(f"site-packages/torch/{name}", text)
    box.write("site-packages/eager.py", "import torch; torch.cuda.is_available()")
    lines = ["import ctypes, multiprocessing, torch", first, "torch.cuda.is_available()"]
    box.write("job.py", "\n".join([*lines, f"def child(): {in_child}", parent]))
    return box.run("job.py", env={**standin(gpus=1), "PYTHONPATH": box.path / "site-packages"})


@pytest.mark.parametrize("first", ["torch.cuda.is_available()", "torch.cuda._lazy_init()", "import eager"])
def test_the_users_line_is_named(box, first):
    result = run(box, first, "torch.cuda._lazy_init()", "multiprocessing.Process(target=child).start()")
    assert f"gpulaunch: CUDA was first initialised at {box.path}/job.py:2, before" in result.stderr


def test_an_error_from_native_code_is_explained_too_and_reaches_the_report(box):
    result = run(box, "", "raise RuntimeError('CUDA error: initialization error')")
    assert result.returncode == 1
    assert f"the parent first initialised CUDA at {box.path}/job.py:3" in " ".join(result.stderr.split())


@pytest.mark.parametrize("in_child", ["torch.cuda.seed()", "1 / 0"])
def test_nothing_is_printed_when_the_child_does_not_fail_on_cuda(box, in_child):
    assert "first initialised" not in run(box, "", in_child).stderr


def test_no_line_is_named_if_code_outside_torch_initialised_cuda_first(box):
    result = run(box, "ctypes.CDLL('libcuda.so.1').cuInit(0)", "torch.cuda._lazy_init()")
    assert "Cannot re-initialize" in result.stderr
    assert "first initialised" not in result.stderr


def test_the_hooks_work_with_real_torch_and_are_then_removed(box):
    box.write(
        "job.py",
        """
        import os, sys, types, torch
        torch.cuda.is_available()
        assert isinstance(torch._C._cuda_init, types.BuiltinFunctionType)
        assert "TorchWatcher" not in repr(sys.meta_path)
        if os.fork() == 0:
            torch.manual_seed(0)
            print("seeded", file=sys.stderr, flush=True)
            torch.ones(1, device="cuda")
        os.wait()
        """,
    )
    result = box.run("--cpu", "--nproc-per-node", 1, "job.py")
    assert result.returncode == 0, result.stderr
    before, after = result.stderr.split("seeded\n")
    assert "first initialised" not in before and "job.py:2, before this process was forked" in after
    assert "<gpulaunch guard" not in result.stderr
