"""In every shape, the command without options forms one job with one worker on each allocated GPU."""

import contextlib
import os
import pty
import shlex

import psutil
import pytest
from support.driver import standin
from support.sandbox import wait_until
from support.slurm import ON_THE_CLUSTER, Job, assert_one_job, layout

pytestmark = ON_THE_CLUSTER

LAUNCH = "gpulaunch -- python worker.py reduce"
TWO_BY_TWO = "node1:0 node1:1 node2:0 node2:1"
ONE_EACH = "node1:0 node2:0"
FIRST_NODE = "$(scontrol show hostnames $SLURM_JOB_NODELIST | head -1)"


@pytest.mark.parametrize(
    ("options", "body", "expected"),
    [
        pytest.param("--gres=gpu:2", LAUNCH, "node1:0 node1:1", id="one-node"),
        pytest.param("-N2 --gres=gpu:2 --ntasks-per-node=2", LAUNCH, TWO_BY_TWO, id="two-nodes"),
        pytest.param("-N2 --gpus=6", LAUNCH, "node1:0 node1:1 node1:2 node1:3 node2:0 node2:1", id="uneven"),
        pytest.param("-N2 --gres=gpu:2", f"srun {LAUNCH}", TWO_BY_TWO, id="task-per-node"),
        pytest.param("-N2 --gres=gpu:2 --ntasks-per-node=2", f"srun {LAUNCH}", TWO_BY_TWO, id="task-per-gpu"),
    ],
)
def test_a_batch_script(slurm, options, body, expected):
    job = slurm.finished(f"--mincpus=4 {options}", body)
    workers = job.workers("reduced")
    assert_one_job(workers, expected)
    for worker in workers:
        neighbours = expected.count(worker["SLURMD_NODENAME"])
        assert (worker["LOCAL_WORLD_SIZE"], worker["GROUP_RANK"]) == (str(neighbours), worker["SLURM_NODEID"])


@pytest.mark.parametrize(
    ("options", "step", "expected"),
    [
        ("-N2 --gpus-per-task=1 --ntasks-per-node=2", "", TWO_BY_TWO),
        ("-N2 --exclusive", "", " ".join(f"node{node}:{gpu}" for node in (1, 2) for gpu in range(4))),
        ("-N2 --gres=gpu:2 --ntasks-per-node=2", "srun -m cyclic", "node1:0 node2:0 node1:1 node2:1"),
        ("--gres=gpu:4 -n2", "srun", "node1:0 node1:1 node1:2 node1:3"),
        ("--gres=gpu:4 -n4", "srun --gpu-bind=mask_gpu:3,12", "node1:0 node1:2 node1:1 node1:3"),
    ],
)
def test_other_ways_to_allocate_and_bind(slurm, options, step, expected):
    workers = slurm.finished(options, f"{step} gpulaunch -- python worker.py").workers()
    assert layout(workers) == expected
    assert {worker["WORLD_SIZE"] for worker in workers} == {str(len(workers))}


def test_a_step_without_a_mask_uses_only_the_granted_gpus(slurm):
    job = slurm.finished("--gpus-per-task=1 -n2", "srun --gpu-bind=none gpulaunch worker.py")
    assert (layout(job.workers()), job.workers()[0]["WORLD_SIZE"]) == ("node1:0 node1:1", "2")
    assert "slurm-gpus-unmasked" in job.log


def test_a_gpu_bound_to_each_task(slurm):
    job = slurm.finished("-N2 --ntasks-per-node=2 --gpus-per-task=1", f"srun {LAUNCH}")
    assert_one_job(job.workers("reduced"), TWO_BY_TWO)
    assert {worker["LOCAL_RANK"] for worker in job.workers()} == {"0"}
    assert job.log.count("NVLink") == 1
    assert "main process" in job.log


def test_a_login_host_is_not_probed(slurm):
    only_on_nodes = standin(gpus=4, init=999, on={"node1": {"init": 0}, "node2": {"init": 0}})
    result = slurm.run(f"salloc -N2 --gres=gpu:1 {LAUNCH}", env=only_on_nodes)
    assert result.returncode == 0, result.stderr
    assert_one_job(slurm.workers("reduced"), ONE_EACH)
    assert slurm.run("salloc -N1 --gres=gpu:1 gpulaunch -- true", env=only_on_nodes).returncode == 0


