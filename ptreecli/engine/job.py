"""Writes a tree: check, plan, run, and commit once."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ptreecli.engine import sources
from ptreecli.engine.executor import Executor
from ptreecli.engine.plan import Estimate, Plan
from ptreecli.engine.target import check_apart, replaced_files
from ptreecli.errors import PtreeWarning, StorageError
from ptreecli.formats.checkpoint import Extras
from ptreecli.formats.leaf import arrays_of
from ptreecli.formats.writer import CopyFile, Session, WriteOptions, Writer
from ptreecli.storage.staging import Staging
from ptreecli.storage.store import Location
from ptreecli.units import format_size


class Job(NamedTuple):
    tree: Any
    extras: Extras
    target: Location
    writer: type[Writer]
    options: WriteOptions
    inputs: Sequence[Location] = ()
    companions: Mapping[str, Location] = {}  # Copied beside the tree, if the output is a folder.
    force: bool = False
    dry_run: bool = False


def run_job(job: Job, executor: Executor) -> Estimate:
    arrays = arrays_of(job.tree)
    inputs = [*job.inputs, *sources.origins(arrays)]
    check_apart(job.target, inputs)
    can_patch = executor.is_local and not job.target.store.remote
    writer = job.writer(job.tree, job.extras, job.options._replace(can_patch=can_patch))
    if writer.is_folder:
        writer.steps += [(Session(), CopyFile(*each)) for each in job.companions.items()]
    sources.check_sources(arrays, executor.budget)
    plan, staging = Plan(writer, executor, job.target), job.target.store.stage(job.target.key)
    estimate = plan.estimate(job.target)
    if job.dry_run:
        replaced_files(job.target, force=job.force)
        _check_space(job, staging, estimate)
        return estimate
    try:
        staging.claim()
        replaces = replaced_files(job.target, force=job.force)
        staging.begin()
        _check_space(job, staging, estimate)
        writer.begin(staging.output)
        results = executor.run(plan.tasks(staging.output), staging.spill_folder)
        for store in {source.store for source in inputs}:
            store.check_unchanged()
        writer.finish(staging.output, plan.step_results(results))
        staging.commit(replaces)
    finally:
        staging.release()
    return estimate


def _check_space(job: Job, staging: Staging, estimate: Estimate) -> None:
    free = staging.free_space()
    if free is None or estimate.disk <= free:
        return
    message = f"needs {format_size(estimate.disk)}, and its disk has {format_size(free)} free"
    if job.options.compress != "zstd":
        raise StorageError(message, file=job.target, hint="Free some space, or write elsewhere.")
    warnings.warn(f"{job.target}: before compression, it {message}", PtreeWarning, stacklevel=1)
