"""Which weights a folder stands for: those that its own loader reads."""

from __future__ import annotations

from contextlib import suppress

from ptreecli.errors import DamageError, FormatError
from ptreecli.formats.common.documents import parsing, read_json, read_object
from ptreecli.formats.common.probe import Probe, several_checkpoints
from ptreecli.formats.folder.config import CONFIG, MODULES, PIPELINE_INDEXES, WEIGHTS_KEY
from ptreecli.formats.folder.names import DEEPSPEED, MODEL, Weights, preferred, weights_among
from ptreecli.units import some

_ACCELERATE_STATE = "optimizer.bin"  # diffusers' trainers save each model in a folder beside it.
_ROUTER = "router_config.json"  # It lists modules, one line of them for each kind of text.
_DEEPSPEED_PART = "model_states.pt"


def is_model_folder(probe: Probe) -> bool:
    """Whether it surely is one, even if it holds the steps of a run too."""
    found = weights_among(probe.files)
    return any(each.is_surely_model for each in found) or probe.holds(*PIPELINE_INDEXES)


def may_be_model_folder(probe: Probe) -> bool:
    has_components = probe.holds(MODULES, _ACCELERATE_STATE) and probe.folders
    return bool(has_components or probe.files_named(_DEEPSPEED_PART)[1:] or candidates(probe))


def candidates(probe: Probe) -> list[Weights]:
    found = weights_among(probe.files)
    # With the usual weights alone, the config has nothing to decide, and need not be fetched.
    if probe.holds(CONFIG) and {each.name for each in found if each.is_model} != {MODEL}:
        with suppress(DamageError, FormatError):  # `validate` reports a damaged config.
            name = read_object(probe.location / CONFIG).get(WEIGHTS_KEY)
            for named in weights_among([name] if isinstance(name, str) else []):
                shards = [each.shards for each in found if each.index_file == name]
                return [named._replace(shards=next(iter(shards), named.shards))]
    return preferred(found)


def choose(probe: Probe) -> Weights | None:
    found, parts = candidates(probe), probe.files_named(_DEEPSPEED_PART)
    if len(found) > 1:
        raise several_checkpoints(probe.location, [each.entry for each in found])
    if len(parts) > 1 and all(each.stem == DEEPSPEED for each in found):
        message = f"DeepSpeed has split this model over {some(parts, 3)}"
        hint = "Join them with DeepSpeed's own tools, or name one file to read that part."
        raise FormatError(message, file=probe.location, hint=hint)
    return next(iter(found), None)


def listed_components(probe: Probe) -> list[str]:
    """The sub-folders that a diffusers pipeline loads, or sentence-transformers; else all."""
    for name in probe.files.intersection(PIPELINE_INDEXES):
        entries = read_object(probe.location / name).items()
        return [k for k, v in entries if isinstance(v, list) and v[:1] != [None] and k[:1] != "_"]
    if not probe.holds(MODULES):
        return sorted(probe.folders)
    with parsing(file := probe.location / MODULES):
        routed = read_object(probe.location / _ROUTER)["types"] if probe.holds(_ROUTER) else ()
        return [*[str(module["path"]) for module in read_json(file) if module["path"]], *routed]
