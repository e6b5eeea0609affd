"""What travels with the result of a merge, of all that travelled with its inputs."""

from __future__ import annotations

from collections.abc import Sequence

from ptreecli.findings import LeftOut
from ptreecli.formats.accounting import by_folder
from ptreecli.formats.checkpoint import Attachment, Checkpoint, Extras
from ptreecli.formats.companions import Companion
from ptreecli.formats.rearrange import merged_layout
from ptreecli.lazy.ties import are_equal
from ptreecli.ops.runs.metrics import METRICS
from ptreecli.units import MiB

_WORTH_COMPARING = 64 * MiB


def merged_extras(checkpoints: Sequence[Checkpoint]) -> Extras:
    """Later metadata, attributes and Orbax items win. The first input decides the layout, and gives
    all other companions. Those that lose join their input's `left_out`."""
    extras = [checkpoint.extras for checkpoint in checkpoints]
    several = [name for each in extras if len(each.items) > 1 for name in each.items]
    return Extras(
        {name: value for each in extras for name, value in each.metadata.items()},
        _merged_attachments(checkpoints),
        tuple(dict.fromkeys(several)) if len(extras[0].items) > 1 else extras[0].items,
        _merged_files(checkpoints),
        {keys: value for each in extras for keys, value in each.attributes.items()},
        merged_layout(checkpoints),
    )


def without_metrics(extras: Extras, checkpoints: Sequence[Checkpoint]) -> Extras:
    """For new weights, of which nothing has been measured."""
    givers = [each for each in checkpoints if METRICS in {*each.metadata, *each.attachments}]
    for each in givers:
        each.left_out[:] = [lost for lost in each.left_out if lost.name != METRICS]
        each.left_out.append(LeftOut(METRICS, "they were not measured on the merged weights"))
    return extras._replace(
        metadata={name: x for name, x in extras.metadata.items() if name != METRICS},
        attachments={name: x for name, x in extras.attachments.items() if name != METRICS},
    )


def _merged_attachments(checkpoints: Sequence[Checkpoint]) -> dict[str, Attachment]:
    givers = {name: each for each in checkpoints for name in each.attachments}
    for each in checkpoints:
        each.left_out += [
            _taken_from(givers[name], name)
            for name, value in each.attachments.items()
            if each is not givers[name] and value != givers[name].attachments[name]
        ]
    return {name: each.extras.attachments[name] for name, each in givers.items()}


def _taken_from(giver: Checkpoint, item: str) -> LeftOut:
    return LeftOut(item, f"the merge takes such items from {giver.location}")


def _merged_files(checkpoints: Sequence[Checkpoint]) -> dict[str, Companion]:
    files = [(each, *file) for each in checkpoints for file in each.extras.files.items()]
    givers = {_item(key): each for each, key, file in files if file.home == "orbax"}
    kept = {
        key: file
        for each, key, file in files
        if each is (givers[_item(key)] if file.home == "orbax" else checkpoints[0])
    }
    for each in checkpoints:
        own = each.extras.files
        lost = [key for key, file in own.items() if not same_file(file, kept.get(key))]
        items = dict.fromkeys(_item(key) for key in lost if own[key].home == "orbax")
        each.left_out += [_taken_from(givers[item], item) for item in items]
        others = [key for key in lost if own[key].home != "orbax"]
        reason = f"the merge takes such files from {checkpoints[0].location} alone"
        each.left_out += by_folder(dict.fromkeys(others, reason), own.keys() - others)
    return kept


def _item(key: str) -> str:
    return key.partition("/")[0]


def same_file(file: Companion, other: Companion | None) -> bool:
    if other is None or other is file:
        return other is file
    return file.data.size <= _WORTH_COMPARING and are_equal(file.data, other.data)
