"""Exit codes, what a worker inherits, and that nothing outlives a job."""

import json
import os
import resource
import signal
import subprocess

import psutil
import pytest
from support import BINARY, job
from support.sandbox import wait_until

FAMILY = """
    child()
    child(detached=True)
    child(detached=True, ignores_sigterm=True)
    wait_for_all_ranks()
"""


@pytest.mark.parametrize(
    ("death", "code", "named"),
    [
        ("sys.exit(7)", 7, "code 7"),
        ("os.kill(os.getpid(), signal.SIGKILL)", 137, "SIGKILL"),
        ("os.kill(os.getpid(), 40)", 168, "signal 40"),
    ],
)
def test_the_exit_code_is_that_of_the_rank_that_failed(box, death, code, named):
    result = job.run(box, f"wait_for_all_ranks()\nif RANK == 1: {death}\ntime.sleep(600)", ranks=3)
    assert result.returncode == code
    assert "rank 1" in result.stderr and named in result.stderr
    job.assert_nothing_left(box)


def test_a_rank_that_succeeds_early_does_not_stop_the_others(box):
    launcher = job.start(box, "ready()\nif RANK: wait_for('go'); print('done')")
    wait_until(
        lambda: job.notes(box, "ready", 0) and not psutil.pid_exists(int(job.notes(box, "ready", 0)[0]))
    )
    box.write("go", "")
    result = job.finish(launcher)
    assert (result.returncode, result.stdout) == (0, "done\n")


def test_the_exit_code_survives_an_ignored_sigchld(box):
    result = job.run(
        box, "sys.exit(7 * RANK)", preexec_fn=lambda: signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    )
    assert result.returncode == 7


@pytest.mark.parametrize("proc", [["--mount-proc"], []], ids=["own /proc", "the host's /proc"])
def test_as_pid_1_the_exit_code_is_the_ranks(box, proc):
    worker = job.script(
        box, "child(detached=True); wait_for_all_ranks()\nif RANK: sys.exit(7)\ntime.sleep(600)"
    )
    result = box.run(
        *job.unshare("--pid", "--fork", *proc), BINARY, *job.options(2), "--", *worker, program="unshare"
    )
    assert result.returncode == 7, result.stderr
    assert "unkillable" not in result.stderr


def test_as_pid_1_sigterm_is_handled(box):
    worker = job.script(box, "ready(); time.sleep(600)")
    flags = job.unshare("--pid", "--fork", "--mount-proc")
    container = box.start(*flags, BINARY, *job.options(2), "--", *worker, program="unshare")
    job.await_notes(box, "ready")
    psutil.Process(container.pid).children()[0].terminate()
    assert job.finish(container).returncode == 143


def test_as_pid_1_orphans_from_outside_are_reaped(box):
    worker = job.script(box, "ready(); wait_for('go'); sys.exit(7)")
    flags = job.unshare("--pid", "--fork", "--mount-proc")
    container = box.start(*flags, BINARY, *job.options(1), "--", *worker, program="unshare")
    job.await_notes(box, "ready", ranks=1)
    (init,) = psutil.Process(container.pid).children()
    enter = ["nsenter", "--target", str(init.pid), "--user", "--pid", "--preserve-credentials"]
    subprocess.run([*enter, "sh", "-c", "sleep 600 &"], env=box.env, check=True)
    (orphan,) = wait_until(lambda: [child for child in init.children() if child.name() == "sleep"])
    orphan.kill()
    wait_until(lambda: not psutil.pid_exists(orphan.pid), "the orphan to be reaped")
    box.write("go", "")
    assert job.finish(container).returncode == 7


@pytest.mark.parametrize("sender", ["terminal", "group", "process"])
def test_as_pid_1_one_sigint_counts_once(box, sender):
    worker = job.script(box, "record(signal.SIGINT, signal.SIGUSR1); ready(); wait_for('go')")
    # Like a container's runtime, `unshare` must not act on the signal itself.
    flags = ["--ignore-signal=INT", "unshare", *job.unshare("--pid", "--fork", "--mount-proc")]
    terminal = job.Terminal(box, *flags, BINARY, *job.options(1), "--", *worker, program="env")
    job.await_notes(box, "ready", ranks=1)
    (init,) = psutil.Process(terminal.process.pid).children()
    if sender == "terminal":
        terminal.type("\x03")
    else:
        os.kill(-terminal.process.pid if sender == "group" else init.pid, signal.SIGINT)
    job.await_notes(box, "got", ranks=1)
    init.send_signal(signal.SIGUSR1)
    assert job.await_notes(box, "got", ranks=1, count=2) == [["SIGINT", "SIGUSR1"]]
    box.write("go", "")
    assert terminal.finish() == 130


