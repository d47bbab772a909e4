"""Tasks of `srun` share one log, so only one of them prints. These tests set SLURM's variables by hand."""

import json
import socket

from nodes.fake_clock import FakeClock
from support.driver import standin

HOSTS = ["localhost", "node-b", "node-c"]


def task(job, number, nodes=3):
    """The reserved port is used as the job id, because no concurrent test has the same number."""
    variables = {"JOB_ID": job.port, "STEP_ID": 0, "NODEID": number, "PROCID": number, "LOCALID": 0}
    variables.update(dict.fromkeys(["NNODES", "JOB_NUM_NODES", "STEP_NUM_NODES", "STEP_NUM_TASKS"], nodes))
    variables.update(dict.fromkeys(["JOB_NODELIST", "STEP_NODELIST"], ",".join(HOSTS[:nodes])))
    variables.update(dict.fromkeys(["TASKS_PER_NODE", "STEP_TASKS_PER_NODE"], f"1(x{nodes})"))
    slurm = {f"SLURM_{name}": value for name, value in variables.items()}
    return {**slurm, "SLURMD_NODENAME": HOSTS[number]}


def srun(job, *args, nodes=3, env=None, faults=None, **options):
    for number in range(nodes):
        variables = {**task(job, number, nodes), **(env or {})}
        job.start(*args, env=variables, driver=(faults or {}).get(number), **options)


def log(job):
    return "".join(node.output for node in job.nodes)


def test_a_finding_of_all_nodes_is_printed_once(job):
    job.finish()
    srun(job, env={"CUDA_LAUNCH_BLOCKING": "1"})
    assert job.exits() == [0, 0, 0]
    assert log(job).count("3 in all on 3 nodes") == 1
    assert log(job).count("on localhost, node-b, node-c: ") == 1


def test_a_bad_node_is_named_once(job):
    srun(job, faults={1: {"init": 802}})
    assert job.exits() == [69, 69, 69]
    assert log(job).count("error[") == log(job).count("on node-b: ") == 1
    assert log(job).count("--exclude=node-b`") == 1


def test_a_failure_is_reported_once(job):
    srun(job)
    job.workers(3)
    job.execute(2, "sys.exit(6)")
    assert job.exits() == [6, 6, 6]
    assert log(job).count("rank 2 on node-c") == 1


def test_a_dead_coordinator_is_reported_once(job):
    clock = FakeClock(job.box)
    srun(job, env=clock.env)
    job.workers(3)
    job.nodes[0].process.kill()
    job.nodes[0].exit()
    clock.advance(3, job.nodes[1:])
    assert job.exits()[1:] == [69, 69]
    assert log(job).count("the launcher on localhost died") == 1


def test_missing_nodes_are_named_by_host(job):
    for number in (0, 2):
        job.start("--rdzv-conf=timeout=5", env=task(job, number))
    assert job.exits() == [78, 78]
    assert log(job).count("node-b did not join") == 1


def test_check_prints_one_report_for_all_nodes(job):
    srun(job, "check", "--format=json", faults={2: {"init": 802}})
    assert job.exits() == [69, 69, 69]
    report = json.loads(log(job))
    assert [(node["host"], len(node["gpus"])) for node in report["nodes"]] == list(zip(HOSTS, [1, 1, 0]))
    assert [finding["node"] for finding in report["findings"] if finding["severity"] == "error"] == ["node-c"]


def test_smoke_tries_every_nodes_gpus(job):
    srun(job, "check", "--smoke", faults={1: {"miscomputes": True}})
    assert job.exits() == [69, 69, 69]
    assert log(job).count("error[smoke-gpu-failed]: on node-b") == 1


def test_smoke_runs_one_all_reduce_over_all_nodes(job):
    srun(job, "check", "--smoke", "--cpu", nodes=2)
    assert job.exits() == [0, 0]
    assert log(job).count("verified on 2 ranks") == 1


def test_another_port_is_used_if_the_default_port_is_taken(job):
    plan = job.box.run("--dry-run", "--format=json", "worker.py", env={**standin(1), **task(job, 0)})
    first_choice = int(json.loads(plan.stdout)["workers"][0]["variables"]["MASTER_PORT"])
    job.finish()
    with socket.create_server(("127.0.0.1", first_choice)):
        srun(job)
        assert job.exits() == [0, 0, 0]
