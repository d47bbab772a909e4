"""Secrets reach the workers unchanged, and appear in nothing that the launcher writes."""

import json

import pytest

PASSWORD = "it's-a-pa55word"
ARGUMENTS = ["--hf_token", "first-secret", f"--db=postgres://me:{PASSWORD}@localhost/a", "--max_tokens=512"]
MASKED = ["--hf_token", "***", "--db=postgres://me:***@localhost/a", "--max_tokens=512"]


def test_a_secret_that_a_worker_prints_is_masked_in_the_reports(job):
    job.launch("-v", "--no-guard", command=["worker.py", *ARGUMENTS])
    job.workers(2)
    job.execute(1, "raise RuntimeError('CUDA error: an illegal memory access: ' + ' '.join(sys.argv[1:]))")
    assert job.exit_code() == 1

    report = job.report()
    assert report["workers"][0]["command"][-4:] == MASKED
    assert report["failure"]["error"].endswith(" ".join(MASKED))
    assert report["failure"]["rerun"].endswith("'***' '--db=postgres://me:***@localhost/a' --max_tokens=512")
    for secret in ["first-secret", "pa55word"]:
        assert secret not in json.dumps(job.reports())
        (relayed,) = [line for line in job.output.splitlines() if secret in line]
        assert relayed.endswith(" ".join(ARGUMENTS)) and "RuntimeError" in relayed
    assert "rerun: gpulaunch --launch-blocking" in job.output


def test_the_token_of_the_launchers_does_not_reach_the_workers(job):
    job.launch("--max-restarts=1", env={"GPULAUNCH_TOKEN": "shared-by-launchers", "HF_TOKEN": "kept"})
    workers = job.workers(2)
    job.execute(0, "sys.exit(3)")
    for variables in workers + job.workers(2, attempt=1):
        assert "shared-by-launchers" not in json.dumps(variables)
        assert variables["HF_TOKEN"] == "kept"
    job.finish()
    assert job.exit_code() == 0


@pytest.mark.parametrize("output_format", ["text", "json", "github"])
def test_diagnose_masks_tokens_and_url_passwords(box, output_format):
    token = "hf_" + "aB" * 17
    log = (
        'Traceback (most recent call last):\n  File "train.py", line 1, in <module>\n'
        f"ValueError: {token} is not valid for postgres://me:p@ss/w0rd@localhost/a\n"
    )
    output = box.run("diagnose", "--format", output_format, box.write("job.log", log)).stdout
    assert "*** is not valid for postgres://me:***@localhost/a" in output
    assert token not in output and "w0rd" not in output
