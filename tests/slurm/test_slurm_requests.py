"""Requests that differ from what SLURM allocated."""

import json
import re
import shlex

import pytest
from support import BINARY
from support.driver import standin
from support.slurm import ON_THE_CLUSTER, layout

pytestmark = ON_THE_CLUSTER

ALLOCATION = "-N2 --gres=gpu:2 -c2"
EVERY_GPU = "node1:0 node1:1 node2:0 node2:1"


def world_sizes(job):
    return [worker["WORLD_SIZE"] for worker in job.workers()]


@pytest.mark.parametrize("step", ["", "srun"])
@pytest.mark.parametrize(
    ("option", "asked", "allocated"),
    [
        ("--nnodes=3", "3 nodes", "has 2"),
        ("--num_processes=8", "8 workers", "SLURM allocated"),
        ("--nproc-per-node=4", "4 workers", "SLURM allocated 2 GPUs"),
    ],
)
def test_more_is_refused_unless_it_is_fitted(slurm, step, option, asked, allocated):
    refused = slurm.finished(ALLOCATION, f"{step} gpulaunch {option} worker.py", code=78)
    assert asked in refused.log and allocated in refused.log
    assert not refused.workers()
    assert (
        layout(slurm.finished(ALLOCATION, f"{step} gpulaunch {option} --fit worker.py").workers())
        == EVERY_GPU
    )


@pytest.mark.parametrize(
    ("allocation", "command", "expected"),
    [
        (ALLOCATION, "gpulaunch --nnodes=1", ["2"] * 2),
        (ALLOCATION, "gpulaunch --no-srun", ["2"] * 2),
        (ALLOCATION, "./torchrun --nproc-per-node=2", ["2"] * 2),
        (ALLOCATION, "srun gpulaunch --standalone", ["2"] * 4),
        (ALLOCATION, "srun gpulaunch --nnodes=1", ["2"] * 4),
        ("-N3 --gres=gpu:2 -c2", "gpulaunch --nnodes=2", ["4"] * 4),
        ("-N3 --gres=gpu:2 -c2", "srun gpulaunch --nnodes=2", ["4"] * 4),
    ],
)
def test_a_request_smaller_than_the_allocation_gets_a_note(slurm, box, allocation, command, expected):
    (box.path / "torchrun").symlink_to(BINARY)
    job = slurm.finished(allocation, f"{command} worker.py")
    assert world_sizes(job) == expected
    assert "note[slurm-allocation-unused]" in job.log


def test_gpus_that_are_left_free_get_a_note(slurm):
    note = "note[slurm-gpus-unused]"
    assert note in slurm.finished("--gres=gpu:2 -c2", "gpulaunch --nproc-per-node=1 -- true").log
    assert note not in slurm.finished("--gres=gpu:2 -c2", "gpulaunch --nproc-per-node=2 -- true").log


def test_a_default_config_for_one_machine_warns(slurm, box):
    config = "distributed_type: MULTI_GPU\nnum_machines: 1\nnum_processes: 2\n"
    box.write("home/.cache/huggingface/accelerate/default_config.yaml", config)
    job = slurm.finished(ALLOCATION, "gpulaunch worker.py")
    assert world_sizes(job) == ["2"] * 2
    assert "warning[slurm-allocation-unused]" in job.log
    assert world_sizes(slurm.finished(ALLOCATION, "gpulaunch --fit worker.py")) == ["4"] * 4


def test_a_total_is_divided_over_nodes_of_different_sizes(slurm):
    job = slurm.finished("-N2 --gpus=6", "gpulaunch --num_machines=2 --num_processes=6 worker.py")
    assert world_sizes(job) == ["6"] * 6


def test_several_tasks_on_a_node_do_not_multiply_the_workers(slurm):
    job = slurm.finished(
        "-N2 --gres=gpu:2 --ntasks-per-node=2", "srun gpulaunch --nproc-per-node=2 worker.py"
    )
    assert layout(job.workers()) == EVERY_GPU
    assert "slurm-double-fan-out" in job.log


