"""Reads a step of DeepSpeed's ZeRO as the state dict that its `zero_to_fp32` would give.

The trained weights lie in the optimiser's files, in float32, flattened and cut among the ranks. In
stages 1 and 2 each group of parameters is one vector, of which each rank has a stretch. In stage 3
each rank has an equal share of every parameter, padded, and one after another.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from ptreecli.arrays.windows import Shape
from ptreecli.errors import FormatError, damaged
from ptreecli.formats.checkpoint import Checkpoint
from ptreecli.formats.common.documents import malformed, parsing
from ptreecli.formats.common.probe import Probe
from ptreecli.formats.folder import beside
from ptreecli.formats.torch.containers import Meter, members_of
from ptreecli.formats.torch.reader import complete, load_file
from ptreecli.formats.torch.signs import ZERO_MODEL, ZERO_OPTIMISER
from ptreecli.formats.torch.tensors import integers
from ptreecli.formats.torch.values import Translator, grouped
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.lazy.views import JoinedArray, ReshapedArray, SlicedArray
from ptreecli.limits import checked_shape
from ptreecli.storage.parallel import ask_each
from ptreecli.storage.store import Location

_STAGE_3 = "fp32_flat_groups"
_STAGES_1_AND_2 = "single_partition_of_fp32_groups"


class _File:
    def __init__(self, checkpoint: Checkpoint, name: str) -> None:
        self.location, self._meter = checkpoint.location / name, Meter()
        self.saved = load_file(self.location)
        self.translator = Translator(checkpoint, self.saved.tensors, self._meter)
        with parsing(self.location, "pickle"):
            top = self.members(self.saved.value)
            self.fields = top | self.members(top.get("optimizer_state_dict"))

    def members(self, value: Any) -> dict[Any, Any]:
        return members_of(value, self._meter) or {}

    def shapes(self, value: Any) -> dict[str, Shape]:
        pairs = self.members(value).items()
        return {name: checked_shape(integers(shape), self.location) for name, shape in pairs}

    def vector(self, value: Any) -> ArrayLeaf:
        if not isinstance(leaf := self.translator.tree(value), ArrayLeaf):
            raise malformed(self.location, "a part of the weights is no sound tensor")
        return leaf if leaf.ndim == 1 else ReshapedArray(leaf, (leaf.size,))

    def vectors(self, key: str) -> list[ArrayLeaf]:
        with parsing(self.location, "pickle"):
            return [*map(self.vector, self.fields[key])]


class _Parameter(ReshapedArray):
    """The first elements of these stretches, end to end."""

    def __init__(self, origin: Location, stretches: Sequence[ArrayLeaf], shape: Shape) -> None:
        super().__init__(_stretch(_joined(stretches), 0, math.prod(shape)), shape)
        self.origin = origin

    @property
    def has_checksums(self) -> bool:
        return all(each.has_checksums for each in self.sources())


def is_zero(probe: Probe) -> bool:
    """Other optimisers of DeepSpeed's give their files the same names."""
    name = min(filter(ZERO_OPTIMISER.fullmatch, probe.files), default=None)
    return not name or "zero_stage" in _File(Checkpoint("torch", probe.location), name).fields


def read(probe: Probe) -> Checkpoint:
    checkpoint, folder = Checkpoint("torch", probe.location), probe.location
    matches = filter(None, map(ZERO_OPTIMISER.fullmatch, sorted(probe.files)))
    found = sorted([(int(match[1]), match[0]) for match in matches])
    ranks = ask_each(folder, lambda name: _File(checkpoint, name), [name for _, name in found])
    with parsing(folder):
        counts = ranks[0].fields["partition_count"] if ranks else 1
        count = max(counts) if isinstance(counts, list) else counts
        if count != len(found) or [rank for rank, _ in found] != [*range(count)]:
            there = f"{len(found)} of {count} are" if ranks else "none is"
            message = f"ZeRO keeps the weights in the ranks' *_optim_states.pt, and {there} here"
            raise damaged("missing-shard", message, folder)
        is_stage_3 = _STAGE_3 in ranks[0].fields
        names = [f"zero_pp_rank_{n}_{ZERO_MODEL}" for n in range(count)]
        names = names if is_stage_3 else [ZERO_MODEL]
        models = ask_each(folder, lambda name: _File(checkpoint, name), names)
        named = _weights(folder, models, ranks, is_stage_3)
    files = [*models, *ranks]
    checkpoint.owns = {each.location.name for each in files}.__contains__
    beside.describe(checkpoint, probe)
    checkpoint.other_items = [name for name in checkpoint.other_items if not checkpoint.owns(name)]
    checkpoint.details.append(f"ZeRO stage {3 if is_stage_3 else '1 or 2'}, {count} ranks")
    return complete(checkpoint, grouped(named), [each.saved for each in files])


