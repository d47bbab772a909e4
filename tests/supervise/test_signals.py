"""Which process gets which signal."""

import os
import signal
import subprocess
import time

import psutil
import pytest
from support import job
from support.sandbox import wait_until

# Records what it gets, and exits with the code in the file `go`.
RECORDER = """
    child()
    record(signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
    ready()
    wait_for("go")
    print("saved", flush=True)
    sys.exit(int(open("go").read()))
"""
POD = {"KUBERNETES_SERVICE_HOST": "127.0.0.1"}


def let_exit(box, launcher, code=0):
    box.write("soon", str(code)).rename(box.path / "go")
    return job.finish(launcher)


def children(box):
    return [psutil.Process(int(pids[0])) for pids in job.await_notes(box, "child")]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_stopping_signal_reaches_each_rank_once_and_not_its_children(box, number):
    launcher = job.start(box, RECORDER, start_new_session=True)
    job.await_ready(box)
    os.killpg(launcher.pid, number)
    job.await_notes(box, "got")
    assert not any(map(job.is_gone, children(box)))
    result = let_exit(box, launcher)
    assert (result.returncode, result.stdout) == (128 + number, "saved\nsaved\n")
    assert job.await_notes(box, "got") == [[number.name]] * 2
    job.assert_nothing_left(box)


def test_a_second_sigterm_is_not_passed_on_and_kills_nothing(box):
    launcher = job.start(box, RECORDER)
    job.await_ready(box)
    for count, number in [(1, signal.SIGTERM), (1, signal.SIGTERM), (2, signal.SIGUSR1)]:
        launcher.send_signal(number)
        got = job.await_notes(box, "got", count=count)
    assert got == [["SIGTERM", "SIGUSR1"]] * 2
    result = let_exit(box, launcher, code=5)
    assert (result.returncode, result.stdout) == (5, "saved\nsaved\n")


def test_a_second_interrupt_kills_at_once(box):
    launcher = job.start(box, RECORDER, "--shutdown-timeout", 600)
    job.await_ready(box)
    launcher.send_signal(signal.SIGINT)
    job.await_notes(box, "got")
    launcher.send_signal(signal.SIGINT)
    assert job.finish(launcher).returncode == 130
    job.assert_nothing_left(box)


def test_under_a_scheduler_a_given_timeout_still_applies(box):
    launcher = job.start(box, RECORDER, "--shutdown-timeout", 1, env=POD)
    job.await_ready(box)
    launcher.terminate()
    assert job.finish(launcher).returncode == 143


def test_under_a_scheduler_we_do_not_kill_after_sigterm(box):
    launcher = job.start(box, RECORDER, env=POD)
    job.await_ready(box)
    launcher.terminate()
    with pytest.raises(subprocess.TimeoutExpired):
        launcher.wait(timeout=32)
    assert let_exit(box, launcher).stdout == "saved\nsaved\n"


def test_usr1_and_usr2_are_forwarded_and_the_job_continues(box):
    launcher = job.start(box, RECORDER)
    job.await_ready(box)
    for count, number in enumerate([signal.SIGUSR1, signal.SIGUSR2, signal.SIGUSR1], start=1):
        launcher.send_signal(number)
        got = job.await_notes(box, "got", count=count)
    assert got == [["SIGUSR1", "SIGUSR2", "SIGUSR1"]] * 2
    loaders = children(box)
    assert not any(map(job.is_gone, loaders))
    assert let_exit(box, launcher).returncode == 0
    for loader in loaders:
        loader.kill()


def test_a_signal_to_handle_is_forwarded_and_ends_the_job(box):
    launcher = job.start(box, RECORDER, "--signals-to-handle", "SIGTERM,SIGUSR1", "--shutdown-timeout", 2)
    job.await_ready(box)
    launcher.send_signal(signal.SIGUSR1)
    assert job.finish(launcher).returncode == 138
    assert job.await_notes(box, "got") == [["SIGUSR1"]] * 2


def test_sigquit_ends_the_job_without_core_dumps(box):
    launcher = job.start(box, RECORDER)
    job.await_ready(box)
    launcher.send_signal(signal.SIGQUIT)
    assert job.await_notes(box, "got") == [["SIGTERM"]] * 2
    assert let_exit(box, launcher).returncode == 131


def test_time_in_which_the_launcher_was_stopped_is_not_a_hang(box):
    launcher = job.start(
        box, "print('up'); wait_for('go')", "--hang-timeout", 4, "--on-hang", "kill", ranks=1
    )
    assert launcher.stdout.readline() == "up\n"
    launcher.send_signal(signal.SIGSTOP)
    time.sleep(4.5)
    launcher.send_signal(signal.SIGCONT)
    with pytest.raises(subprocess.TimeoutExpired):
        launcher.wait(timeout=1)
    assert let_exit(box, launcher).returncode == 0


