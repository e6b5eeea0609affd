"""Times bind plus sweep in ptree and in phasic, on each one's tape, and prints JSON.

It runs as a process of its own, since phasic reads its settings from the environment.
"""

import json
import math
import os
import statistics
import sys
import time
from pathlib import Path

from benchmarks.cache_models import in_phasic
from ptreecli import cache

WARM_UP = 8  # rounds, by the end of which numba has taken over


def phasic_evaluator(serialized, root):
    os.environ["PHASIC_CACHE_DIR"] = str(root)
    # The first graph fills an empty cache, so that the second maps the file.
    for graph in (in_phasic(serialized), in_phasic(serialized)):
        graph.expectation()

    def evaluate(theta):
        graph.update_weights(theta)
        return graph.expectation()

    return evaluate


def measure(graph_file, folder, runs):
    serialized = json.loads(graph_file.read_text())
    graph = cache.read_graph(serialized)
    cache.precompute(graph, root=folder / "ptree", force=True).close()
    evaluators, commands = {}, {}
    for maker in ("phasic", "ptree"):
        evaluators[f"phasic on {maker}"] = phasic_evaluator(serialized, folder / maker)
        tape = cache.load(folder / maker / f"parameterized_reward_compute/{graph.key}.bin", graph)
        evaluators[f"ptree on {maker}"] = lambda theta, tape=tape: tape.bind(theta).expectation()
        commands[maker] = len(tape)

    seconds = {name: [] for name in evaluators}
    for run in range(WARM_UP + runs):
        theta, answers = [1 + run / 7, 0.5][: graph.param_length], []
        for name, evaluate in evaluators.items():
            start = time.perf_counter()
            answers.append(evaluate(theta))
            seconds[name].append(time.perf_counter() - start)
        if not math.isclose(min(answers), max(answers), rel_tol=1e-10):
            raise SystemExit(f"the answers differ: {answers}")
    medians = {name: statistics.median(each[WARM_UP:]) for name, each in seconds.items()}
    return {"key": graph.key, "commands": commands, "seconds": medians}


if __name__ == "__main__":
    folder, runs, *files = sys.argv[1:]
    print(json.dumps([measure(Path(file), Path(folder), int(runs)) for file in files]))
