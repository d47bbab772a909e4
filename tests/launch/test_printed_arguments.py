"""The arguments that gpulaunch prints: secrets are masked, and all else can be pasted into a shell."""

import json
import os

import pytest
from support import BINARY

ODD = ["a\nb", "\t", "it's\x1b[31m!", os.fsdecode(b"\xff\xfe0"), "", "$HOME \\n é\x85"]
RECORDER = """
    import json, sys
    print(json.dumps(sys.argv[1:]), file=open("arguments", "a"))
    raise RuntimeError("CUDA error: an illegal memory access was encountered")
"""


@pytest.mark.parametrize("flags", [[], ["--dry-run"]], ids=["rerun", "dry-run"])
def test_a_pasted_command_gives_the_same_arguments(box, flags):
    box.write("train.py", RECORDER)
    result = box.run("--cpu", *flags, "--", "python", "train.py", *ODD)
    line = result.stdout.splitlines()[-1] if flags else result.stderr.split("rerun: ")[1].split("\n")[0]
    assert line.isprintable()
    (box.path / "arguments").unlink(missing_ok=True)
    box.run("-c", line, program="bash", env={"PATH": f"{BINARY.parent}:{box.env['PATH']}"})
    assert json.loads((box.path / "arguments").read_text()) == ODD


@pytest.mark.parametrize(
    "start",
    [["--cpu"], *(["check", "--cpu", f"--format={name}"] for name in ["text", "json", "junit", "github"])],
)
def test_a_finding_that_quotes_a_secret_is_masked(box, start):
    result = box.run(*start, "--report=report.json", "--", "HF_TOKEN=first&second%third", "python")
    assert result.returncode == 127
    for text in [result.stdout + result.stderr, (box.path / "report.json").read_text()]:
        assert "HF_TOKEN=***" in text
        assert not any(part in text for part in ["first", "second", "third"])


def test_a_usage_error_is_masked(box):
    result = box.run("--nnodes", "password=first-secret", "train.py")
    assert result.returncode == 2
    assert "password=***" in result.stderr and "first-secret" not in result.stderr


def test_only_a_dry_run_shows_secrets(box):
    command = ["--cpu", "--", "echo", "--password", "1", "--seed", "1"]
    assert box.check(*command)["workers"][0]["command"][1:] == ["--password", "***", "--seed", "1"]
    assert "echo --password 1 --seed 1" in box.run("--dry-run", *command).stdout
    plan = json.loads(box.run("--dry-run", "--format=json", *command).stdout)
    assert plan["workers"][0]["command"][1:] == command[3:]


def test_a_secret_is_masked_where_the_failure_report_cuts_a_line(box):
    box.write("train.py", "import sys; print('x' * 285, sys.argv[2], file=sys.stderr); sys.exit(3)")
    result = box.run("--cpu", "train.py", "--api_key", "0123456789" * 4)
    relayed, report = result.stderr.split("gpulaunch: rank 0")
    assert "0123456789" * 4 in relayed
    assert "x ***" in report and "012345" not in report


def test_the_logged_srun_line_is_masked(box):
    box.write("bin/srun", '#!/bin/sh\necho "$@" > arguments\n', executable=True)
    box.write("bin/scontrol", "#!/bin/sh\n", executable=True)
    env = {"SLURM_JOB_ID": 17, "SLURM_JOB_NODELIST": "node[1-2]", "PATH": f"{box.path}/bin:/usr/bin:/bin"}
    result = box.run("-v", "--", "true", "--password", "it's secret", "--token=abc", env=env)
    assert "true --password '***' --token=***" in result.stderr
    assert "true --password it's secret --token=abc" in (box.path / "arguments").read_text()
