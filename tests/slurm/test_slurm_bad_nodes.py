"""A node whose driver fails, and how a job is moved to other nodes."""

import pytest
from support import ROOT
from support.driver import gpu_uuid, standin
from support.slurm import EITHER_TRACKING, ON_THE_CLUSTER, assert_one_job, layout, poll_until

pytestmark = ON_THE_CLUSTER

BROKEN = {"init": 802}
REQUEUE = "gpulaunch --requeue-bad-nodes 1 worker.py"


def before_scontrol(box, request, shell_line):
    """Writes a `bin/scontrol` that runs this line before each such request."""
    script = f"""
        #!/bin/bash
        [[ $1 == {request} ]] && {{ {shell_line}; }}
        exec /usr/bin/scontrol "$@"
        """
    box.write("bin/scontrol", script, executable=True)


@pytest.mark.parametrize("options", ["-N2", "-w node2"])
@pytest.mark.parametrize(
    ("fault", "code"), [(BROKEN, "fabric-manager-down"), ({"gpus": 3}, "slurm-gpus-missing")]
)
def test_no_worker_starts_and_the_node_is_named(slurm, box, options, fault, code):
    box.env.update(standin(gpus=4, on={"node2": fault}))
    job = slurm.finished(f"{options} --gres=gpu:4 -x node4", "gpulaunch --fit worker.py", code=69)
    assert f"error[{code}]" in job.log and "note[slurm-bad-node]: node2 is at fault" in job.log
    assert job.log.count("`--exclude=node2,node4`") == 1
    assert not job.workers()


@pytest.mark.parametrize(
    ("instances", "options", "exit_code", "finding"),
    [
        (2, "", 0, "warning[mig-workers]"),
        (2, "--nproc-per-node 2", 78, "error[mig-workers]"),
        (1, "", 69, "error[slurm-gpus-missing]"),
    ],
)
def test_a_granted_mig_instance_is_present_if_nvml_lists_it(
    slurm, box, instances, options, exit_code, finding
):
    """A real cluster puts the instances' UUIDs in the mask, and the driver shows only the first."""
    box.env.update(standin(gpus=1, mig=instances))
    mask = ",".join(gpu_uuid(0, "node1", mig=number) for number in range(2))
    job = slurm.finished(
        "-w node1 --gres=gpu:2", f"CUDA_VISIBLE_DEVICES={mask} gpulaunch {options} worker.py", exit_code
    )
    assert finding in job.log
    assert ("--exclude" in job.log) == (exit_code == 69)


def test_a_container_that_renumbers_is_not_at_fault(slurm, box):
    slurm.batch("-w node1 --gres=gpu:2", "exec gpulaunch worker.py checkpoint").wait_for(2)
    box.env.update(standin(gpus=2))
    job = slurm.finished("-w node1 --gres=gpu:2", "gpulaunch worker.py")
    assert (job.workers()[0]["SLURM_JOB_GPUS"], layout(job.workers())) == ("2,3", "node1:0 node1:1")
    assert "note[slurm-gpus-renumbered]" in job.log


@EITHER_TRACKING
def test_a_requeued_job_runs_without_the_bad_node(slurm, box):
    box.env.update(standin(gpus=4, on={"node2": BROKEN}))
    job = slurm.batch(
        "-N2 --gres=gpu:1 --open-mode=append", "gpulaunch --requeue-bad-nodes 2 worker.py reduce"
    )
    job.start_again(1)
    assert job.wait() == 0, job.log
    nodes = [worker["SLURMD_NODENAME"] for worker in job.workers()]
    assert job.show("ExcNodeList") == "node2" and "node2" not in nodes
    assert_one_job(job.workers("reduced"), f"{nodes[0]}:0 {nodes[1]}:0")
    assert "requeueing" in job.log


@EITHER_TRACKING
def test_requeueing_stops_at_the_limit(slurm, box):
    box.env.update(standin(gpus=4, **BROKEN))
    job = slurm.batch("--gres=gpu:1", "gpulaunch --requeue-bad-nodes 2 worker.py")
    job.start_again(1)
    job.start_again(2)
    assert job.wait() == 69
    assert job.show("Restarts") == "2"
    assert "`--exclude=node1,node2,node3`" in job.log


@EITHER_TRACKING
@pytest.mark.parametrize("line", [REQUEUE, f"exec {REQUEUE}", f"srun bash -c '{REQUEUE}; exit'"])
def test_the_node_is_excluded_even_if_the_requeue_kills_the_launcher_first(slurm, box, line):
    box.env.update(standin(gpus=4, on={"node1": BROKEN}))
    before_scontrol(box, "update", "sleep 0.3")
    job = slurm.batch("--gres=gpu:1", f"PATH=$PWD/bin:$PATH\n{line}")
    job.wait_for_requeue(1)
    assert job.show("ExcNodeList") == "node1", job.log
    assert "warning" not in job.log


