"""diff and log against ptree's simpler reads, from the page cache; `Run` against a plain save."""

import itertools
import json
import os
import shlex
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import inputs
from benchmarks.harness import PTREE, Cost, MiB, settle

STEPS, MANY_STEPS = 5, 1000

# Twice the arrays of `transformer`, so 1 GiB in bfloat16. The second has moved by 1%.
_MODEL = """
import ml_dtypes
from safetensors.numpy import save_file
named = {{}}
for half in range(2):
    weights, moves = flattened(transformer(half)), flattened(transformer(2 + half))
    for name, w in weights.items():
        named[f"{{half}}.{{name}}"] = (w + {moved} * moves[name]).astype(ml_dtypes.bfloat16)
save_file(named, path)
"""
_MANY = f"""
import numpy, os, ptreecli, shutil
tree = {{"layers": [{{name: numpy.ones(4, "float32") for name in "qkv"}} for _ in range(8)]}}
ptreecli.save(path + "/0", tree, metadata={{"metrics": {{"loss": 1.0}}}})
for step in range(1, {MANY_STEPS}):
    shutil.copytree(path + "/0", f"{{path}}/{{step}}", copy_function=os.link)
"""


def timed_saves(savers, runs):
    """For each, the median times until a save returns, and until it is durable."""
    times = {name: [] for name in savers}
    for _ in range(int(runs) + 1):
        for name, (state, save) in savers.items():
            tree, began = state(), time.perf_counter()
            saving, blocked = save(tree), time.perf_counter() - began
            saving.result()
            times[name].append((blocked, time.perf_counter() - began))
    return {name: [*map(statistics.median, zip(*x[1:], strict=True))] for name, x in times.items()}


def large_states(folder, runs):
    """512 MiB in 500 arrays. Each save starts from an empty disk, but for the step before it."""
    import numpy as np

    import ptreecli as pt

    tree = {f"w{n}": np.random.default_rng(n).random(2**30 // 4000, "float32") for n in range(500)}

    def trained(arrays):
        for array in list(tree.values())[:arrays]:
            array += 1
        return tree

    def saver(name, **rules):
        run, steps = pt.Run(f"{folder}/{name}", **rules), itertools.count()

        def state():
            for old in sorted(Path(folder, name).glob("[0-9]*"), key=lambda x: int(x.name))[:-1]:
                shutil.rmtree(old)
            settle()
            return trained(25 if name == "frozen" else 500)

        if name == "plain":
            return state, lambda x: pt.save(f"{folder}/plain/{next(steps)}", x, background=True)
        return state, lambda x: run.save(next(steps), x)

    kinds = {"plain": {}, "run": {}, "rules": {"keep_last": 2}}
    found = timed_saves(
        {name: saver(name, **rules) for name, rules in kinds.items()}, 3 * int(runs)
    )
    shutil.rmtree(folder)
    found |= timed_saves({"frozen": saver("frozen")}, runs)
    files = [each.stat() for each in Path(folder).rglob("*") if each.is_file()]
    return found | {"two steps": sum({x.st_ino: x.st_size for x in files}.values()) / 2**29}


def long_runs(folder, runs):
    """Small states, into runs that have kept 100 and 1,000 steps."""
    import numpy as np

    import ptreecli as pt

    def state():
        return {"layers": [{name: np.random.rand(4) for name in "qkv"} for _ in range(8)]}

    def saver(count):
        run = pt.Run(f"{folder}/{count}", keep_last=2, keep_every=2, keep_best=1, by="min:loss")
        run.save(0, state(), metrics={"loss": 1}, background=False)
        for step in range(2, 2 * count, 2):
            shutil.copytree(
                f"{folder}/{count}/0", f"{folder}/{count}/{step}", copy_function=os.link
            )
        steps = itertools.count(2 * count)

        def save_two(tree):  # Of which one is kept.
            run.save(next(steps), tree, metrics={"loss": 2})
            return run.save(next(steps), state(), metrics={"loss": 2})

        return state, save_two

    return timed_saves({str(count): saver(count) for count in (100, MANY_STEPS)}, 5 * int(runs))


def measured(bench, function):
    code = f"from benchmarks.runs_suite import *; print(json.dumps({function}(*sys.argv[1:])))"
    command = [sys.executable, "-c", code, folder := bench.folder / function, str(bench.runs)]
    try:
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def saving(bench):
    found, peer = measured(bench, "large_states"), "`pt.save`"
    plain, job = found["plain"], "`Run.save` of 512 MiB in 500 arrays"
    ours, added = Cost(found["run"][1], 0), found["two steps"] - 1
    bench.at_most(f"{job}, none frozen: durable", ours, Cost(plain[1], 0), peer, 1.05)
    for place, (what, ratio) in enumerate({"blocks": 1.1, "durable": 1.5}.items()):
        ours, theirs = Cost(found["rules"][place], 0), Cost(plain[place], 0)
        bench.at_most(f"{job}, looking for NaNs: {what}", ours, theirs, peer, ratio)
    words = f"{added:.1%} of its size, in {found['frozen'][1]:.2f} s"
    bench.row(f"{job}, 95% frozen: adds", words, "≤ 6%", added <= 0.06)
    short, long = (Cost(each[1], 0) for each in measured(bench, "long_runs").values())
    job = f"two saves with keep rules, in a run of {MANY_STEPS:,} steps"
    bench.at_most(job, long, short, "one of 100", 1.25)


def run(bench):
    saving(bench)
    reading(bench)


def reading(bench):
    models = [
        inputs.made(bench.folder / f"bf16-{n}.safetensors", _MODEL.format(moved=n / 100))
        for n in range(2)
    ]
    steps = bench.folder / "bf16-run"
    if not steps.exists():
        steps.mkdir()
        for step in range(STEPS):  # The two take turns, so each step differs from the one before.
            os.link(models[step % 2], steps / f"{step}.safetensors")
    commands = {
        "stats": [PTREE, "inspect", models[0], "--stats"],
        "diff": f"{shlex.join(map(str, [PTREE, 'diff', *models]))}; test $? = 1",
        "log": [PTREE, "log", steps],
    }
    bench.race({"warm the cache": ["cat", *models]}, runs=1)
    costs = bench.race(commands)
    job = "diff two different 1 GiB bfloat16 models"
    bench.at_most(job, costs["diff"], costs["stats"], "`inspect --stats` of one", 2.5)
    bench.within(job, costs["diff"], 200 * MiB)
    job, diffs = f"log of {STEPS} such steps", Cost(costs["diff"].seconds * (STEPS - 1), 0)
    bench.at_most(job, costs["log"], diffs, f"{STEPS - 1} diffs", 1.2)
    bench.within(job, costs["log"], 200 * MiB)

    many = inputs.made(bench.folder / "long-run", _MANY)
    costs = bench.race({name: [PTREE, name, many, "--quick"] for name in ("log", "validate")})
    job = f"log --quick of {MANY_STEPS:,} steps"
    bench.at_most(job, costs["log"], costs["validate"], "`validate --quick`", 2)
    bench.within(job, costs["log"], 200 * MiB)
