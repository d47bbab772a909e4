"""Which process a target starts, and the error if it cannot be started."""

import json
import os
import shlex
import sys

import pytest
from support import BINARY
from support.pythons import REAL, make_installation, make_venv

WHO = """
import json, sys
print(json.dumps({"python": sys.executable, "words": sys.orig_argv[1:], "argv": sys.argv, "name": __name__}))
"""


def who(box, *args, **options):
    box.write("who.py", WHO)
    result = box.run("--cpu", "--nproc-per-node", 1, *args, **options)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("who.py a", "-u who.py a"),
        ("-- who.py a", "-u who.py a"),
        ("-m who a", "-u -m who a"),
        ("python who.py a", "who.py a"),
        ("-- python -B who.py a", "-B who.py a"),
    ],
)
def test_each_form_reaches_python(box, typed, words):
    (box.path / "python").mkdir()
    assert who(box, *typed.split())["words"] == words.split()


def test_run_path_runs_the_script_as_main(box):
    seen = who(box, "--run-path", "who.py", "-x")
    assert (seen["argv"], seen["name"]) == (["who.py", "-x"], "__main__")


def test_a_single_unranked_process_is_buffered_as_under_accelerate(box):
    box.write("who.py", WHO)
    box.write("no.yaml", "distributed_type: 'NO'\nuse_cpu: true\n")
    assert json.loads(box.run("--config_file", "no.yaml", "who.py").stdout)["words"] == ["who.py"]


def test_a_script_needs_no_extension_and_may_be_a_directory(box):
    box.write("plain", WHO)
    box.write("app/__main__.py", WHO)
    assert [who(box, name)["words"] for name in ("plain", "app")] == [["-u", "plain"], ["-u", "app"]]


def test_a_shell_script_is_not_run_with_python(box):
    box.write("run.sh", "#!/bin/sh\necho '[1]'\n", executable=True)
    assert who(box, "run.sh") == [1]


def test_a_console_script_keeps_its_own_python_unless_it_is_given_as_a_path(box):
    python = make_venv(box) / "bin/python"
    tool = box.write("tools/train", f"#!{python}{WHO}", executable=True)
    env = {"PATH": f"{box.env['PATH']}:{tool.parent}"}
    assert who(box, "train", env=env)["python"] == str(python)
    assert os.path.dirname(who(box, tool, env=env)["python"]) == os.path.dirname(sys.executable)


def test_which_python_a_script_gets(box):
    names = ("named", "active", "conda", "beside", "path")
    named, active, conda, beside, path = (make_venv(box, name) for name in names)
    (beside / "bin/gpulaunch").symlink_to(BINARY)
    env = {"PYTHON_EXEC": named / "bin/python", "VIRTUAL_ENV": active, "CONDA_PREFIX": conda}
    for expected in (named, active, conda, beside):
        seen = who(box, "who.py", program=beside / "bin/gpulaunch", env={**env, "PATH": path / "bin"})
        assert seen["python"] == str(expected / "bin/python")
        env = dict(list(env.items())[1:])
    (path / "bin/python").rename(path / "bin/python3")
    assert who(box, "who.py", env={"PATH": path / "bin"})["python"] == str(path / "bin/python3")


def test_an_environment_earlier_on_path_is_treated_as_active(box):
    base, wanted = make_installation(box, "base", "conda-meta"), make_venv(box)
    env = {"CONDA_PREFIX": base, "CONDA_DEFAULT_ENV": "base", "PATH": f"{wanted}/bin:{base}/bin"}
    assert who(box, "who.py", env=env)["python"] == str(wanted / "bin/python")
    assert box.check("--cpu", "who.py", env=env)["codes"] == []


def test_the_private_environment_of_a_tool_installer_is_skipped(box):
    private, users = make_venv(box, "private"), make_venv(box)
    (private / "uv-receipt.toml").touch()
    (private / "bin/gpulaunch").symlink_to(BINARY)
    seen = who(box, "who.py", program=private / "bin/gpulaunch", env={"PATH": users / "bin"})
    assert seen["python"] == str(users / "bin/python")


