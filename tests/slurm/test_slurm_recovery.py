"""Spare nodes, a range of nodes, and requeueing after a node is lost."""

import json
import os
import signal

import pytest
from support import ROOT
from support.driver import standin
from support.slurm import EITHER_TRACKING, ON_THE_CLUSTER, assert_one_job, launcher_of, layout

pytestmark = [ON_THE_CLUSTER, pytest.mark.slow]

THREE_NODES = "-N3 -x node4 --gres=gpu:2"
RECORDS = "--report report.json --notify 'cat >> events'"
DISPATCH = "#SBATCH --no-kill\nexec gpulaunch"
TASK_PER_NODE = "#SBATCH --no-kill\nexec srun --no-kill gpulaunch"
TASK_PER_GPU = "#SBATCH --no-kill --ntasks-per-node=2\nexec srun --no-kill gpulaunch"
EVERY_SHAPE = pytest.mark.parametrize(
    "launch", [DISPATCH, TASK_PER_NODE, TASK_PER_GPU], ids=["dispatch", "task-per-node", "task-per-gpu"]
)
BROKEN = {"init": 802}


def report(box):
    return json.loads((box.path / "report.json").read_text())


def assert_finished_on(job, box, expected):
    assert layout(job.workers("restarted")) == expected, job.log
    assert {worker["WORLD_SIZE"] for worker in job.workers("restarted")} == {str(len(expected.split()))}
    assert (report(box)["exit_code"], len(report(box)["attempts"])) == (0, 2)
    assert job.events() == [("restart", None), ("finished", 0)]
    assert "slurm-no-kill-missing" not in job.log
    # The last lines, which `srun` can drop if the launcher exits at once.
    assert "the job finished" in job.log and "  attempt 1, " in job.log, job.log


@EVERY_SHAPE
def test_a_spare_replaces_a_node_that_is_set_down(slurm, box, launch):
    job = slurm.batch(THREE_NODES, f"{launch} --spare-nodes 1 --max-restarts 1 {RECORDS} worker.py restart")
    job.wait_for(4)
    assert layout(job.workers()) == "node1:0 node1:1 node2:0 node2:1"
    with slurm.node_down(job.workers()[2]):
        # The user's own srun returns the signal that killed a task.
        assert job.wait() == (0 if launch == DISPATCH else 137), job.log
        assert_finished_on(job, box, "node1:0 node1:1 node3:0 node3:1")


def test_a_spare_replaces_a_node_that_no_longer_answers(slurm, box):
    options = f"--spare-nodes 1 --max-restarts 1 --node-timeout 5s {RECORDS}"
    job = slurm.batch(THREE_NODES, f"{DISPATCH} {options} worker.py restart")
    job.wait_for(4)
    with slurm.node_down(job.workers()[2], answers=False):
        assert job.wait() == 0, job.log
        assert_finished_on(job, box, "node1:0 node1:1 node3:0 node3:1")


@EITHER_TRACKING
@pytest.mark.parametrize("launch", [DISPATCH, TASK_PER_GPU], ids=["dispatch", "task-per-gpu"])
def test_a_spare_replaces_the_node_of_a_killed_launcher(slurm, box, launch):
    job = slurm.batch(THREE_NODES, f"{launch} --spare-nodes 1 --max-restarts 1 {RECORDS} worker.py restart")
    job.wait_for(4)
    os.kill(launcher_of(job.workers()[3]), signal.SIGKILL)
    assert job.wait() == (0 if launch == DISPATCH else 137), job.log
    assert_finished_on(job, box, "node1:0 node1:1 node3:0 node3:1")


def test_a_job_shrinks_when_a_node_is_set_down(slurm, box):
    job = slurm.batch(THREE_NODES, f"{DISPATCH} --nnodes 2:3 --max-restarts 1 {RECORDS} worker.py restart")
    job.wait_for(6)
    with slurm.node_down(job.workers()[2]):
        assert job.wait() == 0, job.log
        assert_finished_on(job, box, "node1:0 node1:1 node3:0 node3:1")


