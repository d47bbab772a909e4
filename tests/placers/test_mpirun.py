"""The tasks of the real `mpirun` of Open MPI and of MPICH form one job."""

import json
import signal

import pytest
from support import BINARY, mpi
from support.sandbox import wait_until

RANK_VARIABLES = {
    "openmpi": "OMPI_COMM_WORLD_RANK OMPI_COMM_WORLD_SIZE OMPI_COMM_WORLD_LOCAL_RANK "
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "mpich": "PMI_RANK PMI_SIZE MPI_LOCALRANKID MPI_LOCALNRANKS",
}
OUR_VARIABLES = "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE"

# Rank 0 listens where torch's store would, and every other rank connects to it.
CONNECT = """
import socket
address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
if os.environ["RANK"] == "0":
    with socket.create_server(("", address[1])) as server:
        for _ in range(int(os.environ["WORLD_SIZE"]) - 1):
            server.accept()[0].close()
else:
    while socket.socket().connect_ex(address):
        time.sleep(0.02)
"""


def values(worker, names):
    return [int(worker[name]) for name in names.split()]


def layout(workers):
    """Each rank's node and GPU: `0:0 0:1 1:0`."""
    gpus = (worker["CUDA_VISIBLE_DEVICES"].split(",")[int(worker["LOCAL_RANK"])] for worker in workers)
    return " ".join(f"{worker['GROUP_RANK']}:{gpu}" for worker, gpu in zip(workers, gpus))


def assert_one_job(job, launch, flavour, expected):
    workers = job.workers(len(expected.split()))
    assert layout(workers) == expected
    for worker in workers:
        assert int(worker["WORLD_SIZE"]) == len(workers)
        assert values(worker, RANK_VARIABLES[flavour]) == values(worker, OUR_VARIABLES)
    job.box.write("new-code", CONNECT).rename(job.box.path / "do.all")
    assert launch.exit() == 0


@pytest.mark.parametrize("tasks", [1, 2, 4])
def test_the_tasks_of_a_node_divide_its_gpus(job, flavour, tasks):
    launch = mpi.start(job, flavour, tasks)
    assert_one_job(job, launch, flavour, "0:0 0:1 0:2 0:3")
    assert len(launch.output.splitlines()) == 1


@pytest.mark.parametrize("tasks", [(1, 1), (2, 2), (2, 1)], ids=["per-node", "per-gpu", "uneven"])
def test_two_nodes(two_hosts, flavour, tasks):
    launch = mpi.start(two_hosts, flavour, tasks, "--nnodes=2", "--master-addr=node0", gpus=2)
    assert_one_job(two_hosts, launch, flavour, "0:0 0:1 1:0 1:1")


def test_several_nodes_without_an_address_are_refused(two_hosts, flavour):
    launch = mpi.start(two_hosts, flavour, (2, 2))
    assert launch.exit() == 78
    assert "error[no-master-address]" in launch.output and "`--master-addr HOST`" in launch.output
    assert not two_hosts.has_started()


def test_the_first_task_says_that_the_address_is_not_its_own(two_hosts):
    launch = mpi.start(two_hosts, "openmpi", (1, 1), "--master-addr=node1", "--rdzv-conf=join_timeout=1")
    assert launch.exit() == 78
    assert "which has rank 0; give one with `--master-addr`\n" in launch.output


def test_a_wrapper_can_give_each_task_its_gpu(job, flavour):
    local_rank = RANK_VARIABLES[flavour].split()[2]
    wrapper = ["sh", "-c", f'CUDA_VISIBLE_DEVICES=${local_rank} exec "$0" "$@"', BINARY]
    launch = mpi.start(job, flavour, 2, command=wrapper)
    assert_one_job(job, launch, flavour, "0:0 0:1")
    assert launch.output.count("[mpi-gpus-bound]") == 1


@pytest.mark.parametrize(
    ("mask", "expected", "warnings"),
    [("$((2 * PMI_RANK)),$((2 * PMI_RANK + 1))", "0:0 0:3", 1), ("2,3", "0:2 0:3", 0)],
    ids=["own", "shared"],
)
def test_masks_that_leave_gpus_idle_get_a_warning(job, mask, expected, warnings):
    wrapper = ["sh", "-c", f'CUDA_VISIBLE_DEVICES={mask} exec "$0" "$@"', BINARY]
    launch = mpi.start(job, "mpich", 2, command=wrapper)
    assert_one_job(job, launch, "mpich", expected)
    assert launch.output.count("warning[mpi-masks-differ]") == warnings


