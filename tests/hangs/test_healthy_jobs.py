"""Healthy jobs are not ended and not called deadlocked, even under `--on-hang kill`."""

import pytest

pytestmark = pytest.mark.slow

SCENARIOS = [
    "uneven_all_to_all",
    "pipeline",
    "fsdp",
    "ddp_join",
    "group_made_again",
    "recorder_wrapped_round",
]
# Makes the launcher log what it does about each examination of the ranks.
WATCH_LOG = {"GPULAUNCH_LOG": "gpulaunch::launch::watch=debug"}


def resume_and_finish(job):
    job.box.write("resume", "")
    assert job.result()["exit_code"] == 0
    assert not any("never" in node.output or "hung" in node.output for node in job.nodes)


@pytest.mark.parametrize("launchers", [1, 2])
def test_a_job_that_logs_nothing_makes_progress(job, launchers):
    job.launch("quiet", "--on-hang", "kill", "--hang-timeout", 15, launchers=launchers)
    resume_and_finish(job)


@pytest.mark.parametrize("launchers", [1, 2])
def test_a_long_checkpoint_gets_a_notice_of_who_is_waited_for(job, launchers):
    job.launch("checkpoint_on_rank_0", "--hang-timeout", 15, launchers=launchers)
    job.nodes[0].wait_for_output("rank 0 on ")
    assert "barrier" in job.nodes[0].output
    resume_and_finish(job)


def test_a_timeout_that_the_script_caught_is_not_a_wait(job):
    if job.backend == "nccl":
        pytest.skip("NCCL's watchdog aborts the rank")
    job.launch("catches_a_timeout", "--on-hang", "kill", "--hang-timeout", 15)
    resume_and_finish(job)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_job_that_waits_for_a_slow_rank_is_examined_and_goes_on(job, scenario):
    size = {"TORCH_FR_BUFFER_SIZE": 16} if scenario == "recorder_wrapped_round" else {}
    job.launch(scenario, "--on-hang", "kill", **WATCH_LOG, **size)
    job.nodes[0].wait_for_output("response=Nothing")
    resume_and_finish(job)
