"""Opens a checkpoint, and reads its arrays only for what its metadata cannot tell."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from ptreecli.arrays.summary import Summary
from ptreecli.errors import PtreeError
from ptreecli.formats.accounting import account
from ptreecli.formats.checkpoint import Checkpoint
from ptreecli.formats.common.documents import read_object
from ptreecli.formats.folder.config import CONFIG, HOME
from ptreecli.models.describe import described
from ptreecli.models.quantization import layers_in
from ptreecli.ops.inspect.digest import digests
from ptreecli.ops.inspect.listing import listing
from ptreecli.ops.inspect.statistics import statistics
from ptreecli.ops.open import Selection, Where, open_all
from ptreecli.ops.resources import Resources
from ptreecli.quantization.layers import may_be_quantized
from ptreecli.tree.paths import Path


class Inspection(NamedTuple):
    checkpoint: Checkpoint
    digests: Mapping[Path, str]
    summaries: Mapping[Path, Summary]
    encodings: Mapping[Path, str]  # Of the codes of each quantised weight.

    def to_json(self) -> dict[str, Any]:
        more: dict[Path, dict[str, Any]] = {p: {"sha256": each} for p, each in self.digests.items()}
        for path, summary in self.summaries.items():
            more.setdefault(path, {})["stats"] = summary.to_json()
        for path, encoding in self.encodings.items():
            more.setdefault(path, {})["quantized"] = encoding
        return listing(self.checkpoint, more)


def model_of(checkpoint: Checkpoint) -> str | None:
    """What its config says that it is. `validate` is there to report a damaged one."""
    with suppress(PtreeError):
        if checkpoint.home_of(CONFIG) == HOME and (file := checkpoint.location / CONFIG).span():
            return described(read_object(file))
    return None


def inspect(
    source: Where, selection: Selection, resources: Resources, *, digest: bool, stats: bool
) -> Inspection:
    (checkpoint,), executor = open_all([source], selection), resources.executor([source])
    return Inspection(
        checkpoint,
        digests(checkpoint.tree, executor) if digest else {},
        statistics(checkpoint.tree, executor) if stats else {},
        _encodings(checkpoint),
    )


def _encodings(checkpoint: Checkpoint) -> dict[Path, str]:
    whole = checkpoint.contents.unedited
    if not any(may_be_quantized(leaf) and not leaf.facts.encoding for _, leaf in whole.arrays):
        return {}
    names: dict[str, str] = {}
    with suppress(PtreeError):  # `validate` is there to find fault with a config.
        if checkpoint.format in ("safetensors", "torch"):
            account(with_files := copy.copy(checkpoint))
            whole = whole.replace(files=with_files.contents.files)
        names = {x.codes: x.encoding for x in layers_in(whole) if x.weight or x.stored[1:]}
    found = {leaf: names[str(path)] for path, leaf in whole.arrays if str(path) in names}
    return {path: found[leaf] for path, leaf in checkpoint.contents.arrays if leaf in found}
