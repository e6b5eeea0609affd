"""Runs jobs in real phasic: JSON on stdin, JSON on the last line of stdout.

It is a process of its own, because phasic takes seconds to import and can crash on a bad tape.
"""

import json
import os
import sys
from pathlib import Path

import phasic

from scripts.benchmarks.cache_models import in_phasic


def run(graph, theta, root=None, tape=None, component_table=None):
    os.environ["PHASIC_REWARD_COMPUTE_CACHE"] = "1" if root else "0"
    if root:
        os.environ["PHASIC_CACHE_DIR"] = root
    model = in_phasic(graph)
    if component_table:
        # phasic loads revision 2 only into a component's graph, and has no public call for it.
        parts = model.scc_decomposition()
        sizes = parts.scc_sizes()
        model, _ = parts.scc_at(sizes.index(max(sizes))).as_synthetic_graph()
        model._load_synthetic_param_compute_graph_ex(tape, component_table)
    elif tape:
        model._load_param_compute_graph(tape)
    model.update_weights(theta)
    times = list(model.expected_waiting_time())
    key = phasic.phasic_pybind.hash.compute_graph_hash(model).hash_hex
    maps = Path("/proc/self/maps").read_text().splitlines()
    is_mapped = any(f"{root}/" in line and key in line for line in maps)
    moments = list(model.moments(3)) if times[0] < float("inf") else None
    return {"times": times, "moments": moments, "key": key, "is_mapped": is_mapped}


print(json.dumps({name: run(**job) for name, job in json.load(sys.stdin).items()}))
