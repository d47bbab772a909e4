"""Pauses that are not hangs."""

import os
import time

import pytest


@pytest.mark.slow
def test_a_rank_in_a_debugger_is_not_a_hang(job):
    os.mkfifo(job.box.path / "commands")
    job.box.write("debugged.py", """
        import os, pdb, sys, threading, time

        def log_until_paused():
            while not os.path.exists("paused"):
                print("starting", flush=True)
                time.sleep(0.1)

        threading.Thread(target=log_until_paused, daemon=True).start()
        if os.environ["RANK"] == "1":
            pdb.Pdb(stdin=open("commands"), stdout=sys.stdout, nosigint=True).set_trace()
        time.sleep(600)
    """)  # fmt: skip
    job.launch("--hang-timeout", 3, "--on-hang", "kill", command=["debugged.py"])
    with open(job.box.path / "commands", "w") as commands:
        job.node_of(1).wait_for_output("-> time.sleep(600)")
        job.box.write("paused", "")
        time.sleep(7)
        assert [node.process.poll() for node in job.nodes] == [None] * job.node_count
        print("continue", file=commands)
    assert job.exit_code() == 124
