"""Options and variables that describe several nodes without a scheduler."""

import pytest
from support.sandbox import free_port

PRINT_RANK = ["--", "sh", "-c", "echo $RANK/$WORLD_SIZE $MASTER_PORT"]


def test_kubeflows_variables_form_one_job(box):
    port = free_port()
    shared = {
        "PET_NNODES": 2,
        "PET_NPROC_PER_NODE": 1,
        "PET_MASTER_ADDR": "127.0.0.1",
        "PET_MASTER_PORT": port,
    }
    # Kubeflow also sets the workers' own variables, which count pods.
    pods = [{**shared, "PET_NODE_RANK": rank, "RANK": rank, "WORLD_SIZE": 2} for rank in range(2)]
    launchers = [box.start("--cpu", *PRINT_RANK, env=pod) for pod in pods]
    assert [launcher.communicate()[0] for launcher in launchers] == [f"0/2 {port}\n", f"1/2 {port}\n"]


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ("--standalone --nnodes=2", "nodes-cannot-meet"),
        ("--nnodes=2 --rdzv-backend=c10d --rdzv-endpoint=localhost:0", "nodes-cannot-meet"),
        ("--nnodes=2 --node-rank=2 --master-addr=127.0.0.1", "node-rank-out-of-range"),
    ],
)
def test_contradictions_are_refused_without_waiting(box, options, code):
    result = box.run("--cpu", *options.split(), *PRINT_RANK)
    assert (result.returncode, result.stdout) == (78, "")
    assert code in result.stderr
