"""Joins the files in which each rank saved its own shards of the same DTensors."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

from ptreecli.errors import FormatError, damaged
from ptreecli.findings import Finding
from ptreecli.formats.checkpoint import DAMAGED, Checkpoint
from ptreecli.formats.common.probe import Probe, several_checkpoints
from ptreecli.formats.torch.dtensors import whole_tensor
from ptreecli.formats.torch.signs import NUMBERED_FILE, RANK_FILE
from ptreecli.formats.torch.values import Translator
from ptreecli.storage.store import Location
from ptreecli.tree.stored import leaves, map_leaves

_WORLD_SIZE = re.compile(r"world_size_([0-9]{1,6})")


def families(folder: Probe) -> list[list[str]]:
    """The names that differ only in their rank, each family by rising rank."""
    found: dict[tuple[str, str], list[tuple[int, str]]] = {}
    for name in sorted(folder.files):
        if match := RANK_FILE.fullmatch(name) or NUMBERED_FILE.fullmatch(name):
            found.setdefault((match[1], match[3]), []).append((int(match[2]), name))
    return [[name for _, name in sorted(family)] for family in found.values()]


def model_family(folder: Probe) -> list[str]:
    """The model's files, since trainers save the optimiser's shards beside them."""
    found = families(folder)
    found = [family for family in found if RANK_FILE.fullmatch(family[0])] or found
    models = [family for family in found if family[0].startswith("model")] or found
    if len(models) > 1:
        raise several_checkpoints(folder.location, [family[0] for family in models])
    return models[0]


def family_of(file: Location, are_ranks: Callable[[Probe], bool]) -> list[str]:
    folder = Probe.of(file.parent) if file.name.rpartition(".")[0][-1:].isdigit() else None
    is_rank = folder and (RANK_FILE.fullmatch(file.name) or are_ranks(folder))
    found = families(folder) if folder and is_rank else []
    return next((family for family in found if file.name in family), [file.name])


def joined(checkpoint: Checkpoint, ranks: Sequence[tuple[Translator, Any]]) -> Any:
    """The first rank's tree, with whole tensors. A lone rank's parts stay unread."""
    first, tree = ranks[0]
    wholes: dict[int, Any] = {}  # By the address of what stands for each in the tree.
    tied: dict[object, Any] = {}
    paths = [path for path, _ in leaves(tree)]
    for translator, other in ranks[1:]:
        if translator.shards.keys() != first.shards.keys() or [*dict(leaves(other))] != paths:
            message = f"holds other tensors than {first.file.name}, so the ranks cannot be joined"
            raise FormatError(message, file=translator.file)
    expected = _WORLD_SIZE.search(first.file.name)
    if expected and int(expected[1]) > len(ranks):
        message = f"only {len(ranks)} of the {expected[1]} ranks have a file here"
        lack = damaged("missing-shard", message, first.file.parent)
        if len(ranks) > 1:
            raise lack
        checkpoint.findings.append(Finding.of(lack))
    for path, (unread, shard) in first.shards.items():
        shards = [translator.shards[path][1] for translator, _ in ranks]
        if len(ranks) > 1 or shard.leaf.shape == shard.shape:
            wholes[id(unread)] = DAMAGED
            with checkpoint.noting_faults(path):
                if (key := tuple([each.leaf for each in shards])) not in tied:
                    tied[key] = whole_tensor(checkpoint.location, shards)
                wholes[id(unread)] = unread if tied[key] is None else tied[key]
    return map_leaves(tree, lambda _, leaf: wholes.get(id(leaf), leaf))
