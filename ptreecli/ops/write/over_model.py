"""`force` over a model folder, which replaces its weights and keeps its configs."""

from __future__ import annotations

import posixpath
from contextlib import suppress
from typing import Any

from ptreecli.errors import DamageError, PtreeError, warn
from ptreecli.formats.accounting import account
from ptreecli.formats.checkpoint import Checkpoint, Extras
from ptreecli.formats.companions import Companion
from ptreecli.formats.detect.examine import examine
from ptreecli.formats.models import contents
from ptreecli.formats.models.config import (
    ADAPTER_CONFIG,
    CONFIGS,
    DTYPE_KEYS,
    HOME,
    MODULES,
    QUANTIZATION_KEY,
    read_config,
    with_config,
)
from ptreecli.formats.models.layout import models_in, recorded_names, with_names
from ptreecli.formats.models.names import (
    ADAPTER,
    preferred,
    replace_each_other,
    split_variant,
    weights_among,
)
from ptreecli.storage.store import Location
from ptreecli.units import some


class OldModel:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.kept: dict[str, Companion] = {}

    @classmethod
    def at(cls, folder: Location) -> OldModel | None:
        with suppress(PtreeError):  # The job says why it cannot be replaced.
            found = examine(folder)
            if isinstance(found, Checkpoint) and contents.is_from_model_folder(found):
                account(found)
                return cls(found)
        return None

    def with_its_configs(self, tree: Any, extras: Extras) -> Extras:
        """`extras` with the folder's configs, which stay and so must fit the new weights. Weights
        that come without a config get the file names of the old ones."""
        old = self.checkpoint
        theirs = {model.folder: model.name for model in models_in(old.tree, old.extras)}
        if not recorded_names(extras) and extras.files.keys().isdisjoint(CONFIGS):
            extras = with_names(extras, {f: split_variant(name)[0] for f, name in theirs.items()})
        mine = {model.folder: model.name for model in models_in(tree, extras)}
        shared = [f for f in mine.keys() & theirs.keys() if replace_each_other(mine[f], theirs[f])]
        self.kept = {
            key: Companion.of_bytes(file.read(), HOME)
            for key, file in (old.extras.files.items() if shared else ())
            if posixpath.basename(key) in (*CONFIGS, MODULES)
            if posixpath.dirname(key) in ("", *shared)
        }
        result = extras._replace(files={**extras.files, **self.kept})
        for key in self.kept.keys() & extras.files.keys():
            # How the weights are quantised is a fact about them, and no choice of the folder's.
            with suppress(DamageError):
                if settings := (read_config(extras, key) or {}).get(QUANTIZATION_KEY):
                    config = (read_config(result, key) or {}) | {QUANTIZATION_KEY: settings}
                    result = with_config(result, config, key)
        return result

    def warn_of_adapter(self, tree: Any, extras: Extras) -> None:
        """An adapter in the folder stays, and transformers loads it on top of the new model."""
        folder = self.checkpoint.location
        if ADAPTER_CONFIG in extras.files or (folder / ADAPTER_CONFIG).span() is None:
            return
        if any(split_variant(model.name)[0] != ADAPTER for model in models_in(tree, extras)):
            warn(
                f"{folder} also holds an adapter, which transformers will apply on top of these "
                "weights, even if it is folded into them. Write the model to another folder"
            )

    def warn_of_kept(self, own: Extras, final: Extras) -> None:
        """Warn where the input's configs differ from those that are kept."""
        for key in sorted(self.kept.keys() & own.files.keys()):
            sides = (own, Extras(files=self.kept), final)
            try:
                mine, theirs, result = (read_config(each, key) or {} for each in sides)
            except DamageError:
                mine, theirs, result = ({"its text": each.files[key].read()} for each in sides)
            names = sorted({*mine, *theirs} - {*DTYPE_KEYS})
            if unlike := [n for n in names if mine.get(n) != theirs.get(n) == result.get(n)]:
                message = (
                    f"{self.checkpoint.location / key} is kept, although the input's differs from "
                    f"it in {some(unlike)}: `config_from` replaces it"
                )
                warn(message)

    def replaced(self, tree: Any, extras: Extras) -> dict[str, bool]:
        """For the files that `owns` cannot decide on, whether each is replaced. A variant or an
        adapter is another checkpoint than the model beside it."""
        old = self.checkpoint
        replaces = {key: extras.files[key] is not file for key, file in self.kept.items()}
        for model in models_in(tree, extras):
            found = weights_among((old.location / model.folder).entries() or ())
            rivals = [each for each in found if replace_each_other(model.name, each.name)]
            spared = [name for each in found if each not in rivals for name in each.files]
            replaces |= dict.fromkeys(map(model.key, spared), False)
            if not any(old.owns(model.key(each.entry)) for each in rivals):
                taken = [n for each in preferred(rivals) if each.is_standard for n in each.files]
                replaces |= dict.fromkeys(map(model.key, taken), True)
        return replaces
