"""Stacks of a silent job, and on request."""

import os
import pty
import re
import signal
import threading

import pytest
from support import BINARY, ROOT
from support.job import unshare
from support.sandbox import free_port, wait_until

# Writes until the worker calls `ready`, so that a slow start on a loaded machine does not count as silence.
PRINT_UNTIL_READY = 'while [ ! -e "ready$RANK" ]; do echo; sleep 0.05; done & exec python job.py'
PRELUDE = """
import ctypes, os, signal, sys, threading, time
RANK = int(os.environ["RANK"])
def ready(): open(f"ready{RANK}", "w").close()
def healthy(): ready(); time.sleep(600)
def stuck(): ready(); time.sleep(600)
def until(name):
    while not os.access(name, os.F_OK): time.sleep(0.01)
"""
HEALTHY, STUCK = "in healthy at job.py:4", "in stuck at job.py:5"
SILENCE = "no rank has written"


def job(box, text, ranks=1, *options):
    box.write("job.py", PRELUDE + text)
    return ("--cpu", "--nproc-per-node", ranks, *options, "--", "sh", "-c", PRINT_UNTIL_READY)


def killed(box, text, ranks=1, *options):
    result = box.run(*job(box, text, ranks, "--hang-timeout", 1, "--on-hang", "kill", *options))
    assert result.returncode == 124, result.stderr
    return result.stderr


class Running:
    """A launcher whose stderr can be read while it runs."""

    def __init__(self, box, *args, **options):
        self.process = box.start(*args, **options)
        self.stderr = ""
        self.grown = threading.Condition()
        self.reader = threading.Thread(target=self.read, daemon=True)
        self.reader.start()

    def read(self):
        for line in self.process.stderr:
            with self.grown:
                self.stderr += line
                self.grown.notify()

    def wait_for(self, text, times=1):
        with self.grown:
            assert self.grown.wait_for(lambda: self.stderr.count(text) >= times, timeout=60), self.stderr

    def finish(self):
        self.process.stdout.read()
        self.reader.join()
        return self.process.wait()


@pytest.fixture
def terminal():
    ours, theirs = pty.openpty()
    yield ours, theirs
    os.close(ours)
    os.close(theirs)


def at_terminal(box, terminal, *args):
    """The launcher, and a function that presses Ctrl-\\."""
    launcher = Running(box, "--ctty", BINARY, *args, program="setsid", stdin=terminal[1])
    return launcher, lambda: os.write(terminal[0], b"\x1c")


def wait_until_ready(box, ranks):
    wait_until(lambda: len(list(box.path.glob("ready*"))) == ranks, "the workers to be ready")


def test_the_rank_that_differs_is_named(box):
    stderr = killed(box, "stuck() if RANK == 1 else healthy()", 3)
    assert f"ranks 0, 2 are {HEALTHY}\n" in stderr
    assert f"rank 1 is {STUCK}  <- differs from the others\n" in stderr


def test_a_live_rank_is_shown_if_proc_belongs_to_another_pid_namespace(box):
    # Process ids that are unlikely to exist outside the namespace.
    renumber = 'echo $(($(cat /proc/sys/kernel/pid_max) - 200)) > /proc/sys/kernel/ns_last_pid; exec "$@"'
    inside = *unshare("--pid", "--fork"), "sh", "-c", renumber, "-", BINARY
    result = box.run(
        *inside, *job(box, "stuck()", 1, "--hang-timeout", 1, "--on-hang", "kill"), program="unshare"
    )
    assert f"rank 0 is {STUCK}" in result.stderr


def test_ranks_inside_a_real_collective_and_a_real_dataloader(box):
    example = ROOT / "examples/failures/silent_hang.py"
    launcher = Running(box, "--cpu", "--nproc-per-node", 2, "--hang-timeout", 1, example)
    launcher.wait_for(f"rank 0 waits in all_reduce at {example}:")
    launcher.wait_for(f"rank 1 is in the DataLoader at {example}:22  <- differs from the others")
    launcher.process.terminate()
    launcher.finish()