@pytest.mark.parametrize(
    ("typed", "code", "status", "advice"),
    [
        ("-- no-such-program", "command-not-found", 127, "full path"),
        ("no-such-program", "command-not-found", 127, "full path"),
        ("-- A=1 true", "command-not-found", 127, "before `gpulaunch`"),
        ("-- 'python train.py'", "command-not-found", 127, "separate words"),
        ("-- good.sh", "command-not-found", 127, "`./good.sh`"),
        ("-- ./god.sh", "command-not-found", 127, "`./good.sh`"),
        ("-- ./plain.sh", "command-not-executable", 126, "chmod +x ./plain.sh"),
        ("--no-python ./train.py", "command-not-executable", 126, "chmod +x ./train.py"),
        ("-- ./home", "command-not-executable", 126, "inside it"),
        ("-- ./windows.sh", "command-not-executable", 126, "sed -i"),
        ("-- ./moved", "command-not-executable", 126, "was moved"),
        ("trian.py", "script-not-found", 78, "`train.py`"),
        ("-- python -u -W ignore trian.py", "script-not-found", 78, "`train.py`"),
        ("-m train.py", "script-not-found", 78, "`-m train`"),
        ("train.ipynb", "target-is-notebook", 78, "from gpulaunch import notebook_launcher"),
        ("-- python train.ipynb", "target-is-notebook", 78, "notebook_launcher"),
    ],
)
def test_a_target_that_cannot_start_is_refused_with_a_fix(box, typed, code, status, advice):
    box.write("train.py", "")
    box.write("train.ipynb", "{}")
    box.write("plain.sh", "#!/bin/sh\n")
    box.write("good.sh", "#!/bin/sh\n", executable=True)
    box.write("windows.sh", "#!/usr/bin/env sh\r\ntrue\r\n", executable=True)
    box.write("moved", "#!/gone/bin/python\n", executable=True)
    result = box.run("--cpu", *shlex.split(typed))
    assert result.returncode == status
    assert code in result.stderr
    assert advice in result.stderr


def test_a_missing_python_is_named(box):
    box.write("train.py", "")
    for env in ({"PATH": box.home}, {"PYTHON_EXEC": "/gone/python"}):
        report = box.check("--cpu", "train.py", env=env)
        assert (report["codes"], report["exit"]) == (["python-not-found"], 127)


def test_python3_is_suggested_where_there_is_no_python(box):
    (box.home / "python3").symlink_to(REAL)
    report = box.check("--cpu", "--", "python", "-V", env={"PATH": box.home})
    assert "python3" in report["findings"][0]["hint"]


def test_a_script_that_is_a_pipe_is_not_read_by_the_launcher(box):
    os.mkfifo(box.path / "train.py")
    assert box.check("--cpu", "train.py")["codes"] == []


def test_a_name_that_is_not_text_still_runs(box):
    name = os.fsdecode(b"tr\xe4n.py")
    box.write(name, WHO)
    assert who(box, name)["argv"] == [name]


def test_linting_for_another_machine_reports_only_missing_project_files(box):
    for command in (["apptainer-there"], ["python", "/scratch/train.py"]):
        assert box.check("--assume-gpus", 2, "--", *command)["codes"] == []
    assert box.check("--assume-gpus", 2, "train.py")["codes"] == ["script-not-found"]


@pytest.mark.parametrize("command", ["torchrun", "accelerate launch", "python -m torch.distributed.run"])
def test_a_nested_launcher_is_reported(box, command):
    for workers, codes in ((2, ["nested-launcher"]), (1, [])):
        assert box.check("--cpu", "--nproc-per-node", workers, "--", *command.split(), "x")["codes"] == codes


@pytest.mark.parametrize(
    ("text", "problem"),
    [(None, "does not exist"), ('{"a": 1,\n}', "line 2"), ('{"gradient_clipping": Infinity}', None)],
)
def test_the_deepspeed_file(box, text, problem):
    box.write("train.py", "import deepspeed")
    section = "deepspeed_config:\n  deepspeed_config_file: ds.json\n"
    box.write("configs/a.yaml", f"distributed_type: DEEPSPEED\nnum_processes: 2\n{section}")
    box.write("configs/ds.json", "{}")
    if text:
        box.write("ds.json", text)
    by_config = box.check("--assume-gpus", 2, "--config_file", "configs/a.yaml", "train.py")
    by_argument = box.check("--assume-gpus", 2, "train.py", "--deepspeed=ds.json")
    assert by_config["codes"] == by_argument["codes"] == (["deepspeed-file-unusable"] if problem else [])
    assert (by_config["exit"], by_argument["exit"]) == (78 if problem else 0, 0)
    assert not problem or problem in str(by_config["findings"])
