"""The workers of an `accelerate launch` command get the same variables and arguments under gpulaunch."""

from pathlib import Path

import pytest
import yaml
from support import BINARY, ROOT
from support.comparison import assert_alike
from support.sandbox import free_port

WORKER = "--main_process_port PORT --no_python ./worker.sh --mixed_precision no"

FSDP = "distributed_type: FSDP\nnum_processes: 2\n"
DEEPSPEED = "distributed_type: DEEPSPEED\nnum_processes: 2\n"
MULTI_GPU = "distributed_type: MULTI_GPU\nnum_processes: 2\n"
SINGLE = "distributed_type: 'NO'\n"
PARALLELISM = "parallelism_config: {parallelism_config_cp_size: 2, parallelism_config_sp_size: 2}\n"

FLAGS = [
    "",
    "--mixed_precision bf16",
    "--num_processes 1",
    "--num-processes=3 --num_cpu_threads_per_process 4 --debug",
    "--multi_gpu --num_processes 2 --gpu_ids 3,1 --enable_cpu_affinity --same_network",
    "--num_processes 2 --tee 3 --role r --max_restarts 2 --monitor_interval 0.05 --log_dir logs -q",
    "--num_processes 2 --num_machines 1 --machine_rank 1 --main_process_ip 127.0.0.9",
    "--num_processes 2 --dynamo_backend inductor --dynamo_mode max-autotune --dynamo_use_dynamic",
    "--num_processes 2 --use_fsdp --fsdp_offload_params True --fsdp_sharding_strategy 2 --use_megatron_lm",
    "--num_processes 1 --use_fsdp --fsdp_version 2 --use_parallelism_config --parallelism_config_tp_size 2",
    "--num_processes 1 --use_deepspeed --zero_stage 3 --gradient_clipping 1 --num_cpu_threads_per_process 3",
    "--num_processes 2 --use_megatron_lm --megatron_lm_eod_mask_loss false --megatron_lm_hidden_dropout 1e-5",
    "--num_processes 2 --mixed_precision fp8 --fp8_pad_inner_dim no --fp8_override_linear_precision y,n,y",
    "--cpu",
    "OMP_NUM_THREADS=5 ACCELERATE_MIXED_PRECISION=fp16 --num_processes 2",
    "PYTHONPATH=/a::/b --num_processes 2 --use_deepspeed",
]

CONFIGS = [
    (SINGLE + "gpu_ids: '2'\ndebug: true", ""),
    (SINGLE + "use_cpu: true", ""),
    (SINGLE + "mixed_precision: bf16", "--cpu"),
    (SINGLE + PARALLELISM, "--num_processes 4"),
    (SINGLE + "use_cpu: true", "--multi_gpu --num_processes 2"),
    (MULTI_GPU + "fp16: true\ndynamo_backend: eager\ndynamo_config: {dynamo_mode: max-autotune}", ""),
    (MULTI_GPU + "dynamo_config: {backend: inductor, use_fullgraph: yes, use_dynamic: off}", ""),
    (MULTI_GPU + "gpu_ids: 1,2\nenable_cpu_affinity: true\nrdzv_backend: c10d\nsame_network: true", ""),
    (MULTI_GPU + "mixed_precision: FP16", "--mixed_precision bf16 --num_processes 3"),
    (MULTI_GPU + "mixed_precision: fp8\nfp8_config: {backend: TE, margin: 010, amax_history_length: 8}", ""),
    (FSDP + "fsdp_config: {min_num_params: 1_000, offload_params: 'yes', ignored_modules: [a, b]}", ""),
    (FSDP + "fsdp_config: {fsdp_version: 2, use_orig_params: no}", "--fsdp_version 1"),
    (FSDP + "fsdp_config: {fsdp_version: 2}\n" + PARALLELISM, ""),
    (FSDP + "fsdp_config: {fsdp_version: 2}\n" + PARALLELISM, "--use_fsdp"),
    (FSDP + "fsdp_config: {fsdp_version: 2}", "--multi_gpu"),
    (DEEPSPEED + "deepspeed_config: {deepspeed_config_file: ds.json, zero3_init_flag: true}", ""),
    (DEEPSPEED + "mixed_precision: bf16\ndynamo_config: {backend: inductor}\n" + PARALLELISM, ""),
    (
        DEEPSPEED + "deepspeed_config: {zero_stage: 1, Colour: red, gradient_clipping: auto, zero_stage: 2}",
        "",
    ),
    (DEEPSPEED + "deepspeed_config: {mixed_precision: bf16, offload_param_nvme_path: /n}", "--zero_stage 3"),
    (
        DEEPSPEED + "deepspeed_config: {zero_stage: 1, <<: [{gradient_clipping: 2}, {zero3_init_flag: on}]}",
        "",
    ),
]

