"""Opens the adapters of a merge, and folds them in."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from contextlib import suppress

from ptreecli.editing.quantized import check_plain
from ptreecli.errors import PtreeError, UsageError
from ptreecli.findings import LeftOut
from ptreecli.formats.checkpoint import Checkpoint
from ptreecli.formats.contents import Contents, named_in
from ptreecli.formats.folder.config import ADAPTER_CONFIG, read_config
from ptreecli.formats.folder.names import ADAPTER
from ptreecli.models.adapter import is_adapter
from ptreecli.models.tuned import Folded, fold
from ptreecli.ops.open import Selection, Where, open_all
from ptreecli.refusals import refuse
from ptreecli.storage.locate import locate

ScaledAdapter = tuple[Checkpoint, float]
_OF_THE_STRENGTH = ("lora_alpha", "alpha_pattern", "use_rslora")
_ARRAYS = re.compile(r"(?!training_args|adapter_model|pytorch_lora).*\.(safetensors|bin|pth?)")


def open_with_adapters(
    sources: Sequence[Where], texts: Sequence[str], selection: Selection
) -> tuple[list[Checkpoint], list[ScaledAdapter]]:
    """Each text is `ADAPTER` or `ADAPTER=SCALE`. Of `selection`, only the step is theirs too."""
    pairs = [_path_and_scale(text) for text in texts]
    paths = [*sources, *[path for path, _ in pairs]]
    opened = open_all(paths, selection, with_companions=True, narrowed=len(sources))
    inputs, adapters = opened[: len(sources)], opened[len(sources) :]
    return inputs, [(_with_folder(each), x) for each, (_, x) in zip(adapters, pairs, strict=True)]


def check_unmixed(inputs: Sequence[Checkpoint]) -> None:
    kinds = [is_adapter(each.contents) for each in inputs]
    if any(kinds) and not all(kinds):
        message = "is an adapter. Its tensors would only lie beside the model's, unused"
        file = inputs[kinds.index(True)].location
        refuse("adapter-beside", message, file=file, hint="Fold it in with `lora`.")
    configs = [(x, read_config(x.contents, ADAPTER_CONFIG)) for x in inputs if all(kinds)]
    for (first, ours), (other, theirs) in itertools.pairwise((x, c) for x, c in configs if c):
        for key in [k for k in _OF_THE_STRENGTH if (ours.get(k) or 0) != (theirs.get(k) or 0)]:
            message = f"has another {key} than {first.location}, and one adapter cannot have both"
            hint = "Add them up with `method` task."
            refuse("stale-config", message, file=other.location, hint=hint)


def _with_folder(adapter: Checkpoint) -> Checkpoint:
    """Where PEFT's file is named, what was saved with it counts all the same."""
    folder = adapter.location.parent
    if adapter.location.name.startswith(f"{ADAPTER}.") and (folder / ADAPTER_CONFIG).span():
        (whole,) = open_all([str(folder)], Selection(), with_companions=True)
        adapter.update(files=whole.contents.files)
    return adapter


def fold_adapters(contents: Contents, adapters: Sequence[ScaledAdapter]) -> Folded:
    try:
        folded = fold(contents, adapters)
    except UsageError:
        check_plain(contents.tree)  # Packed weights have other names and shapes.
        raise
    contents, lost = folded.contents, list[LeftOut]()
    for own in (each.contents for each, _ in adapters):
        # Its steps, logs and card are no loss to the model, but further weights may be.
        lost += [named_in(own, each) for each in own.left_out if _ARRAYS.fullmatch(each.name)]
        if (config := own.files.get(ADAPTER_CONFIG)) and config.is_same(
            contents.files.get(ADAPTER_CONFIG)
        ):
            beside = [key for key in contents.files if key.startswith("adapter_")]
            contents = contents.without_files(beside, "loaders would apply it a second time")
    sources = [*contents.sources, *[x for each, _ in adapters for x in each.contents.sources]]
    left_out = [*contents.left_out, *lost]
    return folded._replace(contents=contents.replace(left_out=left_out, sources=sources))


def _path_and_scale(text: str) -> tuple[str, float]:
    """A folder may be called `lr=0.1`, so a path that exists has no scale."""
    path, equals, number = text.rpartition("=")
    try:
        scale = float(number)
    except ValueError:
        return text, 1.0
    with suppress(PtreeError):
        if not equals or locate(text).entries() is not None:
            return text, 1.0
    return path, scale