def type_into(box, command, line):
    """Types a line into the shell that `command` opens, and returns what the terminal showed."""
    ours, theirs = pty.openpty()
    terminal = {"stdin": theirs, "stdout": theirs, "env": {"SHELL": "/bin/bash"}}
    shell = box.start("--ctty", "--wait", *command.split(), program="setsid", **terminal)
    os.close(theirs)
    os.write(ours, f"{line}; exit\n".encode())
    shown = b""
    with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as screen:
        while chunk := screen.read(4096):
            shown += chunk
    assert shell.wait() == 0, shown
    return shown.decode()


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("srun -N1 {} --pty bash", "node1:0"),
        ("srun -N2 {} --pty bash", ONE_EACH),
        ("salloc -N2 {}", ONE_EACH),
    ],
)
def test_an_interactive_shell_on_a_node(slurm, box, command, expected):
    type_into(box, command.format("--ntasks-per-node=2 --gres=gpu:1"), LAUNCH)
    assert_one_job(slurm.workers("reduced"), expected)


def test_a_pty_shell_on_uneven_nodes_reports_the_usable_gpus(slurm, box):
    assert "slurm-uneven-overlap" in type_into(box, "srun -N2 --gpus=6 --pty bash", "gpulaunch worker.py")
    assert layout(slurm.workers()) == TWO_BY_TWO


def test_an_array_whose_jobs_share_nodes(slurm):
    slurm.batch("-N2 -w node[1-2] --gres=gpu:1 --array=0-1", LAUNCH).wait()
    for index in "01":
        workers = [worker for worker in slurm.workers("reduced") if worker["SLURM_ARRAY_TASK_ID"] == index]
        gpu = workers[0]["CUDA_VISIBLE_DEVICES"]
        assert_one_job(workers, f"node1:{gpu} node2:{gpu}")


def test_parallel_steps_that_share_nodes(slurm):
    step = f"srun -N2 -n2 --exact --gres=gpu:1 {LAUNCH}"
    job = slurm.finished("-N2 --ntasks-per-node=2 --gres=gpu:2", f"{step} & {step} && wait $!")
    for gpu in "01":
        workers = [worker for worker in job.workers("reduced") if worker["SLURM_STEP_ID"] == gpu]
        assert_one_job(workers, f"node1:{gpu} node2:{gpu}")


def test_a_rendezvous_whose_port_is_in_use(slurm, box):
    box.write(
        "hold_port.py",
        """
        import os, socket, subprocess, sys
        port = 20011 + int(os.environ["SLURM_JOB_ID"]) * 61 % 9371
        with socket.create_server(("", port)):
            sys.exit(subprocess.call(sys.argv[1:]))
        """,
    )
    job = slurm.finished("-N2 --gres=gpu:1", "python hold_port.py gpulaunch worker.py")
    assert layout(job.workers()) == ONE_EACH


@pytest.mark.parametrize("tracking", ["cgroup"])
def test_tasks_that_are_confined_to_their_gpu(slurm, box):
    # The stand-in driver does not simulate confinement, so each task is given a machine with one GPU.
    box.env.update(standin(gpus=1))
    step = "srun bash -c 'STANDIN_HOST=task$SLURM_PROCID exec gpulaunch worker.py'"
    workers = slurm.finished("-N2 --ntasks-per-node=2 --gpus-per-task=1", step).workers()
    assert layout(workers) == "node1:0 node1:0 node2:0 node2:0"
    assert {worker["WORLD_SIZE"] for worker in workers} == {"4"}


def test_export_none_keeps_what_the_script_sets(slurm, box):
    exports = shlex.join(f"{name}={value}" for name, value in box.env.items())
    job = slurm.finished("-N2 --gres=gpu:1 -c2 --export=NONE", f"export {exports} OURS=kept\n{LAUNCH}")
    assert_one_job(job.workers("reduced"), ONE_EACH)
    assert {(worker["OURS"], worker["SLURM_CPUS_PER_TASK"]) for worker in job.workers()} == {("kept", "2")}


