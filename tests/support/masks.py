"""What driver 580 does with a mask on a machine with one GPU, and what pre-flight must report."""

MISREAD, MISSING, REPEAT, HIDDEN = "mask-misread", "mask-missing-gpu", "mask-repeats-gpu", "gpus-hidden"

# The mask, the GPUs that the driver shows, the finding, and the exit code if no worker count is given.
ON_ONE_GPU = [
    *[(mask, 1, None, 0) for mask in ["0", " 0", "0 ", "0,", "00", "+0", "0\r"]],
    *[(mask, 1, MISREAD, 78) for mask in ["0 1", "0;1", "0-3", "0.5", "0，1"]],
    *[(mask, 1, MISREAD, 0) for mask in ["0abc", "0,-1"]],
    *[(mask, 1, MISSING, 78) for mask in ["0,1", "0, 1", "0,1,0"]],
    *[(mask, 0, MISSING, 78) for mask in ["1", "1,0", "GPU-ffffffff-ffff-ffff-ffff-ffffffffffff"]],
    *[(mask, 0, HIDDEN, 78) for mask in ["-1", "", " "]],
    *[(mask, 0, MISREAD, 78) for mask in [",0", "all", "none", "NoDevFiles", "cuda:0", "[0]", "'0'", '"0"']],
    *[(mask, 0, REPEAT, 78) for mask in ["0,0", "GPU-{uuid},GPU-{uuid}"]],
    *[(mask, 1, None, 0) for mask in ["GPU-{uuid}", "GPU-{uuid:.8}", "GPU-{UUID}", "MIG-{uuid}"]],
    *[(mask, 0, MISREAD, 78) for mask in ["GPU-", "gpu-{uuid}"]],
    *[(mask, 1, MISREAD, 78) for mask in ["0,GPU-{uuid}", "GPU-{uuid},0"]],
]


def assert_mask_result(box, env, mask, shown, code, exit_code):
    uuid = box.check(env=env)["gpus"][0]["uuid"][len("GPU-") :]
    mask = mask.format(uuid=uuid, UUID=uuid.upper())
    report = box.check("--", "true", env={**env, "CUDA_VISIBLE_DEVICES": mask})
    assert (len(report["gpus"]), report["codes"], report["exit"]) == (
        shown,
        [code] if code else [],
        exit_code,
    )