def test_a_stopped_rank_is_resumed_to_get_sigterm_after_a_failure(box):
    body = """
        signal.signal(signal.SIGTERM, lambda *_: (note("got", "TERM"), os._exit(0)))
        ready()
        time.sleep(600)
    """
    launcher = job.start(box, body, "--shutdown-timeout", 600)
    stopped, failing = job.await_ready(box)
    stopped.suspend()
    wait_until(lambda: stopped.status() == psutil.STATUS_STOPPED)
    failing.kill()
    assert job.finish(launcher).returncode == 137
    assert job.notes(box, "got", 0) == ["TERM"]


def test_a_rank_that_will_not_stop_is_killed_and_not_blamed(box):
    body = "record(signal.SIGTERM); wait_for_all_ranks()\nif RANK: sys.exit(7)\ntime.sleep(600)"
    result = job.run(box, body, "--shutdown-timeout", 2)
    assert result.returncode == 7
    assert job.notes(box, "got", 0) == ["SIGTERM"]
    job.assert_nothing_left(box)


def test_no_descendant_outlives_a_failed_job(box):
    result = job.run(box, FAMILY + "    if RANK: os._exit(3)\n    time.sleep(600)")
    assert result.returncode == 3
    job.assert_nothing_left(box)


@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_no_descendant_outlives_a_killed_launcher(box, kill):
    launcher = job.start(box, FAMILY + "    time.sleep(600)", start_new_session=True)
    job.await_ready(box)
    assert len(box.survivors()) >= 9
    kill(launcher.pid, signal.SIGKILL)
    job.finish(launcher)
    wait_until(lambda: not box.survivors(), "every process to end")
    job.assert_nothing_left(box)


def test_the_workers_end_if_the_keeper_is_killed(box):
    launcher = job.start(box, "child(ignores_sigterm=True); ready(); time.sleep(600)")
    keeper = job.await_ready(box)[0].parent()
    assert keeper.name() == "gpu-keeper"
    keeper.kill()
    result = job.finish(launcher)
    assert result.returncode == 137
    assert "keeper-lost" in result.stderr


def test_a_daemon_of_a_successful_job_keeps_running_and_does_not_delay_the_exit(box):
    result = job.run(box, "child(detached=True); print('done', end='')", ranks=1)
    daemon = psutil.Process(int(job.notes(box, "child", 0)[0]))
    assert not job.is_gone(daemon)
    daemon.kill()
    assert (result.returncode, result.stdout) == (0, "done")


UPLOAD = "(until [ -e go ]; do sleep 0.02; done; echo uploading; touch uploaded) &"


def test_a_leftover_process_writes_to_the_terminal_after_the_launcher_has_exited(box):
    # The shell keeps the terminal open, as a user's shell does.
    script = '"$@"; echo exited $?; read line'
    terminal = job.Terminal(
        box, "-c", script, "sh", BINARY, *job.options(1), "--", "sh", "-c", UPLOAD, program="sh"
    )
    terminal.expect("exited 0")
    box.write("go", "")
    terminal.expect("uploading\r\n")
    terminal.type("\n")
    assert terminal.finish() == 0


def test_a_leftover_process_writes_to_a_pipe_after_the_launcher_has_exited(box):
    launcher = box.start(*job.options(1), "--", "sh", "-c", UPLOAD)
    assert launcher.wait(timeout=60) == 0
    box.write("go", "")
    assert job.finish(launcher).stdout == "uploading\n"