# The flags that make accelerate pass each group of settings to the workers.
GROUPS = {
    "--use_fsdp --use_megatron_lm": ("--fsdp_", "--megatron_lm_", "--dynamo_"),
    "--use_deepspeed": ("--zero", "--offload_", "--gradient_", "--deepspeed_moe"),
    "--use_fsdp --fsdp_version 2 --use_parallelism_config --mixed_precision fp8": (
        "--parallelism_",
        "--fp8_",
    ),
}


@pytest.mark.parametrize("flags", FLAGS)
def test_flags_without_a_config(comparison, flags):
    # The port is given with an accelerate flag, so even the empty case is recognised as an accelerate job.
    comparison.assert_same("accelerate", comparison.command(f"{flags} {WORKER}"))


@pytest.mark.parametrize(("config", "flags"), CONFIGS)
def test_flags_override_a_config(comparison, box, config, flags):
    box.write("c.yaml", config)
    box.write("ds.json", "{}")
    comparison.assert_same("accelerate", comparison.command(f"--config_file c.yaml {flags} {WORKER}"))


@pytest.mark.parametrize("selectors", GROUPS)
def test_every_flag_of_a_group_at_once(comparison, reference_launchers, selectors):
    samples = {"--fp8_override_linear_precision": "1,0,1", "--dynamo_backend": "eager"}
    samples |= {"--parallelism_config_cp_size": "2", "--parallelism_config_sp_size": "2"}
    flags = {
        name: value
        for name, value in reference_launchers.flags["accelerate"].items()
        if name.startswith(GROUPS[selectors])
    }
    typed = " ".join(
        f"{name} {samples.get(name, value or '')}" for name, value in flags.items() if "_" in name
    )
    comparison.assert_same(
        "accelerate", comparison.command(f"--num_processes 1 {selectors} {typed} {WORKER}")
    )


@pytest.mark.parametrize("name", ["single_gpu", "multi_gpu", "fsdp", "deepspeed"])
def test_our_configs(comparison, name):
    line = f"--config_file {ROOT}/configs/{name}.yaml --strict {WORKER}"
    ours = comparison.ours(command := comparison.command(line))
    # Only accelerate needs an explicit count.
    command[command.index("--strict")] = f"--num_processes={len(ours)}"
    assert len(ours) == (1 if name == "single_gpu" else comparison.gpus)
    assert_alike(ours, comparison.theirs("accelerate", command))


@pytest.mark.parametrize(("name", "count"), [("multi_node", 16), ("deepspeed", 5)])
def test_our_configs_on_two_machines(comparison, name, count):
    comparison.gpus = 8
    flags = "--num_machines 2 --num_processes 5" if name == "deepspeed" else ""
    shared = comparison.command(
        f"--config_file {ROOT}/configs/{name}.yaml {flags} --main_process_ip 127.0.0.1 {WORKER}"
    )
    workers = comparison.assert_same("accelerate", *(["--machine_rank", rank, *shared] for rank in (0, 1)))
    assert len(workers) == count // 2 * 2


def test_our_cpu_config_starts_the_ranks_for_which_accelerate_needs_mpirun(comparison):
    comparison.gpus = 0
    command = comparison.command(f"--config_file {ROOT}/configs/cpu.yaml {WORKER}")
    ours = comparison.ours(command)
    assert [(worker["RANK"], worker["WORLD_SIZE"]) for worker in ours] == [("0", "2"), ("1", "2")]
    assert_ranks_of(ours, *comparison.theirs("accelerate", command))


def assert_ranks_of(ours, process):
    """Each gpulaunch rank has every variable that accelerate gives to its single CPU process."""
    for worker in ours:
        assert_alike(
            [worker], [{**process, "ACCELERATE_USE_CPU": "True"}], apart_from=worker.keys() - process.keys()
        )


