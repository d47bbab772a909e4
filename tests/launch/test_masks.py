import pytest
from support.driver import gpu_uuid, standin
from support.masks import ON_ONE_GPU, assert_mask_result
from support.workers import SHOW, shown


@pytest.mark.parametrize("mask, gpus, code, exit_code", ON_ONE_GPU)
def test_each_mask_gets_the_finding_that_matches_how_the_driver_reads_it(box, mask, gpus, code, exit_code):
    assert_mask_result(box, standin(1), mask, gpus, code, exit_code)


def masked(mask, gpus=4):
    return {**standin(gpus), "CUDA_VISIBLE_DEVICES": mask}


@pytest.mark.parametrize(
    "mask, corrected",
    [
        ("0-3", "0,1,2,3"),
        ("0 1", "0,1"),
        ("[0,1]", "0,1"),
        ('"2,3"', "2,3"),
        ("1,1,2", "1,2"),
        ("2,7,3", "2,3"),
        (gpu_uuid(1)[len("GPU-") :], gpu_uuid(1)),
    ],
)
def test_the_hint_contains_a_value_that_passes(box, mask, corrected):
    (finding,) = box.check(env=masked(mask))["findings"]
    assert finding["hint"] == f"use `CUDA_VISIBLE_DEVICES={corrected}`"
    assert box.check(env=masked(corrected))["findings"] == []


@pytest.mark.parametrize(
    "options, severities",
    [
        ([], ["error"]),
        (["--nproc-per-node", 2], ["warning"]),
        (["--num_processes", 3], ["error", "error"]),
        (["--fit"], ["warning"]),
    ],
)
def test_a_mask_with_a_missing_gpu_passes_only_if_enough_remain(box, options, severities):
    findings = box.check(*options, env=masked("2,3,4"))["findings"]
    assert [finding["severity"] for finding in findings] == severities


@pytest.mark.parametrize(
    "mask, given",
    [(" 3, 1,", "3,1"), ("0,1,2,9", "0,1,2"), (f"{gpu_uuid(3)},{gpu_uuid(0)[:9]}",) * 2],
)
def test_every_worker_gets_the_whole_verified_list(box, mask, given):
    workers = shown(box.run("--nproc-per-node", 2, "--", "python", "-c", SHOW, env=masked(mask)))
    assert [worker["env"]["CUDA_VISIBLE_DEVICES"] for worker in workers] == [given, given]


def test_gpu_ids_are_read_as_a_mask_and_reported_with_their_line(box):
    box.write("c.yaml", "distributed_type: MULTI_GPU\ngpu_ids: '[0,1]'\n")
    (finding,) = box.check("--config_file", "c.yaml", env=standin(4))["findings"]
    assert finding["source"] == {"kind": "file", "path": "c.yaml", "line": 2}
    assert 'gpu_ids: "0,1"' in finding["hint"]


@pytest.mark.parametrize(
    "inherited, ids, scheduler, expected",
    [
        ("2,3", "3", {"PBS_JOBID": 1}, []),
        (gpu_uuid(2), "2", {"PBS_JOBID": 1}, []),
        ("2,3", "0,1", {}, ["warning"]),
        ("2,3", "0,1", {"PBS_JOBID": 1}, ["error"]),
        (gpu_uuid(2), "0", {"LSB_JOBID": 1}, ["error"]),
    ],
)
def test_gpu_ids_are_compared_with_an_inherited_mask(box, inherited, ids, scheduler, expected):
    findings = box.check("--gpu_ids", ids, env={**masked(inherited), **scheduler})["findings"]
    assert [(f["code"], f["severity"]) for f in findings] == [("gpu-ids-outside-mask", s) for s in expected]


@pytest.mark.parametrize("mask", ["", "NoDevFiles", "7"])
def test_no_hint_offers_the_gpus_that_a_scheduler_did_not_allocate(box, mask):
    (finding,) = box.check(env={**masked(mask), "PBS_JOBID": 1})["findings"]
    assert finding["hint"].startswith("ask PBS for GPUs")


@pytest.mark.parametrize("mask, instance", [("[{1}]", 1), ("{0},{1}", 0)])
def test_a_mig_instance_that_the_driver_does_not_list_is_not_reported_as_missing(box, mask, instance):
    instances = [gpu_uuid(0, mig=number) for number in (0, 1)]
    findings = box.check(env={**standin(1, mig=2), "CUDA_VISIBLE_DEVICES": mask.format(*instances)})[
        "findings"
    ]
    hints = {finding["code"]: finding["hint"] for finding in findings if finding["code"].startswith("mask")}
    assert hints == {"mask-misread": f"use `CUDA_VISIBLE_DEVICES={instances[instance]}`"}


def test_a_prefix_of_several_uuids_is_not_offered_as_its_own_correction(box):
    (finding,) = box.check(env=masked("GPU-a"))["findings"]
    assert "GPU-a" not in finding["hint"]


def test_a_configs_short_list_is_reported_as_the_cause(box):
    box.write("c.yaml", "distributed_type: MULTI_GPU\ngpu_ids: 0\n")
    (finding,) = box.check("--config_file", "c.yaml", "--num_processes", 2, env=standin(4))["findings"]
    assert finding["code"] == "too-few-gpus" and "`--gpu_ids all`" in finding["hint"]
