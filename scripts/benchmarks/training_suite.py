"""Saves and loads of a 1 GiB state from a training process, against DCP, Orbax and `torch.load`.

Each function that `measured` names runs in a process of its own, and times only the calls.
"""

import ctypes
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import inputs
from benchmarks.harness import Cost, GiB, MiB, remove, settle

BUDGET = 128 * MiB


def start(function, *arguments):
    code = f"from benchmarks.training_suite import *; print(json.dumps({function}(*sys.argv[1:])))"
    flags = {"XLA_FLAGS": "--xla_force_host_platform_device_count=8", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.Popen(command, env=os.environ | flags, stdout=subprocess.PIPE)


def measured(function, *arguments):
    return json.loads(start(function, *arguments).communicate()[0])


def counter(file, name):
    lines = Path("/proc/self", file).read_text().splitlines()
    return int(dict(line.split(":", 1) for line in lines)[name].split()[0])


def timed(call, output):
    """The seconds until it returns, and those until what it returned has run too."""
    settle()
    began = time.perf_counter()
    result = call()
    returned = time.perf_counter()
    if callable(result):
        result()
        os.sync()
    ended = time.perf_counter()
    if output:
        remove(Path(output))
    return returned - began, ended - began


def added_memory(call, output):
    ctypes.CDLL(None).malloc_trim(0)  # Or it would reuse, unseen, what earlier calls have freed.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = counter("status", "VmRSS")
    timed(call, output)
    return 1024 * (counter("status", "VmHWM") - before)


def race(calls, runs, output=None):
    """For each call, the medians of its two times, and the memory that its first run adds: later
    ones may reuse it."""
    memory = {name: added_memory(call, output) for name, call in calls.items()}
    rounds = [[timed(call, output) for call in calls.values()] for _ in range(int(runs))]
    return {
        name: [*map(statistics.median, zip(*times, strict=True)), memory[name]]
        for name, times in zip(calls, zip(*rounds, strict=True), strict=True)
    }


def tensors(source):
    import ptreecli as pt

    return {name: x.clone() for name, x in pt.load(source, framework="torch", flat=True).items()}


def saving_tensors(source, output, runs):
    return saving_torch_state(tensors(source), output, runs)


def saving_many(_, output, runs):
    """As an optimiser's state has them: three small ones for each matrix."""
    import torch

    shapes = {"weight": (1024, 1024), "bias": (1024,), "scale": (1024,), "step": ()}
    state = {f"{n}.{name}": torch.randn(shapes[name]) for n in range(256) for name in shapes}
    return saving_torch_state(state, output, runs)


def saving_torch_state(state, output, runs):
    import torch.distributed.checkpoint as dcp

    import ptreecli as pt

    calls = {
        "ours": lambda: pt.save(output, state, background=True).result,
        "peer": lambda: dcp.async_save(state, checkpoint_id=output, no_dist=True).result,
        "foreground": lambda: pt.save(output, state, max_memory=BUDGET),
    }
    return race(calls, runs, output)


def saving_jax_arrays(source, output, runs):
    import orbax.checkpoint as ocp

    import ptreecli as pt

    state = pt.load(source, placement=pt.Placement.split(pt.Devices.jax(), 0))
    orbax = ocp.StandardCheckpointer()
    calls = {
        "ours": lambda: pt.save(output, state, background=True).result,
        "peer": lambda: orbax.save(output, state) or orbax.wait_until_finished,
        "foreground": lambda: pt.save(output, state, max_memory=BUDGET),
    }
    return race(calls, runs, output)


def loading_tensors(source, pickled, runs):
    import torch

    import ptreecli as pt

    torch.save(tensors(source), pickled)
    calls = {
        "ours": lambda: pt.load(source, framework="torch", flat=True),
        "peer": lambda: torch.load(pickled),
    }
    return race(calls, runs)


def loading_in_place(source, folder, runs):
    import torch.distributed.checkpoint as dcp

    import ptreecli as pt

    dcp.save(state := tensors(source), checkpoint_id=folder, no_dist=True)
    calls = {
        "ours": lambda: pt.load(source, into=state),
        "peer": lambda: dcp.load(state, checkpoint_id=folder, no_dist=True),
    }
    return race(calls, runs)


def bytes_written(source, output, rank):
    """By one of two processes. The embedding is cut by rows, and the rest are replicas."""
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    import ptreecli as pt

    dist.init_process_group("gloo", f"file://{output}.meet", rank=int(rank), world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    state = {
        name: distribute_tensor(
            x, mesh, [Shard(0) if name == "embed" else Replicate()], src_data_rank=None
        )
        for name, x in tensors(source).items()
    }
    before = counter("io", "wchar")
    pt.save(output, state)
    dist.destroy_process_group()
    return counter("io", "wchar") - before


def run(bench):
    source, output = inputs.native(bench), bench.folder / "saved"
    saving(bench, source, output, "saving_tensors", "torch tensors", "`dcp.async_save`", 0)
    saving(bench, source, output, "saving_jax_arrays", "JAX arrays", "Orbax", 0.1)
    saving(bench, source, output, "saving_many", "1,024 torch tensors", "`dcp.async_save`", 0, 1.3)
    loading(bench, source, output)
    sharing(bench, source, output)


def saving(bench, source, output, function, what, peer_name, slack, ratio=1.5):
    found = measured(function, source, output, bench.runs)
    (blocked, *ours), (limit, *peer) = found["ours"], found["peer"]
    job = f"background save of 1 GiB of {what}"
    words = f"{blocked:.3f} s; {peer_name} {limit:.3f} s", f"≤ theirs + {slack} s"
    bench.row(f"{job}: blocks", *words, blocked <= limit + slack)
    bench.faster(f"{job}: durable", Cost(*ours), Cost(*peer), peer_name, ratio)
    bench.within(job, Cost(*ours), 1.1 * GiB)
    bench.within(f"foreground save of 1 GiB of {what}", Cost(*found["foreground"][1:]), BUDGET)


def loading(bench, source, output):
    found = measured("loading_tensors", source, output, bench.runs)
    remove(output)
    ours, peer = (Cost(*found[name][1:]) for name in ("ours", "peer"))
    bench.faster("load 1 GiB into torch, verified", ours, peer, "`torch.load`", 2)
    found = measured("loading_in_place", source, output, bench.runs)
    remove(output)
    ours, peer = (Cost(*found[name][1:]) for name in ("ours", "peer"))
    bench.faster("load 1 GiB in place, verified", ours, peer, "`dcp.load`", 1)
    bench.within("load 1 GiB in place", ours, 200 * MiB)


def sharing(bench, source, output):
    processes = [start("bytes_written", source, output, rank) for rank in range(2)]
    written = [json.loads(each.communicate()[0]) for each in processes]
    for leftover in (output, Path(f"{output}.meet")):
        remove(leftover)
    shares = [count / sum(written) for count in written]
    words = f"{shares[0]:.1%} and {shares[1]:.1%} of {sum(written) / MiB:.0f} MiB"
    bench.row("two processes' shares of a save", words, "45-55%", min(shares) >= 0.45)
