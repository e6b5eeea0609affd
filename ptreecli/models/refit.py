"""How a model's files follow the edits of its weights. They do so once, after the last edit: on the
way, as with an embedding that has grown before its head, no config would be true."""

from __future__ import annotations

import posixpath
from collections.abc import Iterator, Sequence

from ptreecli.errors import DamageError
from ptreecli.formats.contents import Contents
from ptreecli.formats.folder import beside
from ptreecli.formats.folder.config import (
    ADAPTER_CONFIG,
    CONFIG,
    MODULES,
    PIPELINE_INDEXES,
    UNFIT,
    Config,
    config_if_sound,
    model_files,
    read_config,
    with_config,
)
from ptreecli.formats.folder.layout import Model, models_in, recorded_names
from ptreecli.formats.folder.names import ADAPTER, split_variant
from ptreecli.lazy.leaf import by_name
from ptreecli.models.adapter import PREFIX
from ptreecli.models.architectures import architecture
from ptreecli.models.changes import unexplained
from ptreecli.models.check import findings, is_for_transformers
from ptreecli.models.consistency import contradictions, is_foreign
from ptreecli.models.follow import ConfigFollower, follow_dtype, kept_wide
from ptreecli.models.keys import Keys
from ptreecli.models.layers import Doubt
from ptreecli.models.settings import apply_setting
from ptreecli.models.tokenizer import GENERATION_CONFIG, Tokenizer
from ptreecli.refusals import refuse
from ptreecli.tree.paths import Path

_OF_A_LOADER = ("model_type", "_class_name", "peft_type", "architecture", "in_features")
_UNLISTED = (None, [None, None])
_HINT = (
    "Edit the other weights to match, or say what has changed with `config`. "
    "To take a part without its config, use `select`."
)


def refit(contents: Contents, settings: Sequence[str], *, is_folder: bool = True) -> Contents:
    """`settings` are the user's edits of the config, which have the last word.

    A config that would not fit is refused in a model folder. From a part that was taken on purpose,
    and from an output that no loader reads as a model, it is left out."""
    unfit = {k: why for k, why in contents.layout.get(UNFIT, {}).items() if k not in contents.files}
    contents = contents.with_layout(UNFIT, unfit)
    for key, why in unfit.items() if is_folder and not contents.is_part else ():
        hint = "Supply one with `config_from`, or make all edits in one job."
        refuse("stale-config", f"an earlier job left it out: {why}", hint=hint, file=key)
    if not (model_files(contents) or settings):
        return contents
    original = contents.unedited
    before = {_config_of(model): model.tree for model in models_in(original) if model.tree}
    followers, models = {}, {_config_of(model): model for model in models_in(contents)}
    for key, model in models.items():
        if (settings or before.get(key) is not model.tree) and (config := _read(contents, key)):
            old, new = by_name(before.get(key, {})), by_name(model.tree)
            # A config can wait for its names only if a later job can tell that they are back.
            can_wait = architecture(config) or "peft_type" in config
            has_left = not (is_folder or contents.is_part) and old.keys().isdisjoint(new)
            is_away = (can_wait and has_left) or is_foreign(config, old)
            followers[key] = follower = ConfigFollower(config, {} if is_away else old, new)
            if is_away:
                follower.follow_renumbered(old)
            follower.follow()
            contents = _with_alignment_heads(with_config(contents, config, key), model, follower)
    contents = contents.replace(original=original)
    for text in settings:
        contents = apply_setting(contents, text)
    doubts = [*_foreign(contents)] if is_folder else []
    doubts += [
        (key, doubt)
        for key, follower in followers.items()
        for doubt in _doubts(contents, models[key], follower, settings)
    ]
    lost = sorted({posixpath.dirname(key) for key in before.keys() - models.keys()} - {""})
    lost = lost if any(model.folder for model in models.values()) else []
    if is_folder and MODULES in contents.files:  # Also those that an earlier job has lost.
        lost = sorted(recorded_names(contents).keys() - {"", *map(posixpath.dirname, models)})
    doubts += _lost_components(contents, lost)
    if not settings and (contents.is_part or not is_folder):
        faults = {*findings(contents, is_folder)} if followers else set()
        faults -= {*findings(original, is_folder)} if faults else set()
        reasons = dict(sorted((str(finding.file), finding.message) for finding in faults))
        reasons |= {key: doubt.message for key, doubt in doubts[::-1]}
        contents = contents.with_layout(UNFIT, None if contents.is_part else unfit | reasons)
        stale = {*reasons, *[key for key in contents.files if key.partition("/")[0] in lost]}
        return contents.without_files(stale, "it does not describe these weights")
    for key, doubt in doubts:
        refuse("stale-config", doubt.message, hint=doubt.hint or _HINT, file=key)
    return contents


def _read(contents: Contents, key: str) -> Config | None:
    try:
        return read_config(contents, key)
    except DamageError as error:
        hint = "Mend it, or take another with `config_from`."
        refuse("stale-config", f"{error.message}, so it cannot follow", hint=hint, file=key)
        return None


