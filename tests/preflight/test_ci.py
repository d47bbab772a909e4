"""The commands of the example workflow, and what they show."""

import re
import shlex
import shutil

from support import ROOT
from support.driver import standin
from support.pythons import make_venv

WORKFLOW = (ROOT / "examples/ci/github-workflow.yml").read_text()
LINT, SMOKE = map(shlex.split, re.findall(r"- run: gpulaunch (.*)", WORKFLOW))


def test_the_lint_job_needs_no_gpu_and_fails_on_a_mistake(box):
    shutil.copytree(ROOT / "configs", box.path / "configs")
    script = box.write("train.py", "import torch")
    passed = box.run(*LINT)
    assert passed.stdout == "::notice title=gpulaunch::the hardware was not checked\npassed\n"
    assert passed.returncode == 0

    script.unlink()
    failed = box.run(*LINT)
    assert failed.returncode == 78 and failed.stdout.startswith("::error title=script-not-found::")


def test_the_smoke_job_shows_what_it_verified(box):
    without_torch = {"VIRTUAL_ENV": make_venv(box)}
    passed = box.run(*SMOKE, env={**standin(2), **without_torch})
    assert passed.stdout.startswith("::notice title=gpulaunch::a copy and a kernel verified on 2 GPUs")
    assert passed.returncode == 0
    assert box.run(*SMOKE, env={**standin(2, miscomputes=True), **without_torch}).returncode == 69


def test_a_lint_does_not_claim_to_have_checked_the_other_machine(box):
    topics = {line["topic"]: line for line in box.check("--assume-gpus", 2)["topics"]}
    assert topics["python"]["status"] == "unknown"
    assert "CUDA_VISIBLE_DEVICES=0,1 (assumed)" in topics["environment"]["summary"]


def test_a_topic_with_an_error_does_not_show_a_healthy_summary(box):
    env = {**standin(2, remap_failed=True), "CUDA_VISIBLE_DEVICES": "1"}
    text = box.run("check", env=env).stdout
    assert re.search(r"^error +gpus +see below$", text, re.MULTILINE)
    assert "CUDA_VISIBLE_DEVICES=1 (inherited)" in text
