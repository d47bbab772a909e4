"""Events on one node that affect the whole job. tests/lifecycle has the cases that apply to one node too."""

import json
import signal

import pytest
from nodes.fake_clock import FakeClock
from support.sandbox import wait_until


def test_a_failure_ends_every_node_with_one_exit_code_and_one_report(job):
    for rank in range(3):
        job.start(*job.static(rank, 3), f"--report=report{rank}.json")
    job.workers(3)
    job.execute(1, "import traceback\ntry: {}['label']\nexcept KeyError: traceback.print_exc(); sys.exit(7)")
    assert job.exits() == [7, 7, 7]
    assert ["others: ranks 0, 2 were stopped" in node.output for node in job.nodes] == [False, True, False]
    for node in job.nodes[::2]:
        assert "rank 1 on" in node.output.splitlines()[-1]
        assert "KeyError: 'label'" in node.output.splitlines()[-1]
    reports = [json.loads((job.box.path / f"report{rank}.json").read_text()) for rank in range(3)]
    assert [report["failure"]["rank"] for report in reports] == [1, 1, 1]
    assert len(reports[0]["outcome"]["ranks"]) == 3


def test_a_node_that_cannot_start_its_workers_ends_the_job(job):
    program = job.box.write("vanishing", "#!/bin/sh\n", executable=True)
    job.start(*job.static(0), "--", script=program).wait_for_output("waiting")
    program.unlink()
    job.start(*job.static(1))
    assert job.exits() == [127, 127]
    assert all("vanishing" in node.output for node in job.nodes)


@pytest.mark.parametrize("dead", [0, 2])
def test_a_killed_launcher_ends_the_job(job, dead):
    clock = FakeClock(job.box)
    nodes = job.run(3, env=clock.env)
    nodes[dead].process.kill()
    nodes.pop(dead).exit()
    clock.advance(3, nodes)
    assert [node.exit() for node in nodes] == [69, 69]
    assert all(f"(node {dead}) died" in node.output for node in nodes)


@pytest.mark.parametrize("backend", ["static", "c10d"])
def test_all_nodes_restart_together(job, backend):
    for rank in range(2):
        options = job.static(rank) if backend == "static" else job.c10d()
        job.start(*options, "--max-restarts=2", env={"CATCH": "SIGTERM"})
    first = job.workers(2)
    job.execute(0, "sys.exit(3)")
    wait_until(lambda: job.signals(1))
    job.execute(
        1, "time.sleep(1); sys.exit(1 if not os.path.exists('up.0.1') else open('overlap', 'w').close())"
    )
    second = job.workers(2, attempt=1)
    assert not (job.box.path / "overlap").exists()
    assert [worker["STANDIN_HOST"] for worker in second] == [worker["STANDIN_HOST"] for worker in first]
    job.finish()
    assert job.exits() == [0, 0]
    assert all(node.output.count("restart 1 of 2") == 1 for node in job.nodes)


def test_the_smallest_max_restarts_applies_to_all_nodes(job):
    job.box.write("do.all", "sys.exit(4) if os.environ['RANK'] == '1' else time.sleep(600)")
    job.start(*job.static(0), "--max-restarts=5")
    job.start(*job.static(1), "--max-restarts=1")
    assert job.exits() == [4, 4]
    assert (job.box.path / "up.1.1").exists()
    assert not list(job.box.path.glob("up.*.2"))


@pytest.mark.parametrize("early", [0, 1])
def test_a_node_may_finish_and_exit_early(job, early):
    clock = FakeClock(job.box)
    nodes = job.run(2, "--exit-barrier-timeout=1", env=clock.env)
    job.execute(early, "")
    wait_until(lambda: clock.advance(1, nodes) or nodes[early].process.poll() is not None, "the early exit")
    assert nodes[early].exit() == 0
    clock.advance(2, [nodes[1 - early]])
    job.execute(1 - early, "")
    assert nodes[1 - early].exit() == 0
    assert "lost" not in nodes[1 - early].output


@pytest.mark.parametrize("signalled", [[1], [0, 1, 2]], ids=["one", "all"])
def test_a_signal_reaches_every_worker_of_three_nodes_once(job, signalled):
    nodes = job.run(3, "--max-restarts=1", env={"CATCH": "SIGUSR1 SIGTERM"})
    for sent, number in enumerate([signal.SIGUSR1, signal.SIGTERM], 1):
        for rank in signalled:
            nodes[rank].process.send_signal(number)
        wait_until(lambda sent=sent: all(len(job.signals(rank)) >= sent for rank in range(3)))
    job.box.write("new-code", "time.sleep(1)").rename(job.box.path / "do.all")
    assert job.exits() == [143] * 3
    assert [job.signals(rank) for rank in range(3)] == [["SIGUSR1", "SIGTERM"]] * 3