def test_the_loss_of_a_spare_changes_nothing(slurm, box):
    body = "until [ -e end ]; do sleep 0.1; done"
    job = slurm.batch(
        THREE_NODES, f"{DISPATCH} --spare-nodes 1 {RECORDS} -- sh -c 'python worker.py; {body}'"
    )
    job.wait_for(4)
    pids = slurm.run(f"slurm-on node3 scontrol listpids {job.id}.0").stdout
    os.kill(int(pids.splitlines()[1].split()[0]), signal.SIGKILL)
    box.write("end", "")
    assert (job.wait(), job.events()) == (0, [("finished", 0)]), job.log


@EVERY_SHAPE
@pytest.mark.parametrize("option", ["--spare-nodes 1", "--nnodes 2:3"])
def test_a_job_starts_without_a_node_that_fails_pre_flight(slurm, box, launch, option):
    box.env.update(standin(gpus=4, on={"node2": BROKEN}))
    job = slurm.finished(THREE_NODES, f"{launch} {option} {RECORDS} worker.py")
    assert layout(job.workers()) == "node1:0 node1:1 node3:0 node3:1"
    assert job.log.count("warning[fabric-manager-down]") == 1, job.log
    assert job.events() == [("finished", 0)]


@pytest.mark.parametrize("size", ["", "--nnodes 1", "--num_machines 1 --num_processes 2"])
def test_the_spare_of_a_single_node_takes_over_rank_0(slurm, box, size):
    box.env.update(standin(gpus=4, on={"node1": BROKEN}))
    action = "" if size else "reduce"
    job = slurm.finished("-w node[1-2] --gres=gpu:2", f"{DISPATCH} {size} --spare-nodes 1 worker.py {action}")
    assert layout(job.workers()) == "node2:0 node2:1"
    if action:
        assert_one_job(job.workers("reduced"), "node2:0 node2:1")


def test_a_spare_replaces_a_node_that_the_diagnosis_blames(slurm, box):
    job = slurm.finished(
        THREE_NODES, f"{DISPATCH} --spare-nodes 1 --max-restarts 1 {RECORDS} worker.py ecc restart"
    )
    assert_finished_on(job, box, "node1:0 node1:1 node3:0 node3:1")


@EVERY_SHAPE
def test_check_examines_the_spares(slurm, box, launch):
    box.env.update(standin(gpus=4, on={"node3": BROKEN}))
    job = slurm.finished(THREE_NODES, f"{launch} check --spare-nodes 1", code=69)
    assert "`--exclude=node3,node4`" in job.log


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--spare-nodes 3", "none is left for workers"),
        ("--spare-nodes 1 --nnodes 3", "allocate `--nodes=4`"),
        ("--spare-nodes 1 --num_processes 3", "cannot divide evenly"),
    ],
)
@pytest.mark.parametrize("launch", [DISPATCH, TASK_PER_NODE], ids=["dispatch", "srun"])
def test_spares_that_cannot_work_are_refused_once(slurm, launch, options, message):
    job = slurm.finished(THREE_NODES, f"{launch} {options} {RECORDS} worker.py", code=78)
    assert job.log.count(message) == 1, job.log
    assert (job.workers(), job.events()) == ([], [("refused", 78)])


@pytest.mark.parametrize(
    ("launch", "missing", "severity"),
    [
        ("gpulaunch", "`#SBATCH --no-kill`", "note"),
        ("#SBATCH --no-kill\nsrun gpulaunch", "`srun --no-kill`", "warning"),
    ],
)
def test_a_missing_no_kill_is_reported_once(slurm, launch, missing, severity):
    job = slurm.finished(THREE_NODES, f"{launch} --spare-nodes 1 worker.py")
    assert job.log.count(f"{severity}[slurm-no-kill-missing]") == job.log.count(f"has no {missing},") == 1


