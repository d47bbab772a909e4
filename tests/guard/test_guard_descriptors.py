"""The guard never uses a descriptor whose number the script has reused."""

import pytest

ONE = ("--cpu", "--nproc-per-node", 1)

# `replace_all` does what a daemon does, and then opens files until it has every number that was open.
PRELUDE = """
import ctypes, os, signal, socket, sys, time
def open_descriptors():
    return {int(name) for name in os.listdir("/proc/self/fd") if os.path.exists(f"/proc/self/fd/{name}")}
INHERITED = open_descriptors() - {0, 1, 2}
def replace_all(first=3):
    os.closerange(first, max(INHERITED) + 1)
    while os.open("mine", os.O_WRONLY | os.O_CREAT | os.O_APPEND) < max(INHERITED):
        pass
def in_child(function):
    if os.fork() == 0:
        function()
        sys.exit()
    assert os.wait()[1] == 0
"""


def run(box, body, *options):
    return box.run(*ONE, *options, box.write("job.py", PRELUDE + body))


def test_sigurg_in_a_forked_child_writes_nothing_to_its_files(box):
    result = run(box, "in_child(lambda: (replace_all(), signal.raise_signal(signal.SIGURG)))")
    assert result.returncode == 0, result.stderr
    assert (box.path / "mine").read_text() == ""


def test_a_forked_child_keeps_the_scripts_own_sigurg_handler(box):
    body = """
signal.signal(signal.SIGURG, lambda *_: print("handled"))
in_child(lambda: signal.raise_signal(signal.SIGURG))
"""
    assert run(box, body).stdout == "handled\n"


def test_the_first_files_after_closing_all_descriptors_do_not_get_the_guards_number(box):
    body = """
os.closerange(3, max(INHERITED) + 1)
files = [open("mine", "a") for _ in range(100)]
signal.raise_signal(signal.SIGURG)
"""
    assert run(box, body).returncode == 0
    assert (box.path / "mine").read_text() == ""


@pytest.mark.slow
def test_the_forced_stack_before_a_kill_is_not_written_to_a_file(box):
    # The guard's thread first blocks on its socket. Then it gets no GIL, so it cannot notice the change.
    body = """
time.sleep(0.5)
libc = ctypes.PyDLL(None)
sys.setswitchinterval(600)
mine = os.open("mine", os.O_WRONLY | os.O_CREAT)
for number in INHERITED:
    libc.dup2(mine, number)
libc.sleep(600)
"""
    result = run(box, body, "--hang-timeout", 2, "--on-hang", "kill")
    assert result.returncode == 124, result.stderr
    assert (box.path / "mine").read_text() == ""


@pytest.mark.parametrize("call", ["check()", "in_child(check)", "replace_all(); in_child(check)"])
def test_a_reused_number_is_not_read_or_closed_by_a_fork_or_the_exit(box, call):
    body = f"""
import atexit
def check():
    theirs, ours = socket.socketpair()
    for number in INHERITED:
        os.dup2(ours.fileno(), number)
    theirs.send(b"data")
    in_child(lambda: [os.fstat(number) for number in INHERITED])
    atexit._run_exitfuncs()
    theirs.send(b" and more")
    print([os.read(number, 99) for number in INHERITED])
{call}
"""
    result = run(box, body)
    assert (result.returncode, result.stdout) == (0, "[b'data and more']\n"), result.stderr


def test_a_message_of_the_guard_is_not_written_to_a_file_that_has_the_number_of_stderr(box):
    body = """
replace_all(first=2)
sys.modules["ctypes"] = None
os.environ["CUDA_LAUNCH_BLOCKING"] = "1"
"""
    assert run(box, body, "-v").returncode == 0
    assert (box.path / "mine").read_text() == ""
