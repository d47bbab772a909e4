"""Pre-flight, the start of the workers, and `check`."""

import json

import psutil
import pytest
from support.lifecycle import error_codes
from support.sandbox import free_port

NOT_PYTHON = ("--", "true")


def test_a_job_that_succeeds(job):
    job.launch(ranks=4)
    workers = job.workers(4)
    job.run_everywhere("print('output of rank', os.environ['RANK'])")
    assert job.exit_code() == 0
    assert [(worker["RANK"], worker["WORLD_SIZE"]) for worker in workers] == [(r, "4") for r in "0123"]
    assert len({(worker["MASTER_ADDR"], worker["MASTER_PORT"]) for worker in workers}) == 1
    assert [job.node_of(rank).output.count(f"output of rank {rank}\n") for rank in range(4)] == [1] * 4

    report = job.report()
    outcome = report["outcome"]
    assert (report["exit_code"], report["failure"], error_codes(report)) == (0, None, [])
    assert (outcome["ending"], outcome["restarts"]) == ("finished", 0)
    assert [(end["rank"], end["status"]) for end in job.rank_results()] == [
        (r, {"code": 0}) for r in range(4)
    ]
    assert [worker["rank"] for report in job.reports() for worker in report["workers"]] == [0, 1, 2, 3]


def test_a_quiet_job_that_succeeds_prints_nothing(job):
    job.launch("--quiet", command=NOT_PYTHON)
    assert (job.exit_code(), job.output) == (0, "")


@pytest.mark.parametrize(
    ("flags", "machine", "code", "exit_code"),
    [
        ([], {"remap_failed": True}, "gpu-memory-worn-out", 69),
        (["--nproc-per-node", 3], {}, "too-few-gpus", 78),
        (["--strict"], {"processes": "4242:9000"}, "gpu-busy", 69),
    ],
    ids=["node-fault", "job-fault", "strict"],
)
def test_a_refused_job_starts_no_worker(job, flags, machine, code, exit_code):
    job.launch("--max-restarts", 1, *flags, on_last_node=machine)
    assert (job.exit_code(), job.attempts()) == (exit_code, 0)
    assert all(f"error[{code}]" in node.output for node in job.nodes)
    report = job.report()
    assert (report["exit_code"], error_codes(report)) == (exit_code, [code])
    assert (report["outcome"], report["workers"]) == (None, [])


def test_an_allowed_error_does_not_refuse_the_job(job):
    job.launch("--allow", "gpu-memory-worn-out", on_last_node={"remap_failed": True})
    job.finish()
    assert (job.exit_code(), job.attempts(), error_codes(job.report())) == (0, 1, [])


def test_a_command_that_is_not_found(job):
    job.launch(command=("--", "no-such-command"))
    assert job.exit_code() == job.report()["exit_code"] == 127
    assert all("no-such-command" in node.output for node in job.nodes)


@pytest.mark.parametrize("subcommand", [["check"], ["--dry-run"]], ids=["check", "dry-run"])
def test_checking_starts_no_worker(job, subcommand):
    job.launch("--format", "json", subcommand=subcommand)
    assert (job.exit_code(), job.attempts()) == (0, 0)
    assert [worker["rank"] for node in job.nodes for worker in json.loads(node.output)["workers"]] == [0, 1]


@pytest.mark.parametrize(("is_faulty", "exit_code"), [(False, 0), (True, 69)], ids=["healthy", "faulty"])
def test_the_smoke_test_runs_on_the_gpus_of_each_node(job, is_faulty, exit_code):
    job.launch("--smoke", subcommand=["check"], command=NOT_PYTHON, on_last_node={"miscomputes": is_faulty})
    # Outside SLURM, `check` does not wait for other nodes, so each has a result of its own.
    assert job.exits() == [0] * (job.node_count - 1) + [exit_code]
    assert ("error[smoke-" if is_faulty else "a kernel verified on") in job.nodes[-1].output


@pytest.mark.slow
def test_the_smoke_test_runs_an_all_reduce_on_each_node(job):
    job.launch("--smoke", "--cpu", "--nproc-per-node", subcommand=["check"], command=[2])
    assert job.exit_code() == 0
    assert all("gloo all-reduce" in node.output for node in job.nodes)


def listening_ports(box):
    connections = (connection for process in box.survivors() for connection in process.net_connections())
    return [connection.laddr.port for connection in connections if connection.status == psutil.CONN_LISTEN]


def test_only_a_multi_node_job_listens_on_a_port(job):
    job.launch()
    job.workers(2)
    assert bool(listening_ports(job.box)) == (job.node_count > 1)
    job.finish()
    assert job.exit_code() == 0


@pytest.mark.parametrize("job", [1], indirect=True, ids=["one-node"])
@pytest.mark.parametrize("backend", ["static", "c10d"])
def test_a_single_node_does_not_listen_on_the_rendezvous_port_that_it_is_given(job, backend):
    port = free_port()
    job.launch(*(job.static(0, nodes=1, port=port) if backend == "static" else job.c10d(nodes=1, port=port)))
    job.workers(2)
    assert listening_ports(job.box) == []
    job.finish()
    assert job.exit_code() == 0
