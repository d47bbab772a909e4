"""Tests of config files with the real binary."""

import pytest
from support import BINARY
from support.driver import standin
from support.sandbox import free_port

CONFIG = "distributed_type: MULTI_CPU\nnum_processes: 2\nmixed_precision: bf16\n"
SHOW = ("--", "sh", "-c", "echo $WORLD_SIZE $ACCELERATE_MIXED_PRECISION")


def test_a_config_can_come_from_a_command(box):
    script = '"$0" --config_file <(printf %s "$1") "${@:2}"'
    result = box.run("-c", script, BINARY, CONFIG, *SHOW, program="bash")
    assert result.stdout == "2 bf16\n" * 2, result.stderr


def test_a_config_saved_by_powershell(box):
    (box.path / "c.yaml").write_bytes(CONFIG.replace("\n", "\r\n").encode("utf-16"))
    assert box.run("--config_file", "c.yaml", *SHOW).stdout == "2 bf16\n" * 2


@pytest.mark.parametrize(
    ("path", "code", "words"),
    [
        ("missing.yaml", "config-unreadable", "missing.yaml"),
        ("/dev/zero", "config-unreadable", "1 MiB"),
        ("tabs.yaml", "config-invalid", "tabs.yaml:5"),
        ("count.yaml", "config-invalid", "count.yaml:4"),
    ],
)
def test_a_bad_config_stops_the_launch(box, path, code, words):
    box.write("tabs.yaml", CONFIG + "fsdp_config:\n\tfsdp_version: 2\n")
    box.write("count.yaml", CONFIG + "num_machines: two\n")
    result = box.run("--config_file", path, *SHOW)
    assert (result.returncode, result.stdout) == (78, "")
    assert code in result.stderr and words in result.stderr


@pytest.mark.parametrize(("version", "codes"), [("1.5.2", ["accelerate-too-old"]), ("1.6.0", [])])
def test_fsdp_2_needs_an_accelerate_that_supports_it(box, version, codes):
    box.write(f"old/accelerate-{version}.dist-info/METADATA", f"Name: accelerate\nVersion: {version}\n")
    box.write("old/accelerate/__init__.py", "")
    box.write("train.py", "")
    flags = ("--use_fsdp", "--fsdp_version", 2, "train.py")
    report = box.check(*flags, env={**standin(gpus=2), "PYTHONPATH": box.path / "old"})
    assert [code for code in report["codes"] if code.startswith("accelerate")] == codes


def test_flags_that_override_a_single_process_config_keep_their_port(box):
    box.write("c.yaml", "distributed_type: 'NO'\nuse_cpu: true\nnum_processes: 8\n")
    port = free_port()
    flags = ("--config_file", "c.yaml", "--nproc-per-node", 2, "--master-port", port)
    assert box.run(*flags, "--", "printenv", "MASTER_PORT").stdout == f"{port}\n" * 2


def check_config(box, text, *options):
    box.write("c.yaml", text)
    return box.check("--config_file", "c.yaml", *options, "--", "true", env=standin(2))


@pytest.mark.parametrize(
    "text",
    [
        "distributed_type: MULTI_GPU\nmain_process_ip: None\nmain_process_port: None\nmachine_rank: ''",
        "distributed_type: MULTI_GPU\nnum_machines: 1\nmachine_rank: $RANK",
        "distributed_type: 'NO'\nmain_process_port: $PORT\nmachine_rank: $RANK",
    ],
)
def test_a_placeholder_that_the_job_does_not_use_is_ignored(box, text):
    report = check_config(box, text)
    assert (report["exit"], report["codes"]) == (0, [])


@pytest.mark.parametrize("line", ["main_process_port: $PORT", "machine_rank: $RANK", "mixed_precision: None"])
def test_a_placeholder_that_the_job_needs_is_refused(box, line):
    report = check_config(
        box, f"distributed_type: MULTI_GPU\nnum_machines: 2\n{line}", "--main_process_ip", "127.0.0.1"
    )
    assert (report["exit"], report["codes"]) == (78, ["config-invalid"])


def test_on_one_machine_a_configs_address_is_not_used_with_torchruns_port(box):
    text = "distributed_type: MULTI_GPU\nmain_process_ip: 127.0.0.9"
    worker = check_config(box, text, "--master-port", free_port())["workers"][0]
    assert "127.0.0.9" not in str(worker) and "127.0.0.1" in str(worker["variables"]["MASTER_ADDR"])


def test_torchruns_count_overrides_a_single_process_config(box):
    report = check_config(box, "distributed_type: 'NO'\nnum_processes: 8", "--nproc_per_node", 2)
    assert (report["codes"], len(report["workers"])) == ([], 2)


def test_machine_rank_applies_if_torchruns_flag_gives_the_nodes(box):
    text = "distributed_type: MULTI_GPU\nnum_machines: 1"
    nodes = ["--nnodes", 2, "--master_addr", "127.0.0.1", "--machine_rank"]
    assert check_config(box, text, *nodes, 1)["codes"] == []
    assert check_config(box, text, *nodes, 2)["codes"] == ["node-rank-out-of-range"]


def test_an_empty_path_is_reported_as_empty(box):
    (finding,) = box.check("--cpu", "--config_file", "")["findings"]
    assert finding["message"] == "`--config_file` is empty"
