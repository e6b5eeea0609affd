"""Sharded loads against their own size and against Orbax; `--stats` against numpy."""

import json
import os
import statistics
import subprocess
import sys

from benchmarks import inputs
from benchmarks.harness import PTREE, Cost, GiB, MiB, settle

# Linux counts the bytes that a process has asked for, whether or not they were cached.
ONE_EIGHTH = """
import json, sys
import ptreecli as pt

def bytes_read():
    with open("/proc/self/io") as counters:
        return int(counters.readline().split()[1])

devices = pt.Devices.memory(8)
def eighth(device):
    place = lambda path, leaf: pt.Placement.split(devices, min(int(sys.argv[2]), leaf.ndim - 1))
    before = bytes_read()
    tree = pt.load(sys.argv[1], placement=place, devices=[device])
    read = bytes_read() - before
    arrays = pt.walks.flatten(pt.walks.auto, tree)[0]
    return read / sum(array.shards()[0].array.nbytes for array in arrays)

eighth(devices[0])  # Imports are reads too.
print(json.dumps(max(map(eighth, devices))))
"""

# Only the load is timed: importing Orbax takes longer than importing ptree, and is not the point.
ONTO_JAX = """
import json, sys, time
import jax
from jax.sharding import NamedSharding, PartitionSpec
import ptreecli as pt

def memory(field):
    with open("/proc/self/status") as status:
        return 1024 * int(dict(line.split(":", 1) for line in status)[field].split()[0])

rows = NamedSharding(jax.make_mesh((8,), ("x",)), PartitionSpec("x"))
describe = lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=rows)
like = jax.tree.map(describe, pt.open(sys.argv[1]).tree)
if sys.argv[2] == "orbax":
    import orbax.checkpoint as ocp
    restore = ocp.StandardCheckpointer().restore
else:
    restore = lambda path, like: pt.load(path, like=like)
before, start = memory("VmRSS"), time.perf_counter()
jax.block_until_ready(restore(sys.argv[1], like))
print(json.dumps([time.perf_counter() - start, before, memory("VmHWM")]))
"""

NUMPY_STATISTICS = """
import sys
from safetensors.numpy import load_file
for array in load_file(sys.argv[1]).values():
    array.min(), array.max(), array.mean(), array.std()
"""


def answer(code, *arguments):
    """The JSON that a script prints, in a process of its own with eight JAX devices."""
    flags = {"XLA_FLAGS": "--xla_force_host_platform_device_count=8"}
    command = [sys.executable, "-c", code, *map(str, arguments)]
    settle()
    return json.loads(subprocess.check_output(command, env=os.environ | flags))


def run(bench):
    reading_an_eighth(bench)
    loading_onto_jax(bench)
    summarising(bench)


def reading_an_eighth(bench):
    default = inputs.native(bench)
    rules = ("--mesh", "x=8", "--shard", "**=-,x", "--shard", "**.norm=x")
    fitted = inputs.converted(default, bench.folder / "model-1-columns.zarr", *rules)
    for chunks, source, axis, limit in (("fitted", fitted, 1, 1.1), ("default", default, 0, 1.5)):
        worst = answer(ONE_EIGHTH, source, axis)
        job = f"one device's eighth of 1 GiB, {chunks} chunks, axis {axis}"
        bench.row(job, f"reads {worst:.3f} × its bytes", f"≤ {limit} ×", worst <= limit)


def loading_onto_jax(bench):
    theirs = inputs.orbax(bench)
    ours = inputs.converted(theirs, bench.folder / "params-1.zarr", "--compress", "none")
    jobs = {"native": (ours, "ptree"), "peer": (theirs, "orbax"), "Orbax": (theirs, "ptree")}
    runs = [{name: answer(ONTO_JAX, *job) for name, job in jobs.items()} for _ in range(bench.runs)]
    costs = {
        name: Cost(
            statistics.median(each[name][0] for each in runs),
            max(each[name][2] - each[name][1] for each in runs),
        )
        for name in jobs
    }
    job = "load 1 GiB native onto 8 JAX devices"
    bench.faster(job, costs["native"], costs["peer"], "Orbax", 2)
    peak, limit = max(each["native"][2] for each in runs), 1.2 * GiB
    measured = f"{peak / MiB:.0f} MiB, of which the load adds {costs['native'].peak / MiB:.0f}"
    bench.row(f"{job}: memory", measured, f"≤ {limit / MiB:.0f} MiB", peak <= limit)
    bench.faster("load 1 GiB Orbax onto 8 JAX devices", costs["Orbax"], costs["peer"], "Orbax", 1)


def summarising(bench):
    source = inputs.safetensors(bench)
    commands = {
        "ours": [PTREE, "inspect", source, "--stats"],
        "numpy": [sys.executable, "-c", NUMPY_STATISTICS, source],
    }
    costs, job = bench.race(commands), "inspect --stats, 1 GiB of f32"
    bench.at_most(job, costs["ours"], costs["numpy"], "loading and numpy's four passes", 1)
    bench.within(job, costs["ours"], 200 * MiB)
