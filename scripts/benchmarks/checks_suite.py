"""validate and diff, against `cat` and `diff -r`. All read from the page cache."""

import subprocess

from benchmarks import inputs
from benchmarks.harness import PTREE, Cost, MiB


def run(bench):
    source = inputs.native(bench)
    twin = bench.folder / f"twin-{source.name}"
    if not twin.exists():
        subprocess.run(["cp", "-r", source, twin], check=True)
    code = "import numpy, ptreecli; ptreecli.save(path, {'w': numpy.ones(4, 'float32')})"
    tiny = inputs.made(bench.folder / "tiny.zarr", code)
    files = sorted(file for file in source.rglob("*") if file.is_file())
    compare(
        bench,
        "validate 1 GiB of zarr in full",
        {"ours": [PTREE, "validate", source], "start-up": [PTREE, "validate", tiny]},
        ("`cat`", ["cat", *files], 2),
    )
    compare(
        bench,
        "diff two equal 1 GiB zarr checkpoints",
        {"ours": [PTREE, "diff", source, twin], "start-up": [PTREE, "diff", tiny, tiny]},
        ("`diff -r`", ["diff", "-r", source, twin], 1.5),
    )


def compare(bench, job, commands, peer):
    """Start-up is the time that the same command takes on a checkpoint of four numbers."""
    name, command, ratio = peer
    bench.race({"warm the cache": command}, runs=1)
    costs = bench.race(commands | {"peer": command}, runs=2 * bench.runs + 1)
    ours, start_up = costs["ours"], costs["start-up"].seconds
    work = Cost(ours.seconds - start_up, ours.peak)
    bench.at_most(f"{job}, less {start_up:.2f} s of start-up", work, costs["peer"], name, ratio)
    bench.within(job, ours, 200 * MiB)
