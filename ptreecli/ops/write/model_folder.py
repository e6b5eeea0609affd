"""Fits a model's companions to the weights that are written, so that the folder loads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ptreecli.errors import DamageError, FormatError, UsageError
from ptreecli.findings import LeftOut
from ptreecli.formats.accounting import account, by_folder
from ptreecli.formats.checkpoint import Checkpoint, Extras
from ptreecli.formats.common.probe import Probe
from ptreecli.formats.companions import Companion
from ptreecli.formats.detect.examine import examine, pick_step
from ptreecli.formats.models import contents
from ptreecli.formats.models.config import CONFIGS, HOME, MODULES
from ptreecli.formats.models.consistency import by_name
from ptreecli.formats.models.layout import models_in, recorded_names, with_names
from ptreecli.formats.models.refit import Refit, refit
from ptreecli.ops.open import Where
from ptreecli.ops.write.over_model import OldModel
from ptreecli.storage.locate import locate
from ptreecli.storage.store import Location


class Fitted(NamedTuple):
    extras: Extras
    left_out: Sequence[LeftOut] = ()
    inputs: Sequence[Checkpoint] = ()  # Where the config came from, if not from the source.
    replaces: Mapping[str, bool] = {}  # Overrules which files at the target `force` replaces.


def fit_companions(
    tree: Any,
    extras: Extras,
    source: Checkpoint | None,
    request: Refit,
    config_from: Where | None,
    replaced: Location | None,
) -> Fitted:
    """`extras` came with `source`. `replaced` is the folder that a model folder is written over."""
    if not (_model_files(extras) or request.settings or config_from or replaced):
        return Fitted(extras)
    fitted, described = _without_broken_state(tree, extras, source), _described_by(source)
    if config_from is not None:
        supplier = _open_supplier(config_from)
        fitted, described = _supplied(fitted, supplier), _described_by(supplier)
    extras, old = fitted.extras, replaced and OldModel.at(replaced)
    if old and config_from is None:
        extras = old.with_its_configs(tree, extras)
        described |= {key: t for key, t in _described_by(old.checkpoint).items() if key in old.kept}
    extras = refit(tree, extras, described, request)
    if old:
        old.warn_of_kept(fitted.extras, extras)
        old.warn_of_adapter(tree, extras)
        fitted = fitted._replace(replaces={**fitted.replaces, **old.replaced(tree, extras)})
    return fitted._replace(extras=extras)


def _whole(checkpoint: Checkpoint) -> Any:
    return checkpoint.tree if checkpoint.whole_tree is None else checkpoint.whole_tree


def _model_files(extras: Extras) -> dict[str, Companion]:
    return {key: file for key, file in extras.files.items() if file.home == HOME}


def _described_by(checkpoint: Checkpoint | None) -> dict[str, Any]:
    """The tree that each of its configs was written for."""
    if checkpoint is None or checkpoint.faults or not _whole(checkpoint):
        return {}
    models = models_in(_whole(checkpoint), checkpoint.extras)
    return {model.key(name): model.tree for model in models for name in CONFIGS}


def _without_broken_state(tree: Any, extras: Extras, source: Checkpoint | None) -> Fitted:
    """Trainer resumes from whatever it finds of its state, so that goes whole or not at all."""
    files = _model_files(extras)
    if any(map(contents.is_optimiser, files)):
        is_edited = source is not None and by_name(tree) != by_name(_whole(source))
        reason = is_edited and "training cannot resume from weights that were edited"
    else:
        was_dropped = source and any(map(contents.is_optimiser, source.other_items))
        reason = bool(was_dropped) and "training cannot resume without the optimiser"
    if not reason:
        return Fitted(extras)
    lost = dict.fromkeys(filter(contents.is_training_state, files), reason)
    rest = {key: file for key, file in extras.files.items() if key not in lost}
    return Fitted(extras._replace(files=rest), by_folder(lost))


def _supplied(own: Fitted, supplier: Checkpoint) -> Fitted:
    files = _model_files(supplier.extras)
    files = {key: file for key, file in files.items() if not contents.is_training_state(key)}
    lost = [key for key in _model_files(own.extras) if key not in files]
    rest = {key: file for key, file in own.extras.files.items() if key not in lost}
    extras = with_names(own.extras._replace(files=rest | files), recorded_names(supplier.extras))
    left_out = by_folder(dict.fromkeys(lost, "`config_from` supplies the model's files"))
    return Fitted(extras, [*own.left_out, *left_out], [supplier], dict.fromkeys(files, True))


def _open_supplier(where: Where) -> Checkpoint:
    """Open `config_from`, whose weights may be absent, or be Git LFS pointers."""
    location = locate(where)
    try:
        supplier = pick_step(examine(location), None, location)
    except (DamageError, FormatError):
        if (probe := Probe.of(location)) is None or probe.head is not None:
            raise
        contents.describe_contents(supplier := Checkpoint(HOME, location), probe)
    account(supplier)
    if supplier.extras.files.keys().isdisjoint([*CONFIGS, MODULES]):
        hint = "Name the folder of a model, which has config.json or the like."
        raise UsageError("`config_from` finds no config here", file=location, hint=hint)
    return supplier
