"""`--max-restarts`."""

import signal
import sys

import pytest
from support.driver import standin, toolkit_stubs
from support.job import script
from support.lifecycle import error_codes
from support.sandbox import wait_until


def lines(job, *prefixes):
    return [line for line in job.output.splitlines() if line.startswith(prefixes)]


def test_a_restart_that_succeeds(job):
    job.launch("--max-restarts", 2)
    first = job.workers(2)
    job.execute(1, "sys.exit(3)")
    second = job.workers(2, attempt=1)
    job.finish()
    assert (job.exit_code(), job.attempts()) == (0, 2)
    for name in ("STANDIN_HOST", "LOCAL_RANK", "CUDA_VISIBLE_DEVICES", "TORCHELASTIC_RUN_ID"):
        assert [worker[name] for worker in second] == [worker[name] for worker in first]
    assert all(node.output.count("restart 1 of 2") == 1 for node in job.nodes)
    report = job.report()
    outcome = report["outcome"]
    assert (outcome["ending"], outcome["restarts"], report["failure"]) == ("finished", 1, None)


def test_the_last_failure_gives_the_exit_code_when_no_restart_is_left(job):
    command = '[ "$RANK" = 1 ] || exec sleep 600; exit 1$TORCHELASTIC_RESTART_COUNT'
    job.launch("--max-restarts", 2, command=("--", "sh", "-c", command))
    assert job.exit_code() == 12
    report = job.report()
    assert (report["outcome"]["restarts"], report["failure"]["rank"]) == (2, 1)


def test_a_job_that_was_ended_for_a_hang_is_restarted(job):
    command = '[ "$TORCHELASTIC_RESTART_COUNT" = 1 ] || exec sleep 600'
    flags = "--max-restarts", 1, "--hang-timeout", 2, "--on-hang", "kill"
    job.launch(*flags, command=("--", "sh", "-c", command))
    assert (job.exit_code(), job.report()["outcome"]["restarts"]) == (0, 1)


def test_every_process_of_an_attempt_has_ended_before_the_next_attempt_starts(job):
    body = """
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        names = [f"{kind}.{rank}" for kind in ("child", "ready") for rank in range(2)]
        earlier = [pid for name in names if attempt for pid in open(name).read().split()[:attempt]]
        print("attempt", attempt, [pid for pid in earlier if os.path.exists(f"/proc/{pid}")], flush=True)
        if attempt < 2:
            child(detached=True, ignores_sigterm=True)
            ready()
            note(f"set{attempt}")
            wait_for(f"set{attempt}.0", f"set{attempt}.1")
            sys.exit(3) if RANK else time.sleep(600)
    """
    job.launch("--max-restarts", 5, command=("--", *script(job.box, body)))
    assert job.exit_code() == 0
    expected = [f"attempt {attempt} []" for attempt in range(3) for _ in range(job.ranks_per_node)]
    assert lines(job, "attempt ") == expected * job.node_count


@pytest.mark.parametrize("breaks", [False, True])
def test_the_driver_is_checked_again_before_a_restart(job, breaks):
    path = f"{job.box.path / 'later'}:{standin()['LD_LIBRARY_PATH']}"
    job.launch("--max-restarts", 1, env={"LD_LIBRARY_PATH": path})
    job.workers(2)
    if breaks:
        (job.box.path / "later").symlink_to(toolkit_stubs(as_driver=True))
    job.execute(1, "sys.exit(3)")
    job.finish()
    assert (job.exit_code() == 0, job.attempts()) == ((False, 1) if breaks else (True, 2))


def test_a_gpu_that_has_disappeared_prevents_the_restart_and_the_report_keeps_the_failure(job):
    job.launch("--max-restarts", 1, ranks=4, on_last_node={"one_fewer_if": job.box.path / "lost"})
    job.workers(4)
    job.box.write("lost", "")
    job.execute(0, "sys.exit(3)")
    assert (job.exit_code(), job.attempts()) == (69, 1)
    report = job.report()
    (code,) = error_codes(report)
    assert all(f"error[{code}]" in node.output and "restart 1" not in node.output for node in job.nodes)
    assert (report["exit_code"], report["outcome"]["restarts"], report["failure"]["rank"]) == (69, 0, 0)


@pytest.mark.parametrize("rank", [0, 1])
def test_there_is_no_restart_after_a_signal(job, rank):
    job.launch("--max-restarts", 5)
    job.workers(2)
    job.send_signal(signal.SIGTERM, rank)
    assert (job.exit_code(), job.attempts()) == (143, 1)


def test_a_signal_while_workers_stop_after_a_failure_prevents_the_restart(job):
    job.launch("--max-restarts", 5, env={"CATCH": "SIGTERM"})
    job.workers(2)
    job.execute(1, "sys.exit(3)")
    wait_until(lambda: job.signals(0), "SIGTERM in rank 0")
    job.send_signal(signal.SIGTERM, rank=0)
    job.finish()
    assert job.exit_code() in (3, 143)
    assert job.attempts() == 1


@pytest.mark.slow
def test_torch_resumes_from_its_checkpoint_after_a_rank_is_killed(job):
    program = """
        import os, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        state = torch.load("state.pt") if os.path.exists("state.pt") else {"step": 0, "sum": torch.zeros(1)}
        if dist.get_rank() == 0:
            print("from step", state["step"])
        for step in range(state["step"], 6):
            if (step, dist.get_rank(), os.environ["TORCHELASTIC_RESTART_COUNT"]) == (3, 1, "0"):
                os.kill(os.getpid(), 9)
            gradient = torch.ones(1) * step
            dist.all_reduce(gradient)
            state = {"step": step + 1, "sum": state["sum"] + gradient}
            if dist.get_rank() == 0:
                torch.save(state, "state.pt")
            dist.barrier()
        if dist.get_rank() == 0:
            print("sum", int(state["sum"]))
        dist.destroy_process_group()
    """
    flags = "--cpu", "--nproc-per-node", 2 // job.node_count, "--max-restarts", 1
    job.launch(*flags, command=("--", sys.executable, job.box.write("train.py", program)))
    assert job.exit_code() == 0
    assert lines(job, "from", "sum") == ["from step 0", "from step 3", "sum 30"]
