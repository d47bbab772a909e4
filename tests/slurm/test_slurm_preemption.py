"""SLURM's signals reach the workers on every node in time for a checkpoint."""

import signal

import pytest
from support import ROOT
from support.sandbox import wait_until
from support.slurm import EITHER_TRACKING, ON_THE_CLUSTER

pytestmark = [ON_THE_CLUSTER, EITHER_TRACKING]

LAUNCH = "gpulaunch -- python worker.py checkpoint"
TWO_NODES = "-N2 --gres=gpu:1"


def example(slurm, name, options=""):
    script = ROOT / f"examples/slurm/{name}.sbatch"
    return slurm.submit(f"--gpus-per-node=1 -c1 {options}", script, "worker.py", "checkpoint")


def assert_saved(job, name):
    job.wait_for(2, "saved")
    assert {worker["signal"] for worker in job.workers("saved")} == {name}


@pytest.mark.parametrize(
    ("options", "body"),
    [
        ("--gres=gpu:2", f"exec {LAUNCH}"),
        (TWO_NODES, f"exec {LAUNCH}"),
        (TWO_NODES, LAUNCH),
        (TWO_NODES, f"srun {LAUNCH}"),
        ("--gres=gpu:2 -n2", f"exec srun {LAUNCH}"),
    ],
    ids=["exec-one-node", "exec", "plain-line", "srun", "srun-task-per-gpu"],
)
def test_scancel(slurm, options, body):
    job = slurm.batch(options, body)
    job.wait_for(2)
    slurm.run(f"scancel {job.id}")
    assert_saved(job, "SIGTERM")
    assert "slurm-signal-lost" not in job.log


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGUSR1"])
def test_a_signal_to_the_launcher_that_called_srun(slurm, name):
    job = example(slurm, "train")
    job.wait_for(2)
    slurm.run(f"scancel --batch --signal={name} {job.id}")
    assert_saved(job, name)


def test_a_signal_reaches_its_own_task_of_an_array(slurm):
    last = slurm.batch(f"{TWO_NODES} --array=0-1", f"exec {LAUNCH}")
    wait_until(lambda: len(slurm.workers()) == 4, "both tasks' workers")
    slurm.run(f"scancel --batch --signal=USR1 {last.id}_1")
    assert_saved(last, "SIGUSR1")
    assert len(slurm.workers("saved")) == 2


def test_the_time_limit_and_its_warnings(slurm):
    """SLURM checks time limits every 30 seconds, so these jobs run in parallel to share that wait."""
    expiring = example(slurm, "train")
    warned = [
        example(slurm, "preemptible"),
        example(slurm, "preemptible", "--signal=B:USR1@300"),
        example(slurm, "train", "--signal=USR1@300"),
        example(slurm, "train", "--signal=B:USR1@300"),
        example(slurm, "train", "--signal=B:USR1@300 --nodes=1 --gpus-per-node=2"),
    ]
    for job in [expiring, *warned]:
        job.wait_for(2)
    slurm.run(f"scontrol update JobId={expiring.id} EndTime=now+2")
    for job in warned:
        slurm.run(f"scontrol update JobId={job.id} TimeLimit=4")
    for job in warned:
        assert_saved(job, "SIGUSR1")
    assert_saved(expiring, "SIGTERM")


def test_a_signal_that_slurm_does_not_pass_on_is_reported(slurm, box):
    box.write("bin/scancel", "#!/bin/sh\necho no controller >&2; exit 1", executable=True)
    job = slurm.batch(TWO_NODES, f"PATH=$PWD/bin:$PATH exec {LAUNCH}")
    job.wait_for(2)
    slurm.run(f"scancel --batch --signal=TERM {job.id}")
    wait_until(lambda: "slurm-signal-lost" in job.log, "the warning")
    assert "no controller" in job.log and not job.workers("saved")


def test_killing_the_launcher_leaves_no_step(slurm, box):
    job = slurm.batch(TWO_NODES, f"{LAUNCH} &\necho $! $$ > pids\nexec sleep 600")
    job.wait_for(2)
    launcher, script = map(int, (box.path / "pids").read_text().split())
    next(process for process in box.survivors() if process.pid == launcher).send_signal(signal.SIGKILL)
    wait_until(lambda: [process.pid for process in box.survivors()] == [script], "the step's end")
    assert job.show("JobState") == "RUNNING"
