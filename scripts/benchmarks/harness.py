"""Measures commands against their peers: medians of interleaved runs, and peak memory."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

MiB, GiB = 1 << 20, 1 << 30
PTREE = str(Path(sys.executable).with_name("ptree"))

# A child's peak memory starts from its parent's, so a tiny process does the launching.
_LAUNCHER = """
import os, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[2], sys.argv[2:], os.environ), 0)
cpu = usage.ru_utime + usage.ru_stime
with open(sys.argv[1], "w") as report:
    print(time.perf_counter() - start, usage.ru_maxrss * 1024, cpu, file=report)
sys.exit(os.waitstatus_to_exitcode(status))
"""


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak: int
    cpu: float = 0.0

    def __str__(self):
        return f"{self.seconds:.2f} s, {self.peak / MiB:.0f} MiB"


def settle(size=2 * GiB):
    """Give the next run the same start as any other: nothing left to flush, and memory at hand. A
    virtual machine returns free memory to its host, and whoever touches it next waits for it."""
    os.sync()
    subprocess.run([sys.executable, "-c", f"import numpy; numpy.ones({size}, 'u1')"], check=True)


def run_once(command, status=0):
    """Time one command: a list of arguments, or a line for the shell."""
    arguments = ["sh", "-c", command] if isinstance(command, str) else [str(a) for a in command]
    with tempfile.NamedTemporaryFile("r") as report:
        launch = [sys.executable, "-S", "-c", _LAUNCHER, report.name, *arguments]
        done = subprocess.run(launch, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
        if done.returncode != status:
            raise RuntimeError(f"{arguments} failed:\n{done.stderr}")
        seconds, peak, cpu = report.read().split()
    return Cost(float(seconds), int(peak), float(cpu))


def remove(path):
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


@dataclass
class Bench:
    """What a suite is given. Files under `folder` are scratch, and shared between suites."""

    folder: Path
    runs: int
    misses: list[str] = field(default_factory=list)

    def race(self, commands, *, outputs=(), runs=None, status=0):
        """The median cost of each named command. `outputs` are removed before every run."""
        costs = {name: [] for name in commands}
        for _ in range(runs or self.runs):
            for name, command in commands.items():
                for output in outputs:
                    remove(output)
                needed = max((cost.peak for cost in costs[name]), default=0)
                settle(needed + (2 * GiB if outputs else 0))
                expected = status.get(name, 0) if isinstance(status, dict) else status
                costs[name].append(run_once(command, expected))
        for output in outputs:
            remove(output)
        return {
            name: Cost(
                statistics.median(c.seconds for c in each),
                max(c.peak for c in each),
                statistics.median(c.cpu for c in each),
            )
            for name, each in costs.items()
        }

    def row(self, job, measured, target, met):
        """Print one row of the results table."""
        if not met:
            self.misses.append(job)
        print(f"| {job} | {measured} | {target} | {'met' if met else 'MISSED'} |", flush=True)

    def at_most(self, job, ours, peer, peer_name, ratio):
        times = ours.seconds / peer.seconds
        measured = f"{ours.seconds:.2f} s, {times:.2f} × {peer_name} ({peer.seconds:.2f} s)"
        self.row(job, measured, f"≤ {ratio} ×", times <= ratio)

    def faster(self, job, ours, peer, peer_name, ratio):
        times = peer.seconds / ours.seconds
        measured = f"{ours.seconds:.2f} s, {times:.1f} × faster than {peer_name} ({peer})"
        self.row(job, measured, f"≥ {ratio} ×", times >= ratio)

    def within(self, job, ours, limit):
        measured, target = f"{ours.peak / MiB:.0f} MiB", f"≤ {limit / MiB:.0f} MiB"
        self.row(f"{job}: memory", measured, target, ours.peak <= limit)