def _weights(
    folder: Location, models: Sequence[_File], ranks: Sequence[_File], is_stage_3: bool
) -> dict[str, Any]:
    model = models[0]
    if model.fields.get("ds_autoep_layers") or model.fields.get("autoep_layers"):
        hint = "Join it with DeepSpeed's ds_to_universal.py."
        raise FormatError("DeepSpeed has split this model's experts", file=folder, hint=hint)
    groups = [*map(model.shapes, model.fields["param_shapes"])]
    # Stage 3 leaves empty tensors in `module`. The others have the frozen parameters there.
    named = model.translator.named(model.fields["module"])
    buffers = named.keys() & set(model.fields["buffer_names"])
    floats = [name for name in buffers if named[name].element.kind == "float"]
    named |= {name: named[name].astype("float32") for name in floats}
    if not is_stage_3:
        stretches = _by_group(groups, ranks)
    else:
        frozen = model.shapes(model.fields.get("frozen_param_shapes"))
        fragments = [each.members(each.fields.get("frozen_param_fragments")) for each in models]
        for name, shape in frozen.items():
            shares = [each.vector(own[name]) for each, own in zip(models, fragments, strict=True)]
            named[name] = _Parameter(folder, shares, shape)
        stretches = _by_parameter(groups, ranks)
    named |= {name: _Parameter(folder, shares, shape) for name, shape, shares in stretches}
    ties = model.members(model.fields.get("shared_params"))
    named |= {name: named[other] for name, other in ties.items() if other in named}
    for name in sorted(named.keys() - buffers) if is_stage_3 else ():
        if getattr(named[name], "shape", None) == (0,) and not named[name].inputs:
            hint = "It saves only the parameters that are frozen, or in the optimiser."
            raise FormatError(f"DeepSpeed has saved no values of {name}", hint=hint)
    return named


_Stretches = Iterator[tuple[str, Shape, list[ArrayLeaf]]]


def _by_group(groups: Sequence[dict[str, Shape]], ranks: Sequence[_File]) -> _Stretches:
    paddings = ranks[0].fields.get("param_alignment_paddings") or [[0] * len(g) for g in groups]
    parts = zip(*[each.vectors(_STAGES_1_AND_2) for each in ranks], strict=True)
    for shapes, gaps, vector in zip(groups, paddings, map(_joined, parts), strict=True):
        start = 0
        for (name, shape), gap in zip(shapes.items(), gaps, strict=True):
            yield name, shape, [_stretch(vector, start, math.prod(shape))]
            start += math.prod(shape) + integers([gap])[0]
        if abs(vector.size - start) >= 2 * len(ranks):  # The most that padding explains.
            raise ValueError(f"a group has {vector.size:,} elements, and its shapes {start:,}")


def _by_parameter(groups: Sequence[dict[str, Shape]], ranks: Sequence[_File]) -> _Stretches:
    vectors, start = [_joined(each.vectors(_STAGE_3)) for each in ranks], 0
    for name, shape in itertools.chain.from_iterable(group.items() for group in groups):
        share = -(-math.prod(shape) // len(ranks))
        yield name, shape, [_stretch(vector, start, share) for vector in vectors]
        start += share
    if any(vector.size != start for vector in vectors):
        raise ValueError("the ranks have other numbers of elements than the shapes")


def _joined(vectors: Sequence[ArrayLeaf]) -> ArrayLeaf:
    if len({each.element for each in vectors}) != 1:
        raise ValueError("the parts of the weights are not of one dtype")
    return vectors[0] if len(vectors) == 1 else JoinedArray(vectors, 0)


def _stretch(vector: ArrayLeaf, start: int, count: int) -> ArrayLeaf:
    if start + count > vector.size:
        raise ValueError("a parameter reaches past the end of the weights")
    return SlicedArray(vector, [range(start, start + count)])