@pytest.mark.parametrize(
    ("tasks", "option", "code"),
    [(3, "--max-restarts=0", "mpi-too-many-workers"), (2, "--nnodes=3", "mpi-shape-differs")],
)
def test_a_shape_that_cannot_work_is_refused_once(job, flavour, tasks, option, code):
    launch = mpi.start(job, flavour, tasks, option, gpus=2)
    assert launch.exit() == 78
    assert launch.output.count(f"error[{code}]") == 1 and not job.has_started()


@pytest.mark.parametrize(("flavour", "rank"), [("openmpi", 0), ("openmpi", 1), ("mpich", 1)])
def test_a_failure_is_reported_before_mpirun_kills_the_tasks(job, box, flavour, rank):
    # Open MPI kills the other tasks one or two seconds after the first error.
    options = ["--report=report.json", "--notify=sleep 3; cat >> events"]
    launch = mpi.start(job, flavour, 2, *options, gpus=2)
    job.workers(2)
    job.execute(rank, "print('ValueError: bad batch', file=sys.stderr); sys.exit(7)")
    assert launch.exit() == 7
    assert launch.output.count("failed first") == 1
    report, event = (json.loads((box.path / name).read_text()) for name in ("report.json", "events"))
    assert (report["failure"]["rank"], report["exit_code"], event["event"]) == (rank, 7, "failed")


def test_the_workers_restart_without_mpirun_noticing(job, flavour):
    launch = mpi.start(job, flavour, 2, "--max-restarts=1", gpus=2)
    job.workers(2)
    job.execute(1, "sys.exit(7)")
    job.workers(2, attempt=1)
    job.finish()
    assert launch.exit() == 0


def test_ctrl_c_reaches_every_worker_once(job, box, flavour):
    box.env["CATCH"] = "SIGINT SIGTERM"
    launch = mpi.start(job, flavour, 2, gpus=2)
    job.workers(2)
    launch.process.send_signal(signal.SIGINT)
    wait_until(lambda: job.signals(0) and job.signals(1), "the signal")
    job.finish()
    launch.exit()
    assert job.signals(0) == job.signals(1) == ["SIGTERM" if flavour == "openmpi" else "SIGINT"]


def test_two_jobs_on_one_machine_stay_apart(two_hosts, flavour):
    """The second task of the first job is late, so both rendezvous are open at once."""
    # On a host of its own, `status` does not list the jobs of other tests.
    job, host = two_hosts, two_hosts.hosts[0]

    def shown():
        jobs = json.loads(host.start("status", "--format=json").communicate()[0])["jobs"]
        return sorted((job["state"], len(job["ranks"])) for job in jobs)

    rank = RANK_VARIABLES[flavour].split()[0]
    wait = f'until [ ${rank} = 0 -o -e do.all ]; do sleep 0.05; done; exec "$0" "$@"'
    first = mpi.start(job, flavour, (2,), "--gpu-ids=0,1", command=["sh", "-c", wait, BINARY])
    wait_until(shown, "the first task")
    second = mpi.start(job, flavour, (2,), "--gpu-ids=2,3")
    assert layout(job.workers(2)) == "0:2 0:3"
    wait_until(lambda: shown() == [("running", 2), ("starting", 0)], "both jobs")
    job.finish()
    assert (first.exit(), second.exit()) == (0, 0)
    assert layout(job.workers(2)) == "0:0 0:1"


def test_gpulaunch_in_a_worker_runs_a_job_of_its_own(job, box):
    launch = mpi.start(job, "mpich", 2, gpus=2)
    job.workers(2)
    inner = [str(BINARY), "--nproc-per-node=1", "--", "sh", "-c", "echo $WORLD_SIZE > inner"]
    job.execute(1, f"import subprocess; subprocess.run({inner}, check=True)")
    job.finish()
    assert launch.exit() == 0 and (box.path / "inner").read_text() == "1\n"


def test_gpulaunch_in_an_mpi_program_runs_a_job_of_its_own(job, box):
    program = """
        import ctypes, os, subprocess, sys
        ctypes.CDLL("libmpich.so.12")
        if os.environ["PMI_RANK"] == "1":
            subprocess.run(sys.argv[1:], check=True)
    """
    job.finish()
    launch = mpi.start(job, "mpich", 2, command=["python", box.write("program.py", program), BINARY])
    assert launch.exit() == 0 and layout(job.workers(4)) == "0:0 0:1 0:2 0:3"
    assert "note[placer-unused]" in launch.output
