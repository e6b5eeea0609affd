"""Jobs on a RAM disk, where the processor is the limit: their time against `cp`, and the GIL.

Each group of rows copies only its own inputs to /dev/shm, so that it takes at most 4 GiB there.
"""

import statistics
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from benchmarks import inputs, merge_suite
from benchmarks.harness import PTREE, MiB, remove

MATRIX = """
import ml_dtypes, numpy as np
from safetensors.numpy import save_file
weights = np.random.default_rng(0).standard_normal((16384, 16384), np.float32) * 0.02
if {seed}:
    weights += np.random.default_rng({seed}).standard_normal(weights.shape, np.float32) * 0.002
save_file({{"weight": weights.astype(ml_dtypes.bfloat16)}}, path)
"""
# The loop has the first core to itself. Threads inherit the second from the one that starts them.
BESIDE_A_SAVE = """
import os, shutil, sys, time
import ptreecli as pt
own, other = sorted(os.sched_getaffinity(0))[:2]
os.sched_setaffinity(0, {other})
tree = pt.load(sys.argv[1])
pt.save(sys.argv[2], tree, background=True).result()
shutil.rmtree(sys.argv[2])

def speed(goes_on):
    os.sched_setaffinity(0, {own})
    start, turns = time.perf_counter(), 0
    while goes_on(time.perf_counter() - start):
        turns += sum(1 for _ in range(10_000))
    os.sched_setaffinity(0, {other})
    return turns / (time.perf_counter() - start), time.perf_counter() - start

before = speed(lambda seconds: seconds < 1)[0]
saving = pt.save(sys.argv[2], tree, background=True)
during, seconds = speed(lambda _: not saving.done())
saving.result()
shutil.rmtree(sys.argv[2])
print(2 * during / (before + speed(lambda seconds: seconds < 1)[0]), seconds)
"""
PY_SPY = Path(sys.executable).with_name("py-spy")


def run(bench):
    for group in (one_model, two_models, three_models, one_matrix, background_save):
        group(bench)


def models(bench, count):
    return [merge_suite.model(bench, seed, merge_suite.LAYERS) for seed in range(count)]


@contextmanager
def in_memory(*paths):
    """A name for the output, and a copy of each path."""
    with tempfile.TemporaryDirectory(prefix="ptree-bench-", dir="/dev/shm") as folder:
        subprocess.run(["cp", "-r", *paths, folder], check=True)
        yield Path(folder, "out"), *[Path(folder, path.name) for path in paths]


def one_model(bench):
    (base,) = models(bench, 1)
    native = inputs.converted(base, base.with_name(f"{base.name}.zarr"))
    with in_memory(base, native, merge_suite.adapter(bench)) as (out, base, native, adapter):
        jobs = {
            "`validate` of native zarr": (["validate", native], 0.6),
            "`inspect --stats`": (["inspect", base, "--stats"], 0.9),
            "`--cast f16`": (["convert", base, out, "--cast", "f16"], 1.8),
            "`--lora`, rank 16": (["merge", base, "--lora", adapter, "-o", out], 1.9),
        }
        race(bench, jobs, base, out)


def two_models(bench):
    with in_memory(*models(bench, 3)[1:]) as (out, a, b):
        merge = ["merge", a, b, "-o", out]
        jobs = {
            "`diff` of two models": (["diff", a, b], 1),
            "`--average`": ([*merge, "--average"], 1.8),
            "`--average`, weighted": ([*merge, "--average", "--weights", "0.3,0.7"], 1.8),
            "`slerp`": ([*merge, "--method", "slerp"], 2.5),
        }
        race(bench, jobs, a, out)


def three_models(bench):
    with in_memory(*models(bench, 3)) as (out, base, a, b):
        merge = ["merge", a, b, "--base", base, "-o", out, "--method"]
        ratios = {"task": 2.2, "dare": 3, "ties": 6}
        race(bench, {f"`{name}`": ([*merge, name], x) for name, x in ratios.items()}, a, out)


def one_matrix(bench):
    files = [(bench.folder / f"matrix-{seed}.safetensors", seed) for seed in range(3)]
    matrices = [inputs.made(file, MATRIX.format(seed=seed)) for file, seed in files]
    with in_memory(*matrices) as (out, base, a, b):
        out = out.with_suffix(".safetensors")
        merge = ["merge", a, b, "-o", out, "--method"]
        jobs = {
            "`slerp` of one 512 MiB matrix": ([*merge, "slerp"], 2.5),
            "`ties` of one 512 MiB matrix": ([*merge, "ties", "--base", base], 6),
        }
        race(bench, jobs, a, out)


def race(bench, jobs, copied, out):
    commands = {job: [PTREE, *arguments] for job, (arguments, _) in jobs.items()}
    statuses = {job: int(command[1] == "diff") for job, command in commands.items()}
    costs = bench.race({"cp": ["cp", "-r", copied, out]} | commands, outputs=[out], status=statuses)
    for job, (_, ratio) in jobs.items():
        bench.at_most(job, costs[job], costs["cp"], "`cp`", ratio)
        bench.within(job, costs[job], 200 * MiB)
        # With one thread, all that holds the GIL adds to the time.
        held, whole = (samples([*commands[job], "--jobs", 1], out, x) for x in ("--gil", "--idle"))
        measured = f"{held / whole:.1%} ({held} of {whole} samples)"
        bench.row(f"{job}: GIL held", measured, "≤ 5%", held <= 0.05 * whole)


def samples(command, out, which):
    """How often py-spy finds it in a task. Imports, some of which tasks make, are start-up."""
    with tempfile.NamedTemporaryFile("r") as profile:
        spy = [PY_SPY, "record", which, "--nonblocking", "-r1000", "-fraw", "-o", profile.name]
        subprocess.run([*map(str, [*spy, "--", *command])], capture_output=True)
        lines = [line for line in profile if "perform (" in line and "importlib" not in line]
    remove(out)
    return sum(int(line.split()[-1]) for line in lines)


def background_save(bench):
    with in_memory(*models(bench, 1)) as (out, base):
        command = [sys.executable, "-c", BESIDE_A_SAVE, base, out]
        found = [subprocess.check_output(command).split() for _ in range(bench.runs)]
    share, seconds = (statistics.median(map(float, each)) for each in zip(*found, strict=True))
    measured = f"{share:.0%} of its speed, for {seconds:.1f} s"
    bench.row("a Python loop beside a background save of 1 GiB", measured, "≥ 90%", share >= 0.9)