def test_under_nohup_sighup_does_nothing(box):
    launcher = job.start(box, RECORDER, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN))
    job.await_ready(box)
    launcher.send_signal(signal.SIGHUP)
    launcher.send_signal(signal.SIGTERM)
    assert job.await_notes(box, "got") == [["SIGTERM"]] * 2
    assert let_exit(box, launcher).returncode == 143


@pytest.mark.parametrize(
    ("shell", "wrapper"),
    [
        ("sh", "{}; touch next"),
        ("bash", "{}; touch next"),
        ("bash", "{} | tee /dev/null; touch next"),
        ("sh", "{} | cat; touch next"),
        ("bash", "sh -c '{}; touch next'; touch next"),
        ("bash", "trap 'echo bye >&2' EXIT; {} & wait; touch next"),
        (
            "bash",
            "trap 'kill -USR1 $!' USR1; trap 'kill $!; wait $!; exit' TERM; {} & while :; do wait; done",
        ),
    ],
)
def test_a_wrapped_program_gets_each_signal_once_and_has_time_to_exit(box, shell, wrapper):
    box.write(
        "wrapper.sh",
        f"#!/bin/{shell}\n" + wrapper.format(" ".join(job.script(box, RECORDER))),
        executable=True,
    )
    launcher = box.start(*job.options(2), "--", "./wrapper.sh")
    job.await_ready(box)
    launcher.send_signal(signal.SIGUSR1)
    job.await_notes(box, "got")
    launcher.terminate()
    job.await_notes(box, "got", count=2)
    with pytest.raises(subprocess.TimeoutExpired):
        launcher.wait(timeout=0.8)
    assert not any(map(job.is_gone, children(box)))
    result = let_exit(box, launcher)
    assert (result.returncode, result.stdout) == (143, "saved\nsaved\n")
    assert job.await_notes(box, "got") == [["SIGUSR1", "SIGTERM"]] * 2
    assert not (box.path / "next").exists()
    job.assert_nothing_left(box)


def test_a_rank_has_the_exit_code_of_its_wrapped_program(box):
    launcher = box.start(*job.options(1), "--", "sh", "-c", " ".join(job.script(box, RECORDER)) + "; true")
    wrapper = job.await_ready(box, ranks=1)[0].parent()
    launcher.terminate()
    job.await_notes(box, "got", ranks=1)
    wait_until(lambda: job.is_gone(wrapper))
    assert let_exit(box, launcher, code=5).returncode == 5


def test_a_tee_that_reads_the_programs_output_writes_its_last_lines(box):
    launcher = box.start(
        *job.options(1), "--", "sh", "-c", " ".join(job.script(box, RECORDER)) + " | tee log"
    )
    wrapper = job.await_ready(box, ranks=1)[0].parent()
    (tee,) = wait_until(lambda: [child for child in wrapper.children() if child.name() == "tee"])
    launcher.terminate()
    job.await_notes(box, "got", ranks=1)
    wait_until(lambda: job.is_gone(wrapper))
    tee.suspend()
    let_exit(box, launcher)
    assert (box.path / "log").read_text() == "saved\n"


def test_the_program_gets_the_signal_if_its_wrapper_traps_it_and_exits(box):
    wrapper = "trap 'exit 0' TERM; sleep 600 & echo $$ > ready.$RANK; wait"
    launcher = box.start(*job.options(2), "--shutdown-timeout", 600, "--", "sh", "-c", wrapper)
    job.await_ready(box)
    launcher.terminate()
    assert job.finish(launcher).returncode == 143
    job.assert_nothing_left(box)


def test_a_background_command_that_ignores_ctrl_c_does_not_delay_the_exit(box):
    wrapper = "#!/bin/sh\nsh -c 'echo $$ > ready.$RANK; exec sleep 600' &\nwait\n"
    box.write("wrapper.sh", wrapper, executable=True)
    launcher = box.start(*job.options(2), "--shutdown-timeout", 600, "--", "./wrapper.sh")
    job.await_ready(box)
    launcher.send_signal(signal.SIGINT)
    assert job.finish(launcher).returncode == 130
    job.assert_nothing_left(box)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_while_ranks_are_starting_leaves_none_behind(box, number):
    launcher = box.start(
        *job.options(200), "--", "sh", "-c", f"[ $RANK = 0 ] && kill -{number:d} $(cat pid); exec sleep 600"
    )
    box.write("pid", str(launcher.pid))
    assert job.finish(launcher).returncode in (143, -9)
    wait_until(lambda: not box.survivors(), "every process to end")


def test_before_the_workers_start_usr1_is_harmless_and_sigterm_is_prompt(box):
    os.mkfifo(config := box.path / "config.yaml")
    launcher = box.start("--config_file", config, "--", "true")
    with open(config, "w"):
        launcher.send_signal(signal.SIGUSR1)
        launcher.terminate()
        assert job.finish(launcher).returncode == 143
