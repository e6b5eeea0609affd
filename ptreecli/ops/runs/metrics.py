"""The metrics of a step, from wherever its framework keeps them, and ranking steps by one."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ptreecli.errors import UsageError
from ptreecli.formats.checkpoint import Checkpoint
from ptreecli.formats.common.documents import parsing, read_object
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.tree.branches import leaf_nodes, lookup, open_node
from ptreecli.tree.nodes import unnoted
from ptreecli.tree.paths import ROOT, Path
from ptreecli.tree.values import number_kind

Metrics = dict[str, float]

METRICS, TRAINER_STATE = "metrics", "trainer_state.json"
SLIMMED_STATE = "trainer_state.slimmed.json"  # Under this name, Trainer cannot resume from it.
_BEST_PATH = ".best_model_path"
_TRAINER_CLOCKS = re.compile(r"step|total_flos|.*_(runtime|per_second|time)")
_METRIC_NAME = re.compile(r"(^|[_/])(loss|acc|accuracy|perplexity|ppl|score|metrics?)[0-9]*($|_)")
_IN_FILE_NAME = re.compile(r"([A-Za-z]\w*)=(-?[0-9]+\.[0-9]+|nan|inf)")


class Criterion(NamedTuple):
    """What makes a step the best, as in `min:loss`."""

    direction: str
    metric: str

    @staticmethod
    def parse(text: str) -> Criterion:
        direction, _, metric = str(text).partition(":")
        if direction not in ("min", "max") or not metric:
            hint = "Write min:METRIC or max:METRIC, as in min:loss."
            raise UsageError(f"{text!r} does not say which step is best", hint=hint)
        return Criterion(direction, metric)

    def ranked(self, steps: Mapping[int, Metrics]) -> list[int]:
        """The steps that have a finite value, the best first. A tie goes to the later step."""
        sign = 1 if self.direction == "min" else -1
        values = {step: sign * each.get(self.metric, math.nan) for step, each in steps.items()}
        finite = [step for step, value in values.items() if math.isfinite(value)]
        return sorted(finite, key=lambda step: (values[step], -step))

    def unmet(self, steps: Mapping[int, Metrics], run: object) -> UsageError:
        names = ", ".join(dict.fromkeys(name for each in steps.values() for name in each))
        hint = f"Its metrics are {names}." if names else "Its steps record no metrics."
        return UsageError(f"no step has a finite {self.metric!r}", file=run, hint=hint)


def metrics_of(checkpoint: Checkpoint) -> Metrics:
    """Later sources are the more exact, and win."""
    named = {name: float(text) for name, text in _IN_FILE_NAME.findall(checkpoint.location.name)}
    return (
        named
        | _in_tree(checkpoint.tree)
        | _of_lightning(checkpoint)
        | _of_trainer(checkpoint)
        | numbers_in(checkpoint.attachments.get(METRICS))
        | numbers_in(checkpoint.metadata.get(METRICS))
    )


def numbers_in(metrics: Any) -> Metrics:
    """The numbers of a nested mapping, by dotted names."""
    found = {str(path): _number(leaf) for path, leaf in leaf_nodes(ROOT, metrics) if path}
    return {name: number for name, number in found.items() if number is not None}


def _number(leaf: Any) -> float | None:
    leaf = unnoted(leaf)
    if isinstance(leaf, str):  # As strict JSON has to spell them.
        return float(leaf) if leaf in ("nan", "inf", "-inf") else None
    if number_kind(leaf) not in ("int", "float") or (type(leaf) is int and leaf.bit_length() > 999):
        return None
    return float(leaf.read() if isinstance(leaf, ArrayLeaf) else leaf)


def _in_tree(tree: Any) -> Metrics:
    """Training loops put `loss`, or a dict of `metrics`, beside the model and the optimiser."""
    top, found = open_node(tree), Metrics()
    for key, node in top.children.items() if top else ():
        if key == METRICS:
            found |= numbers_in(node)
        elif _METRIC_NAME.search(str(key)) and not open_node(node):
            found |= numbers_in({key: node})
    return found


def _of_lightning(checkpoint: Checkpoint) -> Metrics:
    """Each ModelCheckpoint lists its best files with their scores. Its `current_score` will not do,
    since that is an earlier step's if another callback saved this one."""
    states, found = _callback_states(checkpoint), Metrics()
    for name, leaf in states.items():
        callback, _, file = name.partition(".best_k_models.")
        monitor = states.get(f"{callback}.monitor")
        if isinstance(monitor, str) and base_name(file) == checkpoint.location.name:
            found |= numbers_in({monitor: leaf})
    return found


def _callback_states(checkpoint: Checkpoint) -> dict[str, Any]:
    callbacks = lookup(checkpoint.tree, Path("callbacks"))[1]
    return {str(path): leaf for path, leaf in leaf_nodes(ROOT, callbacks)}


def base_name(path: str) -> str:
    """Of a path that another system may have written."""
    return re.split(r"[/\\]", path.rstrip("/"))[-1]


def best_named_in(checkpoint: Checkpoint) -> frozenset[str]:
    """The steps that Trainer or Lightning would load at the end, if it went on from this one."""
    paths = [_trainer_state(checkpoint).get("best_model_checkpoint")]
    paths += [x for at, x in _callback_states(checkpoint).items() if at.endswith(_BEST_PATH)]
    return frozenset(base_name(path) for path in paths if isinstance(path, str) and path)


def trainer_log(checkpoint: Checkpoint) -> list[Any]:
    log = _trainer_state(checkpoint).get("log_history")
    return log if isinstance(log, list) else []


def _trainer_state(checkpoint: Checkpoint) -> Mapping[str, Any]:
    for name in (TRAINER_STATE, SLIMMED_STATE) if checkpoint.location.size() is None else ():
        if (checkpoint.location / name).size() is not None:
            return read_object(checkpoint.location / name)
    return {}


def _of_trainer(checkpoint: Checkpoint) -> Metrics:
    """What transformers' Trainer logged at this very step."""
    if not (state := _trainer_state(checkpoint)):
        return {}
    with parsing(checkpoint.location / TRAINER_STATE):
        entries = [each for each in state["log_history"] if each["step"] == state["global_step"]]
        logged = numbers_in({name: value for each in entries for name, value in each.items()})
    return {name: value for name, value in logged.items() if not _TRAINER_CLOCKS.fullmatch(name)}
