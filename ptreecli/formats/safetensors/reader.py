"""Reads a safetensors file, or shards of them."""

from __future__ import annotations

from ptreecli.errors import DamageError
from ptreecli.findings import Finding
from ptreecli.formats.checkpoint import Checkpoint
from ptreecli.formats.common import flat, manifest as description
from ptreecli.formats.common.probe import Probe
from ptreecli.formats.common.shards import read_weights
from ptreecli.formats.safetensors import header
from ptreecli.lazy.raw import RawArray
from ptreecli.storage.store import Location


def read(probe: Probe) -> Checkpoint:
    checkpoint = Checkpoint("safetensors", probe.location)
    by_file: dict[str, dict[str, str]] = {}
    sizes: list[int] = []

    def read_file(file: Location) -> dict[str, RawArray]:
        arrays, by_file[file.key] = header.read(checkpoint, file)
        if any(map(any, header.corners_of(by_file[file.key], file).values())):
            message = "this file holds one rank's part of each tensor"
            hint = "Put it with those of the other ranks, under the name that PyTorch gave it."
            raise DamageError(message, code="missing-shard", file=file, hint=hint)
        sizes.append(file.size() or 0)
        return arrays

    arrays, index_metadata = read_weights(checkpoint, probe, read_file)
    metadata = {name: value for key in sorted(by_file) for name, value in by_file[key].items()}
    walk = index_metadata.get(description.KEY, metadata.pop(description.KEY, None))
    checkpoint.update(metadata=metadata)
    flat.set_tree(checkpoint, arrays, walk)
    # Some writers count the files' headers too.
    honest = (checkpoint.stored_bytes, sum(sizes))
    listed = index_metadata.get("total_size")
    if listed is not None and listed not in honest:
        message = f"the index gives a total size of {listed!r:.30}, and the arrays take {honest[0]}"
        hint = "The arrays are read from the shards. If those are right, make the index again."
        finding = Finding("warning", "stale-index", message, str(probe.location), hint=hint)
        checkpoint.add_audit(lambda: [] if checkpoint.faults or checkpoint.findings else [finding])
    return checkpoint
