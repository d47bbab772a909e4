"""The support code that all other tests depend on."""

import socket
import sys

import pytest
from support import ROOT
from support.ports import release_ports
from support.pythons import python
from support.sandbox import free_port, wait_until


@pytest.mark.parametrize("detach", [False, True])
def test_a_process_is_found_until_it_ends(box, detach):
    process = box.start("600", program="/bin/sleep", start_new_session=detach)
    wait_until(lambda: [found.pid for found in box.survivors()] == [process.pid])
    process.kill()
    process.communicate()
    assert box.survivors() == []


def test_a_reserved_port_can_be_bound_and_is_given_to_no_other_test(box):
    ports = {free_port() for _ in range(3)}
    code = "from support.ports import free_port; print(*(free_port() for _ in range(20)))"
    others = box.run("-c", code, program=sys.executable, env={"PYTHONPATH": ROOT / "tests"}).stdout.split()
    assert len(ports | set(map(int, others))) == 23
    for port in ports:
        with socket.socket() as server:
            server.bind(("", port))


def test_a_port_that_another_program_uses_is_not_chosen():
    with socket.create_server(("127.0.0.1", free_port())) as server:
        release_ports()
        assert free_port() != server.getsockname()[1]


@pytest.mark.parametrize(("required", "result"), [("1", pytest.fail), ("", pytest.skip)], ids=["ci", "local"])
def test_a_missing_python_fails_in_ci_and_is_skipped_elsewhere(monkeypatch, required, result):
    monkeypatch.setenv("TESTS_REQUIRE_ALL", required)
    with pytest.raises((pytest.fail.Exception, pytest.skip.Exception)) as raised:
        python("1.0")
    assert raised.type is result.Exception
