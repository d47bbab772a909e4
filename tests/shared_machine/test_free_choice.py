"""Which GPUs `--gpu-ids free` takes."""

import pytest
from support.driver import exit_and_codes, gpu_uuid, words
from support.shared_machine import ENDED_PID, FREE, busy, chosen

TWO = ["--nproc-per-node", 2]
TOO_FEW = (69, ["too-few-free-gpus"])

# The machine, the options, the inherited mask, and the workers' mask.
CHOICES = {
    "all of an idle machine": ({}, [], None, "0,1,2,3"),
    "all that are free": (busy(0, 2), [], None, "1,3"),
    "as many as asked for": (busy(0), TWO, None, "1,2"),
    "accelerate's count": (busy(1), ["--num_processes", 2], None, "0,2"),
    "fit": (busy(0), ["--nproc-per-node", 8, "--fit"], None, "1,2,3"),
    "within the inherited mask, in its order": (busy(2), [], "3,2,0", "3,0"),
    "memory without a listed process": ({"used_mib": {0: 9000}}, TWO, None, "1,2"),
    "pages that a GH200 keeps": ({"used_mib": {0: 9000}, "numa_node": 1}, TWO, None, "0,1"),
    "a desktop": ({"display": {0: 1}, "used_mib": {0: 1500}, "processes": {0: "1:260"}}, [], None, "0,1,2,3"),
    "the desktop's GPU last": ({"display": {0: 1}, "used_mib": {0: 1500}}, TWO, None, "1,2"),
    "a large graphics program": ({"display": {0: 1}, "used_mib": {0: 20000}}, [], None, "1,2,3"),
    "a faulty GPU": ({"recovery_action": {0: 1}}, TWO, None, "1,2"),
    "a GPU that allows no process": ({"compute_mode": {1: 2}}, [], None, "0,2,3"),
    "a GPU without readings": ({"query": {0: 3}}, [], None, "1,2,3"),
    "assumed GPUs": ({}, ["--assume-gpus", 2], None, "0,1"),
    "CPUs": (busy(0, 1, 2, 3), ["--cpu"], None, ""),
}


@pytest.mark.parametrize("case", CHOICES)
def test_the_choice(machine, case):
    settings, flags, inherited, expected = CHOICES[case]
    machine.install(**settings)
    report = machine.check(*FREE, *flags, env={"CUDA_VISIBLE_DEVICES": inherited})
    assert (exit_and_codes(report), chosen(report)) == ((0, []), expected)


def test_a_mask_of_uuids_stays_one(machine):
    machine.install(**busy(1))
    uuids = [gpu_uuid(gpu, machine.host) for gpu in (1, 3)]
    assert chosen(machine.check(*FREE, env={"CUDA_VISIBLE_DEVICES": ",".join(uuids)})) == uuids[1]


@pytest.mark.parametrize("value", ["free", "FREE"])
def test_a_config_can_ask_for_free_gpus(machine, box, value):
    machine.install(**busy(0))
    box.write("job.yaml", f"distributed_type: MULTI_GPU\nnum_processes: 2\ngpu_ids: {value}\n")
    report = machine.check("--config_file", "job.yaml")
    assert (exit_and_codes(report), chosen(report)) == ((0, []), "1,2")


@pytest.mark.parametrize("flags", [[], ["--standalone", "--max-restarts", 1], ["--virtual-local-rank"]])
def test_workers_get_what_they_would_get_from_a_list(machine, box, flags):
    def workers(gpu_ids):
        same = [*TWO, *flags, "--rdzv-id", "job", "--gpu-ids", gpu_ids]
        found = machine.dry_run(*same, "train.py", "--gpu-ids", "free", "gpu_ids=free")["workers"]
        for worker in found:
            # These two are new in each launch.
            del worker["variables"]["MASTER_PORT"], worker["variables"]["TORCHELASTIC_RUN_ID"]
        return found

    machine.install(**busy(0, 2))
    box.write("train.py", "")
    assert workers("free") == workers("1,3")
    assert workers("free")[1]["command"][-3:] == ["--gpu-ids", "free", "gpu_ids=free"]


