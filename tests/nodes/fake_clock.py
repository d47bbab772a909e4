"""Controls the time of the launchers' cluster threads, so that no test waits for their real timeouts."""

import contextlib
import subprocess
from pathlib import Path

from support import ROOT
from support.sandbox import wait_until

THREAD_NAMES = ("cluster client\n", "coordinator\n")


class FakeClock:
    """Launchers that are started with `env` use this clock. It moves only in `advance`."""

    def __init__(self, box):
        self.folder = box.path / "clock"
        self.folder.mkdir()
        library = self.folder / "clock.so"
        source = ROOT / "tests/standin/clock.c"
        subprocess.run(["cc", "-std=gnu11", "-shared", "-fPIC", source, "-o", library], check=True)
        self.env = {"LD_PRELOAD": library, "STANDIN_CLOCK": self.folder}
        self._set(0)

    def advance(self, seconds, nodes):
        """Moves one second at a time, because a launcher ignores most of a longer jump.

        After each second it waits until `nodes` have acted on it, so that none misses a heartbeat.
        """
        for _ in range(seconds):
            self._set(self.now + 1)
            wait_until(lambda: all(map(self._is_up_to_date, nodes)), f"the launchers at second {self.now}")

    def _set(self, now):
        self.now = now
        (self.folder / "next").symlink_to(str(now))
        (self.folder / "next").replace(self.folder / "now")

    def _is_up_to_date(self, node):
        for thread in Path(f"/proc/{node.process.pid}/task").iterdir():
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # The thread has ended.
                uses_clock = (thread / "comm").read_text() in THREAD_NAMES
                if uses_clock and not (self.folder / f"{thread.name}.{self.now}").exists():
                    return False
        return True