@pytest.mark.parametrize("target", ["worker.py -- --x '${local_rank}'", "-m worker --config_file mine.yaml"])
@pytest.mark.parametrize("count", [1, 2])
def test_python_targets(comparison, count, target):
    comparison.assert_same(
        "accelerate", comparison.command(f"--num_processes {count} --main_process_port PORT {target}")
    )


def test_the_default_config_under_accelerates_name(comparison, box):
    box.write("hf/accelerate/default_config.yaml", f"{FSDP}main_process_port: {free_port()}")
    comparison.env |= {"HF_HOME": str(box.path / "hf"), "PET_ROLE": "pet", "PET_NPROC_PER_NODE": "3"}
    (box.path / "accelerate").symlink_to(BINARY)
    ours = comparison.ours(["launch", "worker.py"], program=box.path / "accelerate")
    assert ours[0]["ACCELERATE_USE_FSDP"] == "true"
    assert_alike(ours, comparison.theirs("accelerate", ["worker.py"]))


@pytest.mark.parametrize(("driver", "disabled"), [("535.104.05", "1"), ("550.40.07", None)])
def test_rtx_40_cards(comparison, box, driver, disabled):
    comparison.hardware = {"model": "NVIDIA GeForce RTX 4090", "driver_version": driver}
    answer = f'case "$1" in *name) echo "2, RTX 4090"; echo "2, RTX 4090";; *) echo {driver};; esac'
    box.write("bin/nvidia-smi", f"#!/bin/sh\n{answer}\n", executable=True)
    comparison.env["PATH"] = f"{box.path / 'bin'}:{box.env['PATH']}"
    workers = comparison.assert_same("accelerate", comparison.command(f"--num_processes 2 {WORKER}"))
    assert workers[0].get("NCCL_P2P_DISABLE") == disabled


# Other people's configs, if they exist in a directory above the checkout.
CORPUS = next(filter(Path.is_dir, (up / "shared/corpus/accelerate-configs" for up in ROOT.parents)), None)
FILES = sorted(CORPUS.glob("*/*")) if CORPUS else []
ACCEPTED_MISTAKES = ("had unknown keys", "'bool' object is not subscriptable")


@pytest.mark.parametrize("file", FILES, ids=lambda file: str(file.relative_to(CORPUS)))
def test_other_peoples_configs(comparison, box, file):
    config = yaml.safe_load(file.read_text())
    comparison.gpus = 16
    # Some configs name their owners' hosts, so force every job to use only this host.
    flags = "--main_process_ip 127.0.0.1 --num_machines 1 --machine_rank 0"
    if config.get("num_processes") is None and config["distributed_type"] not in ("NO", False):
        flags += " --num_processes 2"
    if deepspeed_file := (config.get("deepspeed_config") or {}).get("deepspeed_config_file"):
        flags += f" --deepspeed_config_file {box.write(Path(deepspeed_file).name, '{}')}"
    command = comparison.command(f"--config_file {file} {flags} {WORKER}")

    is_other_platform = config["distributed_type"] == "MULTI_XPU" or config.get("ec2_instance_type")
    if is_other_platform or (config.get("mpirun_config") or {}).get("mpirun_hostfile"):
        report = box.check(*command)
        assert report["exit"] == 78
        assert {"unsupported-platform", "unsupported-launcher"} & set(report["codes"])
        return

    ours, theirs = comparison.ours(command), comparison.theirs("accelerate", command)
    if theirs is None:
        # accelerate refuses some mistakes that gpulaunch accepts.
        assert ours
        assert any(cause in (box.path / "theirs.log").read_text() for cause in ACCEPTED_MISTAKES)
    elif config["distributed_type"] == "MULTI_CPU":
        assert_ranks_of(ours, *theirs)
    else:
        # accelerate splits `(false, false, false)` into characters, which makes its workers fail.
        is_split = theirs[0].get("ACCELERATE_FP8_OVERRIDE_FPROP") == "("
        overrides = [f"ACCELERATE_FP8_OVERRIDE_{step}" for step in ("FPROP", "DGRAD", "WGRAD")]
        assert_alike(ours, theirs, apart_from=overrides if is_split else ())
