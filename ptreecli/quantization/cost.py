"""What quantising has saved, and what it has cost."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.quantization.leaf import Encoded

_WORST = 5


class Cost(NamedTuple):
    """An error is the norm of what rounding changed, over the norm of the weights."""

    schemes: Mapping[str, int]  # How many weights each has.
    plain: int  # How many other matrices there are.
    bytes_before: int
    bytes_after: int
    error: float | None  # None in a dry run.
    worst: Sequence[tuple[str, float]]

    def to_json(self) -> dict[str, Any]:
        return self._asdict() | {"worst": [{"name": n, "error": error} for n, error in self.worst]}


def cost_of(
    written: Iterable[ArrayLeaf], measured: Iterable[Mapping[str, Sequence[float]]]
) -> Cost | None:
    """`measured` has what each task found, as in `Scratch.errors`."""
    leaves = set(written)
    encoders = {leaf.encoder for leaf in leaves if isinstance(leaf, Encoded)}
    if not encoders:
        return None
    after = sum(leaf.nbytes for leaf in leaves)
    others = [leaf for leaf in leaves if not leaf.is_byproduct and not isinstance(leaf, Encoded)]
    before = sum(leaf.nbytes for leaf in [*others, *[each.weight for each in encoders]])
    errors, norms = dict[str, float](), dict[str, float]()
    for label, (error, norm) in (each for task in measured for each in task.items()):
        errors[label], norms[label] = errors.get(label, 0) + error, norms.get(label, 0) + norm
    each = {label: math.sqrt(error / (norms[label] or 1)) for label, error in errors.items()}
    overall = math.sqrt(math.fsum(errors.values()) / (math.fsum(norms.values()) or 1))
    worst = sorted(each.items(), key=lambda item: (-item[1], item[0]))[:_WORST]
    schemes = Counter(sorted(encoder.scheme.name for encoder in encoders))
    plain = sum(leaf.ndim > 1 for leaf in others)
    return Cost(dict(schemes), plain, before, after, overall if each else None, worst)
