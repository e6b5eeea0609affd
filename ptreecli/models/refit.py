"""How a model's files follow the edits of its weights. They do so once, after the last edit: on the
way, as with an embedding that has grown before its head, no config would be true."""

from __future__ import annotations

import posixpath
from collections.abc import Sequence

from ptreecli.errors import DamageError, warn
from ptreecli.formats.contents import Contents
from ptreecli.formats.folder import beside
from ptreecli.formats.folder.config import (
    ADAPTER_CONFIG,
    CONFIG,
    model_files,
    read_config,
    with_config,
)
from ptreecli.formats.folder.layout import Model, models_in
from ptreecli.formats.folder.names import ADAPTER, split_variant
from ptreecli.models.consistency import by_name
from ptreecli.models.follow import ConfigFollower, follow_dtype
from ptreecli.models.settings import apply_setting


def refit(contents: Contents, settings: Sequence[str]) -> Contents:
    """`settings` are the user's edits of the config, which have the last word."""
    if not (model_files(contents) or settings):
        return contents
    original = contents.original or contents
    before = {_config_of(model): model.tree for model in models_in(original) if model.tree}
    followers, models = {}, {_config_of(model): model for model in models_in(contents)}
    for key, model in models.items():
        if before.get(key) is model.tree:
            continue
        try:
            config = read_config(contents, key)
        except DamageError as error:
            warn(f"{error.summary}, so it cannot follow the edits")
            continue
        if config is not None:
            described = by_name(before[key]) if key in before else None
            followers[key] = ConfigFollower(config, described, by_name(model.tree))
            followers[key].follow()
            contents = with_config(contents, config, key)
    followed = contents = contents.replace(original=original)
    for text in settings:
        contents = apply_setting(contents, text)
    for key, follower in followers.items():
        is_set = contents.files[key] is not followed.files[key]
        if doubts := list(follower.doubts(read_config(contents, key) or {}, was_edited=is_set)):
            warn(f"{key} may be stale: {'; '.join(doubts)}. Edit it with `config`")
    if lost := sorted({posixpath.dirname(key) for key in before.keys() - models.keys()} - {""}):
        warn(f"the output has no weights for {', '.join(lost)}, and will not load as a whole")
    return contents


def with_stated_dtype(contents: Contents) -> Contents:
    """After a cast the configs name the weights' dtype, even if the weights had it already."""
    for model in models_in(contents):
        if config := read_config(contents, key := model.key(CONFIG)):
            follow_dtype(config, by_name(model.tree))
            contents = with_config(contents, config, key)
    return contents


def without_broken_state(contents: Contents) -> Contents:
    """Trainer resumes from whatever it finds of its state, so that goes whole or not at all."""
    files, original = model_files(contents), contents.original or contents
    if any(map(beside.is_optimiser, files)):
        is_broken = by_name(contents.tree) != by_name(original.tree)
        reason = "training cannot resume from weights that were edited"
    else:
        is_broken = any(map(beside.is_optimiser, original.files))
        reason = "training cannot resume without the optimiser"
    state = filter(beside.is_training_state, files)
    return contents.without_files(state, reason) if is_broken else contents


def _config_of(model: Model) -> str:
    return model.key(ADAPTER_CONFIG if split_variant(model.name)[0] == ADAPTER else CONFIG)
