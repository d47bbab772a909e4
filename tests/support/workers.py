"""Small workers, and functions that read their output."""

import json
import re

# Prints the worker's environment at exec, before Python or the guard could change it.
SHOW = """
import json, sys
with open("/proc/self/environ") as file:
    env = dict(entry.split("=", 1) for entry in file.read().split("\\0") if entry)
print(json.dumps({"env": env, "argv": sys.argv[1:]}))
"""


def shown(result):
    """The environment and arguments of each worker that ran SHOW, by rank."""
    assert result.returncode == 0, result.stderr
    workers = [json.loads(line) for line in result.stdout.splitlines()]
    return sorted(workers, key=lambda worker: int(worker["env"].get("RANK", 0)))


def assert_trained(result, workers, backend):
    """Checks the output of one of the training examples."""
    assert result.returncode == 0, result.stderr
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", result.stdout)]
    assert losses[-1] < losses[0] / 100
    assert f"trained with {workers} workers over {backend}" in result.stdout
