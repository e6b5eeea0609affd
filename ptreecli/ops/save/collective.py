"""One save from many processes: they compare trees, share out the files, and the first commits.

Each file is written by a process that holds its data. Where no one holds all of it, as with a small
or unevenly cut array, the others send their parts through the storage first.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from ptreecli.arrays import windows
from ptreecli.arrays.bits import bytes_of
from ptreecli.arrays.windows import Window
from ptreecli.engine.group import Group, Membership
from ptreecli.engine.steps import Session, Step
from ptreecli.errors import UsageError
from ptreecli.lazy.raw import RawArray
from ptreecli.lazy.scratch import Scratch
from ptreecli.lazy.spread import SpreadArray
from ptreecli.ops.save.compare import digest, spread
from ptreecli.ops.write.job import Job, PlannedJob
from ptreecli.storage.store import Span

Revise = Callable[[Job, Callable[[Any], list[Any]]], Job]
"""A last look at a job, in every process. The function trades a JSON value for everybody's."""


class _Parcel(NamedTuple):
    leaf: SpreadArray
    window: Window
    sender: int
    receiver: int


def run_together(
    job: Job,
    membership: Membership,
    leading: AbstractContextManager[object],
    revise: Revise,
) -> PlannedJob:
    """`run_job` for one of several processes. The first enters `leading` before it writes, and
    leaves it after the commit, while the others wait."""
    group = Group(job.target, membership)
    job.executor.progress = lambda total: nullcontext(lambda count: group.check())
    with group.joined():
        job = revise(job, lambda own: group.agree(own, list))
        planned = PlannedJob(job._replace(contents=spread(job, group)))
        owners, parcels = _share_out(planned.plan.steps, group.count)
        with (
            leading if group.leads else nullcontext(),
            planned.claimed() if group.leads else nullcontext(),
            group.leaving(),
        ):
            _exchange(parcels, group)
            plan = digest([owners, [parcel[1:] for parcel in parcels], planned.plan.sizes])
            output = group.agree(plan, lambda plans: _check_plans(plans, planned))
            if not group.leads:
                planned.join(output)
            others = {index for index, owner in enumerate(owners) if owner != group.rank}
            reports = group.gather(list(planned.run(skip=others).items()))
            if group.leads:
                planned.commit({index: result for each in reports for index, result in each})
        group.tell(None)
    return planned


def _check_plans(plans: list[str], planned: PlannedJob) -> str:
    if len(set(plans)) > 1:
        hint = "Give all of them the same version of ptree, and the same `companions`."
        raise UsageError("the processes would write different files", hint=hint)
    return planned.staging.output.key


def _share_out(
    steps: Sequence[tuple[Session, Step]], count: int
) -> tuple[list[int], list[_Parcel]]:
    """Who runs each step, and what must be sent for it. Every process works out the same."""
    needs = [_needs(step) for _, step in steps]
    able = []
    for (session, step), needed in zip(steps, needs, strict=True):
        shares: Counter[int] = Counter()
        for leaf, shard, part in needed if step.stands_alone and not session.batch else ():
            shares.update(dict.fromkeys(leaf.holders[shard], windows.volume(part)))
        most = max(shares.values(), default=0)
        able.append([rank for rank, share in shares.items() if 2 * share >= most] or [0])
    sizes = [sum(part.size for part in step.parts) for _, step in steps]
    owners, loads = [0] * len(steps), [0] * count
    for index in sorted(range(len(steps)), key=lambda index: (len(able[index]), -sizes[index])):
        owners[index] = min(able[index], key=loads.__getitem__)
        loads[owners[index]] += sizes[index]
    parcels = [
        _Parcel(leaf, part, leaf.holders[shard][0], owner)
        for owner, needed in zip(owners, needs, strict=True)
        for leaf, shard, part in needed
        if owner not in leaf.holders[shard]
    ]
    return owners, list(dict.fromkeys(parcels))


def _needs(step: Step) -> list[tuple[SpreadArray, Window, Window]]:
    """The shards that a step reads, and what of each."""
    return [
        (leaf, *overlap)
        for part in step.parts
        for leaf in part.leaf.sources()
        if isinstance(leaf, SpreadArray)
        for overlap in leaf.overlaps(
            part.window if leaf is part.leaf else windows.whole(leaf.shape)
        )
    ]


def _exchange(parcels: Sequence[_Parcel], group: Group) -> None:
    """Write what this process sends, as one file, and note where what it receives will lie."""
    files = [group.folder / f"{group.token}.{rank}.parcels" for rank in range(group.count)]
    sizes = [0] * group.count
    for leaf, window, sender, receiver in parcels:
        span = Span(files[sender], sizes[sender], windows.volume(window) * leaf.element.size)
        sizes[sender] += span.length
        if receiver == group.rank:
            shape = windows.extents(window)
            leaf.received[window] = RawArray(files[sender], span, leaf.element, shape)
    if sizes[group.rank]:
        with files[group.rank].create(sizes[group.rank]) as sink, Scratch() as scratch:
            for leaf, window, sender, _ in parcels:
                for _, block in leaf.own.blocks(window, scratch) if sender == group.rank else ():
                    sink.write(bytes_of(block))
