"""What `gpulaunch status` shows about one job."""

import contextlib
import datetime
import json
import re
import socket

import psutil
import pytest
from support import ROOT
from support.driver import change
from support.sandbox import stopped, wait_until

WAITING_LINE = 'while not os.path.exists("do.all"): time.sleep(0.02)'
RECORDER_DOUBLE = f"exec(pathlib.Path({str(ROOT / 'tests/support/recorder_double.py')!r}).read_text())\n"


def finish(job):
    job.finish()
    assert job.exit_code() == 0


def test_every_launcher_shows_every_rank(job):
    before = datetime.datetime.now(datetime.timezone.utc) - datetime.timedelta(seconds=1)
    job.run_script("RANK == 1 and print('step 1', flush=True)\nwait()", ranks=4)
    pids = [worker["pid"] for worker in job.workers(4)]
    for node, launcher in enumerate(job.nodes):
        status = job.status_when(lambda job: job["ranks"][1]["seconds_since_output"] is not None, node=node)
        assert (status["pid"], status["state"], status["attempt"]) == (launcher.process.pid, "running", 0)
        assert datetime.datetime.strptime(status["started_at"], "%Y-%m-%dT%H:%M:%S.%f%z") >= before
        assert (status["collective"], status["slow_ranks"], status["stacks"]) == (None, None, None)
        assert [(rank["rank"], rank["pid"]) for rank in status["ranks"]] == list(enumerate(pids))
        assert [rank["seconds_since_output"] is None for rank in status["ranks"]] == [True, False, True, True]
        for rank in status["ranks"]:
            assert rank["host"] and rank["gpu"] and rank["host_memory_bytes"] > 2**20
            assert rank["collectives"] is None
            assert rank["frame"] == {
                "file": "train.py",
                "line": 6,
                "function": "wait",
                "source": WAITING_LINE,
            }

    text = job.text()
    for rank, pid in enumerate(pids):
        assert re.search(rf"^{rank} +\S+ +{pid} .* train.py:6: {re.escape(WAITING_LINE)}$", text, re.M), text
    finish(job)


def test_stacks_are_grouped(job):
    job.run_script("def load():\n    wait()\nload() if RANK == 3 else wait()", ranks=4)
    groups = job.status("--stacks")["stacks"]
    assert [(group["ranks"], group["differs_from_others"]) for group in groups] == [
        ([0, 1, 2], False),
        ([3], True),
    ]
    assert "train.py:8 in load" in job.text("--stacks") and "in load" not in job.text()
    finish(job)
    assert "train.py:8" not in job.output


def test_ranks_that_cannot_answer_are_shown_with_the_reason(job):
    holds_the_gil = "import ctypes; os.mkfifo('fifo'); ctypes.PyDLL(None).open(b'fifo', os.O_RDONLY)"
    job.launch(ranks=4)
    job.workers(4)
    job.execute(1, holds_the_gil)
    job.execute(2, "")
    with stopped(job.status_when(lambda job: job["ranks"])["ranks"][3]["pid"]):
        job.rank_states("running", "no-answer", "exited", "stopped")
        assert "(stopped by a signal or a debugger)" in job.text()
    (job.box.path / "fifo").write_text("")
    finish(job)


def test_a_job_without_guards_still_has_its_processes(job):
    job.run_script("wait()", "--no-guard")
    pids = [worker["pid"] for worker in job.workers(2)]
    with stopped(pids[1]):
        status = job.rank_states("unguarded", "stopped")
    assert [(rank["pid"], rank["frame"]) for rank in status["ranks"]] == [(pid, None) for pid in pids]
    finish(job)


def test_a_silent_job_is_hung_until_it_writes_and_asking_is_no_progress(job):
    chatter = "while not os.path.exists('do.all'): print(flush=True); time.sleep(0.02)"
    job.launch("--hang-timeout", 1)
    job.status_when(lambda job: job["state"] == "hung")
    assert "No rank has made progress" in job.text()
    wait_until(lambda: re.search(r"written for 1s \(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d \S+\)", job.output))
    job.execute(1, chatter)
    job.status_when(lambda job: job["state"] == "running")
    finish(job)


def test_the_recorder_of_a_job_with_progress_is_not_read(job):
    spy = """
completed, reads = iter(range(10**9)), pathlib.Path("reads")
def dump(with_entries, only_active):
    with_entries and reads.touch()
    last = str(next(completed))
    return json.dumps({"pg_status": {"0": {"last_enqueued_collective": last, "last_completed_collective": last}}}).encode()
sys.modules["torch._C._distributed_c10d"]._dump_fr_trace_json = dump
wait()"""  # noqa: E501
    job.run_script(RECORDER_DOUBLE + spy, arguments=["pass"])

    def count(status):
        # It is null if the rank does not answer in time.
        return status["ranks"][1]["collectives"] or 0

    first = count(job.status_when(count, "--stacks"))
    job.status_when(lambda status: count(status) > first)
    assert not (job.box.path / "reads").exists()
    finish(job)


