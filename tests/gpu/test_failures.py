"""Real CUDA errors get the correct failure report."""

import json
import shlex

import pytest

pytestmark = pytest.mark.gpu

BAD_LABEL = """
import torch
model = torch.nn.Linear(4, 3)
logits, labels = torch.randn(4, 3, device="cuda"), torch.tensor([0, 1, 7, 2], device="cuda")
loss = torch.nn.functional.cross_entropy(logits, labels)
model.to("cuda")
"""

CUDA_IN_A_LOADER = """
import torch
class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 4
    def __getitem__(self, index):
        return torch.ones(2, device="cuda")
torch.ones(1, device="cuda")
list(torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context="fork"))
"""


def failure_of(box, *arguments):
    result = box.run(*arguments)
    report = json.loads((box.path / "report.json").read_text())
    print(result.stderr)
    assert result.returncode == 1 and result.stderr.endswith(report["failure_text"])
    return report["failure"]


def launch(box, script):
    box.write("train.py", script)
    return failure_of(box, "--nproc-per-node", 1, "--report", "report.json", "--", "python", "train.py")


def test_a_label_out_of_range_is_diagnosed_and_the_rerun_names_its_line(box):
    failure = launch(box, BAD_LABEL)
    assert (failure["cause"]["code"], failure["fault"], failure["frame"]["line"]) == (
        "device-assert",
        "job",
        5,
    )
    assert "n_classes" in failure["evidence"] and "the job, not the node" in failure["verdict"]
    blocking = failure_of(box, *shlex.split(failure["rerun"])[1:])
    assert (blocking["cause"]["code"], blocking["frame"]["line"], blocking["rerun"]) == (
        "device-assert",
        4,
        None,
    )


@pytest.mark.parametrize(
    "statement, cause",
    [("torch.empty(1 << 40, device='cuda')", "cuda-oom"), ("torch.cuda.set_device(63)", "invalid-device")],
)
def test_a_synchronous_error_is_reported_with_its_line(box, statement, cause):
    failure = launch(box, f"import torch\n{statement}\n")
    assert (failure["cause"]["code"], failure["frame"]["source"]) == (cause, statement)


def test_cuda_in_a_loader_worker(box):
    failure = launch(box, CUDA_IN_A_LOADER)
    assert (failure["cause"]["code"], failure["frame"]["line"]) == ("cuda-in-fork", 6)
    assert any(note.endswith("train.py:7") for note in failure["notes"])
