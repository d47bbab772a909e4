"""A job on a terminal."""

import os
import shlex
import subprocess
import sys

import psutil
from support import BINARY, job
from support.sandbox import wait_until


def on_terminal(box, body, *flags, ranks=2, **how):
    return job.Terminal(box, *job.options(ranks), *flags, "--", *job.script(box, body), **how)


def test_workers_see_a_terminal_and_follow_its_width(box):
    body = """
        def show(*_):
            os.write(1, b"%d %d\\n" % (os.get_terminal_size(1).columns, os.get_terminal_size(2).columns))
        signal.signal(signal.SIGWINCH, show)
        show()
        wait_for("go")
    """
    terminal = on_terminal(box, body, columns=123)
    terminal.expect("123 123\r\n123 123\r\n")
    terminal.resize(77)
    terminal.expect("77 77\r\n77 77\r\n")
    box.write("go", "")
    assert terminal.finish() == 0


def test_only_the_stream_that_is_a_terminal_looks_like_one(box):
    terminal = on_terminal(box, "print(os.isatty(1), os.isatty(2))", ranks=1, stdout=subprocess.PIPE)
    assert terminal.finish() == 0
    assert terminal.process.stdout.read() == "False True\n"


def test_tqdm_draws_the_same_bytes_as_without_gpulaunch(box):
    program = """
        from tqdm import tqdm
        how = dict(mininterval=0, miniters=1, bar_format="{l_bar}{bar}|")
        for epoch in tqdm(range(2), **how):
            for _ in tqdm(range(3), leave=False, **how):
                pass
            tqdm.write(f"epoch {epoch}")
    """
    bars = box.write("bars.py", program)
    direct = job.Terminal(box, bars, program=sys.executable, columns=61)
    launched = job.Terminal(box, *job.options(1), "-q", "--", sys.executable, bars, columns=61)
    assert (direct.finish(), launched.finish()) == (0, 0)
    assert "100%|" + "█" * 54 in direct.seen.decode()
    assert launched.seen == direct.seen


def test_breakpoint_works_in_rank_0(box):
    terminal = on_terminal(box, "answer = 21\nif RANK == 0: breakpoint()\nprint('on we go', RANK)")
    terminal.expect("(Pdb) ")
    terminal.type("p answer * 2\n")
    terminal.expect("42")
    terminal.expect("(Pdb) ")
    terminal.type("c\n")
    terminal.expect("on we go 0")
    assert terminal.finish() == 0


def test_a_rank_killed_at_a_prompt_does_not_leave_echo_off(box):
    terminal = on_terminal(box, "import tty; tty.setraw(0); os.kill(os.getpid(), 9)", ranks=1)
    assert terminal.finish() == 137
    assert terminal.echoes


def test_ctrl_c_arrives_once_and_a_second_kills(box):
    terminal = on_terminal(box, "record(signal.SIGINT); ready(); time.sleep(600)", "--shutdown-timeout", 600)
    job.await_ready(box)
    terminal.type("\x03")
    job.await_notes(box, "got")
    terminal.type("\x03")
    assert terminal.finish() == 130
    assert job.await_notes(box, "got") == [["SIGINT"]] * 2


def test_ctrl_backslash_and_a_ctrl_z_that_no_shell_could_undo_leave_the_job_running(box):
    terminal = on_terminal(box, "record(signal.SIGCONT); ready(); wait_for('go')")
    job.await_ready(box)
    terminal.type("\x1c\x1a")
    job.await_notes(box, "got")
    box.write("go", "")
    assert terminal.finish() == 0


def test_ctrl_z_stops_every_process_and_fg_resumes_them(box):
    worker = job.script(box, "child(detached=True); ready(); wait_for('go'); sys.exit(7)")
    terminal = job.Terminal(box, "--norc", "-i", program="bash")
    terminal.type(shlex.join(map(str, [BINARY, *job.options(2), "--", *worker])) + "\n")
    processes = job.await_ready(box) + [
        psutil.Process(int(pids[0])) for pids in job.await_notes(box, "child")
    ]

    def stopped():
        return {process.status() == psutil.STATUS_STOPPED for process in processes}

    terminal.type("\x1a")
    terminal.expect("Stopped")
    wait_until(lambda: stopped() == {True}, "all to stop")
    terminal.type("fg; exit $?\n")
    wait_until(lambda: stopped() == {False}, "all to go on")
    box.write("go", "")
    assert terminal.finish() == 7


def test_a_terminal_that_hangs_up_ends_the_job(box):
    terminal = on_terminal(box, "ready()\nwhile True: print('step'); time.sleep(0.01)")
    job.await_ready(box)
    os.close(terminal.fd)
    assert terminal.process.wait(timeout=60) == 129
    job.assert_nothing_left(box)
