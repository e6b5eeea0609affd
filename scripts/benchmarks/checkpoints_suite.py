"""inspect, merge and convert, against `cp` and against Orbax."""

import sys

from benchmarks import inputs
from benchmarks.harness import PTREE, MiB

ORBAX = "import sys, os, jax, orbax.checkpoint as ocp\nreader = ocp.StandardCheckpointer()\n"
ORBAX_MERGE = f"""{ORBAX}
from orbax.checkpoint.experimental import v1
reader.save(sys.argv[3], v1.tree.merge(reader.restore(sys.argv[1]), reader.restore(sys.argv[2])))
reader.wait_until_finished()
os.sync()
"""
ORBAX_EXPORT = f"""{ORBAX}
import ml_dtypes
from safetensors.numpy import save_file
from benchmarks.inputs import flattened
arrays = flattened(reader.restore(sys.argv[1]))
save_file({{name: a.astype(ml_dtypes.bfloat16) for name, a in arrays.items()}}, sys.argv[2])
os.sync()
"""
ORBAX_METADATA = f"{ORBAX}reader.metadata(sys.argv[1])"
START_UP = [sys.executable, "-c", "import click, rich.console"]


def python(code, *arguments):
    return [sys.executable, "-c", code, *arguments]


def one_chunk(bench, gib):
    tree = f"{{'w': np.random.default_rng(0).standard_normal(({gib} << 16, 4096), np.float32)}}"
    code = f"import numpy as np; save_orbax(path, {tree})"
    return inputs.made(bench.folder / f"orbax-one-chunk-{gib}", code)


def many_leaves(bench, count):
    layer = "{name: np.full((8, 8), n, np.float32) for name in 'abcdefghij'}"
    code = (
        f"import numpy as np; save_orbax(path, {{str(n): {layer} for n in range({count // 10})}})"
    )
    return inputs.made(bench.folder / f"orbax-leaves-{count}", code)


def run(bench):
    merging(bench)
    converting(bench)
    exporting(bench)
    inspecting(bench)


def merging(bench):
    a, b, out = inputs.orbax(bench), inputs.orbax(bench, root="ema"), bench.folder / "out"
    commands = {
        "cp": f"mkdir {out} && cp -r {a} {b} {out} && sync",
        "zarr": [PTREE, "merge", a, b, "-o", out, "--to", "zarr"],
        "Orbax": [PTREE, "merge", a, b, "-o", out],
        "peer": python(ORBAX_MERGE, a, b, out),
    }
    costs = bench.race(commands, outputs=[out])
    for format in ("zarr", "Orbax"):
        job = f"merge two 1 GiB Orbax checkpoints to {format}"
        bench.at_most(job, costs[format], costs["cp"], "`cp -r` + `sync`", 1.3)
        bench.faster(job, costs[format], costs["peer"], "Orbax", 3.5)
        bench.within(job, costs[format], 200 * MiB)


def converting(bench):
    file, folder = inputs.safetensors(bench), inputs.native(bench)
    outputs = [bench.folder / "out.zarr", bench.folder / "out.safetensors"]
    commands = {
        "cp": f"cp {file} {outputs[1]} && sync",
        "1 GiB safetensors to zarr": [PTREE, "convert", file, outputs[0]],
        "1 GiB zarr to safetensors": [PTREE, "convert", folder, outputs[1]],
    }
    costs = bench.race(commands, outputs=outputs)
    for job in list(commands)[1:]:
        bench.at_most(job, costs[job], costs["cp"], "`cp` + `sync`", 1.3)
        bench.within(job, costs[job], 200 * MiB)


def exporting(bench):
    source, out = inputs.orbax(bench), bench.folder / "out.safetensors"
    commands = {
        "ours": [PTREE, "convert", source, out, "--cast", "bf16"],
        "peer": python(ORBAX_EXPORT, source, out),
    }
    costs, job = bench.race(commands, outputs=[out]), "1 GiB Orbax f32 to bf16 safetensors"
    bench.faster(job, costs["ours"], costs["peer"], "Orbax + safetensors", 2.5)
    bench.within(job, costs["ours"], (512 + 100) * MiB)
    command = [PTREE, "convert", one_chunk(bench, 2), out, "--max-memory", "128MiB"]
    cost = bench.race({"ours": command}, outputs=[out], runs=1)["ours"]
    bench.within("one 2 GiB zstd chunk to safetensors, budget 128 MiB", cost, 256 * MiB)


def inspecting(bench):
    for source, count, ratio in (
        (inputs.orbax(bench), 81, 4),
        (many_leaves(bench, 10_000), 10_000, 7),
    ):
        commands = {"ours": [PTREE, "inspect", source], "peer": python(ORBAX_METADATA, source)}
        costs, job = bench.race(commands), f"inspect Orbax, {count:,} arrays"
        bench.faster(job, costs["ours"], costs["peer"], "Orbax's `metadata`", ratio)
    commands = {
        "start": START_UP,
        "safetensors": [PTREE, "inspect", inputs.safetensors(bench)],
        "zarr": [PTREE, "inspect", inputs.native(bench)],
    }
    costs = bench.race(commands, runs=4 * bench.runs)
    for format in ("safetensors", "zarr"):
        bench.at_most(
            f"inspect {format}", costs[format], costs["start"], "importing click, rich", 2
        )
