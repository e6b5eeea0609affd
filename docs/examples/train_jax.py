"""Trains a flax nnx model with optax on any number of JAX processes, and goes on after a crash."""

import argparse

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import ptreecli as pt


class Model(nnx.Module):
    def __init__(self, rngs):
        self.layers = nnx.List([nnx.Linear(24, 24, rngs=rngs) for _ in range(2)])
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.layers[1].kernel = self.layers[0].kernel

    def __call__(self, x):
        return self.layers[1](self.dropout(nnx.relu(self.layers[0](x))))


def create():
    model = Model(nnx.Rngs(0))
    return {"model": model, "optimiser": nnx.Optimizer(model, optax.adamw(0.01), wrt=nnx.Param)}


def train_step(graph, arrays, x):
    state = nnx.merge(graph, arrays)
    model, optimiser = state["model"], state["optimiser"]
    loss, gradients = nnx.value_and_grad(lambda model: ((model(x) - x) ** 2).mean())(model)
    optimiser.update(model, gradients)
    return nnx.state(state), loss


def train(folder, steps):
    mesh = Mesh(jax.devices(), ("data",))
    rows, copies = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in (["data"], []))
    state = create()
    shardings = jax.tree.map(lambda x: rows if x.ndim == 2 else copies, nnx.state(state))
    nnx.update(state, jax.jit(lambda: nnx.state(create()), out_shardings=shardings)())
    update = jax.jit(
        train_step, static_argnums=0, donate_argnums=1, out_shardings=(shardings, copies)
    )

    with pt.Run(folder, keep_last=2, keep_best=1, by="min:loss") as run:
        done = run.latest or 0
        if done:
            state = run.load(like=state)
        for step in range(done + 1, steps + 1):
            batch = np.random.default_rng(step).standard_normal((12, 24), np.float32)
            x = jax.make_array_from_callback(batch.shape, rows, batch.__getitem__)
            arrays, loss = update(*nnx.split(state), x)
            nnx.update(state, arrays)
            run.save(step, state, metrics={"loss": loss})
    return state


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--rank", type=int, default=0)
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--coordinator", default="127.0.0.1:29500")
    options = parser.parse_args()
    if options.processes > 1:
        jax.distributed.initialize(
            options.coordinator,
            options.processes,
            options.rank,
            coordinator_bind_address=options.coordinator,
            cluster_detection_method="deactivate",
        )
    train(options.folder, options.steps)


if __name__ == "__main__":
    main()
