"""How a tree in memory is saved: now or in the background, alone or with other processes."""

from __future__ import annotations

import os
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from ptreecli.engine.group import Membership
from ptreecli.errors import UsageError, warn
from ptreecli.findings import left_out_lines
from ptreecli.formats.contents import Contents
from ptreecli.lazy.memory import HeldArray
from ptreecli.ops.open import Where
from ptreecli.ops.save.background import THREADS, Saving, detached
from ptreecli.ops.save.collective import Revise, run_together
from ptreecli.ops.write.job import Job, PlannedJob, run_job
from ptreecli.ops.write.write import Output, checked_job
from ptreecli.storage.locate import locate


class Save(NamedTuple):
    contents: Contents
    path: Where
    output: Output
    membership: Membership
    leading: AbstractContextManager[object] = nullcontext()  # The first process writes inside it.
    revise: Revise = lambda job, _: job

    def start(self) -> Saving:
        output, resources = self.output, self.output.resources
        if not locate(self.path).store.remote:
            output = output._replace(resources=resources._replace(jobs=THREADS))
        contents = self.contents.replace(tree=detached(self.contents.tree))
        later = self._replace(contents=contents, path=fixed_path(self.path), output=output)
        return Saving(contents.tree, later.run)

    def run(self) -> None:
        planned = self._run(checked_job(self.contents, self.path, self.output))
        for line in left_out_lines(planned.left_out):  # A save has no result to name them in.
            warn(line)

    def _run(self, job: Job) -> PlannedJob:
        held = (leaf.pieces for _, leaf in job.contents.arrays if isinstance(leaf, HeldArray))
        process = self.membership.process or next(
            filter(None, (each.process for each in held)), None
        )
        if process is None or process.of == 1:
            with self.leading:
                return run_job(self.revise(job, lambda own: [own]))
        if job.resume or not job.executor.is_local:
            raise UsageError("a save from several processes takes neither `resume` nor `client`")
        return run_together(
            job, self.membership._replace(process=process), self.leading, self.revise
        )


def fixed_path(path: Where) -> str:
    """The same place after a change of the current folder."""
    store, key = location = locate(path)
    return str(location) if store.remote or os.path.isabs(key) else os.path.join(os.getcwd(), key)
