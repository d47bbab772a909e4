"""The rows that need no GPU."""

from __future__ import annotations

import os
import signal
import subprocess
import time
from pathlib import Path
from typing import Callable, Iterator

import psutil
import rendezvous
from measure import Bench, Command, Row, medians, quiet_job, shown, wall_time

SLEEPER = ("sh", "-c", "echo $$; exec sleep 600")
LINE = "epoch 3 step 14159 loss 2.6535 lr 8.979e-05 grad_norm 3.238 tokens_per_second 46264"
MB = 10**6


def start(bench: Bench) -> Iterator[Row]:
    loop = ["bash", "-c", "for _ in 1 2 3 4 5 6 7 8; do /bin/true & done; wait"]
    ours, bare = medians(200, wall_time(bench.ours(8, "/bin/true")), wall_time(loop))
    others = [wall_time(launcher(8, "/bin/true")) for launcher in (bench.torchrun, bench.accelerate)]
    torchrun, accelerate = medians(3, *others)
    beside = (
        f"a shell loop {shown(bare)}, torchrun {shown(torchrun)} ({torchrun / ours:.0f}×), "
        f"accelerate {shown(accelerate)} ({accelerate / ours:.0f}×)"
    )
    result = f"{shown(ours)} ({ours / bare:.1f}× the loop)"
    yield Row("start and reap 8 × `/bin/true`", result, beside, "3× the loop", ours <= 3 * bare)


def tear_down(bench: Bench) -> Iterator[Row]:
    def after_a_kill(command: Command) -> Callable[[], float]:
        def measure() -> float:
            with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as job:
                assert job.stdout
                workers = [int(job.stdout.readline()) for _ in range(8)]
                time.sleep(0.2)
                began = time.perf_counter()
                os.kill(workers[3], signal.SIGKILL)
                job.wait()
                return time.perf_counter() - began

        return measure

    (ours,) = medians(15, after_a_kill(bench.ours(8, *SLEEPER)))
    (torchrun,) = medians(3, after_a_kill(bench.torchrun(8, "sh", "-c", "echo $$$$; exec sleep 600")))
    beside = f"torchrun {shown(torchrun)} ({torchrun / ours:.0f}×)"
    yield Row("from a rank's death to the exit", shown(ours), beside, "50 ms", ours <= 0.05)


def resident_mb(processes: list[psutil.Process]) -> float:
    return float(sum(process.memory_info().rss for process in processes) / MB)


def idle_memory_mb(command: Command, workers: int) -> float:
    with quiet_job(command, workers) as processes:
        return resident_mb(processes)


def memory(bench: Bench) -> Iterator[Row]:
    ours, torchrun = (idle_memory_mb(launcher(8, *SLEEPER), 8) for launcher in (bench.ours, bench.torchrun))
    beside = f"torchrun {torchrun:.0f} MB ({torchrun / ours:.0f}×)"
    yield Row("resident memory with 8 workers", f"{ours:.1f} MB", beside, "20 MB", ours < 20)


def relayed(command: Command) -> tuple[float, float]:
    """The time that its output takes to reach a reader, and the launcher's peak memory in MB."""
    began = time.perf_counter()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as reader:
        launcher = subprocess.Popen(command, stdout=reader.stdin, stderr=subprocess.DEVNULL)
        peak = 0.0
        while launcher.poll() is None:
            peak = max(peak, psutil.Process(launcher.pid).memory_info().rss / MB)
            time.sleep(0.005)
    return time.perf_counter() - began, peak


def relay(bench: Bench) -> Iterator[Row]:
    log = bench.scratch / "lines"
    log.write_text(f"{LINE}\n" * (100 * MB // len(LINE)))
    one, ten = [str(log)], [str(log)] * 10

    def beside_cat(work: str, command: Command, files: list[str]) -> Row:
        piped = ["sh", "-c", 'cat "$@" | cat', "sh", *files]
        ours, cat = medians(5, lambda: relayed(command)[0], lambda: relayed(piped)[0])
        beside = f"`cat` in a pipe {shown(cat)}"
        return Row(work, f"{shown(ours)} ({cat / ours:.2f} of its speed)", beside, "0.5", cat / ours >= 0.5)

    yield beside_cat("relay 1 GB of lines from 1 rank", bench.ours(1, "cat", *ten), ten)
    merged = ["sh", "-c", 'exec "$@" 2>&1', "sh", *bench.ours(10, "cat", *one)]
    yield beside_cat("the same from 10 ranks, with `2>&1`", merged, ten)

    small, large = ([relayed(bench.ours(1, "cat", *files)) for _ in range(5)] for files in (one, ten))
    (short, little), (long, much) = sorted(small)[2], sorted(large)[2]
    yield growth("10 times the output", (short, long), (little, much))


def workers(bench: Bench) -> Iterator[Row]:
    few, many = medians(30, *(wall_time(bench.ours(count, "/bin/true")) for count in (8, 80)))
    little, much = (idle_memory_mb(bench.ours(count, *SLEEPER), count) for count in (8, 80))
    yield growth("80 workers against 8", (few, many), (little, much))


def growth(work: str, seconds: tuple[float, float], memory: tuple[float, float], by: int = 10) -> Row:
    ratios = [large / small for small, large in (seconds, memory)]
    figures = f"{shown(seconds[0])} to {shown(seconds[1])}, {memory[0]:.1f} to {memory[1]:.1f} MB"
    ours = f"time {ratios[0]:.1f}×, memory {ratios[1]:.1f}×"
    # Time that is exactly linear is above the factor in some runs and below it in others.
    return Row(work, ours, figures, f"{by}×, with 20% tolerance", max(ratios) <= by * 1.2)


def nodes(bench: Bench) -> Iterator[Row]:
    few, many = (rendezvous.measure(bench.binary, launchers) for launchers in (128, 1024))
    seconds = many.seconds
    yield Row("rendezvous of 1,024 launchers", shown(seconds), "", "2 s", seconds < 2)
    times, memory = (
        (few.coordinator_cpu_seconds, many.coordinator_cpu_seconds),
        (few.coordinator_mb, many.coordinator_mb),
    )
    yield growth("the coordinator of 1,024 launchers against 128, in CPU time", times, memory, by=8)


def diagnose(bench: Bench) -> Iterator[Row]:
    progress = "".join(f"[rank{rank}]: 2025-01-01 12:00:00 INFO {LINE}\n" for rank in range(8))
    failure = (
        Path(__file__).parent.parent / "tests/diagnose/real/two-ranks-one-gpu.torchrun.log"
    ).read_text()
    shapes = {
        "of progress": progress * 100 + "[rank3]: UserWarning: the error rate of this batch is high\n",
        "in one line": LINE * 1000,
        "of tracebacks": failure,
    }
    log = bench.scratch / "log"
    for shape, piece in shapes.items():
        with open(log, "w") as file:
            file.writelines([*[piece] * (1000 * MB // len(piece)), "\n", failure])
        (seconds,) = medians(1, wall_time([str(bench.binary), "diagnose", str(log)]))
        yield Row(f"`diagnose` on 1 GB {shape}", shown(seconds), "", "10 s", seconds < 10)


ROWS = [start, tear_down, memory, relay, workers, nodes, diagnose]
