"""The probe process during a launch. The `box` fixture fails any test that leaves a probe running."""

import os
import signal
import subprocess

import psutil
import pytest
from support.driver import standin
from support.sandbox import wait_until


def probe_in(log):
    """The process that called `cuInit`."""
    calls = wait_until(lambda: log.exists() and "cuInit" in log.read_text() and log.read_text().split())
    return psutil.Process(int(calls[calls.index("cuInit") + 1]))


def start_job(box, log, **options):
    """A job that has started, and runs until `stop_job`."""
    command = ["--", "sh", "-c", "echo started; while [ ! -e stop ]; do sleep 0.1; done"]
    launcher = box.start(*command, env=standin(gpus=1, log=log), **options)
    assert launcher.stdout.readline() == "started\n"
    return launcher


def stop_job(box, launcher):
    box.write("stop", "")
    launcher.communicate(timeout=60)
    assert launcher.returncode == 0


@pytest.mark.slow
def test_the_probe_keeps_the_driver_open_for_a_while_with_no_context(box):
    log = box.path / "calls"
    launcher = start_job(box, log)
    probe = probe_in(log)
    assert probe.status() != psutil.STATUS_ZOMBIE
    with open(f"/proc/{launcher.pid}/maps") as maps:
        assert "standin" not in maps.read()

    wait_until(lambda: not probe.is_running(), "the probe to end and be reaped")
    assert psutil.STATUS_ZOMBIE not in [child.status() for child in psutil.Process(launcher.pid).children()]
    stop_job(box, launcher)
    assert "context" not in log.read_text()


def test_a_stuck_probe_does_not_delay_the_exit_or_keep_pipes_open(box):
    log = box.path / "calls"
    reader, writer = os.pipe()
    launcher = start_job(box, log, pass_fds=[writer])
    os.close(writer)
    probe = probe_in(log)
    descriptors = f"/proc/{probe.pid}/fd"
    held = [os.readlink(f"{descriptors}/{name}") for name in os.listdir(descriptors)]
    assert not [target for target in held if target.startswith("pipe:")]
    probe.suspend()
    stop_job(box, launcher)
    os.close(reader)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_hanging_probe_ends_with_the_launcher(box, how):
    log = box.path / "calls"
    launcher = box.start("--", "true", env=standin(init="hang", nvml="hang", log=log))
    probe_in(log)
    launcher.send_signal(how)
    launcher.communicate(timeout=30)
    assert launcher.returncode in (128 + how, -how)
    wait_until(lambda: not box.survivors(), "the probes to end")


def test_a_schedulers_warning_is_not_a_crash_of_the_driver(box):
    log = box.path / "calls"
    launcher = box.start("check", env=standin(init_ms=1000, log=log), stderr=subprocess.STDOUT)
    probe_in(log).send_signal(signal.SIGUSR1)
    output, _ = launcher.communicate()
    assert launcher.returncode == 0, output


def test_a_crash_is_named_if_sigchld_was_ignored(box):
    report = box.check(
        env=standin(init="crash"), preexec_fn=lambda: signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    )
    assert report["codes"] == ["driver-crashed"]
    assert "SIGSEGV" in report["findings"][0]["message"]