@pytest.mark.parametrize("tracking", ["cgroup"])
def test_an_exclusion_without_a_reply_is_sent_again(slurm, box):
    box.env.update(standin(gpus=4, on={"node1": BROKEN}))
    before_scontrol(box, "update", f"mkdir {box.path}/first && exec sleep 600")
    job = slurm.batch("--gres=gpu:1", f"PATH=$PWD/bin:$PATH exec {REQUEUE}")
    job.wait_for_requeue(1)
    assert job.show("ExcNodeList") == "node1", job.log


@EITHER_TRACKING
@pytest.mark.parametrize(
    "task", [f"bash -c '{REQUEUE}; exit'", REQUEUE.replace("--", "--notify 'sleep 2.5' --")]
)
def test_a_job_is_requeued_even_if_srun_kills_on_a_bad_exit(slurm, box, task):
    box.env.update(standin(gpus=4, on={"node2": BROKEN}))
    job = slurm.batch("-N2 --gres=gpu:1", f"srun --kill-on-bad-exit {task}")
    job.wait_for_requeue(1)
    assert job.show("ExcNodeList") == "node2", job.log


def test_a_job_that_is_cancelled_just_before_the_requeue_does_not_come_back(slurm, box):
    box.env.update(standin(gpus=4, on={"node1": BROKEN}))
    before_scontrol(box, "requeue", "scancel $SLURM_JOB_ID")
    job = slurm.batch("--gres=gpu:1", f"PATH=$PWD/bin:$PATH exec {REQUEUE}")
    poll_until(lambda: "was not requeued: it was already ending" in job.log, "the warning")
    job.wait()
    assert (job.show("JobState"), job.show("Restarts")) == ("CANCELLED", "0")


def test_a_job_is_requeued_even_if_it_cannot_start_a_step(slurm, box):
    box.env.update(standin(gpus=4, on={"node1": BROKEN}))
    box.write("bin/srun", "#!/bin/sh\necho step limit reached >&2; exit 1", executable=True)
    job = slurm.batch("--gres=gpu:1", f"PATH=$PWD/bin:$PATH exec {REQUEUE}")
    job.wait_for_requeue(1)
    assert job.show("ExcNodeList") == "node1", job.log
    assert "warning" not in job.log


def test_a_refused_exclusion_is_reported(slurm, box):
    box.env.update(standin(gpus=4, on={"node1": BROKEN}))
    before_scontrol(box, "update", "exit 1")
    job = slurm.batch("--gres=gpu:1", f"PATH=$PWD/bin:$PATH exec {REQUEUE}")
    job.wait_for_requeue(1)
    assert f"run `scontrol update JobId={job.id} ExcNodeList=node1`" in job.log


def test_a_refused_requeue_is_reported(slurm, box):
    box.env.update(standin(gpus=4, on={"node1": BROKEN}))
    before_scontrol(box, "requeue", "echo not allowed here >&2; exit 1")
    job = slurm.finished("--gres=gpu:1", f"PATH=$PWD/bin:$PATH {REQUEUE}", code=69)
    assert "not allowed here" in job.log and "submit again with `--exclude=node1`" in job.log


def test_a_task_of_an_array_is_requeued_without_the_others(slurm, box):
    """The last task has the array's own id, which to `scontrol` means every task."""
    box.env.update(standin(gpus=4, on={"node2": BROKEN}))
    body = """
        until [ $SLURM_ARRAY_TASK_ID = 0 ] || [ -e *.started ]; do sleep 0.1; done
        exec gpulaunch --requeue-bad-nodes 1 --nproc-per-node 1 worker.py checkpoint
        """
    last = slurm.batch("--array=0-1 --gres=gpu:4 -x node[3-4]", body)
    states = f"squeue -h -r -j {last.id} --sort=i -o '%K %T %x'"
    poll_until(lambda: "1 PENDING node[2-4]" in slurm.run(states).stdout, "the requeue")
    assert "0 RUNNING node[3-4]" in slurm.run(states).stdout


def test_a_wrong_job_is_not_requeued(slurm, box):
    box.env.update(standin(gpus=4, on={"node2": BROKEN}))
    job = slurm.finished(
        "-N2 --gres=gpu:1", "gpulaunch --requeue-bad-nodes 2 --nproc-per-node 2 worker.py", 78
    )
    assert job.show("Restarts") == "0"


def test_the_preemptible_example_is_requeued_without_a_bad_node(slurm, box):
    box.env.update(standin(gpus=4, on={"node1": BROKEN}))
    job = slurm.submit("--gpus-per-node=1 -c1", ROOT / "examples/slurm/preemptible.sbatch", "worker.py")
    job.start_again(1)
    assert job.wait() == 0, job.log
    assert (job.show("ExcNodeList"), len(job.workers())) == ("node1", 2)
