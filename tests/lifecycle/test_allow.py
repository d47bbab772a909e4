"""`--allow` for findings that appear after the start."""

import resource


def test_an_allowed_warning_about_the_running_job_is_only_recorded(job):
    job.launch("--allow=output-lost", "--redirects=1", "--log-dir=logs")
    job.workers(2)
    logs = list(job.box.path.glob("logs/**/stdout.log"))
    # With this limit on the size of files, the writes to the ranks' logs fail.
    for node in job.nodes:
        resource.prlimit(node.process.pid, resource.RLIMIT_FSIZE, (1 << 18, 1 << 18))
    job.run_everywhere("print('a line\\n' * 100_000)")
    assert job.exit_code() == 0
    assert [log.stat().st_size for log in logs] == [1 << 18] * 2
    assert "output-lost" not in job.output
    for report in job.reports():
        assert {f["severity"] for f in report["findings"] if f["code"] == "output-lost"} == {"note"}
