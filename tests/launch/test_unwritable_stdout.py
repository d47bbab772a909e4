"""A command whose result cannot be written fails."""

import os

import pytest
from support import BINARY

COMMANDS = [
    "check --cpu",
    "check --cpu --format json",
    "--cpu --dry-run -- true",
    "diagnose /dev/null",
    "explain",
    "explain output-lost",
    "completions bash",
    "man",
    "shims bin",
    "--help",
    "check --help",
    "--version",
]


@pytest.mark.parametrize("command", COMMANDS)
def test_a_result_that_is_lost_is_a_failure(box, command):
    for redirection in [">/dev/full", ">&-", "1</dev/null"]:
        result = box.run("-c", f'"$0" {command} {redirection}', BINARY, program="bash")
        assert result.returncode == 1, redirection
        assert "cannot write to standard output" in result.stderr


@pytest.mark.parametrize("command", COMMANDS)
def test_a_reader_that_has_closed_the_pipe_is_no_failure(box, command):
    reader, writer = os.pipe()
    os.close(reader)
    result = box.run(*command.split(), stdout=writer)
    os.close(writer)
    assert (result.returncode, result.stderr) == (0, "")


def test_a_refused_job_keeps_its_exit_code(box):
    assert box.run("-c", '"$0" check --cpu missing.py >/dev/full', BINARY, program="bash").returncode == 78


def test_a_launch_does_not_need_stdout(box):
    assert box.run("-c", '"$0" --cpu -- echo lost >&-', BINARY, program="bash").returncode == 0
