"""Real training on one GPU gives the same losses under gpulaunch as under torchrun or accelerate."""

import importlib.util
import json
import sys

import pytest
from support import ROOT
from support.sandbox import free_port

pytestmark = pytest.mark.gpu

TRAINER = """
import json, sys
import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

set_seed(0)
shape = dict(hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4)
model = LlamaForCausalLM(LlamaConfig(vocab_size=64, attn_implementation="eager", **shape))
rows = [{"input_ids": row, "labels": row} for row in (torch.arange(32) + torch.arange(64)[:, None]) % 64]
arguments = TrainingArguments(
    "out", max_steps=12, learning_rate=3e-3, logging_steps=1, save_strategy="no", report_to=[],
    disable_tqdm=True, full_determinism=True,
)
trainer = Trainer(model=model, args=arguments, train_dataset=rows)
trainer.train()
setup = [trainer.accelerator.distributed_type.value, trainer.accelerator.mixed_precision]
losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
with open(sys.argv[1], "w") as file:
    json.dump({"setup": setup, "losses": losses}, file)
"""

ACCELERATOR = """
import json, sys
import torch
from accelerate import Accelerator
from transformers import LlamaConfig, LlamaForCausalLM, enable_full_determinism

accelerator = Accelerator()
enable_full_determinism(0)
shape = dict(hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4)
model = LlamaForCausalLM(LlamaConfig(vocab_size=64, attn_implementation="eager", **shape))
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=3e-3))
rows = ((torch.arange(32) + torch.arange(8)[:, None]) % 64).to(accelerator.device)
losses = []
for _ in range(12):
    loss = model(input_ids=rows, labels=rows, use_cache=False).loss
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
setup = [accelerator.distributed_type.value, accelerator.mixed_precision, accelerator.is_fsdp2]
with open(sys.argv[1], "w") as file:
    json.dump({"setup": setup, "losses": losses}, file)
accelerator.end_training()
"""

LIGHTNING = """
import json, sys
import lightning, torch

losses = []

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(16, 1)

    def training_step(self, batch):
        loss = torch.nn.functional.mse_loss(self.layer(batch), batch.sum(1, keepdim=True))
        losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

lightning.seed_everything(0)
trainer = lightning.Trainer(
    accelerator="gpu", devices=1, strategy="ddp", max_epochs=1, deterministic=True,
    logger=False, enable_checkpointing=False, enable_progress_bar=False,
)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(384, 16), batch_size=32))
with open(sys.argv[1], "w") as file:
    json.dump({"setup": [type(trainer.strategy.cluster_environment).__name__], "losses": losses}, file)
"""

ACCELERATE = "accelerate.commands.launch"
TORCHRUN = "torch.distributed.run"


def config(name):
    return ["--config_file", ROOT / f"configs/{name}.yaml", "--num_processes", 1, "--main_process_port"]


@pytest.mark.parametrize(
    ("package", "script", "module", "flags", "setup"),
    [
        ("transformers", TRAINER, ACCELERATE, config("single_gpu"), ["NO", "bf16"]),
        ("transformers", ACCELERATOR, ACCELERATE, config("fsdp"), ["FSDP", "bf16", True]),
        (
            "lightning",
            LIGHTNING,
            TORCHRUN,
            ["--nproc_per_node", 1, "--master_port"],
            ["TorchElasticEnvironment"],
        ),
    ],
    ids=["trainer-bf16", "fsdp", "lightning"],
)
def test_the_losses_are_the_same(box, package, script, module, flags, setup):
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"{package} is not installed")
    box.write("train.py", script)
    env = {"PYTHON_EXEC": sys.executable, "HF_HUB_OFFLINE": 1}
    launches = [
        box.start(*flags, free_port(), "train.py", "ours.json", env=env),
        box.start(
            "-m", module, *flags, free_port(), "train.py", "theirs.json", program=sys.executable, env=env
        ),
    ]
    errors = [launch.communicate(timeout=240)[1] for launch in launches]
    assert [launch.returncode for launch in launches] == [0, 0], "\n".join(errors)

    ours, theirs = (json.loads((box.path / f"{who}.json").read_text()) for who in ("ours", "theirs"))
    assert ours == theirs
    assert ours["setup"] == setup
    assert ours["losses"][-1] < ours["losses"][0]
