"""torchrun's options for log files."""

import resource
import sys

import pytest
from support import BINARY, job

SPEAK = ["sh", "-c", "echo out $RANK; echo loss $RANK; echo err $RANK >&2"]


def files(directory):
    """The text of each file of the one run under `directory`, with its lines sorted."""
    (run,) = directory.iterdir()
    found = (path for path in run.rglob("*") if path.is_file())
    return {str(path.relative_to(run)): sorted(path.read_text().splitlines()) for path in found}


def worker_lines(result):
    """The workers' lines on each stream, without the launcher's."""
    endings = tuple(f"{word} {rank}" for word in ("out", "loss", "err") for rank in range(3))
    streams = (result.stdout, result.stderr)
    return [sorted(line for line in stream.splitlines() if line.endswith(endings)) for stream in streams]


@pytest.mark.parametrize(
    "flags",
    [
        [
            "--redirects",
            "0:1,1:3",
            "--tee",
            "1:2,2:3",
            "--role",
            "trainer",
            "--duplicate-stdout-filters",
            "loss,x",
        ],
        [
            *["--tee", "0:3,1:1", "--local-ranks-filter", "0", "--duplicate-stderr-filters", "err"],
            *["--log-line-prefix-template", "${role_name}/$rank $$ $other|"],
        ],
    ],
    ids=["maps", "filter"],
)
@pytest.mark.slow
def test_files_and_console_are_as_under_torchrun(box, flags):
    shared = ["--nproc-per-node", 3, *flags, "--no-python", *SPEAK]
    ours = box.run("--cpu", "--log-dir", "ours", *shared)
    theirs = box.run("-m", "torch.distributed.run", "--log-dir", "theirs", *shared, program=sys.executable)
    assert (ours.returncode, theirs.returncode) == (0, 0)
    assert worker_lines(ours) == worker_lines(theirs) != [[], []]
    assert files(box.path / "ours") == files(box.path / "theirs")


def test_a_duplicate_filter_gets_whole_lines_even_if_they_were_shown_in_parts(box):
    body = "os.write(1, b'loss: '); wait_for('go'); os.write(1, b'3.5\\nother\\nlast loss')"
    flags = ["--log-dir", "logs", "--tee", 1, "--duplicate-stdout-filters", "loss"]
    launcher = job.start(box, body, *flags, ranks=1)
    assert launcher.stdout.read(17) == "[default0]:loss: "
    box.write("go", "")
    job.finish(launcher)
    filtered = files(box.path / "logs")["attempt_0/filtered_stdout.log"]
    assert filtered == ["[default0]:last loss", "[default0]:loss: 3.5"]


def test_each_attempt_has_its_directory_with_the_error_file(box):
    command = ["sh", "-c", "echo $TORCHELASTIC_RESTART_COUNT; echo {} > $TORCHELASTIC_ERROR_FILE; exit 1"]
    box.run(
        *job.options(1), "--log-dir", "a/b", "--rdzv-id", "x/y", "-r", 1, "--max-restarts", 1, "--", *command
    )
    assert files(box.path / "a/b") == {
        "attempt_0/0/stdout.log": ["0"],
        "attempt_0/0/error.json": ["{}"],
        "attempt_1/0/stdout.log": ["1"],
        "attempt_1/0/error.json": ["{}"],
    }


@pytest.mark.parametrize("flags", [["--redirects", "3", "--log-dir", "logs"], ["--local-ranks-filter", "0"]])
def test_a_hidden_ranks_traceback_is_in_the_report(box, flags):
    result = job.run(box, "if RANK: raise KeyError('hidden')", *flags)
    assert result.returncode == 1
    assert "KeyError: 'hidden'" in result.stderr


def test_without_a_log_dir_only_redirected_output_gets_files(box):
    teed = box.run(*job.options(2), "--tee", 3, "--local-ranks-filter", 0, "--", *SPEAK)
    assert teed.stdout == "[default0]:out 0\n[default0]:loss 0\n"
    job.assert_nothing_left(box)

    redirected = box.run(*job.options(1), "--redirects", 2, "--", *SPEAK)
    (directory,) = box.tmp.iterdir()
    assert str(directory) in redirected.stderr
    assert files(directory) == {"attempt_0/0/stderr.log": ["err 0"]}


def test_dev_null_as_the_log_dir_keeps_no_files(box):
    result = box.run(*job.options(1), "--log-dir", "/dev/null", "--redirects", 1, "--", *SPEAK)
    assert (result.returncode, worker_lines(result)) == (0, [[], ["err 0"]])
    job.assert_nothing_left(box)


def test_a_log_dir_that_cannot_be_made_is_refused(box):
    result = box.run(*job.options(1), "--log-dir", box.write("a-file", "") / "logs", "--", *SPEAK)
    assert (result.returncode, result.stdout) == (78, "")
    assert "logs-unwritable" in result.stderr and "a-file" in result.stderr


def test_logs_that_cannot_grow_warn_once_and_the_job_continues(box):
    result = box.run(
        *job.options(2),
        *["--log-dir", "logs", "--tee", 1, "--", "seq", 100_000],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000)),
    )
    assert (result.returncode, result.stdout.count("\n")) == (0, 200_000)
    assert result.stderr.count("output-lost") == 1 and "ulimit -f" in result.stderr


@pytest.mark.parametrize("room", ["size=16k", "nr_inodes=3"])
def test_a_full_log_disk_warns_once_and_the_job_continues(box, room):
    (box.path / "disk").mkdir()
    mounted = ["sh", "-c", f'mount -t tmpfs -o {room} none disk && exec "$@"', "sh", BINARY]
    flags = [*job.options(2), "--log-dir", "disk", "--tee", 1]
    result = box.run(*job.unshare("--mount"), *mounted, *flags, "--", "seq", 100_000, program="unshare")
    assert (result.returncode, result.stdout.count("\n")) == (0, 200_000), result.stderr
    assert result.stderr.count("output-lost") == 1


def test_a_log_dir_that_turns_read_only_warns_at_the_restart(box):
    (box.path / "disk").mkdir()
    mounted = ["sh", "-c", 'mount -t tmpfs none disk && exec "$@"', "sh", BINARY]
    flags = [*job.options(1), "--log-dir", "disk", "--max-restarts", 1]
    worker = ["sh", "-c", "[ $TORCHELASTIC_RESTART_COUNT = 1 ] || { mount -o remount,ro,bind disk; exit 1; }"]
    result = box.run(*job.unshare("--mount"), *mounted, *flags, "--", *worker, program="unshare")
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("output-lost") == 1 and "Read-only file system" in result.stderr


def test_a_log_dir_by_itself_has_torchruns_directories_and_claims_no_logs(box):
    result = box.run(*job.options(1), "--log-dir", "logs", "--", *SPEAK)
    (run,) = (box.path / "logs").iterdir()
    assert sorted(str(path.relative_to(run)) for path in run.rglob("*")) == ["attempt_0", "attempt_0/0"]
    assert "logs are in" not in result.stderr and "add `--tee 3`" in result.stderr
