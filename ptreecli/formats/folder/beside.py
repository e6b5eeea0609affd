"""What else a model folder holds: companions, other copies of the weights, and steps."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import suppress

from ptreecli.errors import FETCH_AGAIN, DamageError, missing
from ptreecli.findings import Finding, LeftOut
from ptreecli.formats.checkpoint import Checkpoint
from ptreecli.formats.common.probe import Probe
from ptreecli.formats.common.shards import STALE_INDEX, read_index
from ptreecli.formats.folder.config import ADAPTER_CONFIG, CONFIG, HOME, PIPELINE_INDEXES
from ptreecli.formats.folder.loaded import Loaded, kind_of as kind_of
from ptreecli.formats.folder.names import (
    ADAPTER,
    SAFETENSORS,
    Weights,
    preferred,
    shard_families,
    weights_among,
)

_STEP = re.compile(r"(?:checkpoint|ckpt|step|epoch|iter)[-_=]?([0-9]{1,18})")
_EXPORT = re.compile(
    r"onnx|openvino|coreml|original|openvino_model.*|consolidated\..*|.*_optim_states\.pt"
    r"|.*\.(onnx|onnx[._]data|gguf|h5|keras|ot|tflite|mlmodel|mlpackage|nemo|engine|ckpt)"
)
_OPTIMISER = r"optimizer(_[0-9]+)?(\.pt|\.bin)?|global_step[0-9]+"
_TRAINING = re.compile(
    rf"""({_OPTIMISER} | pytorch_model_fsdp(_[0-9]+)?(\.bin)?)
          (/(\.metadata | [\w-]+\.distcp | [\w-]+_states\.pt))?
        | trainer_state\.json | latest | zero_to_fp32\.py
        | (scheduler|scaler|sampler|rng_state|random_states|custom_checkpoint|dl_state_dict)
          (_[0-9]+)?\.(pt|pth|bin|pkl)""",
    re.VERBOSE,
)
_FURTHER_MODEL = re.compile(r"model_[0-9]+\.safetensors|pytorch_model_[0-9]+\.bin")  # accelerate's
_OTHER_WEIGHTS = "such files hold other arrays than those that were read"
_A_STEP = "it is a step of the run that made the model; choose one with `step`"


def is_training_state(key: str) -> bool:
    """Whether Trainer or accelerate resumes from this file."""
    return bool(_TRAINING.fullmatch(key))


def is_of_the_step(key: str) -> bool:
    """The state, or one of accelerate's further models. Edits and merges reach neither."""
    return is_training_state(key) or bool(_FURTHER_MODEL.fullmatch(key))


def is_optimiser(key: str) -> bool:
    return bool(re.fullmatch(_OPTIMISER, key.partition("/")[0]))


def is_from_model_folder(checkpoint: Checkpoint) -> bool:
    """Only for a model folder is `config.json` a companion."""
    return checkpoint.home_of(CONFIG) == HOME


def describe(checkpoint: Checkpoint, probe: Probe) -> None:
    """Sort the files of the folder that `checkpoint` does not own. This lists no sub-folder."""
    folder, owns = probe.location, checkpoint.owns
    found = weights_among(probe.files)
    others = [each for each in found if not owns(each.entry)]
    passed = dict.fromkeys(_other_copies(probe, found, owns), _OTHER_WEIGHTS)
    for name in sorted(probe.files | probe.folders):
        if _EXPORT.fullmatch(name) and not owns(name):
            passed[name] = _OTHER_WEIGHTS
        elif name in probe.folders and (step := _STEP.fullmatch(name)):
            passed[name], checkpoint.inner_steps[int(step[1])] = _A_STEP, folder / name
    checkpoint.inner_steps = dict(sorted(checkpoint.inner_steps.items()))
    checkpoint.steps = list(checkpoint.inner_steps)
    checkpoint.leave_out(*[LeftOut(*each) for each in sorted(passed.items())])
    parts = {name for name in probe.files | probe.folders if is_training_state(name)}
    checkpoint.other_items += sorted({*parts, *[each.entry for each in others]})
    loaded = Loaded(probe)

    def home_of(key: str) -> str | None:
        if owns(key) or key.partition("/")[0] in passed:
            return None
        is_state = is_of_the_step(key) if parts else is_training_state(key)
        return HOME if is_state or key in loaded else None

    checkpoint.home_of = home_of
    # A download that was cut off leaves links to nothing.
    for name in filter(kind_of, sorted(probe.files)):
        if home_of(name) and (folder / name).span() is None:
            checkpoint.findings.append(Finding.of(missing(folder / name), "warning"))


def _other_copies(probe: Probe, found: list[Weights], owns: Callable[[str], bool]) -> list[str]:
    """Files of weights that loaders pass over, unlike `mm_projector.bin` and its like."""
    is_pipeline = probe.holds(*PIPELINE_INDEXES)
    copies = [w for w in found if w.is_surely_model or w.shards or (is_pipeline and w.is_model)]
    if probe.holds(ADAPTER_CONFIG):  # transformers loads an adapter that lies beside a model.
        adapter = preferred(each for each in found if each.stem == ADAPTER)
        copies = [each for each in copies if each not in adapter or owns(each.entry)]
    return [name for each in copies for name in each.files if not owns(name)]


def files_to_read(weights: Weights) -> list[str]:
    """An index, a single file, or every shard that there should be."""
    if weights.entry not in weights.shards:
        return [weights.entry]
    return [name for family in shard_families(weights.shards) for name in family]


def check_leftovers(checkpoint: Checkpoint, probe: Probe, weights: Weights) -> Iterator[Finding]:
    """Files that were not read, although they look as if they belonged to the weights."""
    folder, owns = probe.location, checkpoint.owns
    if weights.entry in weights.shards and files_to_read(weights)[1:]:
        message = "the index of the shards is missing, so a lost array would go unnoticed"
        yield Finding("warning", "missing-index", message, str(folder), hint=FETCH_AGAIN)
    if weights.index_file and weights.entry != weights.index_file:
        yield from _check_unused_index(checkpoint, probe, weights, weights.index_file)
        return
    siblings = {name for each in shard_families(filter(owns, weights.shards)) for name in each}
    is_step = any(map(is_training_state, probe.files))
    strays = [
        name
        for each in weights_among(probe.files)
        if each[:3] == weights[:3] or (each.suffix == SAFETENSORS and not each.is_standard)
        for name in each.files
        if not owns(name) and name != each.index_file and not (is_step and is_of_the_step(name))
    ]
    for name in strays:
        if name in siblings:
            message = "the index does not list this shard, so its arrays are not read"
            yield Finding("error", "orphan-array", message, str(folder / name), hint=STALE_INDEX)
        else:
            message = f"this file is not read, since loaders take {weights.entry}"
            hint = "Name it to read it. Tools that load every file in the folder may use it too."
            yield Finding("warning", "stray-file", message, str(folder / name), hint=hint)


def _check_unused_index(
    checkpoint: Checkpoint, probe: Probe, weights: Weights, index: str
) -> Iterator[Finding]:
    """`save_pretrained` leaves the old index behind when it saves one file."""
    shards = set[str]()
    with suppress(DamageError):
        shards = set(read_index(probe.location / index)[0].values())
    if not weights.shards:
        checkpoint.owns = {weights.entry, index}.__contains__
    if shards != {weights.entry}:
        message = f"this index is stale: loaders take {weights.entry}, and so does ptree"
        hint = "Name the index to read its shards." if weights.shards else "It has no shards."
        yield Finding("warning", "stale-index", message, str(probe.location / index), hint=hint)
