"""A test that uses `job` runs twice: with one launcher, and with two that share the same ranks."""

import contextlib
import json

import pytest
from support.lifecycle import LifecycleJob
from support.sandbox import wait_until


class AskedJob(LifecycleJob):
    """Other tests run jobs at the same time, so this job is always named by the pid of a launcher."""

    def ask(self, *flags, node=0, **options):
        return self.box.run("status", self.nodes[node].process.pid, *flags, **options)

    def text(self, *flags, **options):
        result = self.ask(*flags, **options)
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout

    def status(self, *flags, node=0):
        (job,) = json.loads(self.text("--format", "json", *flags, node=node))["jobs"]
        return job

    def status_when(self, condition, *flags, node=0):
        def reached():
            jobs = json.loads(self.ask("--format", "json", *flags, node=node).stdout)["jobs"]
            return jobs and condition(jobs[0]) and jobs[0]

        return wait_until(reached, "the expected status")

    def rank_states(self, *expected, node=0):
        """Waits until the ranks have these states, and returns the status."""
        return self.status_when(
            lambda job: [rank["state"] for rank in job["ranks"]] == [*expected], node=node
        )

    def run_script(self, code, *flags, ranks=2, arguments=(), name="train.py", **options):
        """Every rank runs `code`, in which `wait()` returns after `finish()`."""
        self.box.write(name, PRELUDE + code + "\n")
        self.launch(*flags, ranks=ranks, command=(name, *arguments), **options)
        self.workers(ranks)
        # A worker can run before its launcher has its pid.
        self.status_when(lambda job: job["ranks"])


PRELUDE = """import os, pathlib, signal, sys, time
RANK = int(os.environ["RANK"])
def wait():
    pathlib.Path(f"new.{RANK}").write_text(f'{{"pid": {os.getpid()}}}')
    os.rename(f"new.{RANK}", f"up.{RANK}.{os.environ['TORCHELASTIC_RESTART_COUNT']}")
    while not os.path.exists("do.all"): time.sleep(0.02)
"""


@pytest.fixture(params=[1, 2], ids=["one-node", "two-nodes"])
def job(box, request):
    with contextlib.closing(AskedJob(box, request.param)) as job:
        yield job


@pytest.fixture
def one_node(box):
    with contextlib.closing(AskedJob(box, 1)) as job:
        yield job


@pytest.fixture
def two_nodes(box):
    with contextlib.closing(AskedJob(box, 2)) as job:
        yield job
