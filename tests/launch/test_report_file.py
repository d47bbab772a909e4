"""`--report` on files that exist, are mounted, or cannot be written."""

import json
import os

import pytest
from support import BINARY
from support.job import unshare

OLD = "an older and longer report\n" * 2000
JOB = ["--cpu", "--report", "out/report.json", "--", "touch", "started"]


def launch_after_mounts(box, mounts):
    box.write("out/report.json", OLD)
    box.write("outside.json", OLD)
    return box.run(
        *unshare("--mount"), "sh", "-ec", f'{mounts}; exec "$@"', "-", BINARY, *JOB, program="unshare"
    )


def assert_reported(box, result, name):
    assert (result.returncode, "report-unwritable" in result.stderr) == (0, False), result.stderr
    text = (box.path / name).read_text()
    assert json.loads(text)["outcome"]["ending"] == "finished" and text.endswith("}\n")
    assert os.listdir(box.path / "out") == ["report.json"]


@pytest.mark.parametrize("directory", ["true", "mount --bind -o ro out out"], ids=["writable", "read-only"])
def test_a_mounted_file_is_written(box, directory):
    result = launch_after_mounts(box, f"{directory}; mount --bind outside.json out/report.json")
    assert_reported(box, result, "outside.json")


def test_a_file_that_is_mounted_read_only_refuses_the_job(box):
    result = launch_after_mounts(box, "mount --bind -o ro outside.json out/report.json")
    assert result.returncode == 78 and result.stderr.count("report-unwritable") == 1
    assert not (box.path / "started").exists()


def test_a_replaced_file_keeps_its_mode_and_owner_and_its_reader_sees_no_change(box):
    file = box.write("out/report.json", OLD)
    file.chmod(0o640)
    if os.geteuid() == 0:
        os.chown(file, 1234, 5678)
    before = file.stat()
    with file.open() as reader:
        assert_reported(box, box.run(*JOB), file)
        assert reader.read() == OLD
    after = file.stat()
    assert (after.st_mode, after.st_uid, after.st_gid) == (before.st_mode, before.st_uid, before.st_gid)


def test_a_file_keeps_its_hard_links(box):
    os.link(box.write("out/report.json", OLD), box.path / "link.json")
    assert_reported(box, box.run(*JOB), "link.json")


def test_a_symbolic_link_to_a_new_file_is_followed(box):
    (box.path / "out").mkdir()
    (box.path / "out/report.json").symlink_to("../new.json")
    assert_reported(box, box.run(*JOB), "new.json")


@pytest.mark.parametrize("name", ["new/", "x" * 300, "/dev/fd/99"], ids=["directory", "long", "descriptor"])
def test_a_name_that_cannot_be_created_refuses_the_job(box, name):
    assert box.check("--cpu", "--report", name)["codes"] == ["report-unwritable"]
