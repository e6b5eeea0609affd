"""Two models of population genetics, as phasic's `Graph.serialize()` would give them."""


def two_islands(lineages):
    """Lineages merge within an island at rate θ1 a pair, and each migrates at rate θ2."""

    def moves(state):
        a, b = state
        if a + b > 1:
            yield (a - 1, b), [a * (a - 1) / 2, 0.0]
            yield (a, b - 1), [b * (b - 1) / 2, 0.0]
            yield (a - 1, b + 1), [0.0, a]
            yield (a + 1, b - 1), [0.0, b]

    return _explore((lineages, 0), moves, parameters=2)


def coalescent(samples):
    """A state counts the lineages with 1, 2, ... descendants; each pair merges at rate θ1."""

    def moves(state):
        present = [size for size, count in enumerate(state) if count]
        for i in present:
            for j in present[present.index(i) :]:
                pairs = state[i] * (state[i] - 1) / 2 if i == j else state[i] * state[j]
                if pairs:
                    merged = list(state)
                    merged[i] -= 1
                    merged[j] -= 1
                    merged[i + j + 1] += 1
                    yield tuple(merged), [pairs]

    return _explore((samples,) + (0,) * (samples - 1), moves, parameters=1)


def _explore(first, moves, parameters):
    states, index, edges = [first], {first: 1}, []
    for state in states:  # grows as new states are met
        for target, coefficients in moves(state):
            if any(coefficients):
                if target not in index:
                    states.append(target)
                    index[target] = len(states)
                edges.append([index[state], index[target], *map(float, coefficients)])
    return {
        "n_vertices": 1 + len(states),
        "state_length": len(first),
        "param_length": parameters,
        "states": [[0] * len(first), *map(list, states)],
        "start_edges": [[1, 1.0]],
        "param_edges": edges,
    }


def in_phasic(serialized):
    """The same graph in phasic, whose own `from_serialized` would merge equal states."""
    import phasic

    graph = phasic.Graph(serialized["state_length"])
    vertices = [graph.starting_vertex(), *map(graph.create_vertex, serialized["states"][1:])]
    for target, weight in serialized["start_edges"]:
        vertices[0].add_edge(vertices[int(target)], weight)
    for source, target, *coefficients in serialized["param_edges"]:
        vertices[int(source)].add_edge(vertices[int(target)], coefficients)
    return graph
