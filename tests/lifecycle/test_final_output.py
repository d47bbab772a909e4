"""Output that is written or passed on after the ranks have exited, and the deadlines of a shutdown."""

import shutil
import signal

import pytest
from support.job import assert_nothing_left
from support.sandbox import wait_until

LOGGER = 'exec > >(while read -r line; do echo "$(date +%s) $line"; done | tee run$RANK.log) 2>&1\n'
WAIT_FOR = 'wait_for() { until [ -e "$1" ]; do sleep 0.02; done; }\n'


def launch_bash(job, script, *flags):
    job.launch(*flags, command=("--", "bash", job.box.write("job.sh", WAIT_FOR + script)))


def wait_for_file(job, *names):
    wait_until(lambda: all((job.box.path / name).exists() for name in names), str(names))


def logged_lines(job, rank):
    """The lines that passed through LOGGER, without their times."""
    return [line.split(" ", 1)[1] for line in (job.box.path / f"run{rank}.log").read_text().splitlines()]


@pytest.mark.parametrize(
    ("flags", "prefix", "is_shown", "log"),
    [
        ([], "", True, None),
        (["--tee", 3, "--duplicate-stdout-filters", "uploading"], "]:", True, "filtered_stdout.log"),
        (["--tee", 3], "]:", True, "stdout.log"),
        (["--redirects", 3], "", False, "stdout.log"),
    ],
    ids=["plain", "filter", "tee", "redirects"],
)
def test_what_a_successful_job_leaves_running_can_still_write(job, flags, prefix, is_shown, log):
    script = "(wait_for go; echo uploading $RANK; echo progress $RANK >&2; touch uploaded$RANK) &"
    launch_bash(job, script, "--log-dir", "logs", *flags)
    assert set(job.exits()) == {0}
    job.box.write("go", "")
    wait_for_file(job, "uploaded0", "uploaded1")
    wait_until(lambda: not job.box.survivors(), "every process to end")
    assert_nothing_left(job.box)
    for rank in range(2):
        for word in ("uploading", "progress"):
            assert job.node_of(rank).output.count(f"{prefix}{word} {rank}\n") == is_shown
        if log:
            logged = "".join(file.read_text() for file in job.box.path.rglob(log))
            assert logged.count(f"uploading {rank}\n") == 1


def test_a_leftover_process_can_write_while_another_rank_still_runs(job):
    launch_bash(
        job, "if [ $RANK = 1 ]; then wait_for written; else (sleep 1; seq 200000; touch written) & fi"
    )
    assert set(job.exits()) == {0}
    wait_until(lambda: not job.box.survivors(), "every process to end")
    assert [line for line in job.nodes[0].output.split("\n") if line.isdigit()] == [
        str(number + 1) for number in range(200_000)
    ]


@pytest.mark.slow
def test_a_logger_passes_on_every_line_before_a_successful_job_ends(job):
    launch_bash(job, LOGGER + "seq -f line$RANK-%g 200")
    assert job.exit_code() == 0
    for rank in range(2):
        assert logged_lines(job, rank) == [f"line{rank}-{number + 1}" for number in range(200)]
        assert job.output.count(f" line{rank}-") == 200


@pytest.mark.slow
@pytest.mark.parametrize("leftover", ["", "sleep 600 &"], ids=["only the logger", "an idle leftover process"])
def test_a_logger_passes_on_the_traceback_of_a_failed_rank(job, leftover):
    script = (
        f"[ $RANK = 0 ] && exec sleep 600\n{LOGGER}{leftover}\nseq -f line%g 200; python -c \"{{}}['label']\""
    )
    launch_bash(job, script)
    assert job.exit_code() == 1
    lines = logged_lines(job, 1)
    assert lines[:200] == [f"line{number + 1}" for number in range(200)] and lines[-1] == "KeyError: 'label'"
    assert all(f" {line}\n" in job.output for line in lines[:200])
    assert "KeyError: 'label'" in job.reports()[-1]["failure_text"]


