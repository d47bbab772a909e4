"""Each test here runs over gloo, and over NCCL if there is a GPU."""

import contextlib
import json
from pathlib import Path

import pytest
from support import nodes, shared_gpu

SCRIPT = Path(__file__).with_name("job_script.py").read_text()


class CollectiveJob(nodes.Job):
    """The four ranks of job_script.py, under one launcher or two."""

    def __init__(self, box, backend):
        super().__init__(box)
        self.backend = backend
        if backend == "nccl":
            shared_gpu.write_script(box, "train.py", SCRIPT)
        else:
            box.write("train.py", SCRIPT)

    def launch(self, scenario, *flags, launchers=1, **env):
        for node in range(launchers):
            place = self.static(node, launchers) if launchers > 1 else []
            device = shared_gpu.ALLOW_SHARING if self.backend == "nccl" else ["--cpu"]
            options = [*place, *device, "--nproc-per-node", 4 // launchers, "--report", f"report{node}.json"]
            log = self.box.path / f"node{node}.log"
            with log.open("w") as file:
                process = self.box.start(
                    *options, *flags, "train.py", self.backend, scenario,
                    env={"GLOO_SOCKET_IFNAME": "lo", **env}, stdout=file, stderr=file,
                )  # fmt: skip
            self.nodes.append(nodes.Node(process, log))

    def result(self):
        """The report, after checking that all launchers agree, and that it is some launcher's last lines."""
        codes = self.exits()
        first, *others = (json.loads(file.read_text()) for file in sorted(self.box.path.glob("report*.json")))
        assert set(codes) == {first["exit_code"]}
        for report in others:
            assert (report["failure"] or {}).get("collective") == (first["failure"] or {}).get("collective")
        if first["failure"]:
            reports = [first, *others]
            assert any(node.output.endswith(own["failure_text"]) for node, own in zip(self.nodes, reports))
        return first


@pytest.fixture(params=["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def job(box, request):
    with contextlib.closing(CollectiveJob(box, request.param)) as job:
        yield job