def _with_alignment_heads(contents: Contents, model: Model, follower: ConfigFollower) -> Contents:
    """Whisper times its words by these pairs of a decoder layer and a head."""
    origins, key = follower.origins.get("decoder_layers"), model.key(GENERATION_CONFIG)
    config = (origins and _read(contents, key)) or {}
    if not (origins and isinstance(heads := config.pop("alignment_heads", None), list)):
        return contents
    pairs = [each for each in heads if isinstance(each, list) and len(each) == 2]
    kept = [[new, head] for new, old in enumerate(origins) for at, head in pairs if at == old]
    return with_config(contents, config | ({"alignment_heads": kept} if kept else {}), key)


def _foreign(contents: Contents) -> Iterator[tuple[str, Doubt]]:
    """Even if the input had these names: in zarr, its config may have waited for the way back."""
    hint = "Give them its names with `rename`, `subtree` or a `recipe`."
    for model in models_in(contents):
        config = config_if_sound(contents, key := _config_of(model)) or {}
        arrays = by_name(model.tree) if config else {}
        if is_for_transformers(model) and is_foreign(config, arrays):
            yield key, Doubt(next(contradictions(config, arrays)), hint=hint)
        elif config.get("peft_type") == "LORA":
            for name in [n for n in arrays if ".lora_" in n and not n.startswith(PREFIX)][:1]:
                message = f"PEFT reads names that start with {PREFIX}, not {name}"
                yield key, Doubt(message, hint=hint)


def _doubts(
    contents: Contents, model: Model, follower: ConfigFollower, settings: Sequence[str]
) -> Iterator[Doubt]:
    key, after = _config_of(model), by_name(model.tree)
    config, before = read_config(contents, key) or {}, follower.expected
    stated = {text.partition("=")[0].strip().removeprefix(f"{model.folder}.") for text in settings}
    yield from (doubt for doubt in follower.doubts if stated.isdisjoint(doubt.keys))
    if before and config.keys() & _OF_A_LOADER:
        old = _read(contents.unedited, key) or config
        yield from map(Doubt, unexplained(old, config, before, after))
        yield from _lost_tokens(contents, model, Keys(old), Keys(config))


def _lost_tokens(contents: Contents, model: Model, old: Keys, new: Keys) -> Iterator[Doubt]:
    """Rows may go only where they were padding."""
    for path in ("text_config.vocab_size", "vocab_size"):
        was, now = old.stated(path), new.stated(path)
        if type(was) is type(now) is int and now < was:
            ids = Tokenizer(contents, model.folder).ids
            if lost := [token for token, id in ids.items() if now <= id < was]:
                message = f"vocab_size would be {now}, but the tokenizer has the id {ids[lost[0]]}"
                yield Doubt(message, hint="Keep those rows, or take another with `config_from`.")
            return


def _lost_components(contents: Contents, lost: list[str]) -> Iterator[tuple[str, Doubt]]:
    for key in sorted(contents.files.keys() & {*PIPELINE_INDEXES, MODULES}) if lost else ():
        index = {} if key == MODULES else read_config(contents, key) or {}
        for name in (name for name in lost if key == MODULES or index.get(name) not in _UNLISTED):
            hint = f"If it can do without, add `config` '{name}=[null, null]'. " * bool(index)
            hint += "To take a part, use `select`."
            yield key, Doubt(f"it lists {name}, which has no weights now", hint=hint)


def wide_paths(contents: Contents, dtype: str) -> frozenset[Path]:
    """The arrays that a cast of the whole model to `dtype` leaves as they are."""
    found = set()
    for model in models_in(contents) if contents.files else ():
        if config := _read(contents, model.key(CONFIG)):
            arrays = by_name(model.tree)
            names = kept_wide(config, arrays, dtype)
            found |= {f"{model.folder}.{name}" if model.folder else name for name in names}
    return frozenset(path for path, _ in contents.arrays if found and str(path) in found)


def refuse_rounded(contents: Contents, original: Contents) -> None:
    """A cast of a bare tree has no config to tell it what to spare."""
    wide = {str(path) for path, leaf in original.arrays if leaf.element.name == "float32"}
    cast = {path: leaf.element.name for path, leaf in contents.arrays if str(path) in wide}
    for dtype in sorted({*cast.values()} & {"float16", "bfloat16"}):
        for path in sorted(wide_paths(contents, dtype), key=str):
            if cast.get(path) == dtype:
                message = f"is rounded to {dtype}, but this model keeps it in float32"
                hint = "Cast with `convert`, which spares such weights."
                refuse("stale-config", message, hint=hint, path=path)


def with_stated_dtype(contents: Contents) -> Contents:
    """After a cast the configs name the weights' dtype, even if the weights had it already."""
    for model in models_in(contents):
        if config := _read(contents, key := model.key(CONFIG)):
            follow_dtype(config, by_name(model.tree))
            contents = with_config(contents, config, key)
    return contents


def without_broken_state(contents: Contents) -> Contents:
    """Trainer resumes from whatever it finds of its state, so that goes whole or not at all."""
    files, original = model_files(contents), contents.unedited
    state = [*filter(beside.is_training_state, files)]
    if any(map(beside.is_optimiser, original.files)) and not any(map(beside.is_optimiser, files)):
        contents = contents.without_files(state, "training cannot resume without the optimiser")
    step = [*filter(beside.is_of_the_step, model_files(contents))]
    if step and contents.named != original.named:
        return contents.without_files(step, "training cannot resume from weights that were edited")
    return contents


def _config_of(model: Model) -> str:
    return model.key(ADAPTER_CONFIG if split_variant(model.name)[0] == ADAPTER else CONFIG)