def test_a_report_does_not_affect_the_job_and_is_repeated_only_if_it_changes(box):
    text = """
def slow(over): print(flush=True); ready(); over.wait()
started, timed = threading.Event(), threading.Event()
threading.Thread(target=lambda: (until("go"), started.set(), time.sleep(3), timed.set())).start()
for over in started, timed: slow(over)
print(flush=True); until("end")
"""
    launcher = Running(box, *job(box, text, 1, "--hang-timeout", 1))
    launcher.wait_for("job.py:9 in slow")
    box.write("go", "")
    launcher.wait_for("job.py:13 in <module>")
    box.write("end", "")
    assert launcher.finish() == 0
    assert launcher.stderr.count(SILENCE) == 2


def test_a_rank_that_gives_no_stack_is_reported_as_such(box):
    text = """
if RANK == 0: ready(); ctypes.PyDLL(None).sleep(600)
if RANK == 1: ready(); os.kill(os.getpid(), signal.SIGSTOP)
if RANK == 2: ready(); sys.exit()
healthy()
"""
    launcher = Running(box, *job(box, text, 4, "--hang-timeout", 1, "--shutdown-timeout", 1))
    launcher.wait_for("hint:")
    launcher.process.terminate()
    launcher.finish()
    assert "rank 0 does not answer: native code holds" in launcher.stderr
    assert "rank 1 does not answer: stopped by a signal" in launcher.stderr
    assert "rank 2 has exited" in launcher.stderr
    assert f"rank 3 is {HEALTHY}" in launcher.stderr


def test_before_a_kill_even_a_rank_that_holds_the_gil_gives_its_stack(box):
    # The signal ends the first sleep. Without a second, the script could finish before it is killed.
    stderr = killed(box, "def native(): ready(); ctypes.PyDLL(None).sleep(600)\nnative(); time.sleep(600)")
    assert "rank 0 is in native at job.py:8" in stderr


def test_without_the_guard_a_silent_job_is_still_ended(box):
    assert "rank 0 has no guard" in killed(box, "stuck()", 1, "--no-guard")


def test_a_hang_counts_for_restarts(box):
    text = "stuck() if os.environ['TORCHELASTIC_RESTART_COUNT'] == '0' else None"
    result = box.run(*job(box, text, 1, "--hang-timeout", 3, "--on-hang", "kill", "--max-restarts", 1))
    assert result.returncode == 0
    assert result.stderr.count(STUCK) == 1


def test_other_threads_and_strange_names_are_shown_as_text(box):
    text = r"""
code = compile("healthy()", 'a"\\\x1b\udcff.py', "exec")
threading.Thread(target=time.sleep, args=[600], name="library").start()
threading.Thread(target=stuck, name="feed\ner").start()
exec(code)
"""
    stderr = killed(box, text)
    assert 'a"\\\\u{1b}?.py:1 in <module>' in stderr
    assert 'thread "feed\\ner" of rank 0: job.py:5 in stuck' in stderr
    assert "library" not in stderr


def test_a_worker_that_patches_threads_as_gevent_does_still_answers(box):
    text = "import _thread; _thread.get_ident = lambda: 1; stuck()"
    launcher = Running(box, *job(box, text, 1, "--hang-timeout", 1))
    launcher.wait_for("hint:")
    launcher.process.terminate()
    launcher.finish()
    assert STUCK in launcher.stderr


def test_a_collection_keeps_none_of_the_scripts_objects_alive(box):
    text = """
import gc, weakref
gc.disable()
def step():
    batch = threading.Event()
    ready(); until("go")
    return weakref.ref(batch)
sys.exit(step()() is not None)
"""
    launcher = Running(box, *job(box, text, 1, "--hang-timeout", 1))
    launcher.wait_for(" in step")
    box.write("go", "")
    assert launcher.finish() == 0


def test_if_a_wrapper_starts_several_pythons_the_one_with_torch_is_shown(box):
    box.write("job.py", PRELUDE + "sys.modules['torch'] = sys; open('first', 'w'); stuck()")
    box.write("monitor.py", PRELUDE + "healthy()")
    script = "python job.py & until [ -e first ]; do echo; sleep 0.05; done; python monitor.py"
    result = box.run(
        "--cpu", "--nproc-per-node", 1, "--hang-timeout", 3, "--on-hang", "kill", "--", "sh", "-c", script
    )
    assert STUCK in result.stderr


