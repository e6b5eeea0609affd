"""Reads what `torch.save` wrote: one file, a file for each rank, or a model folder."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ptreecli.errors import DamageError, FormatError, missing
from ptreecli.formats.checkpoint import Checkpoint
from ptreecli.formats.common.documents import refuse_stand_in
from ptreecli.formats.common.probe import Probe
from ptreecli.formats.common.shards import read_weights
from ptreecli.formats.torch import ranks
from ptreecli.formats.torch.containers import Meter
from ptreecli.formats.torch.files import Saved, load_legacy, load_unzipped, load_zipped
from ptreecli.formats.torch.signs import is_legacy_torch
from ptreecli.formats.torch.values import Translator, grouped, with_ties
from ptreecli.lazy.strided import audit_members
from ptreecli.storage.parallel import ask_each
from ptreecli.storage.store import Location
from ptreecli.storage.zip import Archive

_ARCHIVE_NAMES = (
    *("data", "data.pkl", "version", "byteorder"),
    *(".data", ".format_version", ".storage_alignment"),
)


def read_zipped(file: Location, archive: Archive) -> Checkpoint:
    return _read_file(file, load_zipped(file, archive))


def read_legacy(probe: Probe) -> Checkpoint:
    checkpoint = _read_file(probe.location, load_legacy(probe.location))
    checkpoint.details.append("legacy")
    return checkpoint


def read_unzipped(probe: Probe) -> Checkpoint:
    checkpoint = _read_file(probe.location, load_unzipped(probe))
    checkpoint.details.append("unzipped")
    checkpoint.stored_bytes = None
    checkpoint.owns = lambda key: key.partition("/")[0] in _ARCHIVE_NAMES
    return checkpoint


def read_ranks(probe: Probe) -> Checkpoint:
    """A folder with a file for each rank."""
    names = ranks.model_family(probe)
    checkpoint = _read_file(probe.location / names[0], load_file(probe.location / names[0]))
    if not all(map(checkpoint.owns, names)) and not checkpoint.faults:
        message = f"holds files of single ranks, with no DTensors to join: {', '.join(names[:6])}"
        raise FormatError(message, file=probe.location, hint="Name the one that you mean.")
    checkpoint.location = checkpoint.opened_as = probe.location
    return checkpoint


def are_ranks(folder: Probe) -> bool:
    """Whether `model_0.pt`, `model_1.pt` and the like are the shards of ranks, and no steps."""
    for family in ranks.families(folder):
        if len(family) > 1:
            with suppress(DamageError, FormatError):
                saved = load_file(folder.location / family[1])
                translator = Translator(
                    Checkpoint("torch", folder.location), saved.tensors, Meter()
                )
                translator.tree(saved.value)
                if any(shard.is_later for _, shard in translator.shards.values()):
                    return True
    return False


def _read_file(file: Location, saved: Saved) -> Checkpoint:
    """A file with DTensors stands for those of all the ranks."""
    checkpoint = Checkpoint("torch", file)
    files = {file.name: saved}

    def translated(name: str) -> tuple[Translator, Any]:
        if name not in files:
            files[name] = load_file(file.parent / name)
        translator = Translator(checkpoint, files[name].tensors, Meter())
        tree = translator.tree(files[name].value)
        files[name] = files[name]._replace(value=None)  # There may be hundreds.
        return translator, tree

    translator, tree = own = translated(file.name)
    checkpoint.contents = translator.nesting.added_to(checkpoint.contents)
    if translator.shards and not checkpoint.faults:
        names = ranks.family_of(file, are_ranks)
        every = ask_each(file, lambda name: own if name == file.name else translated(name), names)
        checkpoint.owns = set(names).__contains__
        if len(names) > 1:
            checkpoint.details.append(f"{len(names)} ranks")
        with checkpoint.noting_faults():
            tree = tree if checkpoint.faults else ranks.joined(checkpoint, every)
    return complete(checkpoint, tree, list(files.values()))


def load_file(file: Location) -> Saved:
    probe = Probe.of(file)
    if probe is None:
        raise missing(file)
    refuse_stand_in(probe.head or b"", file)
    is_legacy = is_legacy_torch(probe)
    return load_legacy(file) if is_legacy else load_zipped(file, Archive(file.require()))


def read_model(probe: Probe) -> Checkpoint:
    """The weights of a model folder, or an index."""
    checkpoint = Checkpoint("torch", probe.location)
    files: list[Saved] = []
    meter = Meter()

    def read_shard(file: Location) -> dict[str, Any]:
        files.append(saved := load_file(file))
        return Translator(checkpoint, saved.tensors, meter).named(saved.value)

    named, _ = read_weights(checkpoint, probe, read_shard)
    return complete(checkpoint, grouped(named), files)


def complete(checkpoint: Checkpoint, tree: Any, files: Sequence[Saved]) -> Checkpoint:
    checkpoint.tree = with_ties(tree)
    checkpoint.stored_bytes = sum(saved.tensors.file.size() or 0 for saved in files)
    unread = [member for saved in files for member in saved.unread.values()]
    checkpoint.audit = lambda: audit_members(unread)
    return checkpoint
