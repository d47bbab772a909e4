"""The last lines of a job that fails, and its exit code."""

import json
import shlex

import pytest
from support.driver import standin

GLOO = """
import atexit, os, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
rank = dist.get_rank()
dist.barrier()
"""


def fail(box, script, *options, env=None):
    """Runs two workers, and returns the result with the failure from `--report` and its text."""
    box.write("train.py", script)
    on_cpus = [] if env else ["--cpu"]
    arguments = [*on_cpus, "--nproc-per-node", 2, "--report", "report.json", *options, "train.py"]
    result = box.run(*arguments, env={"GLOO_SOCKET_IFNAME": "lo", **(env or {})})
    report = json.loads((box.path / "report.json").read_text())
    result.failure, result.text = report["failure"], report["failure_text"]
    assert result.stderr.endswith(result.text) and result.text.count("\n") <= 20, result.stderr
    result.cause = (result.failure["cause"] or {}).get("code")
    return result


def rank_1(statement):
    return f"import os, signal, sys, time\nif os.environ['RANK'] == '1':\n    {statement}\ntime.sleep(200)\n"


@pytest.mark.slow
def test_the_rank_that_failed_first_exits_last(box):
    script = """
if rank == 1:
    atexit.register(time.sleep, 200)
    try:
        raise ValueError("bad shard")
    finally:
        dist.destroy_process_group()
dist.all_reduce(torch.ones(1))
"""
    result = fail(box, GLOO + script)
    assert (result.returncode, result.failure["rank"], result.cause) == (1, 1, None), result.stderr
    assert "ValueError: bad shard" in result.text and "train.py:9" in result.text
    assert result.failure["others"]["consequence"] == [0]
    assert "ValueError: bad shard" in box.run("diagnose", box.write("job.log", result.stderr)).stdout


@pytest.mark.slow
def test_the_store_ends_when_rank_0_exits(box):
    script = """
import psutil
pids = [None, None]
dist.all_gather_object(pids, os.getpid())
if rank == 1:
    while psutil.pid_exists(pids[0]):
        time.sleep(0.05)
    dist.new_group([0, 1])
"""
    result = fail(box, GLOO + script)
    assert (result.failure["rank"], result.cause) == (1, "store-gone"), result.stderr


@pytest.mark.slow
def test_an_error_file_is_read_if_stderr_is_empty(box):
    script = """
    import os, time
    from torch.distributed.elastic.multiprocessing.errors import record

    @record
    def main():
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        raise OSError(24, "Too many open files")

    main() if os.environ["RANK"] == "1" else time.sleep(200)
    """
    result = fail(box, script)
    assert (result.failure["rank"], result.cause, result.failure["frame"]["line"]) == (1, "open-files", 7)


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_an_exception_that_was_survived_is_not_blamed(box, stream):
    script = f"""
    import os, sys, time, traceback
    if os.environ["RANK"] == "0":
        try:
            raise RuntimeError("CUDA out of memory")
        except RuntimeError:
            traceback.print_exc()
        time.sleep(0.5)
        print("step 2 loss 0.5\\nstep 3 loss 0.4", file=sys.{stream}, flush=True)
        open("survived", "w").close()
        time.sleep(200)
    while not os.path.exists("survived"):
        time.sleep(0.02)
    print("the shard list is empty", file=sys.stderr)
    sys.exit(3)
    """
    result = fail(box, script)
    assert (result.returncode, result.failure["rank"], result.cause) == (3, 1, None), result.stderr
    assert "the shard list is empty" in result.text and "memory" not in result.text


@pytest.mark.parametrize(
    "name, code, cause, words",
    [
        ("SIGKILL", 137, "killed", "OOM kill"),
        ("SIGBUS", 135, "shared-memory", "/dev/shm"),
        ("SIGSEGV", 139, "native-crash", "PYTHONFAULTHANDLER"),
    ],
)
def test_a_rank_killed_by_a_signal(box, name, code, cause, words):
    result = fail(box, rank_1(f"os.kill(os.getpid(), signal.{name})"))
    assert (result.returncode, result.failure["rank"], result.cause) == (code, 1, cause)
    assert f"killed by {name}" in result.text and words in result.text


def test_the_rerun_command_turns_launch_blocking_on(box):
    crash = "raise RuntimeError('CUDA error: device-side assert triggered')"
    result = fail(box, rank_1(crash), env=standin(gpus=2))
    assert (result.failure["gpu"], result.failure["fault"]) == ("1", "job")
    assert "the job, not the node" in result.text
    again = box.run(*shlex.split(result.failure["rerun"])[1:], env=standin(gpus=2))
    assert "launch blocking was on" in again.stderr and "rerun:" not in again.stderr


def test_a_faulty_gpu_blames_the_node(box):
    machine = standin(gpus=2, remap_failed={1: True})
    (code,) = box.check(env=machine)["codes"]
    crash = "raise RuntimeError('CUDA error: unspecified launch failure')"
    result = fail(box, rank_1(crash), "--allow", code, env=machine)
    assert (result.failure["fault"], result.cause) == ("node", "gpu-fault"), result.stderr
