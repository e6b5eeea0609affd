"""A real flax training state, and a run of them saved by real Orbax."""

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax.training.train_state import TrainState

from tests.support import assert_same, normal

OPTIMISER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))


def parameters(seed=0, width=8, vocabulary=32):
    def layer(n):
        shapes = {"attn": (width, width), "mlp": (width, 4 * width), "norm": (width,)}
        return {name: normal(shape, [seed, n, len(name)]) for name, shape in shapes.items()}

    return {
        "embed": normal((vocabulary, width), seed),
        "layers": {str(n): layer(n) for n in range(4)},
        "head": normal((width, vocabulary), seed + 1),
    }


def train_state(seed=0, step=0, **sizes):
    params = jax.device_put(parameters(seed, **sizes))
    return TrainState.create(apply_fn=len, params=params, tx=OPTIMISER).replace(step=step)


def save_run(folder, steps=(100, 200), **sizes):
    with ocp.CheckpointManager(folder) as manager:
        for step in steps:
            manager.save(step, args=ocp.args.StandardSave(train_state(step, step, **sizes)))
    return folder


def save_orbax(path, tree):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, tree)
    return path


def assert_same_state(actual, wanted):
    assert jax.tree.structure(actual) == jax.tree.structure(wanted)
    for pair in zip(jax.tree.leaves(actual), jax.tree.leaves(wanted), strict=True):
        assert_same(*map(np.asarray, pair))
