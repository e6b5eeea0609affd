"""Reads what `HuggingFaceStorageWriter` leaves unconsolidated: safetensors files for each rank.

They look like a model's shards, but each holds boxes of tensors, whose corners are in its metadata.
"""

from __future__ import annotations

from collections import defaultdict

from ptreecli.arrays.windows import Shape
from ptreecli.errors import damaged
from ptreecli.findings import Finding
from ptreecli.formats.checkpoint import DAMAGED, Checkpoint
from ptreecli.formats.common.documents import parsing
from ptreecli.formats.common.pieced import PiecedArray
from ptreecli.formats.common.probe import Probe
from ptreecli.formats.folder.beside import describe
from ptreecli.formats.safetensors import header
from ptreecli.formats.torch.signs import EXPORTED_FILE
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.limits import checked_shape
from ptreecli.storage.parallel import ask_each
from ptreecli.tree.paths import Path
from ptreecli.tree.stored import from_names

Piece = tuple[Shape, ArrayLeaf]


def read(probe: Probe) -> Checkpoint:
    """The folder, or any one of its files."""
    checkpoint = Checkpoint("safetensors", probe.location)
    folder = probe.location if probe.head is None else probe.location.parent
    files = [m for name in sorted(folder.entries() or ()) if (m := EXPORTED_FILE.fullmatch(name))]
    names, ranks = [file[0] for file in files], {int(file[1]) for file in files}

    def read_file(name: str) -> dict[str, Piece]:
        with checkpoint.noting_faults(), parsing(folder / name):
            arrays, metadata = header.read(checkpoint, folder / name)
            corners = header.corners_of(metadata, folder / name)
            return {each: (corners[each], leaf) for each, leaf in arrays.items()}
        return {}

    pieces: dict[str, list[Piece]] = defaultdict(list)
    for held in ask_each(folder, read_file, names):
        for name, piece in held.items():
            pieces[name].append(piece)
    lost = set(range(1, int(files[0][3]) + 1)) - {int(file[2]) for file in files}
    if lost:
        message = f"no rank has a file for model-{min(lost):05}-of-{files[0][3]}"
        checkpoint.faults.append(damaged("missing-shard", message, folder))
    if not checkpoint.faults:
        checkpoint.tree = from_names({n: _whole(checkpoint, n, each) for n, each in pieces.items()})
    if len(ranks) == 1:
        message = "only one rank has files here: if more ranks saved it, these are parts of tensors"
        hint = "Put the files of all the ranks in one folder."
        checkpoint.findings.append(Finding("warning", "one-rank", message, str(folder), hint=hint))
    checkpoint.update(metadata={"format": "pt"})
    checkpoint.owns = set(names).__contains__
    checkpoint.details.append(f"{len(ranks)} ranks")
    if probe.head is None:
        describe(checkpoint, probe)
    return checkpoint


def _whole(checkpoint: Checkpoint, name: str, pieces: list[Piece]) -> object:
    """No file records the whole shape. As in PyTorch, it reaches as far as the boxes do."""
    with checkpoint.noting_faults(Path(name)), parsing(checkpoint.location):
        held = [piece for piece in pieces if piece[1].size] or pieces
        ends = [map(sum, zip(corner, leaf.shape, strict=True)) for corner, leaf in held]
        shape = checked_shape([*map(max, zip(*ends, strict=True))], checkpoint.location)
        return PiecedArray.of(checkpoint.location, shape, held)
    return DAMAGED
