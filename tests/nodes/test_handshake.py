"""Other programs and the launchers of other jobs can neither join a job nor affect it."""

import contextlib
import json
import socket
import struct

import pytest
from support.sandbox import wait_until

TOKEN = "correct-horse-battery"
VERSION = 2


def connect(job):
    def attempt():
        with contextlib.suppress(ConnectionRefusedError):
            return socket.create_connection(("127.0.0.1", job.port))

    return wait_until(attempt, "the coordinator")


def frame(body):
    return struct.pack(">I", len(body)) + body


def test_invalid_data_and_idle_connections_do_not_affect_the_job(job):
    job.start(*job.c10d())
    invalid = [b"GET / HTTP/1.1\r\n\r\n", b"\0\xce\xf7\x85\x3c", frame(b"{}"), frame(b"[" * 4000), b"\0\0"]
    with contextlib.ExitStack() as stack:
        for text in [b""] * 300 + invalid:
            stack.enter_context(connect(job)).sendall(text)
        job.start(*job.c10d())
        assert job.workers(2)[0]["WORLD_SIZE"] == "2"
        for text in invalid:
            stack.enter_context(connect(job)).sendall(text)
    job.finish()
    assert job.exits() == [0, 0]


@pytest.mark.parametrize(
    ("options", "token", "reason"),
    [
        ({"name": "other"}, TOKEN, "belongs to another job"),
        ({"nodes": 3}, TOKEN, "is for 2 nodes, but this launcher was started for 3 nodes"),
        ({}, "wrong", "has a different GPULAUNCH_TOKEN"),
        ({}, None, "has a different GPULAUNCH_TOKEN"),
    ],
)
def test_a_rejected_launcher_prints_the_reason_and_the_job_continues(job, options, token, reason):
    job.finish()
    job.start(*job.c10d(), env={"GPULAUNCH_TOKEN": TOKEN})
    connect(job).close()
    wrong = job.start(*job.c10d(**options), env={"GPULAUNCH_TOKEN": token})
    assert wrong.exit() == 78
    assert "error[turned-away]" in wrong.output and reason in wrong.output
    job.start(*job.c10d(), env={"GPULAUNCH_TOKEN": TOKEN})
    assert job.exits() == [0, 78, 0]


def test_the_token_is_neither_sent_nor_reported(job, proxy):
    job.finish()
    job.start(*job.static(0), "--report=report.json", "-v", env={"GPULAUNCH_TOKEN": TOKEN})
    job.start(*job.static(1, port=proxy.port), "-v", env={"GPULAUNCH_TOKEN": TOKEN})
    assert job.exits() == [0, 0]
    assert b"proof" in proxy.carried
    texts = [proxy.carried.decode(errors="replace"), (job.box.path / "report.json").read_text()]
    assert not any(TOKEN in text for text in texts + [node.output for node in job.nodes])


@pytest.mark.parametrize(
    ("version", "reason"),
    [
        (VERSION, "has a different GPULAUNCH_TOKEN"),
        (1, f"uses protocol version 1, but this gpulaunch uses version {VERSION}"),
        (999, "uses protocol version 999"),
    ],
)
def test_a_client_rejects_a_coordinator_with_another_token_or_version(job, version, reason):
    job.held.listen()
    node = job.start(*job.static(1), env={"GPULAUNCH_TOKEN": TOKEN})
    with job.held.accept()[0] as connection:
        replies = [{"gpulaunch": version, "nonce": [0] * 16}, {"accepted": {"proof": "00" * 32}}]
        connection.sendall(b"".join(frame(json.dumps(reply).encode()) for reply in replies))
        assert node.exit() == 78
    assert "error[turned-away]" in node.output and reason in node.output


def test_another_service_at_the_endpoint_is_sent_nothing(job):
    job.held.listen()
    job.start(*job.static(1), "--rdzv-conf=timeout=2")
    with job.held.accept()[0] as connection:
        assert connection.recv(1) == b""
    assert job.exits() == [78]
