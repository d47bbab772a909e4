"""Faults that are planted in a real job, and the rank and collective that the report names."""

import signal

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("launchers", [1, 2])]

KILL_AFTER_TIMEOUT = ["--on-hang", "kill", "--hang-timeout", 15]
# The test's own timeout is shorter, so only a problem that is known to be permanent can end this job.
KILL_IF_PERMANENT = ["--on-hang", "kill", "--hang-timeout", "1h"]


def blamed(report):
    failure = report["failure"]
    assert failure["collective"], report["failure_text"]
    return failure["collective"]["problem"], failure["rank"]


def needs_nccl(job, reason):
    if job.backend != "nccl":
        pytest.skip(reason)


@pytest.mark.parametrize("fault", ["sleeps", "sleeps_while_logging"])
def test_a_rank_that_sleeps_is_named_with_its_line(job, launchers, fault):
    job.launch(fault, *KILL_AFTER_TIMEOUT, launchers=launchers)
    report = job.result()
    failure, text = report["failure"], report["failure_text"]
    assert (report["exit_code"], blamed(report)) == (124, ("missing", 2))
    collective = failure["collective"]
    assert (collective["operation"], collective["group"]) == ("all_reduce", [0, 1, 2, 3])
    assert (collective["waiting"], collective["suspects"]) == ([0, 1, 3], [2])
    assert (failure["frame"]["function"], failure["frame"]["source"]) == ("load_batch", "time.sleep(3600)")
    assert [group["ranks"] for group in failure["stacks"] if group["differs_from_others"]] == [[2]]
    assert text.startswith("gpulaunch: the job hung: rank 2 on ")
    assert f"never called all_reduce #{collective['sequence']}" in text and "asleep" in text


def test_a_rank_that_is_stopped_is_named(job, launchers):
    job.launch("is_stopped", *KILL_AFTER_TIMEOUT, launchers=launchers)
    report = job.result()
    assert (report["exit_code"], blamed(report)) == (124, ("missing", 2))
    assert "stopped" in report["failure_text"]


def test_a_rank_that_has_exited_is_named(job, launchers):
    job.launch("exits", *KILL_IF_PERMANENT, launchers=launchers)
    assert blamed(job.result()) == ("exited", 2)


@pytest.mark.parametrize("fault", ["leaves_for_barrier", "extra_broadcast", "skips_backward", "another_size"])
def test_the_minority_of_a_mismatch_is_named(job, launchers, fault):
    job.launch(fault, *KILL_IF_PERMANENT, launchers=launchers)
    report = job.result()
    if (job.backend, fault) == ("gloo", "skips_backward"):
        # gloo aborts the rank that receives too much, and its records are lost with it.
        assert (report["failure"]["cause"]["code"], report["failure"]["rank"]) == ("collective-mismatch", 2)
    else:
        assert blamed(report) == ("mismatch", 2)


def test_a_mismatch_is_found_if_the_call_blocks_before_its_launch(job, launchers):
    needs_nccl(job, "gloo connects a group when it is created")
    job.launch("barrier_in_a_new_group", *KILL_IF_PERMANENT, launchers=launchers)
    assert blamed(job.result()) == ("mismatch", 2)


def test_an_exception_that_a_collective_in_the_clean_up_hides_is_shown(job, launchers):
    job.launch("raises_before_a_barrier", *KILL_IF_PERMANENT, launchers=launchers)
    report = job.result()
    assert blamed(report) == ("mismatch", 2)
    assert (
        "rank 2 is in an `except` or `finally` block after ValueError: a bad batch" in report["failure_text"]
    )


def test_waits_are_followed_through_subgroups(job, launchers):
    job.launch("chain_of_subgroups", *KILL_AFTER_TIMEOUT, launchers=launchers)
    assert blamed(job.result()) == ("missing", 3)


@pytest.mark.parametrize(("fault", "ranks"), [("cycle_of_groups", [1, 2]), ("cycle_of_receives", [0, 1])])
def test_a_cycle_names_its_ranks_and_blames_none(job, launchers, fault, ranks):
    if fault == "cycle_of_receives":
        needs_nccl(job, "gloo does not record sends and receives")
    job.launch(fault, *KILL_IF_PERMANENT, launchers=launchers)
    report = job.result()
    assert (report["exit_code"], blamed(report)) == (124, ("cycle", None))
    assert report["failure"]["collective"]["suspects"] == ranks


@pytest.mark.parametrize(("timing", "rank"), [(0, None), (1, 2)])
def test_an_endless_kernel_is_named_only_with_timing(job, launchers, timing, rank):
    needs_nccl(job, "gloo runs no kernels")
    job.launch("endless_kernel", *KILL_AFTER_TIMEOUT, launchers=launchers, TORCH_NCCL_ENABLE_TIMING=timing)
    report = job.result()
    assert blamed(report) == ("stalled", rank)
    assert ("TORCH_NCCL_ENABLE_TIMING=1" in report["failure_text"]) == (not timing)


def test_after_torchs_own_timeout_the_rank_that_the_others_waited_for_is_named(job, launchers):
    job.launch("times_out", launchers=launchers)
    report = job.result()
    assert blamed(report) == ("missing", 2)
    assert report["failure"]["cause"]["code"] == "collective-timeout"
    assert report["exit_code"] == (128 + signal.SIGABRT if job.backend == "nccl" else 1)
    # The watchdog prints this after its wait of 60 s.
    assert not any("taking the entire process down" in node.output for node in job.nodes)


def test_by_default_a_deadlock_is_reported_and_the_job_goes_on(job, launchers):
    job.launch("cycle_of_groups", launchers=launchers)
    job.nodes[0].wait_for_output("--on-hang kill")
    assert [node.process.poll() for node in job.nodes] == [None] * launchers
    job.nodes[0].process.terminate()
    assert job.exits() == [143] * launchers
