"""`check`, `--dry-run`, `--report` and `explain`."""

import json
import os
import pty
import signal
from xml.etree import ElementTree

import pytest
from support.driver import standin
from support.workers import SHOW, shown

SECRET = {"HF_TOKEN": "hf_secret", "NCCL_TOKEN": "hf_secret"}
SPECIAL_CHARACTERS = '0 1<a href="x">&\x1b[31m%0A\n::error::\uffff'


def statuses(report):
    return {line["topic"]: line["status"] for line in report["topics"]}


def test_check_shows_the_gpus_the_topics_and_both_variables(box):
    result = box.run("check", "--gpu_ids", "2,3", "--num_processes", 1, env=standin(4, model="Model X"))
    table, topics, last_line = result.stdout.split("\n\n")
    assert [row.split()[:3] for row in table.splitlines()[1:]] == [["2", "Model", "X"], ["3", "Model", "X"]]
    assert "CUDA_VISIBLE_DEVICES=2,3 (from `--gpu_ids`), CUDA_LAUNCH_BLOCKING=0 (from the default)" in topics
    assert (last_line, result.stderr, result.returncode) == ("passed\n", "", 0)


def test_a_dry_run_shows_what_a_launch_gives_and_starts_nothing(box):
    command = ["--master-port", 0, "--no-guard", "--", "python", "-c", SHOW, "it's"]
    planned = json.loads(box.run("--dry-run", "--format", "json", *command, env=standin(2)).stdout)["workers"]
    for plan, worker in zip(planned, shown(box.run(*command, env=standin(2)))):
        changed = dict(worker["env"].items() - {**box.env, **standin(2)}.items())
        for varies in ["MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE"]:
            changed.pop(varies), plan["variables"].pop(varies, None)
        assert changed == plan["variables"]

    text = box.run("--dry-run", "--", "touch", "a b", env=standin(2)).stdout
    assert "CUDA_VISIBLE_DEVICES=0,1  # from the driver" in text and "RANK=1 touch 'a b'" in text
    assert not (box.path / "a b").exists()


@pytest.mark.parametrize("form", ["text", "json", "junit", "github"])
@pytest.mark.parametrize("mode", [["check", "-v"], ["--dry-run"]])
def test_no_output_contains_an_unrelated_variable(box, mode, form):
    result = box.run(
        *mode, "--format", form, "--report", "r.json", "--", "true", env={**standin(1), **SECRET}
    )
    assert result.returncode == 0
    assert "hf_secret" not in result.stdout + result.stderr + (box.path / "r.json").read_text()


def test_text_from_the_environment_is_escaped(box):
    env = {**standin(2), "CUDA_VISIBLE_DEVICES": SPECIAL_CHARACTERS}
    output = {
        form: box.run("check", "--format", form, env=env).stdout for form in ["text", "junit", "github"]
    }
    assert not any("\x1b" in text for text in output.values())
    (failure,) = ElementTree.fromstring(output["junit"]).iter("failure")
    assert failure.get("type") == "mask-misread" and '<a href="x">&' in failure.get("message")
    (annotation,) = [line for line in output["github"].splitlines() if line.startswith("::")]
    assert "%250A" in annotation
    assert SPECIAL_CHARACTERS in box.check(env=env)["findings"][0]["message"]


def test_an_annotation_points_at_the_configs_line(box):
    box.write("a,b.yaml", "distributed_type: MULTI_GPU\nnum_processes: 8\n")
    result = box.run("check", "--format", "github", "--config_file", "a,b.yaml", "--assume-gpus", 4)
    assert result.stdout.startswith("::error file=a%2Cb.yaml,line=2,title=too-few-gpus::")
    assert result.returncode == 78 and "the hardware was not checked" in result.stdout


@pytest.mark.parametrize("no_color, is_coloured", [(None, True), ("1", False)])
def test_a_terminal_gets_colour_unless_no_color_is_set(box, no_color, is_coloured):
    ours, theirs = pty.openpty()
    box.run("check", "--cpu", stdout=theirs, env={"TERM": "xterm", "NO_COLOR": no_color})
    assert (b"\x1b[" in os.read(ours, 4096)) == is_coloured
    os.close(ours), os.close(theirs)


@pytest.mark.parametrize(
    "options, env, exit_code",
    [
        ([], {}, 0),
        (["--strict"], {}, 78),
        (["--strict", "--allow", "launch-blocking-left-on"], {}, 0),
        (["--strict"], {"GPULAUNCH_ALLOW": "launch-blocking-left-on"}, 0),
    ],
)
def test_strict_and_allow(box, options, env, exit_code):
    assert box.check(*options, env={**standin(1), "CUDA_LAUNCH_BLOCKING": 1, **env})["exit"] == exit_code


def test_a_topic_that_could_not_be_checked_is_unknown(box):
    assumed = statuses(box.check("--assume-gpus", 8, "--", "bash", "train.sh", env=standin(init="hang")))
    assert [assumed[topic] for topic in ["driver", "gpus", "host", "python"]] == ["unknown"] * 4
    assert statuses(box.check(env=standin(1, with_nvml=False)))["gpus"] == "unknown"
    assert statuses(box.check(env=standin(1)))["gpus"] == "ok"
    assert statuses(box.check(env=standin(init=802)))["shape"] == "unknown"


def test_an_unreadable_config_is_a_finding_that_cannot_be_allowed(box):
    (code,) = box.check("--config_file", "missing.yaml")["codes"]
    assert box.run("--cpu", "--allow", code, "--config_file", "missing.yaml", "--", "true").returncode == 78


@pytest.mark.parametrize(
    "command, exit_code, ending",
    [("true", 0, "finished"), ("false", 1, "rank-failed"), ("nowhere", 127, None)],
)
def test_the_report_contains_the_outcome(box, command, exit_code, ending):
    assert box.run("--cpu", "--report", "out.json", "--", command).returncode == exit_code
    report = json.loads((box.path / "out.json").read_text())
    assert (report["schema"], report["exit_code"]) == (1, exit_code)
    assert (report["outcome"] or {}).get("ending") == ending
    assert (report["failure"] is not None) == (ending == "rank-failed")
    assert sorted(file.name for file in box.path.iterdir()) == ["home", "out.json", "tmp"]


def test_the_report_is_written_when_a_signal_stops_the_job(box):
    job = box.start("--cpu", "--report", "out.json", "--", "sh", "-c", "echo up; exec sleep 600")
    job.stdout.readline()
    job.send_signal(signal.SIGTERM)
    job.communicate()
    report = json.loads((box.path / "out.json").read_text())
    assert (job.returncode, report["exit_code"], report["outcome"]["ending"]) == (143, 143, {"signalled": 15})


def test_a_report_that_could_not_be_written_is_refused_before_the_job(box):
    result = box.run("--cpu", "--report", "nowhere/out.json", "--", "echo", "started")
    assert (result.returncode, result.stdout, result.stderr.count("report-unwritable")) == (78, "", 1)


def test_explain(box):
    assert "too-few-gpus" in box.run("explain").stdout
    assert "Duplicate GPU detected" in box.run("explain", "too-few-gpus").stdout
    unknown = box.run("explain", "too-few-gpu")
    assert unknown.returncode == 2 and "`too-few-gpus`" in unknown.stderr
    assert "did you mean `cuda-oom`" in box.run("explain", "CUDA_OM").stderr
