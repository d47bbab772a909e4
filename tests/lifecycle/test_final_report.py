"""The diagnosis of a failure is not lost to what happens after it."""

import os
import signal

import pytest
from support.sandbox import wait_until

CUDA_ERROR = "raise RuntimeError('CUDA error: an illegal memory access was encountered')"


def test_the_diagnosis_is_printed_before_the_gpu_is_examined(job):
    log = job.box.path / "calls"
    job.launch(driver={"log": log})
    job.workers(2)
    # The next probe blocks when it opens its log, because nothing reads this pipe.
    log.unlink()
    os.mkfifo(log)
    job.execute(1, CUDA_ERROR)
    job.node_of(1).wait_for_output("rerun: ")
    job.send_signal(signal.SIGTERM, rank=1)
    assert job.node_of(1).exit() == 143
    assert "fault: " not in job.output
    assert job.reports()[-1]["failure"]["cause"]["code"] == "illegal-access"
    job.exits()
    wait_until(lambda: not job.box.survivors(), "the probes to end")


def test_the_gpus_health_follows_the_diagnosis(job):
    job.launch()
    job.workers(2)
    job.execute(1, CUDA_ERROR)
    assert job.exit_code() == 1
    text = job.reports()[-1]["failure_text"]
    assert job.node_of(1).output.endswith(text)
    assert text.index("rerun: ") < text.index("fault: the job, not the node")


@pytest.mark.parametrize("deleted", ["everywhere", "on the last node"])
def test_the_first_failure_stays_if_the_restart_cannot_start(job, deleted):
    # Each node runs the script in its own directory, as it would on its own disk.
    for node in range(job.node_count):
        job.box.write(f"disk{node}/train.sh", "#!/bin/sh\nexec python worker.py\n", executable=True)
    for node in range(job.node_count):
        flags = job.static(node, job.node_count) if job.node_count > 1 else []
        flags += ["--max-restarts", 1, "--report", job.report_file(node), "--"]
        job.start(*flags, script=f"disk{node}/train.sh", gpus=2 // job.node_count)
    job.workers(2)
    for node in range(job.node_count) if deleted == "everywhere" else [job.node_count - 1]:
        (job.box.path / f"disk{node}/train.sh").unlink()
    job.execute(1, "raise ValueError('the first failure')")
    assert job.exit_code() == 127
    failure = job.report()["failure"]
    assert (failure["rank"], failure["error"]) == (1, "ValueError: the first failure")


def test_the_first_failure_stays_if_a_python_script_deletes_itself(job):
    job.launch("--max-restarts", 1)
    job.workers(2)
    job.execute(1, "os.remove('worker.py'); raise ValueError('the first failure')")
    assert job.exit_code() == 78
    report = job.report()
    assert report["failure"]["error"] == "ValueError: the first failure"
    assert "script-not-found" in [finding["code"] for finding in report["findings"]]


def test_a_signal_during_the_smoke_test_leaves_a_report(job):
    job.box.write(
        "lib/sitecustomize.py", "import os, time\nopen(f'started.{os.getpid()}', 'w')\ntime.sleep(600)"
    )
    env = {"PYTHONPATH": job.box.path / "lib"}
    for node in range(job.node_count):
        flags = job.static(node, job.node_count) if job.node_count > 1 else []
        job.start("check", "--smoke", "--cpu", "--report", job.report_file(node), *flags, env=env)
    wait_until(lambda: len(list(job.box.path.glob("started.*"))) == job.node_count, "the all-reduce")
    job.send_signal(signal.SIGTERM)
    assert job.exit_code() == job.report()["exit_code"] == 143
