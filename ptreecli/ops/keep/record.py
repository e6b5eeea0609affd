"""What a step's metadata says about whether training could go on from it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from ptreecli.formats import processes
from ptreecli.formats.checkpoint import Checkpoint
from ptreecli.formats.folder.beside import is_training_state
from ptreecli.ops.runs.history import RUN, has_optimiser
from ptreecli.ops.runs.metrics import SLIMMED_STATE, TRAINER_STATE, Metrics
from ptreecli.ops.runs.steps import RunStep

IN_PROGRESS = "a save is in progress"

_WITH_COMMIT_MARK = ("zarr", "ocdbt", "orbax", "dcp")  # Without it, these do not open.
# What trainers save with a model besides their state. Nobody could make notes or results again.
_SAVED_WITH_A_MODEL = re.compile(
    r"""
    ([0-9]+_\w+/)?
    ( (\w*config\w*|tokenizer|vocab\w*|added_tokens|special_tokens_map|chat_template|modules
       |normalizer|trainer_state\.slimmed)\.json
    | (merges|vocab)\.txt | [\w.]*(tokenizer|piece|spm)[\w.]*\.model | \w+\.(spm|tiktoken|jinja)
    | training_args\.bin | \w*_(optim|model)_states\.pt
    | (model(_[0-9]+)?|\w+/adapter_model)\.safetensors | pytorch_model(_[0-9]+)?\.bin
    | \w+/adapter_config\.json )
    """,
    re.VERBOSE,
)
_COUNTED = re.compile(r"(?<=^global_step)[0-9]+|(?<=^random_states_)[0-9]+")


class StepRecord(NamedTuple):
    metrics: Metrics
    problem: str | None = None  # Why it cannot be read.
    is_committed: bool = False  # It has the mark that its framework writes last.
    files: frozenset[str] = frozenset()  # Those that its framework saved beside the tree.
    has_optimiser: bool = False
    best: frozenset[str] = frozenset()  # The names of the steps that its trainer calls the best.
    non_finite: frozenset[str] | None = None  # The arrays that are so, if `Run` has noted them.

    @staticmethod
    def of(step: RunStep) -> StepRecord:
        checkpoint, folder = step.checkpoint, step.location
        findings = checkpoint.findings if checkpoint else ()
        if step.is_unfinished or any(each.code == "unfinished" for each in findings):
            return StepRecord({}, IN_PROGRESS)
        if step.error or not checkpoint:
            return StepRecord({}, f"it does not open ({step.error and step.error.message})")
        is_committed = checkpoint.format in _WITH_COMMIT_MARK or folder.size() is not None
        files = {
            TRAINER_STATE if key == SLIMMED_STATE else _COUNTED.sub("N", key)
            for key, stamp in ({} if is_committed else folder.files()).items()
            if stamp.size and is_saved_by_trainers(key) and not checkpoint.owns(key)
        }
        noted = checkpoint.contents.layout.get(RUN, {}).get("non_finite")
        return StepRecord(
            step.metrics,
            None,
            is_committed or TRAINER_STATE in files,
            frozenset(files),
            has_optimiser(checkpoint),
            step.best,
            frozenset(map(str, noted)) if isinstance(noted, list) else None,
        )


def unfit(records: Mapping[int, StepRecord]) -> dict[int, str]:
    """The steps that do not open or are not shown to be complete, each with the reason. Complete is
    one that has a commit mark, or all the files of the complete step before it."""
    reasons, before, wanted = {}, 0, frozenset[str]()
    for number, record in sorted(records.items()):
        if record.problem:
            reasons[number] = record.problem
        elif not record.is_committed and (lacking := wanted - record.files):
            reasons[number] = f"it lacks {min(lacking)}, which step {before} has"
        else:
            before, wanted = number, record.files
    return reasons


def is_saved_by_trainers(key: str) -> bool:
    return is_training_state(key) or bool(_SAVED_WITH_A_MODEL.fullmatch(key))


def is_part_of(checkpoint: Checkpoint, key: str) -> bool:
    return is_saved_by_trainers(key) or checkpoint.owns(key) or processes.is_file(key)
