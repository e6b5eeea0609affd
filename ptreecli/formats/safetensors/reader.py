"""Reads a safetensors file, an index, or a model folder."""

from __future__ import annotations

from ptreecli.formats import description, flat
from ptreecli.formats.checkpoint import Checkpoint, Extras
from ptreecli.formats.model_folder import read_weights
from ptreecli.formats.probe import Probe
from ptreecli.formats.raw import RawArray
from ptreecli.formats.safetensors import header
from ptreecli.storage.store import Location


def read(probe: Probe) -> Checkpoint:
    checkpoint = Checkpoint("safetensors", probe.location)
    by_file: dict[str, dict[str, str]] = {}

    def read_file(file: Location) -> dict[str, RawArray]:
        arrays, by_file[file.key] = header.read(checkpoint, file)
        return arrays

    arrays, index_metadata = read_weights(checkpoint, probe, header.SUFFIX, read_file)
    metadata = {name: value for key in sorted(by_file) for name, value in by_file[key].items()}
    walk = index_metadata.get(description.KEY, metadata.pop(description.KEY, None))
    checkpoint.extras = Extras(metadata)
    flat.set_tree(checkpoint, arrays, walk)
    return checkpoint
