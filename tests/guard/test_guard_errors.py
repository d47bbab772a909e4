"""An error in the guard never reaches the script, and `-v` shows it."""

import json
import re

import pytest

ONE = ("--cpu", "--nproc-per-node", 1)
IGNORED = "gpulaunch: the guard ignored an error"

# The guard needs `ctypes` to ask the driver whether the assignment is too late.
BROKEN_CTYPES = """
import os, sys
sys.modules["ctypes"] = None
os.environ["CUDA_LAUNCH_BLOCKING"] = "1"
print(os.environ["CUDA_LAUNCH_BLOCKING"])
"""


def test_an_error_in_a_hook_is_silent_by_default(box):
    result = box.run(*ONE, "-q", box.write("job.py", BROKEN_CTYPES))
    assert (result.returncode, result.stdout, result.stderr) == (0, "1\n", "")


def test_verbose_shows_an_error_in_a_hook_with_its_traceback(box):
    result = box.run(*ONE, "-v", box.write("job.py", BROKEN_CTYPES))
    assert (result.returncode, result.stdout) == (0, "1\n")
    assert re.search(rf"{IGNORED} in process \d+: ModuleNotFoundError\(.*ctypes", result.stderr)
    assert re.search(r"at <gpulaunch guard: variables.py>:\d+ in __setitem__", result.stderr)
    assert re.search(r"at <gpulaunch guard: driver.py>:\d+ in <module>", result.stderr)


def test_verbose_shows_an_error_at_the_start(box):
    result = box.run(*ONE, "-v", "--", "sh", "-c", 'GPULAUNCH_GUARD="$GPULAUNCH_GUARD rank=x" python -c pass')
    assert result.returncode == 0
    assert re.search(rf"{IGNORED} in process \d+: ValueError", result.stderr)


@pytest.mark.parametrize("verbose", [False, True])
def test_only_verbose_shows_that_the_package_cannot_load(box, verbose):
    box.write("mine/__future__.py", "raise ValueError('mine')")
    command = "sh", "-c", "PYTHONPATH=$PYTHONPATH:mine python -c pass"
    result = box.run(*ONE, "-v" if verbose else "-q", "--", *command)
    assert result.returncode == 0
    assert ("ValueError: mine" in result.stderr) == verbose


def test_verbose_shows_an_error_in_a_request_and_the_next_request_is_answered(box):
    box.write(
        "job.py",
        """
        import os, sys, time
        def fail_once(original=sys._current_frames):
            sys._current_frames = original
            open("failed", "w").close()
            raise RuntimeError("no frames")
        sys._current_frames = fail_once
        print(flush=True)
        while not os.path.exists("failed"):
            time.sleep(0.01)
        print(flush=True)
        time.sleep(600)
        """,
    )
    launcher = box.start(*ONE, "-v", "--hang-timeout", 1, "job.py")
    assert any(IGNORED in line and "RuntimeError('no frames')" in line for line in launcher.stderr)
    assert any("rank 0 is at " in line for line in launcher.stderr)
    launcher.terminate()
    launcher.communicate()


def test_a_healthy_job_has_no_error_to_show(box):
    script = "import os; os.environ['CUDA_LAUNCH_BLOCKING'] = '1'; os.fork() and os.wait()"
    result = box.run(*ONE, "-v", "--", "python", "-c", script)
    assert result.returncode == 0
    assert IGNORED not in result.stderr


def test_an_ignored_error_is_not_reported_as_the_cause_of_a_failure(box):
    box.write("job.py", BROKEN_CTYPES + "sys.exit(3)")
    quiet, verbose = (box.run(*ONE, flag, "--report", f"{flag[1]}.json", "job.py") for flag in ("-q", "-v"))
    assert (quiet.returncode, verbose.returncode) == (3, 3)
    assert IGNORED in verbose.stderr
    causes = [json.loads((box.path / f"{name}.json").read_text())["failure"]["cause"] for name in "qv"]
    assert causes[0] == causes[1]
