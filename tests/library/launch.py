"""Runs one process of an example script on loopback, several times over in one job.

    launch.py SCRIPT[,OPTION] RANK PROCESSES COORDINATOR FOLDER:STEPS[:KILL]...

After each run its state, with the shards gathered, goes to FOLDER.STEPS.PROCESSES.RANK.npz. With
KILL, the last process is killed when it has written its files of that step.
"""

import functools
import os
import runpy
import signal
import sys

import numpy as np

from ptreecli.ops.write.job import PlannedJob
from ptreecli.tree.stored import leaves

script, rank, count, coordinator, *runs = sys.argv[1:]
script, *options = script.split(",")
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
if "jax" in script:
    import jax
    from jax._src.lib import _jax
    from jax.experimental.multihost_utils import process_allgather

    # Otherwise it listens on the address of the host's name.
    _jax.make_gloo_tcp_collectives = functools.partial(
        _jax.make_gloo_tcp_collectives, interface="lo"
    )


def whole(leaf):
    if hasattr(leaf, "full_tensor"):
        return leaf.full_tensor().numpy()
    if not hasattr(leaf, "sharding"):
        return np.asarray(leaf)
    is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return process_allgather(jax.random.key_data(leaf) if is_key else leaf, tiled=True)


def dying_in(step, run=PlannedJob.run):
    def run_and_die(planned, **options):
        results = run(planned, **options)
        if planned._job.target.name == step and int(rank) == int(count) - 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return results

    return run_and_die


def train_all(_folder, _steps, *settings):
    for folder, steps, *kill in (each.split(":") for each in runs):
        if kill:
            PlannedJob.run = dying_in(*kill)
        state = leaves(train(folder, int(steps), *settings))
        arrays = {str(path): whole(x) for path, x in state if np.isscalar(x) or hasattr(x, "shape")}
        np.savez(f"{folder}.{steps}.{count}.{rank}.npz", **arrays)


example = runpy.run_path(script)
train, example["main"].__globals__["train"] = example["train"], train_all
sys.argv[1:] = ["unused", "--rank", rank, "--processes", count, "--coordinator", coordinator]
sys.argv += options
example["main"]()
