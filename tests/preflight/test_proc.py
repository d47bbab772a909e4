"""A machine without `/proc`."""

import json

import pytest
from support import BINARY
from support.driver import standin
from support.job import unshare


def without_proc(box, *args, **options):
    script = 'mount -t tmpfs none /proc && exec "$@"'
    return box.run(*unshare("--mount"), "sh", "-c", script, "-", BINARY, *args, program="unshare", **options)


@pytest.mark.parametrize("flags", [["--cpu"], []], ids=["cpus", "gpus"])
@pytest.mark.parametrize("subcommand", [["check"], []], ids=["check", "launch"])
def test_the_job_is_refused_with_the_cause_and_the_fix(box, subcommand, flags):
    result = without_proc(box, *subcommand, *flags, "--", "true", env=standin(1))
    output = result.stdout + result.stderr
    assert result.returncode == 69
    assert "error[proc-not-mounted]" in output and "mount -t proc proc /proc" in output
    assert output.count("error[") == 1, output


def test_a_check_for_another_machine_does_not_need_proc(box):
    result = without_proc(box, "check", "--assume-gpus=2", "--format=json", "--", "true")
    assert (result.returncode, json.loads(result.stdout)["findings"]) == (0, [])
