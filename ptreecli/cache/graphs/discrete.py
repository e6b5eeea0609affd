"""Recognises phasic's discrete models by their shape, where the JSON does not name them."""

from __future__ import annotations

import numpy as np

from ptreecli.cache.graphs.graph import Doubts, Time
from ptreecli.cache.graphs.topology import Topology
from ptreecli.cache.jit import Array


def with_time_doubts(
    doubts: Doubts, time: Time | None, topology: Topology, states: Array, is_parameterised: Array
) -> Doubts:
    """`doubts`, and more if a graph from `serialize()` looks like a discrete one."""
    shape = topology, states, is_parameterised
    if time is None and _is_discretised(*shape):
        return doubts._replace(time="its auxiliary vertices look like those of discretize()")
    if time is None and _is_joint(*shape):
        return doubts._replace(
            time="it looks like a result of joint_prob_graph(), which may be either"
        )
    if time and time.was_dph and _is_discretised(*shape):
        return doubts._replace(
            key="its key cannot be known, as the JSON lacks the "
            "coefficients that discretize() gave its start edges"
        )
    return doubts


def _is_discretised(topology: Topology, states: Array, is_parameterised: Array) -> bool:
    """Whether each transient vertex has an auxiliary one, with just a constant edge back."""
    sources, targets = topology.sources, topology.targets
    back = _sole_targets(topology, states, ~is_parameterised)
    has_auxiliary = np.zeros(topology.vertices, dtype=bool)
    has_auxiliary[sources[back[targets] == sources]] = True
    needs_one = (topology.degrees > 0) & (states.sum(axis=1) != 0)  # as discretize() chooses them
    return bool(has_auxiliary.any() and has_auxiliary[needs_one].all())


def _is_joint(topology: Topology, states: Array, is_parameterised: Array) -> bool:
    """Whether it has the trap of `joint_prob_graph()`: two stateless vertices in a closed loop."""
    other = _sole_targets(topology, states, is_parameterised)
    looping = np.flatnonzero(other >= 0)
    return bool((other[other[looping]] == looping).any())


def _sole_targets(topology: Topology, states: Array, edges: Array) -> Array:
    """Where each stateless vertex leads if its only edge is among `edges`; -1 for all others."""
    sources = topology.sources
    chosen = edges & (sources > 0) & (~states.any(axis=1) & (topology.degrees == 1))[sources]
    targets = np.full(topology.vertices, -1)
    targets[sources[chosen]] = topology.targets[chosen]
    return targets