@pytest.mark.slow
@pytest.mark.parametrize("closed_by", ["the reader", "the keeper"])
def test_a_leftover_process_survives_a_write_after_the_pipe_was_closed(box, closed_by):
    launcher = box.start(
        *job.options(1), "--", "sh", "-c", UPLOAD.replace("echo uploading;", "seq 200000 &&")
    )
    assert launcher.wait(timeout=60) == 0
    if closed_by == "the keeper":
        assert launcher.stdout.read() == ""
    launcher.stdout.close()
    box.write("go", "")
    wait_until((box.path / "uploaded").exists, "the upload")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("redirection", "flags", "notices"),
    [("", [], (0, 1)), ("2>&1", [], (1, 0)), ("2>errors", [], (1, 0)), ("", ["--redirects", 3], (0, 0))],
    ids=["two pipes", "one pipe", "only stdout is a pipe", "no output goes to a pipe"],
)
def test_the_keeper_writes_a_notice_before_it_closes_a_pipe(box, redirection, flags, notices):
    command = [BINARY, *job.options(1), "--log-dir", "logs", *flags, "--", "sh", "-c", UPLOAD]
    launcher = box.start("-c", f'exec "$@" {redirection}', "sh", *command, program="sh")
    streams = launcher.communicate(timeout=60)
    box.write("go", "")
    wait_until((box.path / "uploaded").exists, "the upload")
    assert tuple(text.count("gpulaunch: closing this pipe") for text in streams) == notices


def test_workers_inherit_no_blocked_or_ignored_signal(box):
    def spoil():
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGPIPE, signal.SIGCHLD, signal.SIGRTMIN):
            signal.signal(number, signal.SIG_IGN)

    result = box.run(
        *job.options(1), "--", "grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status", preexec_fn=spoil
    )
    assert result.stdout.split() == ["SigBlk:", "0" * 16, "SigIgn:", "0" * 16]


def test_workers_inherit_no_descriptor(box):
    with open(os.devnull) as stray:
        flags = ["--log-dir", "logs", "--redirects", "2"]
        command = ["sh", "-c", "ls /proc/$$/fd; true"]
        result = box.run(*job.options(3), *flags, "--", *command, pass_fds=[stray.fileno()])
    assert sorted(result.stdout.split()) == sorted("012" * 3)


@pytest.mark.parametrize("hard_too", [False, True])
def test_256_ranks_run_under_a_limit_of_1024_files_and_keep_it(box, hard_too):
    limit = (1024, 1024 if hard_too else resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    result = box.run(
        *job.options(256),
        *["--", "sh", "-c", "echo $RANK $(ulimit -n)"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, limit),
    )
    assert sorted(result.stdout.splitlines()) == sorted(f"{rank} 1024" for rank in range(256)), result.stderr


def test_too_few_files_are_an_error_that_starts_nothing(box):
    result = box.run(
        *job.options(64),
        *["--", "echo", "ran"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64)),
    )
    assert (result.returncode, result.stdout) == (69, "")
    assert "no-resources" in result.stderr


def test_a_command_that_vanishes_before_a_restart_is_not_found(box):
    box.write("once.sh", "#!/bin/sh\nrm once.sh; exit 1\n", executable=True)
    result = box.run(*job.options(1), "--max-restarts", 1, "--", "./once.sh")
    assert result.returncode == 127
    assert "cannot-start" in result.stderr


def test_arguments_and_variables_need_not_be_text(box):
    odd = os.fsdecode(b'a\xff\n"b')
    command = ["sh", "-c", 'printf %s "$0$ODD"', odd]
    assert box.run(*job.options(1), "--", *command, env={"ODD": odd}, text=False).stdout == b'a\xff\n"b' * 2


def test_the_error_file_reaches_the_report_and_leaves_nothing(box):
    error = json.dumps({"message": {"message": "KeyError: 'recorded'", "extraInfo": {"timestamp": "1"}}})
    result = job.run(
        box, f"open(os.environ['TORCHELASTIC_ERROR_FILE'], 'w').write({error!r}); sys.exit(1)", ranks=1
    )
    assert "KeyError: 'recorded'" in result.stderr
    job.assert_nothing_left(box)


def test_a_quiet_job_wakes_none_of_our_threads(box):
    launcher = job.start(box, "print('hello'); ready(); wait_for('go')")
    ours = [psutil.Process(launcher.pid), job.await_ready(box)[0].parent()]

    def switches():
        return [
            psutil.Process(thread.id).num_ctx_switches() for process in ours for thread in process.threads()
        ]

    def stays_asleep():
        before = switches()
        with pytest.raises(subprocess.TimeoutExpired):
            launcher.wait(timeout=1.5)
        return switches() == before

    wait_until(stays_asleep, "a while without a wake-up", seconds=15)
    box.write("go", "")
    assert job.finish(launcher).returncode == 0