@pytest.mark.parametrize(("rank", "node"), [(0, "node1"), (2, "node2")])
def test_a_job_that_cannot_continue_names_the_node_to_exclude(slurm, box, rank, node):
    """A spare cannot replace the first node, or any node without a restart."""
    restarts = int(rank == 0)
    job = slurm.batch(
        THREE_NODES, f"{DISPATCH} --spare-nodes 1 --max-restarts {restarts} {RECORDS} worker.py restart"
    )
    job.wait_for(4)
    os.kill(launcher_of(job.workers()[rank]), signal.SIGKILL)
    assert (job.wait(), report(box)["exit_code"], job.events()) == (69, 69, [("failed", 69)]), job.log
    assert job.log.count(f"`--exclude={node},node4`") == 1


@pytest.mark.parametrize("fault", ["killed", "down", "ecc"])
def test_a_job_is_requeued_without_a_node_that_fails_while_it_runs(slurm, fault):
    action = "ecc" if fault == "ecc" else ""
    job = slurm.batch(
        "-N2 -x node4 --gres=gpu:1 --open-mode=append",
        f"{DISPATCH} --requeue-bad-nodes 1 --max-restarts 1 worker.py {action} restart",
    )

    def assert_runs_again():
        job.start_again(1)
        assert job.wait() == 0, job.log
        assert layout(job.workers("restarted")) == "node1:0 node3:0"
        assert job.show("ExcNodeList") == "node2,node4"

    if fault != "ecc":
        job.wait_for(2)
    if fault == "down":
        with slurm.node_down(job.workers()[1]):
            return assert_runs_again()
    if fault == "killed":
        os.kill(launcher_of(job.workers()[1]), signal.SIGKILL)
    assert_runs_again()


def exits_early(task, options=""):
    launch = f"[ $SLURM_PROCID = {task} ] && exit 3; exec gpulaunch {options} worker.py"
    return f"#SBATCH --no-kill\nsrun --no-kill bash -c '{launch}'"


@pytest.mark.parametrize(
    ("allocation", "task"),
    [("", 1), ("--ntasks-per-node=2", 3), ("--ntasks-per-node=2 --distribution=cyclic", 1)],
)
def test_the_others_do_not_wait_for_a_task_that_exits_before_gpulaunch_starts(slurm, allocation, task):
    job = slurm.finished(f"{THREE_NODES} {allocation}", exits_early(task), code=69)
    assert job.log.count("error[slurm-task-exited]") == 1
    assert "`--exclude=node2,node4`" in job.log and not job.workers()


def test_the_others_do_not_wait_for_the_first_task(slurm):
    job = slurm.finished(THREE_NODES, exits_early(0), code=143)
    assert job.log.count("error[slurm-task-exited]") == 1 and "node1" in job.log


def test_a_spare_replaces_a_task_that_exits_before_gpulaunch_starts(slurm):
    job = slurm.finished(THREE_NODES, exits_early(1, "--spare-nodes 1"), code=3)
    assert layout(job.workers()) == "node1:0 node1:1 node3:0 node3:1"
    assert "warning[slurm-task-exited]" in job.log


def test_a_task_that_is_only_late_is_waited_for(slurm):
    """It starts gpulaunch after the first task has asked SLURM twice."""
    wait = "until grep -c 'asked for the running tasks' slurm-*.out | grep -qv '^[01]$'; do sleep 0.5; done"
    launch = f"[ $SLURM_PROCID = 1 ] && {{ {wait}; }}\nGPULAUNCH_LOG=debug exec gpulaunch worker.py"
    slurm.box.write("task.sh", launch)
    job = slurm.finished("-N2 --gres=gpu:1", "srun bash task.sh")
    assert len(job.workers()) == 2


def test_the_example_runs_on_its_spare(slurm, box):
    box.env.update(standin(gpus=4, on={"node2": BROKEN}))
    job = slurm.submit("-x node4 --gpus-per-node=1 -c1", ROOT / "examples/slurm/spare.sbatch", "worker.py")
    assert (job.wait(), layout(job.workers())) == (0, "node1:0 node3:0"), job.log
