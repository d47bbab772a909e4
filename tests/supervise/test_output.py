"""The relay: whole lines, unchanged bytes, and readers that stall or close."""

import fcntl
import os
import select
import signal
import subprocess

import psutil
import pytest
from support import job
from support.sandbox import wait_until

# Writes numbered lines until the test creates the file `go`, and keeps count in the size of a file.
FLOOD = """
    ready()
    count = 0
    while not os.path.exists("go"):
        os.write(1, b"%d %d %s\\n" % (RANK, count, b"x" * 4000))
        note("wrote")
        count += 1
"""


def await_stall(box):
    """Waits until the workers of FLOOD are blocked in a write."""
    workers = job.await_ready(box)
    counts = []

    def is_stalled():
        counts.append(sum(len(job.notes(box, "wrote", rank)) for rank in range(2)))
        asleep = all(worker.status() == psutil.STATUS_SLEEPING for worker in workers)
        return asleep and counts[-1] > 50 and counts[-10:] == counts[-1:] * 10

    wait_until(is_stalled, "the workers to be held back")
    return workers


def test_lines_written_in_pieces_are_never_mixed_lost_or_reordered(box):
    body = """
        wait_for_all_ranks()
        for number in range(500):
            for piece in (str(RANK), " ", str(number), " ", "x" * (number * 7), "\\n"):
                os.write(1, piece.encode())
    """
    lines = job.run(box, body, ranks=8).stdout.splitlines()
    assert len(lines) == 8 * 500
    for rank in range(8):
        expected = [f"{rank} {number} {'x' * (number * 7)}" for number in range(500)]
        assert [line for line in lines if line.startswith(f"{rank} ")] == expected


def test_a_line_that_takes_seconds_to_write_stays_whole(box):
    body = """
        wait_for_all_ranks()
        for _ in range(150):
            os.write(1, b"%d" % RANK)
            time.sleep(0.02)
        os.write(1, b"\\r")
        time.sleep(0.05)
        os.write(1, b"\\n")
    """
    lines = job.run(box, body, text=False).stdout.splitlines(keepends=True)
    assert sorted(lines) == [b"0" * 150 + b"\r\n", b"1" * 150 + b"\r\n"]


def test_a_row_of_dots_that_never_pauses_shows_while_the_others_are_silent(box):
    body = "while not RANK and not os.path.exists('end'): os.write(1, b'.'); time.sleep(0.05)"
    launcher = job.start(box, body)
    assert select.select([launcher.stdout], [], [], 60)[0]
    box.write("end", "")
    assert set(job.finish(launcher).stdout) == {"."}


def test_bytes_pass_unchanged_including_final_output_without_a_newline(box):
    data = bytes(range(256)) * 1000 + b"\r\n\xff end"
    (box.path / "data").write_bytes(data)
    result = box.run(*job.options(1), "-q", "--", "sh", "-c", "cat data; cat data >&2", text=False)
    assert result.stdout == data
    assert result.stderr == data


def test_a_partial_line_shows_and_another_rank_follows_on_a_new_line(box):
    body = """
        if RANK == 0:
            os.write(1, b"prompt> ")
            wait_for("end")
        else:
            wait_for("go")
            print("other")
    """
    launcher = job.start(box, body)
    assert launcher.stdout.read(8) == "prompt> "
    box.write("go", "")
    assert launcher.stdout.read(7) == "\nother\n"
    box.write("end", "")
    assert job.finish(launcher).stdout == ""


@pytest.mark.parametrize(("flags", "prefix"), [([], ""), (["--tee", 3], "[default0]:")])
def test_stdout_and_stderr_keep_their_order_if_they_are_the_same_file(box, flags, prefix):
    body = "for number in range(2000): os.write(1 + number % 2, b'%d\\n' % number)"
    result = job.run(box, body, "-q", *flags, ranks=1, stderr=subprocess.STDOUT)
    assert result.stdout.split() == [f"{prefix}{number}" for number in range(2000)]


def test_the_report_starts_on_a_new_line_after_the_final_output(box):
    result = job.run(box, "os.write(2, b'final output'); os._exit(3)", ranks=1, stderr=subprocess.STDOUT)
    before, after = result.stdout.split("\nfinal output\n", 1)
    assert "code 3" in after and "code 3" not in before