def test_the_logger_of_a_rank_that_is_stopped_passes_on_its_last_lines(job):
    script = "trap 'seq 20; exit' TERM; touch ready; while :; do sleep 0.02; done"
    launch_bash(job, f"[ $RANK = 1 ] && wait_for ready && exit 3\n{LOGGER}{script}")
    assert job.exit_code() == 3
    assert logged_lines(job, 0)[-20:] == [str(number + 1) for number in range(20)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "logger",
    ["sleep 2; cat", 'lines=$(cat); sleep 2; echo "$lines"'],
    ids=["before it reads", "after it reads"],
)
def test_a_logger_that_pauses_passes_on_the_output_of_a_failed_rank(job, logger):
    launch_bash(job, f"[ $RANK = 0 ] && exec sleep 600\nexec > >({logger}) 2>&1\necho hello; exit 3")
    assert job.exit_code() == 3
    assert "hello" in job.node_of(1).output.splitlines()


@pytest.mark.slow
def test_a_daemon_with_a_pipe_on_its_stdin_outlives_a_successful_job(job):
    launch_bash(job, "echo | (wait_for go; echo late $RANK) &")
    assert set(job.exits()) == {0}
    job.box.write("go", "")
    wait_until(lambda: not job.box.survivors(), "every process to end")
    assert all(f"late {rank}\n" in job.output for rank in range(2))


@pytest.mark.parametrize("before", ["", "echo starting >&2"], ids=["empty stderr", "other text on stderr"])
def test_a_traceback_on_a_separate_stdout_reaches_the_report(job, before):
    script = f"[ $RANK = 0 ] && exec sleep 600\n{before}\n{LOGGER}python -c \"{{}}['label']\""
    launch_bash(job, script, "--tee", 3, "--log-dir", "logs")
    assert job.exit_code() == 1
    assert all("KeyError: 'label'" in report["failure_text"] for report in job.reports())


@pytest.mark.parametrize(
    ("stdout", "stderr", "reason"),
    [
        ("echo 'retrying after CUDA out of memory'", "echo 'no label file' >&2", "no label file"),
        ("python -c \"{}['retrying']\" 2>&1", "python -c \"{}['label']\"", "KeyError: 'label'"),
    ],
    ids=["a mention", "a traceback"],
)
def test_an_error_on_stdout_does_not_replace_the_reason_on_stderr(job, stdout, stderr, reason):
    script = f"[ $RANK = 0 ] && exec sleep 600\n{stdout}; {stderr}; exit 1"
    launch_bash(job, script, "--tee", 3, "--log-dir", "logs")
    assert job.exit_code() == 1
    text = job.reports()[-1]["failure_text"]
    assert reason in text and "retrying" not in text


@pytest.mark.slow
def test_a_logger_that_never_ends_is_killed(job):
    launch_bash(job, "[ $RANK = 0 ] && exec sleep 600\nexec > >(while :; do sleep 0.05; done); exit 3")
    assert job.exit_code() == 3


def test_a_log_directory_that_became_unusable_only_warns_at_a_restart(job):
    job.launch("--log-dir", "logs", "--tee", 3, "--max-restarts", 1)
    job.workers(2)
    shutil.rmtree(job.box.path / "logs")
    job.box.write("logs", "")
    job.execute(1, "sys.exit(3)")
    job.workers(2, attempt=1)
    job.run_everywhere("print('still shown')")
    assert job.exit_code() == 0
    assert job.output.count("still shown") == 2
    assert [node.output.count("output-lost") for node in job.nodes] == [1] * job.node_count


@pytest.mark.slow
def test_sigterm_under_a_scheduler_does_not_cancel_the_deadline_of_a_failure(job):
    job.launch(env={"CATCH": "SIGTERM", "KUBERNETES_SERVICE_HOST": "127.0.0.1"})
    job.workers(2)
    job.execute(1, "sys.exit(3)")
    wait_until(lambda: job.signals(0), "rank 0 to get SIGTERM")
    job.send_signal(signal.SIGTERM)
    assert job.exit_code() == 3
    assert "killing rank 0, still running after 30s" in job.output
