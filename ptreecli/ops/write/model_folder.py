"""Gives weights the model files of another folder: `config_from`, or the one that they replace."""

from __future__ import annotations

import posixpath
from contextlib import suppress

from ptreecli.editing.arithmetic.roles import lora_factors
from ptreecli.errors import DamageError, FormatError, PtreeError, UsageError
from ptreecli.formats.accounting import account
from ptreecli.formats.checkpoint import Checkpoint
from ptreecli.formats.common.probe import Probe
from ptreecli.formats.companions import Companion
from ptreecli.formats.contents import Contents
from ptreecli.formats.detect.examine import examine, pick_step
from ptreecli.formats.folder import beside
from ptreecli.formats.folder.config import (
    ADAPTER_CONFIG,
    CONFIG,
    CONFIGS,
    HOME,
    MODULES,
    adapter_beside,
    model_files,
)
from ptreecli.formats.folder.layout import models_in, recorded_names, with_names
from ptreecli.formats.folder.loaded import kind_of
from ptreecli.formats.folder.names import (
    preferred,
    replace_each_other,
    split_variant,
    weights_among,
)
from ptreecli.models.labels import check_overwritten
from ptreecli.models.tokenizer import with_tokenizer_of
from ptreecli.ops.open import Where
from ptreecli.refusals import refuse
from ptreecli.storage.locate import locate
from ptreecli.storage.store import Location

_ELSEWHERE = "Write to another folder."


def with_files_from(contents: Contents, where: Where) -> Contents:
    supplier = open_supplier(locate(where))
    model, sources = supplier.contents, [*contents.sources, supplier.opened_as]
    if model.files.keys() & CONFIGS == {ADAPTER_CONFIG} and not lora_factors(dict(contents.arrays)):
        return with_tokenizer_of(contents, model).replace(sources=sources)
    original = model.replace(tree={}) if supplier.faults else model
    return with_files_of(contents, model).replace(sources=sources, original=original)


def with_files_of(contents: Contents, model: Contents) -> Contents:
    # An adapter belongs to the weights that it lies beside.
    theirs = model_files(model.with_files({}, adapter_beside(model)))
    files = {key: file for key, file in theirs.items() if not beside.is_training_state(key)}
    lost = model_files(contents).keys() - files - adapter_beside(contents).keys()
    contents = contents.without_files(lost, "`config_from` supplies the model's files")
    return with_names(contents, recorded_names(model)).with_files(files).replace(is_part=False)


def open_supplier(location: Location) -> Checkpoint:
    """Its weights may be absent, or be Git LFS pointers."""
    try:
        supplier = pick_step(examine(location), None, location)
    except (DamageError, FormatError):
        if (probe := Probe.of(location)) is None or probe.head is not None:
            raise
        beside.describe(supplier := Checkpoint(HOME, location), probe)
    account(supplier)
    if supplier.contents.files.keys().isdisjoint([*CONFIGS, MODULES]):
        hint = "Name the folder of a model, which has config.json or the like."
        raise UsageError("`config_from` finds no config here", file=location, hint=hint)
    return supplier


def model_at(folder: Location) -> Checkpoint | None:
    with suppress(PtreeError):  # The job says why it cannot be replaced.
        found = examine(folder)
        if isinstance(found, Checkpoint) and beside.is_from_model_folder(found):
            account(found)
            return found
    return None


def in_place_of(contents: Contents, old: Checkpoint) -> Contents:
    """Weights that come with no config take the name and the configs of those that they replace."""
    if recorded_names(contents) or contents.files.keys() & {*CONFIGS, MODULES}:
        return contents
    check_overwritten([old.contents, contents], ())
    names = {model.folder: split_variant(model.name)[0] for model in models_in(old.contents)}
    configs = {
        key: Companion.of_bytes(file.read(), HOME)
        for key, file in old.contents.files.items()
        if posixpath.basename(key) in (*CONFIGS, MODULES)
    }
    return with_names(contents, names).replace(
        files={**contents.files, **configs},
        original=old.contents.replace(tree={}) if old.faults else old.contents,
        is_part=False,
    )


def without_kept(contents: Contents, old: Checkpoint) -> Contents:
    """A card or a licence is the folder's own, and no part of the model that is replaced."""
    own = [key for key in contents.files if kind_of(key) == "card" and key in old.contents.files]
    return contents.without_files(own, "the output's folder has its own, which is kept")


def replaced_in(old: Checkpoint, contents: Contents) -> dict[str, bool]:
    """For the files that `old` does not own, whether each is replaced. A variant or an adapter is
    another checkpoint than the model beside it."""
    replaces = dict.fromkeys(contents.files, True)
    unfit = {each.name for each in contents.left_out} - contents.files.keys()
    for key in sorted(unfit & old.contents.files.keys()):
        if posixpath.basename(key) in (*CONFIGS, MODULES) and key != ADAPTER_CONFIG:
            message = "would stay beside weights that it does not describe"
            refuse("stale-config", message, file=old.location / key, hint=_ELSEWHERE)
    # Half of one tokenizer and half of another would be neither.
    if contents.original is not old.contents:
        brought = {(posixpath.dirname(key), kind_of(key)) for key in contents.files}
        for key in old.contents.files:
            is_brought = (posixpath.dirname(key), kind := kind_of(key)) in brought
            if is_brought and kind in ("tokenizer", "processor", "config"):
                replaces[key] = key in contents.files or _belong_together(key, contents)
    if (old.location / ADAPTER_CONFIG).span() and CONFIG in contents.files:
        message = "holds an adapter, which transformers would apply on top of these weights"
        if ADAPTER_CONFIG not in contents.files:
            refuse("adapter-beside", message, file=old.location, hint=_ELSEWHERE)
    for model in models_in(contents):
        found = weights_among((old.location / model.folder).entries() or ())
        rivals = [each for each in found if replace_each_other(model.name, each.name)]
        spared = [name for each in found if each not in rivals for name in each.files]
        replaces |= dict.fromkeys(map(model.key, spared), False)
        if not any(old.owns(model.key(each.entry)) for each in rivals):
            taken = [n for each in preferred(rivals) if each.is_standard for n in each.files]
            replaces |= dict.fromkeys(map(model.key, taken), True)
    return replaces


def _belong_together(key: str, contents: Contents) -> bool:
    """The config of an adapter and that of the model beside it do not."""
    return kind_of(key) != "config" or (key != ADAPTER_CONFIG and CONFIG in contents.files)