def test_the_guard_writes_to_no_file_of_a_script_that_closes_every_descriptor(box):
    text = """
os.closerange(3, 100)
files = [open(f"file{number}", "w") for number in range(5)]
ready()
until("go")
for file in files: file.write("mine"); file.flush()
"""
    launcher = Running(box, *job(box, text, 1, "--hang-timeout", 1))
    launcher.wait_for("hint:")
    box.write("go", "")
    assert launcher.finish() == 0
    assert {file.read_text() for file in box.path.glob("file*")} == {"mine"}


def test_sigquit_from_another_process_shows_the_stacks_and_ends_the_job(box):
    launcher = Running(box, *job(box, "stuck()"))
    wait_until_ready(box, 1)
    launcher.process.send_signal(signal.SIGQUIT)
    assert launcher.finish() == 128 + signal.SIGQUIT
    assert "ending the job\n  rank 0 is in " in launcher.stderr


def test_a_thousand_collections_from_a_busy_threaded_worker_harm_nothing(box, terminal):
    text = """
sys.setswitchinterval(1e-4)
def churn(depth):
    cycle = [bytearray(64)]
    cycle.append(cycle)
    return 1 + sum(churn(depth - 1) for _ in range(2)) if depth else 1
def check():
    if churn(7) != 255: os._exit(9)
ready()
while not os.path.exists("go"):
    threads = [threading.Thread(target=check) for _ in range(4)]
    for thread in threads: thread.start()
    check()
    for thread in threads: thread.join()
"""
    launcher, press = at_terminal(box, terminal, *job(box, text))
    wait_until_ready(box, 1)
    for presses in range(1, 1001):
        press()
        launcher.wait_for("\n  rank 0 is ", presses)
    box.write("go", "")
    assert launcher.finish() == 0


def ranks_with_a_stack(stderr):
    lists = " ".join(re.findall(r"ranks? ([-\d, ]+) (?:is|are) in ", stderr))
    runs = re.findall(r"(\d+)(?:-(\d+))?", lists)
    return {rank for low, high in runs for rank in range(int(low), int(high or low) + 1)}


def two_nodes(box, text, *options):
    rendezvous = ("--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", free_port())
    return [job(box, text, 2, *rendezvous, "--node-rank", node, *options) for node in (0, 1)]


def test_on_several_nodes_the_whole_job_must_be_silent_and_there_is_one_report(box):
    text = """
if RANK == 3:
    ready()
    for _ in range(60): print(flush=True); time.sleep(0.05)
    stuck()
healthy()
"""
    nodes = [Running(box, *args) for args in two_nodes(box, text, "--hang-timeout", 1, "--on-hang", "kill")]
    assert [node.finish() for node in nodes] == [124, 124]
    stderr = "".join(node.stderr for node in nodes)
    assert stderr.count(SILENCE) == 1
    assert f"ranks 0-2 are {HEALTHY}" in stderr
    assert f"rank 3 is {STUCK}  <- differs from the others" in stderr


def test_ctrl_backslash_on_any_node_shows_all_ranks_even_those_of_a_node_that_has_finished(box, terminal):
    first, second = two_nodes(box, "ready() if RANK < 2 else (ready(), until('go'))")
    other = Running(box, *first)
    launcher, press = at_terminal(box, terminal, *second)
    wait_until_ready(box, 4)
    wait_until(lambda: press() and "ranks 0-1 have exited\n" in launcher.stderr, "the first node's ranks")
    launcher.wait_for("ranks 2-3 are in until")
    box.write("go", "")
    assert (other.finish(), launcher.finish()) == (0, 0)
    assert "stacks" not in other.stderr


def test_sigquit_at_one_node_shows_every_rank_before_any_is_stopped(box):
    nodes = [Running(box, *args) for args in two_nodes(box, "stuck()")]
    wait_until_ready(box, 4)
    nodes[1].process.send_signal(signal.SIGQUIT)
    assert [node.finish() for node in nodes] == [128 + signal.SIGQUIT] * 2
    assert ranks_with_a_stack(nodes[1].stderr) == {0, 1, 2, 3}
