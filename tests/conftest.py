import os
import shutil
import subprocess

import pytest

pytest.register_assert_rewrite("support")

from support.ports import release_ports  # noqa: E402
from support.sandbox import Sandbox  # noqa: E402

# The location of the real driver depends on the machine, so tests marked `gpu` keep these variables.
DRIVER_VARIABLES = ("LD_LIBRARY_PATH", "PATH", "PYTHONPATH", "VIRTUAL_ENV")


def has_gpu():
    return (
        shutil.which("nvidia-smi")
        and b"GPU 0" in subprocess.run(["nvidia-smi", "-L"], capture_output=True).stdout
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    unmet, reason = ("no_driver", "there is a driver here") if has_gpu() else ("gpu", "no NVIDIA GPU here")
    for item in items:
        if item.get_closest_marker("gpu"):
            # GPU tests run one at a time. Otherwise pre-flight would warn about the other tests' processes.
            item.add_marker(pytest.mark.xdist_group("gpu"))
        if item.get_closest_marker(unmet):
            item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture(autouse=True)
def reserved_ports():
    yield
    release_ports()


@pytest.fixture
def box(tmp_path, request):
    sandbox = Sandbox(tmp_path)
    if request.node.get_closest_marker("gpu"):
        sandbox.env.update({name: os.environ[name] for name in DRIVER_VARIABLES if name in os.environ})
    yield sandbox
    sandbox.close()