def test_a_job_submitted_from_a_step_of_another(slurm, box):
    box.write("inner.sh", f"#!/bin/bash\n{LAUNCH}")
    submit = "sbatch --parsable -N2 -w node[3-4] --gres=gpu:1 inner.sh > inner.id"
    slurm.finished("--ntasks-per-node=4 --gres=gpu:4", f"srun bash -c '[ $SLURM_PROCID != 3 ] || {submit}'")
    inner = Job(slurm, (box.path / "inner.id").read_text().strip())
    assert inner.wait() == 0, inner.log
    assert_one_job(inner.workers("reduced"), "node3:0 node4:0")
    assert "SLURM_STEP_ID" in inner.log


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        (
            "--nnodes=$SLURM_NNODES --nproc_per_node=1 --rdzv_backend=c10d --rdzv_id=\\$RANDOM "
            f"--rdzv_endpoint={FIRST_NODE}:29500",
            None,
        ),
        (
            "--multi_gpu --num_machines=2 --num_processes=2 --machine_rank=\\$SLURM_NODEID "
            f"--main_process_ip={FIRST_NODE} --main_process_port=29500",
            None,
        ),
        (f"--nnodes=2 --node_rank=$SLURM_NODEID --master_addr={FIRST_NODE}", "slurm-rank-replaced"),
        ("--nnodes=2 --node_rank=\\$SLURM_NODEID --master_addr=localhost", "slurm-address-replaced"),
    ],
    ids=["torchrun", "accelerate", "rank-expanded-early", "fell-back-to-localhost"],
)
def test_usual_torchrun_and_accelerate_options(slurm, options, warning):
    job = slurm.finished("-N2 --gres=gpu:1", f'srun bash -c "gpulaunch {options} worker.py reduce; exit"')
    assert_one_job(job.workers("reduced"), ONE_EACH)
    assert warning in job.log if warning else "slurm-" not in job.log


def test_usual_torchrun_options_without_srun(slurm):
    options = f"--nnodes=2 --nproc_per_node=2 --node_rank=$SLURM_NODEID --master_addr={FIRST_NODE}"
    job = slurm.finished("-N2 --gres=gpu:2", f"gpulaunch {options} worker.py")
    assert layout(job.workers()) == TWO_BY_TWO


def test_a_step_needs_none_of_slurms_commands(slurm, box):
    launch = "$(which gpulaunch) -- $(which python) worker.py"
    job = slurm.finished("-N2 --gres=gpu:1", f"srun env PATH=/nowhere {launch}")
    assert layout(job.workers()) == ONE_EACH
    assert "slurm-srun-failed" in slurm.finished("-N2 --gres=gpu:1", f"PATH=/nowhere {launch}", code=78).log


@pytest.mark.parametrize("step", ["", "srun"])
def test_a_node_whose_name_does_not_resolve(slurm, box, step):
    slurm.run("scontrol update NodeName=node1 NodeAddr=10.77.0.1")
    box.write("hosts", "127.0.0.1 localhost\n")
    # The name must fail to resolve only for the launchers, so they run in a separate mount namespace.
    hide_names = "unshare -m bash -c 'mount --bind hosts /etc/hosts && exec \"$@\"' -"
    box.write("bin/srun", f'#!/bin/bash\nexec /usr/bin/srun "${{@:1:$#-4}}" {hide_names} "${{@:$#-3}}"', True)
    job = slurm.finished("-N2 --gres=gpu:1", f"PATH=$PWD/bin:$PATH\n{step} gpulaunch -- python worker.py")
    assert job.workers()[1]["MASTER_ADDR"] == "10.77.0.1"


def test_the_token_is_new_and_in_no_command_line(slurm, box):
    job = slurm.batch("-N2 --gres=gpu:1", "GPULAUNCH_TOKEN=old exec gpulaunch -- python worker.py checkpoint")
    wait_until(lambda: len(job.workers()) == 2)
    tokens, lines = set(), []
    for process in box.survivors():
        with contextlib.suppress(psutil.NoSuchProcess):  # The probe ends by itself.
            tokens.add(process.environ().get("GPULAUNCH_TOKEN"))
            lines.append(" ".join(process.cmdline()))
    (token,) = tokens - {"old", None}
    assert len(token) >= 32
    assert any("srun --jobid" in line for line in lines) and not any(token in line for line in lines)
    assert token not in job.log
