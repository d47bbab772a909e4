"""A signal to a launcher, while workers run and while none runs."""

import os
import signal

import pytest
from support.sandbox import wait_until


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_stop_signal_ends_the_job(job, number):
    job.launch()
    job.workers(2)
    job.send_signal(number, rank=1)
    assert job.exit_code() == 128 + number
    report = job.report()
    assert (report["exit_code"], report["outcome"]["ending"]) == (128 + number, {"signalled": number})
    assert report["failure"] is None


@pytest.mark.parametrize("rank", [0, 1, None], ids=["first-launcher", "last-launcher", "every-launcher"])
def test_a_signal_reaches_every_worker_once(job, rank):
    job.launch(env={"CATCH": "SIGUSR1 SIGTERM"})
    job.workers(2)
    for sent, number in enumerate([signal.SIGUSR1, signal.SIGTERM], 1):
        job.send_signal(number, rank)
        wait_until(lambda sent=sent: min(len(job.signals(0)), len(job.signals(1))) >= sent, number.name)
    job.run_everywhere("time.sleep(0.5)")
    assert job.exit_code() == 143
    assert [job.signals(0), job.signals(1)] == [["SIGUSR1", "SIGTERM"]] * 2


def test_a_second_ctrl_c_kills_every_worker(job):
    job.launch("--shutdown-timeout=600", env={"CATCH": "SIGINT"})
    job.workers(2)
    launcher = job.node_of(1).process
    launcher.send_signal(signal.SIGINT)
    wait_until(lambda: job.signals(0) and job.signals(1))
    wait_until(lambda: launcher.send_signal(signal.SIGINT) or launcher.poll() is not None)
    assert job.nodes[0].exit() in (130, 137)


def test_the_launcher_of_a_finished_rank_forwards_signals(job):
    job.launch()
    job.workers(2)
    job.execute(0, "print('done')")
    job.node_of(0).wait_for_output("done")
    job.send_signal(signal.SIGTERM, rank=0)
    assert job.exit_code() == 143


def test_no_worker_survives_if_the_launchers_are_killed(job):
    job.launch()
    job.workers(2)
    job.send_signal(signal.SIGKILL)
    wait_until(lambda: not job.box.survivors(), "the workers to end")


def write_earlier_reports(job):
    for node in range(job.node_count):
        job.report_file(node).write_text('{"exit_code": 0}')


def wait_for_probes(log, count):
    wait_until(lambda: log.exists() and log.read_text().count("cuInit") >= count, "the probes")


def report_after(job, number):
    job.send_signal(number)
    assert job.exits() == [128 + number] * job.node_count
    wait_until(lambda: not job.box.survivors(), "the probes to end")
    assert not list(job.box.path.glob(".gpulaunch-*"))
    report = job.report()
    assert report["exit_code"] == 128 + number
    return report


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_in_pre_flight_replaces_an_earlier_report(job, number):
    log = job.box.path / "calls"
    write_earlier_reports(job)
    job.launch(command=("--", "true"), driver={"init": "hang", "log": log})
    wait_for_probes(log, job.node_count)
    report = report_after(job, number)
    assert (report["schema"], report["plan"], report["outcome"]) == (1, None, None)


def test_after_a_signal_before_a_restart_the_report_has_the_failure(job):
    log = job.box.path / "calls"
    write_earlier_reports(job)
    job.launch("--max-restarts", 1, driver={"log": log})
    job.workers(2)
    # The next probe blocks when it opens its log, because nothing reads this pipe.
    log.unlink()
    os.mkfifo(log)
    job.execute(0, "sys.exit(3)")
    for node in job.nodes:
        node.wait_for_output("exited with code 3")
    report = report_after(job, signal.SIGTERM)
    assert (report["failure"]["rank"], report["outcome"]["ending"]) == (0, "rank-failed")


def test_a_report_that_cannot_be_written_does_not_block_the_exit(job):
    log = job.box.path / "calls"
    os.mkfifo(job.box.path / "unread")
    job.launch("--report", "unread", command=("--", "true"), driver={"init": "hang", "log": log})
    wait_for_probes(log, job.node_count)
    job.send_signal(signal.SIGTERM)
    assert job.exits() == [143] * job.node_count
    wait_until(lambda: not job.box.survivors(), "the probes to end")