def test_arguments_of_the_script_choose_nothing(machine, box):
    machine.install(**busy(0))
    box.write("train.py", "")
    assert chosen(machine.dry_run("train.py", *FREE, "--wait-for-gpus", "1h", "gpu_ids=free")) == "0,1,2,3"


def test_too_few_is_a_refusal_that_names_the_users(machine):
    process = machine.gpu_process()
    machine.install(processes={0: f"{process.pid}:700", 2: f"{ENDED_PID}:900"}, compute_mode={2: 3})
    report = machine.check(*FREE, "--nproc-per-node", 3, "--strict")
    assert exit_and_codes(report) == TOO_FEW
    assert f"needs 3 GPUs, but 2 of 4 are free; GPU 0: pid {process.pid} (sleep, user " in words(report)
    assert f"GPU 2: pid {ENDED_PID} (900 MiB)" in words(report)
    assert "--wait-for-gpus" in words(report) and "--fit" in words(report)


def test_a_job_without_a_count_needs_one_gpu(machine):
    machine.install(**busy(0, 1, 2, 3))
    report = machine.check(*FREE)
    assert exit_and_codes(report) == TOO_FEW
    assert "needs 1 GPU, but 0 of 4 are free; GPUs 0-3: pid" in words(report)
    assert "--fit" not in words(report)


def test_if_too_few_are_allowed_the_free_gpus_come_first(machine):
    machine.install(**busy(0, 1, 2))
    report = machine.check(*FREE, *TWO, "--allow", "too-few-free-gpus")
    assert (exit_and_codes(report), chosen(report)) == ((0, ["gpu-busy"]), "0,3")


@pytest.mark.parametrize(
    ("settings", "flags", "inherited", "expected"),
    [
        ({}, ["--nproc-per-node", 5], None, (78, ["too-few-gpus"])),
        ({}, [], "0-3", (78, ["mask-misread"])),
        ({}, [], "", (78, ["gpus-hidden"])),
        ({"recovery_action": {0: 1}}, ["--nproc-per-node", 4], None, (69, ["gpu-needs-reset"])),
        ({"lost": {3: True}}, ["--nproc-per-node", 4], None, (69, ["gpu-lost"])),
    ],
)
def test_other_problems_keep_their_findings(machine, settings, flags, inherited, expected):
    machine.install(**settings)
    assert exit_and_codes(machine.check(*FREE, *flags, env={"CUDA_VISIBLE_DEVICES": inherited})) == expected


def test_a_faulty_gpu_that_is_left_out_gets_a_note(machine):
    machine.install(recovery_action={0: 1})
    [note] = machine.check(*FREE)["findings"]
    assert (note["code"], note["severity"]) == ("gpu-needs-reset", "note")
    assert "on GPU 0, so the job takes other GPUs" in note["message"]


def test_a_mig_instance_is_taken_for_one_worker(machine):
    machine.install(gpus=1, mig=3, **busy(0))
    instances = [gpu_uuid(0, machine.host, mig) for mig in range(3)]
    assert machine.start(*FREE).mask() == instances[1]
    report = machine.check(*FREE, "--nproc-per-node", 1)
    assert (exit_and_codes(report), chosen(report)) == ((0, []), instances[2])
    report = machine.check(*FREE, env={"CUDA_VISIBLE_DEVICES": ",".join(instances[:2])})
    assert exit_and_codes(report) == TOO_FEW
    assert f"{instances[1]}: claimed by gpulaunch" in words(report)


def test_several_workers_get_whole_gpus_beside_mig(machine):
    machine.install(gpus=3, mig={0: 2})
    report = machine.check(*FREE)
    whole = ",".join(gpu_uuid(gpu, machine.host) for gpu in (1, 2))
    assert (exit_and_codes(report), chosen(report)) == ((0, []), whole)


def test_waiting_needs_free(machine):
    assert exit_and_codes(machine.check("--wait-for-gpus", "1m")) == (2, ["wait-needs-free-gpus"])


@pytest.mark.no_driver
def test_free_gpus_are_not_replaced_by_cpus(box):
    assert box.run(*TWO, "--dry-run", "--", "true").returncode == 0
    assert box.run(*FREE, *TWO, "--dry-run", "--", "true").returncode == 69
