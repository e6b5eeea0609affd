"""Kills a process at a random moment of going back, and checks that the run is never in between.

Run it as `python -m scripts.kill_rewinds [KILLS [FOLDER]]`. The folder may lie in a bucket.
"""

import random
import subprocess
import sys
import tempfile
import time
from collections import Counter

import numpy as np

import ptreecli as pt
from ptreecli.ops.runs.rewind import set_aside_in
from ptreecli.storage.locate import locate

STEPS, BACK = list(range(1, 13)), 2


def state(value):
    return {"w": np.full(64, value, "float32")}


def go_back(folder, how):
    run = pt.Run(folder)
    run.load(BACK)
    print("ready", flush=True)
    if how == "rewind":
        run.rewind(BACK)
    run.save(BACK + 1, state(-1), background=False)


def values(folder):
    run = pt.Run(folder)
    return [int(run.load(step)["w"][0]) for step in run.steps]


def kill_once(folder, how, delay):
    """What the kill left, and how long the process ran. With no `delay`, it runs to its end."""
    with pt.Run(folder) as run:
        for step in STEPS:
            run.save(step, state(step))
    command = [sys.executable, __file__, "--worker", folder, how]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as worker:
        assert worker.stdout.readline() == b"ready\n"
        began, run = time.perf_counter(), pt.Run(folder)
        if delay is not None:
            while delay > 0 and run.latest == STEPS[-1] and worker.poll() is None:
                pass
            time.sleep(max(delay, 0))
            worker.kill()
    seconds, found = time.perf_counter() - began, values(folder)
    outcomes = {"before": STEPS, "rewound": STEPS[:BACK], "saved": [*STEPS[:BACK], -1]}
    (outcome,) = (name for name, wanted in outcomes.items() if found == wanted)
    if any(name.endswith("rewind") for name in locate(folder).entries()):
        outcome = "moving"
    if outcome == "before":
        run.load(BACK)
    run.save(BACK + 2, state(-2), background=False)
    assert values(folder) == [*(found if outcome != "before" else STEPS[:BACK]), -2]
    (aside,) = set_aside_in(locate(folder))
    assert values(f"{folder}/{aside}") == STEPS[BACK:], "a step is lost"
    return outcome, seconds


def kill_rewinds(folder, kills, seed=0):
    moments, outcomes = random.Random(seed), Counter()
    _, seconds = kill_once(f"{folder}/whole", "save", None)
    for kill in range(kills):
        delay = moments.choice([0, 0.001, 0.01, 0.1, 1]) * moments.random() * seconds
        outcomes[kill_once(f"{folder}/run{kill}", ("save", "rewind")[kill % 2], delay)[0]] += 1
    return outcomes


if __name__ == "__main__":
    if sys.argv[1:2] == ["--worker"]:
        go_back(*sys.argv[2:])
    else:
        with tempfile.TemporaryDirectory() as scratch:
            count = int(sys.argv[1]) if sys.argv[1:] else 100
            print(dict(kill_rewinds(sys.argv[2] if sys.argv[2:] else scratch, count)))
