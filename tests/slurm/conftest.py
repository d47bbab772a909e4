"""Real SLURM clusters of four nodes with four GPUs each, on this machine."""

import contextlib
import os
import subprocess

import pytest
from support.required import missing
from support.slurm import CLUSTER_TOOL, Cluster

CGROUP_FILES = [f"/sys/fs/cgroup/{controller}/tasks" for controller in ("freezer", "devices")]


@pytest.fixture(scope="session")
def clusters(tmp_path_factory):
    """Returns the folder of the cluster with a given process tracking. A cluster starts on first use."""
    started = {}

    def folder_of(tracking):
        if os.geteuid() != 0:
            missing("a SLURM cluster needs root")
        if tracking == "cgroup" and not all(os.access(file, os.W_OK) for file in CGROUP_FILES):
            missing("tracking by cgroup needs the freezer and devices controllers of cgroup v1")
        if tracking not in started:
            folder = tmp_path_factory.mktemp(tracking)
            settings = {**os.environ, "SLURM_CLUSTER_CGROUP": str(int(tracking == "cgroup"))}
            settings["SLURM_CLUSTER_EXTRA"] = "LaunchParameters=use_interactive_step"
            subprocess.run([CLUSTER_TOOL, "up", folder], env=settings, check=True)
            stack.callback(subprocess.run, [CLUSTER_TOOL, "down", folder], check=True)
            started[tracking] = folder
        return started[tracking]

    with contextlib.ExitStack() as stack:
        yield folder_of


@pytest.fixture
def tracking():
    """SLURM's ProctrackType. With `cgroup` it also confines each task to its GPUs."""
    return "linuxproc"


@pytest.fixture
def slurm(clusters, tracking, box):
    cluster = Cluster(clusters(tracking), box)
    yield cluster
    cluster.cancel_jobs()