@pytest.mark.slow
def test_a_hung_job_has_its_analysis(two_nodes):
    script = """import torch, torch.distributed as dist
dist.init_process_group("gloo")
for _ in range(3): dist.all_reduce(torch.ones(1))
RANK == 0 and pathlib.Path("up.0.0").write_text("{}")
RANK == 1 and wait()
dist.all_reduce(torch.ones(1))
dist.destroy_process_group()"""
    job = two_nodes
    job.run_script(
        script, "--cpu", "--nproc-per-node=1", "--hang-timeout", 2, env={"GLOO_SOCKET_IFNAME": "lo"}
    )
    # Loading torch can count as a hang too. This report is about the wait in the collective.
    job.nodes[0].wait_for_output("all_reduce #4")
    status = job.status_when(lambda job: job["state"] == "hung" and job["collective"], node=1)
    expected = {"problem": "missing", "operation": "all_reduce", "sequence": 4}
    assert status["collective"] == {**expected, "group": [0, 1], "waiting": [0], "suspects": [1]}
    assert [rank["collectives"] for rank in status["ranks"]] == [3, 3]
    assert re.search(r"rank 1 on \S+ has not yet called all_reduce #4", job.text()), job.text()
    finish(job)


def test_the_state_follows_the_life_cycle(job):
    job.launch("--max-restarts", 1, env={"CATCH": "SIGTERM"})
    run_id = job.workers(2)[0]["TORCHELASTIC_RUN_ID"]
    job.execute(1, "sys.exit(3)")
    job.status_when(lambda job: job["state"] == "stopping")
    job.execute(0, "")
    job.workers(2, attempt=1)
    status = job.status_when(lambda job: job["state"] == "running")
    assert (status["id"], status["attempt"]) == (run_id, 1)
    first, second = status["attempts"]
    assert (first["ending"], first["failure"]["rank"], second["ended_at"]) == ("rank-failed", 1, None)
    assert re.search(r"attempt 0 .*rank 1", job.text()), job.text()
    finish(job)


def test_a_launcher_that_waits_for_the_others_is_starting(two_nodes):
    two_nodes.start(*two_nodes.static(0))
    assert two_nodes.status_when(lambda job: job["state"] == "starting")["ranks"] == []
    assert ": starting\n" in two_nodes.text()


def keeper_of(node):
    def find():
        # Pre-flight's probes are children too, and can end at any time.
        with contextlib.suppress(psutil.NoSuchProcess):
            children = psutil.Process(node.process.pid).children()
            return next((child for child in children if child.name() == "gpu-keeper"), None)

    return wait_until(find, "the keeper")


@pytest.mark.parametrize(("attempt", "state"), [(0, "starting"), (1, "restarting")])
def test_a_job_is_not_running_before_every_node_has_started_its_workers(two_nodes, attempt, state):
    job = two_nodes
    late = job.start(*job.static(0), "--max-restarts", 1)
    if attempt == 1:
        lost = job.start(*job.static(1), "--max-restarts", 1)
        job.workers(2)
        lost.process.kill()
        job.status_when(lambda job: job["state"] == "restarting")
    # The keeper starts the workers.
    with stopped(keeper_of(late).pid):
        job.start(*job.static(1), "--max-restarts", 1)
        wait_until((job.box.path / f"up.1.{attempt}").exists, "the other node's worker")
        for node in 0, -1:
            status = job.status_when(lambda job: len(job["attempts"]) == attempt + 1, node=node)
            assert (status["state"], status["ranks"]) == (state, [])
            assert job.text(node=node).endswith(f" on {socket.gethostname()} have not started yet.\n")
    status = job.status_when(lambda job: job["state"] == "running")
    assert [rank["pid"] is not None for rank in status["ranks"]] == [True, True]


@pytest.mark.slow
@pytest.mark.parametrize("silent", [0, 1], ids=["coordinator", "client"])
def test_a_stopped_launcher_leaves_the_other_ranks_visible(two_nodes, silent):
    job = two_nodes
    job.run_script("wait()")
    pid = job.nodes[silent].process.pid
    with stopped(pid):
        states = ["node-unreachable" if rank == silent else "running" for rank in (0, 1)]
        status = job.rank_states(*states, node=1 - silent)
        assert status["coordinator_unreachable"] == (silent == 0)

        result = job.ask("--format", "json", node=silent)
        assert result.returncode == 1 and f"the launcher with pid {pid} on " in result.stderr
        (launcher,) = json.loads(result.stdout)["silent_launchers"]
        assert (launcher["pid"], launcher["reason"]) == (pid, "stopped")
    job.rank_states("running", "running")
    finish(job)


