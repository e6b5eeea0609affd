"""Writes contents: plan, run, and commit once."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from ptreecli.engine import sources
from ptreecli.engine.executor import Executor
from ptreecli.engine.plan import Plan
from ptreecli.engine.resume import Ledger
from ptreecli.engine.steps import Session
from ptreecli.errors import UsageError
from ptreecli.formats.common.plain_bytes import file_steps
from ptreecli.formats.companions import CARRIED, Companion
from ptreecli.formats.contents import Contents
from ptreecli.formats.writer import WriteOptions, Writer
from ptreecli.ops.write.target import check_apart, check_space, replaced_files
from ptreecli.quantization.cost import Cost, cost_of
from ptreecli.storage.destination import Destination
from ptreecli.storage.locate import stage
from ptreecli.storage.store import Location, WriteMode
from ptreecli.tree.paths import Path
from ptreecli.units import MiB

JOURNAL_FROM = 64 * MiB  # A smaller local job is done again as quickly as it is resumed.
_MOST_HELD = 16 * MiB


class Job(NamedTuple):
    contents: Contents
    target: Location
    writer: type[Writer]
    options: WriteOptions
    executor: Executor
    force: bool = False
    dry_run: bool = False
    resume: bool = False
    in_place: bool = False
    replaces: Mapping[str, bool] = {}  # Overrules which files at the target `force` replaces.


def run_job(job: Job) -> PlannedJob:
    planned = PlannedJob(job)
    if job.dry_run:
        planned.check()
        return planned
    with planned.claimed():
        planned.run()
        planned.commit()
    return planned


class PlannedJob:
    """Making one checks the inputs and lists the steps, and writes nothing.

    Then call `run` and `commit` inside `claimed()`, on any thread. Other processes that planned
    the same job may `join`, `run` some of its steps, and hand their results to `commit`.
    """

    def __init__(self, job: Job) -> None:
        contents, executor = job.contents, job.executor
        arrays = [*contents.arrays, *[(Path(name), f.data) for name, f in contents.files.items()]]
        inputs = [*contents.sources, *sources.origins(arrays)]
        self._inputs = inputs
        check_apart(job.target, [] if job.in_place else inputs)
        self.staging = stage(job.target)
        if job.target.store.remote:  # There, the staged copy of a cut-off run opens like any other.
            check_apart(self.staging.output, inputs)
        self._job, self._executor, self._stores = job, executor, {each.store for each in inputs}
        can_patch = executor.is_local and job.target.store.can_patch
        options = job.options._replace(can_patch=can_patch)
        self._writer = writer = job.writer.of(contents, options)
        _check_runnable(writer, executor, job.target)
        self._is_folder = writer.writes_folder(contents, options)
        beside = _beside(job, writer, is_folder=self._is_folder)
        for name, (data, _) in beside.items():
            steps = file_steps(name, b"", [(Path(name), data)], options, packed=False)
            writer.steps += [(Session(), step) for step in steps]
        sources.check_sources(arrays, executor.budget)
        self.left_out = writer.holding(contents, beside).left_out
        self.plan = Plan(self._writer.steps, executor, job.target)
        self.estimate, self._ledger = self.plan.estimate(), Ledger(self.plan, self.staging)

    def cost(self) -> Cost | None:
        """Of quantising, as far as it has run."""
        files = {file.data for file in self._job.contents.files.values()}
        leaves = {part.leaf for _, step in self.plan.steps for part in step.parts}
        return cost_of(leaves - files, self._ledger.errors)

    def check(self) -> None:
        """Raise what `claimed` would, as far as that is known without writing."""
        self._prepare()
        job = self._job
        check_space(job.target, self.staging.free_space(), self.estimate.disk, job.options)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Shut out other writers and prepare the output. What is not committed is removed on
        leaving, unless it can be resumed."""
        try:
            self.staging.claim()
            self._begin()
            yield
        finally:
            self.staging.release()

    def join(self, key: str) -> None:
        """In place of `claimed`, to run steps of the output at `key` that another has claimed."""
        store, own = self.staging.output  # A shared disk may be mounted elsewhere here.
        mode = WriteMode(self._executor.budget, flush=True)
        self._output = Destination(Location(store, key if store.remote else own), mode, {}, {})

    def run(self, skip: Container[int] = ()) -> dict[int, Any]:
        """Run the steps that are not done, less those with an index in `skip`. Returns the results
        so far, as JSON values by index."""
        ledger = self._ledger
        groups = self.plan.groups(lambda index: index not in ledger.results and index not in skip)
        with ledger.keeping_work():
            self._executor.run(
                [self.plan.task(indices, self._output) for indices in groups],
                self.staging.spill_folder,
                lambda number, outcome: ledger.record(groups[number], outcome),
            )
            for store in self._stores:
                store.check_unchanged()
            if not self._executor.is_local:
                ledger.check_files()
        return ledger.results

    def commit(self, skipped: Mapping[int, Any] = {}) -> None:
        """Finish the output and put it at the target, given the results of the skipped steps."""
        results, output = {**self._ledger.results, **skipped}, self._output._replace(written={})
        with self._ledger.keeping_work():
            in_order = [results[index] for index in range(len(self.plan.steps))]
            self._writer.finish(output, in_order)
            if sum(self.plan.sizes) >= JOURNAL_FROM:
                self._ledger.keep_whole()
            self.staging.commit(list(output.written))

    def _begin(self) -> None:
        job, plan, ledger, staging = self._job, self.plan, self._ledger, self.staging
        self._prepare()
        staging.keep_private(self._inputs)
        mode = WriteMode(self._executor.budget, flush=not self._executor.is_local)
        self._output = Destination(staging.output, mode, {}, {})
        is_slow = not job.in_place and (self._executor.remote or sum(plan.sizes) >= JOURNAL_FROM)
        if job.resume or (is_slow and self._stores and not _is_in_memory(job.contents)):
            ledger.keep_journal(self._stores)
        if job.resume:
            ledger.resume(job.target)
        self.estimate = self.estimate._replace(resumed=ledger.finished_bytes)
        staging.begin(resuming=bool(ledger.results))
        with ledger.keeping_work():
            needed = self.estimate.disk - sum(plan.writes[i] for i in ledger.results)
            check_space(job.target, staging.free_space(), needed, job.options)
            self._writer.begin(self._output)

    def _prepare(self) -> None:
        staging = self.staging
        staging.prepare(self._replaced(), is_folder=self._is_folder)
        staging.check_names(step.key for _, step in self.plan.steps if step.key)
        stores = () if self._job.in_place else self._stores
        staging.check_inputs(Location(store, key) for store in stores for key in store.seen)

    def _replaced(self) -> Callable[[str], bool] | None:
        if self.staging.holds_leftovers():
            return None
        owns, decided = replaced_files(self._job.target, force=self._job.force), self._job.replaces
        return owns and (lambda key: decided[key] if key in decided else owns(key))


def _beside(job: Job, writer: Writer, *, is_folder: bool) -> dict[str, Companion]:
    """The companions that are written as files, next to the tree."""
    files = job.contents.files
    homes = (writer.home, *writer.guests, CARRIED) if is_folder and writer.home else ()
    beside = {name: file for name, file in files.items() if file.home in homes}
    for name in [name for name, file in files.items() if file.home == CARRIED]:
        if name in beside and any(step.key == name for _, step in writer.steps):
            raise UsageError(f"`carry` would put {name} in the place of the output's own")
    return beside


def _check_runnable(writer: Writer, executor: Executor, target: Location) -> None:
    if not executor.is_local and any(session.batch for session, _ in writer.steps):
        raise UsageError(
            "the names in this tree need an OCDBT database, which a cluster cannot write",
            file=target,
            hint="Write zarr, or leave out `client`.",
        )


def _is_in_memory(contents: Contents) -> bool:
    """Whether so much of it is in memory that hashing it for a journal would slow the job."""
    stored = (source for _, source in sources.sources_of(contents.arrays))
    return sum(each.nbytes for each in stored if each.origin is None) > _MOST_HELD
