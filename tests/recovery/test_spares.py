"""Spares replace nodes that are lost or faulty."""

import functools
import json
import signal

import pytest
from support.driver import change
from support.sandbox import wait_until

pytestmark = pytest.mark.slow
both_styles = pytest.mark.parametrize("style", ["c10d", "static"])
BAD_GPU = {"init": 802}


@both_styles
def test_a_spare_waits_without_workers_and_exits_with_the_job(job):
    job.configure(2, "--max-restarts=1", "--spare-nodes=1")
    launchers = [job.launch(0), job.launch(1)]
    job.wait_for_attempt([0, 1], restarts=0)
    launchers.append(job.launch(2))
    launchers[2].wait_for_output("[spare-node]")
    job.run_on(1, "raise SystemExit(3)")
    job.wait_for_attempt([0, 1], restarts=1)
    job.run_on(1, "raise SystemExit(4)")
    assert job.exits_of(0, 1, 2) == [4, 4, 4]
    assert len(job.all_workers()) == 4


@both_styles
def test_a_spare_gets_the_ranks_of_the_lost_node_and_the_others_keep_theirs(job):
    job.begin(3, "--max-restarts=2", spares=2)
    job.kill(1)
    job.wait_for_attempt([0, 3, 2], restarts=1)
    job.kill(2)
    job.wait_for_attempt([0, 3, 4], restarts=2)
    job.finish_on(0, 3, 4)
    for number in (0, 3, 4):
        assert job.removed_nodes(number) == [("node1", "lost", "node3"), ("node2", "lost", "node4")]


def test_status_notify_and_the_report_show_spares_and_replaced_nodes(job):
    job.begin(2, "--max-restarts=1", spares=2)
    job.kill(1)
    job.wait_for_attempt([0, 2], restarts=1)

    def running_job(number):
        (status,) = json.loads(job.status(number, "--format=json"))["jobs"]
        return status["state"] == "running" and status

    for number in (0, 2, 3):
        status = wait_until(functools.partial(running_job, number), "the running job")
        assert (status["spares"], status["restarts"]) == (["node3"], 1)
        assert [rank["host"] for rank in status["ranks"]] == ["node0", "node2"]
    text = job.status(3)
    assert "node2 has taken its place" in text and "spares: node3" in text
    job.finish_on(0, 2, 3)
    restart, finished = job.events()
    assert "node1 was lost, and node2 has taken its place" in restart["text"]
    assert restart["spares"] == job.report(0)["spares"] == ["node3"]
    assert finished["attempts"][1]["hosts"] == ["node0", "node2"]


@both_styles
@pytest.mark.parametrize("bad", [1, 0], ids=["client", "coordinator"])
def test_a_spare_replaces_a_bad_node_at_the_first_start_without_a_restart(job, style, bad):
    job.configure(2, "--spare-nodes=1")
    launchers = [job.launch(number, driver=BAD_GPU if number == bad else {}) for number in range(2)]
    # Otherwise the job could start before the bad node has joined.
    launchers[0].wait_for_output("[nodes-missing]")
    job.launch(2)
    working = [0, 2] if bad else [2, 1] if style == "static" else [1, 2]
    workers = job.wait_for_attempt(working, restarts=0)
    assert workers[0]["MASTER_ADDR"] in (f"node{working[0]}", job.hosts[working[0]].address())
    job.finish_on(*working)
    # The coordinator has to stay until the end, and has the job's exit code.
    assert launchers[bad].exit() == (69 if bad else 0)
    assert job.removed_nodes(2) == [(f"node{bad}", "faulty", "node2")]
    assert launchers[0].output.count("[fabric-manager-down]") == 1
    assert ("do not stop it" in launchers[0].output) == (bad == 0)


def test_too_few_spares_refuse_the_job(job):
    job.configure(2, "--spare-nodes=1")
    for number in range(3):
        job.launch(number, driver=BAD_GPU if number else {})
    assert job.exits_of(0, 1, 2) == [69, 69, 69]
    assert job.all_workers() == []


def test_a_bad_spare_exits_and_the_job_continues(job):
    job.begin(2, "--max-restarts=1")
    before = job.running(0, 1)
    assert job.launch(2, driver=BAD_GPU).exit() == 69
    job.latest[0].wait_for_output("[fabric-manager-down]")
    assert job.running(0, 1, 2) == before
    job.finish_on(0, 1)
    assert [event["event"] for event in job.events()] == ["finished"]


def test_a_spare_replaces_a_node_whose_gpu_is_bad_before_a_restart(job, box):
    job.configure(2, "--max-restarts=1")
    job.launch(0)
    job.launch(1, driver={"changes": box.path / "changes"})
    job.wait_for_attempt([0, 1], restarts=0)
    job.launch(2).wait_for_output("[spare-node]")
    change(box.path / "changes", **BAD_GPU)
    job.run_on(0, "raise SystemExit(3)")
    job.wait_for_attempt([0, 2], restarts=1)
    assert job.exits_of(1) == [69]
    job.finish_on(0, 2)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda one: one.name)
def test_a_signal_to_a_spare_ends_only_that_spare(job, number):
    coordinator, _, spare = job.begin(2, "--max-restarts=1", spares=1)
    before = job.running(0, 1)
    spare.wait_for_output("[spare-node]")
    spare.process.send_signal(number)
    assert spare.exit() in (128 + number, -number)
    coordinator.wait_for_output("the spare on node2 has left")
    assert job.running(0, 1, 2) == before
    job.finish_on(0, 1)
    assert [event["event"] for event in job.events()] == ["finished"]


def test_sigterm_to_a_launcher_with_workers_ends_a_job_that_did_not_ask_for_spares(job):
    job.begin(2, "--max-restarts=1", spares=1)
    job.latest[1].process.terminate()
    assert job.exits_of(0, 1, 2) == [143, 143, 143]
    assert len(job.all_workers()) == 2


def test_a_spare_without_power_does_not_prevent_a_restart(job):
    job.begin(2, "--max-restarts=1", "--node-timeout=5s", spares=2)
    job.hosts[2].power_off()
    job.kill(1)
    job.wait_for_attempt([0, 3], restarts=1)
    job.finish_on(0, 3)


def test_two_nodes_that_are_lost_together_cost_one_restart(job):
    job.begin(3, "--max-restarts=1", spares=2)
    for step in (job.freeze, job.kill):
        step(1)
        step(2)
    job.wait_for_attempt([0, 3, 4], restarts=1)
    job.finish_on(0, 3, 4)


def test_a_spare_stays_a_spare_when_the_coordinator_comes_back(job):
    job.begin(2, "--max-restarts=2", spares=1)
    job.kill(0)
    job.launch(0)
    job.wait_for_attempt([0, 1], restarts=1)
    job.kill(1)
    job.wait_for_attempt([0, 2], restarts=2)
    job.finish_on(0, 2)


def test_a_spare_creates_its_logs_when_it_gets_workers(job):
    *_, spare = job.begin(2, "--max-restarts=1", "--log-dir=logs", "--tee=3", spares=1)
    spare.wait_for_output("[spare-node]")
    job.kill(1)
    job.wait_for_attempt([0, 2], restarts=1)
    job.finish_on(0, 2)
    assert "logs are in" in spare.output and "saves no output" not in spare.output