def test_a_50_mb_line_passes_in_bounded_memory(box):
    body = "ready(); wait_for('go')\nfor _ in range(50): os.write(1, b'x' * 1_000_000)\nwait_for('end')"
    launcher = job.start(box, body, "-q", ranks=1, text=False, stderr=subprocess.STDOUT)
    job.await_ready(box, ranks=1)

    def peak_kib():
        with open(f"/proc/{launcher.pid}/status") as status:
            return int(status.read().split("VmHWM:")[1].split()[0])

    before = peak_kib()
    box.write("go", "")
    assert launcher.stdout.read(50_000_000) == b"x" * 50_000_000
    assert peak_kib() - before < 5000
    box.write("end", "")
    assert job.finish(launcher).returncode == 0


@pytest.mark.parametrize("flags", [0, os.O_NONBLOCK], ids=["blocking", "non-blocking"])
def test_a_stalled_reader_blocks_the_workers_and_no_output_is_lost(box, flags):
    launcher = job.start(box, FLOOD, preexec_fn=lambda: fcntl.fcntl(1, fcntl.F_SETFL, flags))
    await_stall(box)
    box.write("go", "")
    lines = job.finish(launcher).stdout.splitlines()
    assert len(lines) < 1000
    for rank in range(2):
        expected = [f"{rank} {count} {'x' * 4000}" for count in range(len(job.notes(box, "wrote", rank)))]
        assert [line for line in lines if line.startswith(f"{rank} ")] == expected


def test_a_failure_is_handled_and_reported_while_the_reader_stalls(box):
    launcher = job.start(box, FLOOD)
    other, failing = await_stall(box)
    failing.kill()
    wait_until(lambda: job.is_gone(other), "the other rank to be stopped")
    assert any("SIGKILL" in line for line in launcher.stderr)
    result = job.finish(launcher)
    assert result.returncode == 137
    assert result.stdout.count("\n") >= sum(len(job.notes(box, "wrote", rank)) for rank in range(2))


def test_the_lines_of_a_failed_ranks_helper_survive_a_stalled_reader(box):
    command = "seq 100000 > lines; cat lines & sleep 1; exit 3"
    launcher = box.start(*job.options(1), "--", "sh", "-c", command)
    assert any("code 3" in line for line in launcher.stderr)
    assert job.finish(launcher).stdout.split() == [str(number + 1) for number in range(100_000)]


def test_sigterm_ends_a_launcher_whose_reader_never_returns(box):
    launcher = job.start(box, FLOOD, stderr=subprocess.STDOUT)
    await_stall(box)
    launcher.terminate()
    assert launcher.wait(timeout=60) == 143
    job.assert_nothing_left(box)


def test_a_stalled_reader_is_not_a_hang(box):
    launcher = job.start(box, FLOOD, "--hang-timeout", 3, "--on-hang", "kill")
    workers = await_stall(box)
    assert psutil.wait_procs(workers, timeout=4)[0] == []
    box.write("go", "")
    assert job.finish(launcher).returncode == 0


def test_a_reader_that_closes_ends_the_workers_as_it_would_without_gpulaunch(box):
    launcher = box.start(*job.options(2), "--", "yes")
    assert launcher.stdout.readline() == "y\n"
    launcher.stdout.close()
    assert launcher.wait(timeout=60) == 128 + signal.SIGPIPE
    job.assert_nothing_left(box)


def test_a_reader_that_dies_of_the_same_ctrl_c_does_not_abort_the_checkpoint(box):
    body = """
        record(signal.SIGINT)
        ready()
        wait_for("go")
        for _ in range(1000):
            os.write(1, b"saving" * 1000)
        note("saved")
    """
    launcher = job.start(box, body, ranks=1, stderr=subprocess.STDOUT)
    job.await_ready(box, ranks=1)
    launcher.send_signal(signal.SIGINT)
    job.await_notes(box, "got", ranks=1)
    launcher.stdout.close()
    box.write("go", "")
    assert launcher.wait(timeout=60) == 130
    assert job.notes(box, "saved", 0)


def test_a_full_disk_under_stdout_warns_once_and_the_job_continues(box):
    with open("/dev/full", "w") as full:
        result = box.run(*job.options(2), "--", "seq", 200_000, stdout=full)
    assert result.returncode == 0
    assert result.stderr.count("output-lost") == 1


def test_a_job_runs_with_closed_standard_streams(box):
    result = job.run(box, "print('a'); note('ran')", preexec_fn=lambda: os.closerange(0, 3))
    assert result.returncode == 0
    assert job.notes(box, "ran", 1) == [""]


def test_piped_input_is_for_rank_0(box):
    with open(box.write("input", "one\ntwo\n")) as given:
        result = job.run(
            box,
            "RANK or wait_for('read.1'); print(RANK, sys.stdin.read().split()); note('read')",
            stdin=given,
        )
    assert sorted(result.stdout.splitlines()) == ["0 ['one', 'two']", "1 []"]