def test_too_many_tasks_on_a_node_are_refused_with_a_hint_that_works(slurm):
    allocation = "-N2 -n4 --gres=gpu:2"
    log = slurm.finished(allocation, "srun gpulaunch worker.py", code=78).log
    assert "on node1: 3 tasks of `srun` share 2 GPUs, as SLURM spread the tasks unevenly" in log
    srun = re.search("hint: use `(srun .*?)`", log)[1]
    assert layout(slurm.finished(allocation, f"{srun} gpulaunch worker.py").workers()) == EVERY_GPU


@pytest.mark.parametrize("option", ["<(cat config.yaml)", "/dev/stdin < config.yaml"])
def test_a_config_from_a_pipe_works_on_this_node_only(slurm, box, option):
    box.write("config.yaml", "distributed_type: MULTI_GPU\n")
    launch = f"gpulaunch --config_file {option} worker.py"
    assert slurm.finished(ALLOCATION, launch, code=78).log.count("error[slurm-local-pipe]") == 1
    assert world_sizes(slurm.finished("--gres=gpu:2 -c2", launch)) == ["2"] * 2


@pytest.mark.parametrize("has_it", [0, 1])
def test_a_config_that_one_node_lacks_refuses_the_job_on_all(slurm, box, has_it):
    box.write(f"{has_it}.yaml", "distributed_type: MULTI_GPU\n")
    launch = "gpulaunch --allow config-unreadable --config_file $SLURM_NODEID.yaml worker.py"
    job = slurm.finished(ALLOCATION, f"srun bash -c '{launch}'", code=78)
    assert f"error[config-unreadable]: on node{2 - has_it}: " in job.log and not job.workers()


def test_arguments_reach_the_nodes_as_they_were_written(slurm):
    words = ["a  b", "", "%j", ":", "_x", ":", "*", "$HOME"]
    command = shlex.join(["python", "-c", "import sys; print(sys.argv[1:])", *words])
    assert slurm.finished("-N2 --gres=gpu:1", f"gpulaunch -- {command}").log.count(repr(words)) == 2


def test_a_dry_run_names_the_node_that_would_fail(slurm, box):
    box.env.update(standin(gpus=4, on={"node2": {"gpus": 1}}))
    job = slurm.finished(ALLOCATION, "gpulaunch --dry-run worker.py", code=69)
    assert "error[slurm-gpus-missing]: on node2: " in job.log and not job.workers()


def test_a_heterogeneous_job_runs_on_its_first_component(slurm):
    job = slurm.batch(f"{ALLOCATION} : -N1", "gpulaunch worker.py")
    job.wait_for(4)
    assert layout(job.workers()) == EVERY_GPU and "first component" in job.log


def test_one_cpu_for_several_gpus_warns(slurm):
    assert "few-cpus]" in slurm.finished("--gres=gpu:2", "gpulaunch -- true").log
    assert "slurm-few-cpus" in slurm.finished("--gres=gpu:2", "taskset 3 gpulaunch -- true").log
    assert "few-cpus]" not in slurm.finished("--gres=gpu:2 -c2", "gpulaunch -- true").log


def test_a_job_that_asked_for_no_gpu_is_not_a_node_fault(slurm, box):
    box.env.update(standin(gpus=0))
    job = slurm.finished("", "gpulaunch --requeue-bad-nodes 1 -- true", code=78)
    assert "no-gpu-allocated" in job.log and "--exclude" not in job.log


def test_the_job_exits_with_the_failed_workers_code(slurm):
    slurm.finished(ALLOCATION, "gpulaunch -- bash -c '[ $RANK = 3 ] && exit 7; exec sleep 600'", code=7)


@pytest.mark.parametrize(("option", "fault"), [("", {"init": 802}), ("--smoke", {"miscomputes": True})])
def test_check_covers_every_node(slurm, box, option, fault):
    check = f"gpulaunch check {option} --format json -- true > report.json"
    slurm.finished(ALLOCATION, check)
    box.env.update(standin(gpus=4, on={"node2": fault}))
    slurm.finished(ALLOCATION, check, code=69)
    findings = json.loads((box.path / "report.json").read_text())["findings"]
    assert {finding["node"] for finding in findings if finding["severity"] == "error"} == {"node2"}
