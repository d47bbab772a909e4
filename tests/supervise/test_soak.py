"""Launches with a random fault at a random moment. SOAK_LAUNCHES and SOAK_SEED choose which."""

import os
import random
import signal
import time

import pytest
from support import job
from support.sandbox import wait_until

LAUNCHES = int(os.environ.get("SOAK_LAUNCHES", "35"))
SEED = int(os.environ.get("SOAK_SEED", "0"))

# Each rank has a child and a daemon, and writes until it is ended. One rank may also fail by itself.
WORKER = """
    sleep 600 &
    (setsid sleep 600 &)
    if [ "$RANK" = "$VICTIM" ]; then sleep "$DELAY"; eval "$FAULT"; fi
    while echo "$RANK step"; do sleep 0.005; done
"""

# What a rank does, what the test does to the launcher, and the exit codes that are right.
FAULTS = {
    "a rank exits": ("exit 7", None, {7}),
    "a rank crashes": ("kill -SEGV $$", None, {139}),
    "a rank stops": ("kill -STOP $$", lambda launcher: launcher.terminate(), {143, -15}),
    # A signal that comes before `main` has begun kills the launcher at once, before it starts anything.
    "TERM": ("", lambda launcher: launcher.terminate(), {143, -15}),
    "KILL": ("", lambda launcher: launcher.kill(), {-9}),
    "KILL to the group": ("", lambda launcher: os.killpg(launcher.pid, signal.SIGKILL), {-9}),
    "the reader closes": ("", lambda launcher: launcher.stdout.close(), {141}),
}


@pytest.mark.parametrize("seed", range(SEED, SEED + LAUNCHES))
@pytest.mark.slow
def test_a_fault_leaves_no_orphan_no_hang_and_the_right_exit_code(box, seed):
    chance = random.Random(seed)
    name = list(FAULTS)[seed % len(FAULTS)]
    inside, outside, codes = FAULTS[name]
    ranks = chance.randint(1, 8)
    # Most races are in the first milliseconds.
    delay = 0.15 * chance.random() ** 2
    env = {"VICTIM": chance.randrange(ranks), "DELAY": f"{delay * chance.random():.4f}", "FAULT": inside}
    flags = [*job.options(ranks), "--shutdown-timeout", 600, "--max-restarts", chance.choice([0, 0, 1])]

    launcher = box.start(*flags, "--", "sh", "-c", f"ulimit -c 0\n{WORKER}", env=env, start_new_session=True)
    try:
        if outside:
            time.sleep(delay)
            outside(launcher)
        code = launcher.wait(timeout=60)
    finally:
        launcher.kill()
    assert code in codes, f"{name}: {launcher.stderr.read()}"
    if code < 0 or outside:
        wait_until(lambda: not box.survivors(), f"every process to end after {name}")
    job.assert_nothing_left(box)
