"""`gpulaunch diagnose` with several files, and with directories."""

import gzip
import json
import os
import sys

import pytest

HEALTHY = "step 1 loss 0.5\ndone\n"
LOST = "RuntimeError: Connection closed by peer"


def traceback(error, rank=None):
    lines = ["Traceback (most recent call last):", '  File "train.py", line 7, in <module>', error]
    return "".join(f"{'' if rank is None else f'[rank{rank}]: '}{line}\n" for line in lines)


def diagnosed(box, *logs):
    result = box.run("diagnose", "--format", "json", *logs)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def blamed(report):
    """For each job, its logs and the rank that failed."""
    return [(job["logs"], job["failure"] and job["failure"]["rank"]) for job in report["jobs"]]


def test_unrelated_files_get_one_diagnosis_each(box):
    box.write("slurm-2.out", traceback("KeyError: 1", rank=0))
    box.write("slurm-1.out", HEALTHY)
    text = box.run("diagnose", "slurm-2.out", "slurm-1.out").stdout
    assert text.startswith("slurm-2.out:\ngpulaunch: rank 0 failed")
    assert text.endswith("\n\nslurm-1.out:\nno failure found in this log\n")
    assert blamed(diagnosed(box, ".")) == [(["./slurm-1.out"], None), (["./slurm-2.out"], 0)]


def test_the_files_of_ranks_are_one_job_and_keep_their_own_entries(box):
    names = [f"rank{rank}.log" for rank in range(3)]
    for name, text in zip(names, [traceback(LOST), HEALTHY, traceback("KeyError: 1")]):
        box.write(name, text)
    report = diagnosed(box, *names)
    assert blamed(report) == [(names, 2)] and report["failure"]["error"] == "KeyError: 1"
    each = [(log["log"], log["failure"] and log["failure"]["error"]) for log in report["logs"]]
    assert each == list(zip(names, [LOST, None, "KeyError: 1"]))
    assert box.run("diagnose", *names).stdout.endswith("    log: rank2.log\n")


def test_stdout_shows_that_a_stall_in_stderr_has_ended(box):
    stall = "gpulaunch: no rank has written for 5m (1970-01-02 01:00:00 +0100); the job continues\n"
    box.write("job.err", "gpulaunch: 2 workers on CPUs\n" + stall)
    out = box.write("job.out", HEALTHY)
    for written, ending in [(86_400 - 300, "hung"), (86_400 + 60, "unknown")]:
        os.utime(out, (written, written))
        assert [job["ending"] for job in diagnosed(box, "job.out", "job.err")["jobs"]] == [ending]


def test_a_directory_with_other_things_in_it(box):
    logs = box.write("run/train.py", traceback("KeyError: 'in the source code'")).parent
    (logs / "job.log.gz").write_bytes(gzip.compress(traceback("KeyError: 1", rank=4).encode()))
    (logs / "weights").write_bytes(b"\0\0CUDA out of memory")
    os.mkfifo(logs / "pipe.log")
    for name, target in [
        ("loop", "."),
        ("self.log", "self.log"),
        ("a.log", "job.log.gz"),
        ("z.log", "/dev/zero"),
    ]:
        (logs / name).symlink_to(target)
    assert blamed(diagnosed(box, "run")) == [(["run/job.log.gz"], 4)]


def test_one_unreadable_file_does_not_hide_the_others(box):
    box.write("job.log", traceback("KeyError: 1"))
    result = box.run("diagnose", "missing.log", "job.log")
    assert result.returncode == 2 and "missing.log" in result.stderr and "KeyError" in result.stdout


def write_run(box, name, started, files):
    """A run directory as torchrun writes it."""
    for file, text in files.items():
        os.utime(box.write(f"logs/{name}/{file}", text), (started + 5, started + 5))
    for attempt in (box.path / "logs" / name).iterdir():
        os.utime(attempt, (started, started))


def test_the_nodes_of_one_job_are_joined_and_other_jobs_are_not(box):
    write_run(box, "none_aaaa_aaa", 1000, {"attempt_0/1/stderr.log": traceback(LOST, rank=1)})
    write_run(box, "none_bbbbbbbb", 1002, {"attempt_0/1/stderr.log": traceback("KeyError: 1", rank=3)})
    write_run(box, "none_cccccccc", 1030, {"attempt_0/0/stderr.log": traceback("KeyError: 2", rank=0)})
    write_run(box, "none_dddddddd", 9000, {"attempt_0/0/stdout.log": HEALTHY})
    assert blamed(diagnosed(box, "logs")) == [
        (["logs/none_aaaa_aaa", "logs/none_bbbbbbbb"], 3),
        (["logs/none_cccccccc"], 0),
        (["logs/none_dddddddd"], None),
    ]


def test_only_the_last_attempt_decides(box):
    files = {"attempt_9/1/stderr.log": traceback("KeyError: 1"), "attempt_10/1/stderr.log": HEALTHY}
    write_run(box, "job_aaaaaaaa", 1000, files)
    report = diagnosed(box, "logs")
    attempts = [
        (one["number"], one["failure"] and one["failure"]["rank"]) for one in report["jobs"][0]["attempts"]
    ]
    assert (report["failure"], attempts) == (None, [(9, 1), (10, None)])


def test_an_exception_was_survived_if_the_job_finished_much_later(box):
    caught = traceback("KeyError: 1").replace("<module>", "load")
    write_run(box, "job_aaaaaaaa", 1000, {"attempt_0/1/stderr.log": caught, "attempt_0/0/stdout.log": ""})
    for text, written, rank in [("waiting\n", 2000, 1), (HEALTHY, 1006, 1), (HEALTHY, 2000, None)]:
        os.utime(box.write("logs/job_aaaaaaaa/attempt_0/0/stdout.log", text), (written, written))
        assert blamed(diagnosed(box, "logs")) == [(["logs/job_aaaaaaaa"], rank)]
        assert ("may have survived" in box.run("diagnose", "logs").stdout) == (written == 1006)
    assert "diagnose the launcher's output" in box.run("diagnose", "logs").stdout


def test_the_logs_of_two_nodes_in_one_file_are_one_job(box):
    failed = "gpulaunch: rank 1 on b was killed by SIGKILL at 2026-03-01 10:00:00 +0000\n"
    for nodes, jobs in [(", 2 in all on 2 nodes", 1), ("", 2)]:
        box.write("both.log", f"gpulaunch: 1 worker on CPUs{nodes}\n{failed}" * 2)
        assert len(diagnosed(box, "both.log")["jobs"]) == jobs


@pytest.mark.slow
def test_the_error_file_of_a_real_torchrun(box):
    box.write(
        "train.py",
        """
        import os, time
        from torch.distributed.elastic.multiprocessing.errors import record

        @record
        def main():
            if os.environ["RANK"] == "1":
                raise KeyError("mine")
            time.sleep(100)

        main()
        """,
    )
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    box.run(*torchrun, "--nproc-per-node", 2, "--log-dir", "logs", "train.py", program=sys.executable)
    for logs in (["logs"], box.path.glob("logs/*/attempt_0/1/error.json")):
        failure = diagnosed(box, *logs)["failure"]
        assert (failure["rank"], failure["error"], failure["frame"]["line"]) == (1, "KeyError: 'mine'", 7)
