"""A rank that fails or hangs ends the job on every node."""

import pytest
from support.sandbox import wait_until

# Each rank waits in a different function until the file `continue` exists. The `print` restarts the
# hang timeout, so there is a report with these stacks even if Python starts slowly.
SILENT = """
    import os, time
    def wait_in_rank_0():
        print("waiting")
        while not os.path.exists("continue"): time.sleep(0.02)
    def wait_in_rank_1():
        print("waiting")
        while not os.path.exists("continue"): time.sleep(0.02)
    globals()[f"wait_in_rank_{os.environ['RANK']}"]()
"""


@pytest.mark.parametrize("rank", [0, 3])
@pytest.mark.parametrize(
    ("code", "status", "exit_code"),
    [("sys.exit(7)", {"code": 7}, 7), ("os.kill(os.getpid(), 9)", {"signal": 9}, 137)],
    ids=["exit", "killed"],
)
def test_a_failing_rank_stops_the_others_and_gives_the_exit_code(job, rank, code, status, exit_code):
    job.launch(ranks=4)
    job.workers(4)
    job.execute(rank, code)
    assert (job.exit_code(), job.attempts()) == (exit_code, 1)
    report = job.report()
    ends = job.rank_results()
    assert (report["exit_code"], report["failure"]["rank"]) == (exit_code, rank)
    assert (report["outcome"]["ending"], ends[rank]["status"]) == ("rank-failed", status)
    assert [end["stopped_by_us"] for end in ends] == [other != rank for other in range(4)]


def test_the_failure_report_is_printed_once_by_the_launcher_of_the_failing_rank(job):
    job.launch()
    job.workers(2)
    job.execute(1, "{}['label']")
    assert job.exit_code() == 1
    text = job.reports()[-1]["failure_text"]
    assert "KeyError: 'label'" in text
    assert job.node_of(1).output.endswith(text) and job.output.count(text) == 1
    assert all("rank 1" in node.output and "KeyError: 'label'" in node.output for node in job.nodes)


def test_the_rank_that_caused_the_failure_is_blamed_even_if_another_exits_first(job):
    job.launch(env={"CATCH": "SIGTERM"})
    job.workers(2)
    job.execute(
        1,
        """
        import traceback
        try: 1 / 0
        except ZeroDivisionError: traceback.print_exc()
        while not os.path.exists("signals.1.0"): time.sleep(0.02)
        sys.exit(5)
        """,
    )
    job.node_of(1).wait_for_output("ZeroDivisionError")
    job.execute(0, "raise RuntimeError('Connection reset by peer')")
    assert (job.exit_code(), job.report()["failure"]["rank"]) == (5, 1)


def test_a_failure_after_another_rank_has_finished_fails_the_job(job):
    job.launch()
    job.workers(2)
    job.execute(0, "print('done')")
    job.node_of(0).wait_for_output("done")
    job.execute(1, "time.sleep(0.5); sys.exit(9)")
    assert job.exit_code() == 9


def test_a_rank_that_ignores_sigterm_is_killed(job):
    job.launch("--shutdown-timeout", 1, env={"CATCH": "SIGTERM"})
    job.workers(2)
    job.execute(1, "sys.exit(3)")
    assert job.exit_code() == 3
    assert [end["status"] for end in job.rank_results()] == [{"signal": 9}, {"code": 3}]


def test_a_silent_job_gets_a_report_with_every_stack_and_continues(job):
    job.launch("--hang-timeout", 2, command=[job.box.write("silent.py", SILENT)])
    wait_until(lambda: all(f"wait_in_rank_{rank}" in job.nodes[0].output for rank in range(2)), "the stacks")
    job.box.write("continue", "")
    assert (job.exit_code(), job.report()["outcome"]["ending"]) == (0, "finished")
    assert not any("wait_in_rank" in node.output for node in job.nodes[1:])


def test_on_hang_kill_ends_a_silent_job(job):
    job.launch("--hang-timeout", 1, "--on-hang", "kill", command=("--", "sleep", 600))
    assert job.exit_code() == 124
    report = job.report()
    assert (report["exit_code"], report["outcome"]["ending"]) == (124, "hung")
    assert [end["stopped_by_us"] for end in job.rank_results()] == [True, True]