def test_text_from_the_job_cannot_control_the_terminal_and_has_no_secrets(job):
    escapes = "\x1b]0;title\x07\x9b2J"
    script = f"pathlib.Path(f'up.{{RANK}}.0').write_text('1')\n{WAITING_LINE}  # {escapes} hunter2024"
    job.run_script(
        script,
        name=f"a{escapes}.py",
        arguments=["--password", "hunter2024", "--api-key", "running", escapes],
    )
    job.status_when(lambda job: all(rank["frame"] and rank["frame"]["line"] == 8 for rank in job["ranks"]))
    for flags in [], ["--stacks"], ["--stacks", "--format", "json"]:
        text = job.text(*flags)
        assert "title" in text and "***" in text and "hunter2024" not in text
        assert all(character.isprintable() or character == "\n" for character in text)
    finish(job)


def test_a_sample_of_a_job_without_collectives_names_no_rank(job):
    job.run_script("wait()")
    status = job.status("--sample", "1s")
    assert (status["slow_ranks"], status["sample"]["verdict"]) == ([], "no-collectives")
    finish(job)


def test_a_rank_has_the_readings_and_the_warnings_of_its_gpu(job):
    changes = job.box.path / "changes"
    job.run_script("wait()", driver={"changes": changes, "utilisation": 93, "used_mib": 2048, "celsius": 61})
    status = job.status_when(lambda job: all(rank["gpu_reading"] for rank in job["ranks"]))
    reading = status["ranks"][1]["gpu_reading"]
    assert (reading["utilisation_percent"], reading["used_bytes"], reading["celsius"]) == (93, 2**31, 61)
    assert len(re.findall(r" 93% +2.0G +61C ", job.text())) == 2

    change(changes, on={f"node{job.node_count - 1}": {"lost": {job.ranks_per_node - 1: True}}})
    (event,) = job.status_when(lambda job: job["gpu_events"])["gpu_events"]
    assert (event["rank"], event["kind"]) == (1, "lost")
    assert re.search(r"GPUs: at .*\(rank 1 on .*^1 .*<- GPU warning$", job.text(), re.S | re.M), job.text()
    finish(job)


@pytest.mark.slow
@pytest.mark.parametrize("was_read", [True, False], ids=["later", "from-the-start"])
def test_a_driver_that_hangs_is_marked(job, was_read):
    changes = job.box.path / "changes"
    # Pre-flight must pass. The probe first reads the GPUs one second after the workers' start.
    hang = f"pathlib.Path({str(changes)!r}).write_text(';*/*/query=hang')\n"
    job.run_script(("" if was_read else hang) + "wait()", driver={"changes": changes})
    if was_read:
        job.status_when(lambda job: all(rank["gpu_reading"] for rank in job["ranks"]))
        change(changes, query="hang")
    wait_until(lambda: job.text().count("<- the GPU's driver does not answer") == 2, "both marks")
    assert "UTIL" not in job.text() and job.status()["state"] == "running"
    finish(job)


def test_a_job_that_waits_for_a_lost_node_is_restarting_and_has_no_old_readings(two_nodes):
    job = two_nodes
    job.launch("--max-restarts", 1)
    job.status_when(lambda job: job["ranks"] and job["ranks"][0]["gpu_reading"])
    job.nodes[1].process.kill()
    status = job.status_when(
        lambda job: job["state"] == "restarting" and job["ranks"][0]["state"] == "exited"
    )
    assert status["ranks"][0]["gpu_reading"] is None
    text = job.text()
    assert text.startswith("job (pid ") and "[launcher-lost]" in text and "has not started" in text, text


def test_a_spare_and_a_coordinator_without_workers_show_the_job(two_nodes):
    job, changes = two_nodes, two_nodes.box.path / "changes"
    for node in range(3):
        job.start(*job.static(node), "--max-restarts", 1, "--spare-nodes", 1, driver={"changes": changes})
    job.workers(2)
    status = job.status_when(lambda job: job["spares"] and job["state"] == "running", node=2)
    assert [rank["rank"] for rank in status["ranks"]] == [0, 1]

    change(changes, on={"node0": {"lost": True}})
    job.status_when(lambda job: job["gpu_events"], node=2)
    job.execute(0, "sys.exit(1)")
    job.workers(2, attempt=1)
    for node in range(3):
        status = job.status_when(lambda job: (job["attempt"], job["state"]) == (1, "running"), node=node)
        assert [rank["state"] for rank in status["ranks"]] == ["running", "running"]
        assert (status["spares"], status["attempts"][1]["removed_nodes"][0]["reason"]) == ([], "faulty")
    job.finish()
    assert job.exits()[1:] == [0, 0]
