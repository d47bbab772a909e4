"""Ways to run a launcher and measure it, and the row that holds a result."""

from __future__ import annotations

import contextlib
import os
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Callable, Iterator, Sequence

import psutil

Command = Sequence[str]

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
ACCELERATE = [sys.executable, "-m", "accelerate.commands.launch"]


@dataclass
class Row:
    work: str
    ours: str
    beside: str
    target: str
    is_met: bool

    def __str__(self) -> str:
        result = "met" if self.is_met else "**missed**"
        return f"| {self.work} | {self.ours} | {self.beside} | {self.target} | {result} |"


@dataclass
class Bench:
    binary: Path
    scratch: Path

    def ours(self, workers: int, *command: str) -> list[str]:
        return [str(self.binary), "--cpu", "--nproc-per-node", str(workers), "--", *command]

    def torchrun(self, workers: int, *command: str) -> list[str]:
        return [*TORCHRUN, "--nproc-per-node", str(workers), "--no-python", *command]

    def accelerate(self, workers: int, *command: str) -> list[str]:
        # Without the selector, a machine with no GPU would get one process.
        selector = ["--multi_gpu"] if workers > 1 else []
        count = ["--num_processes", str(workers), "--main_process_port", "0"]
        return [*ACCELERATE, *selector, *count, "--no_python", *command]


def shown(seconds: float) -> str:
    return f"{seconds:.2f} s" if abs(seconds) >= 0.5 else f"{seconds * 1000:.1f} ms"


def medians(runs: int, *measurements: Callable[[], float]) -> list[float]:
    """Alternates the measurements, so that a change in load affects all equally. The first round warms up."""
    rounds = [[measure() for measure in measurements] for _ in range(runs + 1)]
    return [statistics.median(column) for column in zip(*rounds[1:])]


def wall_time(command: Command, code: int = 0, **variables: str) -> Callable[[], float]:
    def measure() -> float:
        environment = {**os.environ, **variables}
        began = time.perf_counter()
        result = subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
        ended = time.perf_counter()
        if result.returncode != code:
            raise RuntimeError(f"{command} exited with {result.returncode}: {result.stderr.decode()}")
        return ended - began

    return measure


@contextlib.contextmanager
def quiet_job(command: Command, workers: int) -> Iterator[list[psutil.Process]]:
    """Yields the launcher's own processes, once each worker has printed a line and become `sleep`."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as job:
        try:
            assert job.stdout
            for _ in range(workers):
                job.stdout.readline()
            time.sleep(1)
            launcher = psutil.Process(job.pid)
            yield [each for each in [launcher, *launcher.children(recursive=True)] if each.name() != "sleep"]
        finally:
            job.terminate()
