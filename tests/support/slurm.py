"""Submits jobs to a test cluster, with gpulaunch on the PATH and stand-in GPUs on the nodes."""

import contextlib
import json
import os
import shlex
import signal
import textwrap
import time
from pathlib import Path

import pytest

from support import BINARY, ROOT
from support.driver import standin
from support.sandbox import wait_until

CLUSTER_TOOL = ROOT / "tests/slurm/slurm-cluster"
WORKER = ROOT / "tests/slurm/worker.py"

# The tests share the clusters, so all of them run in one pytest process.
ON_THE_CLUSTER = pytest.mark.xdist_group("slurm")
EITHER_TRACKING = pytest.mark.parametrize("tracking", ["linuxproc", "cgroup"])


def poll_until(condition, what, seconds=60):
    """Polls a SLURM command. Without the pause, polling would use a core that the job needs."""
    return wait_until(lambda: condition() or time.sleep(0.2), what, seconds)


def parent(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def launcher_of(worker):
    """The worker's own parent is the keeper."""
    return parent(worker["launcher"])


class Job:
    def __init__(self, cluster, number):
        self.cluster = cluster
        self.id = number

    def show(self, key):
        fields = self.cluster.run(f"scontrol --oneliner show job {self.id}").stdout.split()
        return next(field.partition("=")[2] for field in fields if field.startswith(f"{key}="))

    @property
    def log(self):
        file = self.cluster.box.path / f"slurm-{self.id}.out"
        return file.read_text() if file.exists() else ""

    def wait(self):
        """The batch script's exit code."""
        poll_until(lambda: not self.cluster.run(f"squeue -h -j {self.id}").stdout, "the job's end", 240)
        return int(self.show("ExitCode").partition(":")[0])

    def workers(self, event="started"):
        return [worker for worker in self.cluster.workers(event) if worker["SLURM_JOB_ID"] == self.id]

    def events(self):
        """The name and exit code of each event that `--notify 'cat >> events'` has recorded."""
        text = (self.cluster.box.path / "events").read_text()
        events = json.loads("[" + text.replace("}\n{", "},{") + "]")
        return [(event["event"], event["exit_code"]) for event in events]

    def wait_for_requeue(self, restarts):
        poll_until(
            lambda: (self.show("Restarts"), self.show("JobState")) == (str(restarts), "PENDING"), "a requeue"
        )

    def start_again(self, restarts):
        """Waits for the requeue, and skips the two minutes for which SLURM then holds the job."""
        self.wait_for_requeue(restarts)
        # Nodes refuse a job that starts in the same second in which they ended it.
        self.cluster.run(f"scontrol update JobId={self.id} StartTime=now+3")

    def wait_for(self, count, event="started"):
        try:
            wait_until(lambda: len(self.workers(event)) == count, f"{count} workers to have {event}", 90)
        except AssertionError as error:
            raise AssertionError(f"{error}:\n{self.log}") from None


class Cluster:
    def __init__(self, folder, box):
        self.box = box
        box.env["SLURM_CONF"] = str(folder / "etc/slurm.conf")
        box.env["PATH"] = f"{BINARY.parent}:{folder / 'bin'}:{box.env['PATH']}"
        box.env.update(standin(gpus=4))
        (box.path / "worker.py").symlink_to(WORKER)

    def run(self, line, **options):
        """Runs a shell line, whose SLURM commands run on the login host."""
        return self.box.run("-c", line, program="bash", **options)

    def submit(self, options, *command):
        result = self.run(f"sbatch --parsable {options} {shlex.join(map(str, command))}")
        assert result.returncode == 0, result.stderr
        return Job(self, result.stdout.strip())

    def batch(self, options, body):
        script = self.box.write("job.sh", f"#!/bin/bash\n{textwrap.dedent(body)}\n")
        return self.submit(options, script)

    def finished(self, options, body, code=0):
        job = self.batch(options, body)
        assert job.wait() == code, job.log
        return job

    def workers(self, event="started"):
        """The record of each worker that reached `event`, sorted by job and rank."""
        found = [json.loads(file.read_text()) for file in self.box.path.glob(f"*.{event}")]
        return sorted(found, key=lambda worker: (worker["SLURM_JOB_ID"], int(worker["RANK"])))

    @contextlib.contextmanager
    def node_down(self, worker, answers=True):
        """Marks the worker's node as down. Unless it `answers`, its launcher and slurmstepd stop first,
        as after a power failure."""
        node, launcher = worker["SLURMD_NODENAME"], launcher_of(worker)
        frozen = [] if answers else [launcher, parent(launcher)]
        try:
            for pid in frozen:
                os.kill(pid, signal.SIGSTOP)
            self.run(f"scontrol update NodeName={node} State=DOWN Reason=test")
            yield
        finally:
            for pid, number in zip(frozen, [signal.SIGKILL, signal.SIGCONT]):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)
            self.cancel_jobs()
            self.run(f"scontrol update NodeName={node} State=RESUME")
            # `sinfo` shows a node that has left a running job as "mixed" until its next job.
            poll_until(lambda: "State=IDLE " in self.run(f"scontrol show node {node}").stdout, "its return")

    def cancel_jobs(self):
        self.run("scancel --user=root")
        poll_until(lambda: not self.run("squeue -h").stdout, "an empty queue")


def layout(workers):
    """Each rank's node and GPU: `node1:0 node1:1`."""
    gpus = (worker["CUDA_VISIBLE_DEVICES"].split(",")[int(worker["LOCAL_RANK"])] for worker in workers)
    return " ".join(f"{worker['SLURMD_NODENAME']}:{gpu}" for worker, gpu in zip(workers, gpus))


def assert_one_job(workers, expected):
    """The workers have the nodes and GPUs in `expected`, and all of them took part in one all-reduce."""
    size = len(expected.split())
    assert layout(workers) == expected
    assert [(int(worker["RANK"]), int(worker["WORLD_SIZE"]), worker["sum"]) for worker in workers] == [
        (rank, size, 2**size - 1) for rank in range(size)
    ]
