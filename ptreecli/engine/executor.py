"""Runs tasks on local threads, within a memory budget."""

from __future__ import annotations

import functools
import math
import os
import threading
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

from ptreecli.engine.steps import Advance
from ptreecli.engine.tasks import Task
from ptreecli.errors import UsageError
from ptreecli.lazy.elementwise import Loss, refuse_losses
from ptreecli.lazy.scratch import block_size
from ptreecli.lazy.team import Team
from ptreecli.storage.parallel import REMOTE_REQUESTS
from ptreecli.units import MiB

DEFAULT_BUDGET = 512 * MiB
_LEAST_ALLOWANCE = 8 * MiB

Progress = Callable[[int], AbstractContextManager[Advance]]
"""Given the total bytes, shows progress while it is entered."""


def no_progress(total: int) -> AbstractContextManager[Advance]:
    return nullcontext(lambda count: None)


@functools.cache
def _keep_freed_blocks() -> None:
    """glibc returns freed memory to the system, so that each block's temporaries are faulted in
    anew. Once it has seen a large block freed, it keeps up to twice as much."""
    bytes(12 * MiB)


class _CancelledError(Exception):
    """Unwinds a task when another has failed, or the user has interrupted."""


class Executor:
    """`budget` bounds the array data in memory. Each of `jobs` threads gets an equal allowance,
    and a task that needs more waits until others have made room."""

    is_local = True

    def __init__(
        self,
        budget: int = DEFAULT_BUDGET,
        jobs: int | None = None,
        progress: Progress = no_progress,
        *,
        remote: bool = False,
    ) -> None:
        if budget <= 0 or (jobs is not None and jobs <= 0):
            raise UsageError("the memory budget and the number of jobs must be positive")
        # More threads than cores, because they also wait for the disk.
        wanted = jobs or (REMOTE_REQUESTS if remote else min(max(os.cpu_count() or 1, 4), 16))
        self.budget, self.progress, self.remote = budget, progress, remote
        self.jobs = max(min(wanted, budget // _LEAST_ALLOWANCE), 1)
        self.allowance = budget // self.jobs
        self.block = block_size(self.allowance)

    def run(
        self,
        tasks: Sequence[Task],
        spill_folder: str | None = None,
        on_done: Callable[[int, Any], None] = lambda index, result: None,
    ) -> list[Any]:
        """Each task's result. `on_done` runs in this thread. After an error no task still runs."""
        results: list[Any] = [None] * len(tasks)
        losses: Counter[Loss] = Counter()
        with self.progress(sum(task.size for task in tasks)) as advance:
            finished = self._completed(tasks, spill_folder, advance)
            try:
                for index, (result, lost) in finished:
                    losses.update(lost)
                    # Before the task counts as done, in a journal too.
                    refuse_losses({loss: losses[loss] for loss in lost})
                    results[index] = result
                    on_done(index, result)
            finally:
                finished.close()
        return results

    def _completed(
        self, tasks: Sequence[Task], spill_folder: str | None, report: Advance
    ) -> Generator[tuple[int, Any], None, None]:
        from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

        _keep_freed_blocks()
        cancelled = threading.Event()

        def advance(count: int) -> None:
            if cancelled.is_set():
                raise _CancelledError
            report(count)

        def cost(index: int) -> int:
            return self.allowance + tasks[index].overhead

        members = Counter(task.team for task in tasks if task.team is not None)
        teams = {number: Team(spill_folder) for number in members}

        def turn(index: int) -> tuple[float, int, int]:
            _, size, _, team = tasks[index]
            return (size, 0, -index) if team is None else (math.inf, -team, -index)

        # Taken from the end, largest first, so that no thread is left with a long task at last.
        waiting = sorted(range(len(tasks)), key=turn)
        running: dict[Future[Any], int] = {}

        def fill() -> None:
            while waiting and len(running) < self.jobs:
                if running and cost(waiting[-1]) + sum(map(cost, running.values())) > self.budget:
                    return
                task = tasks[index := waiting.pop()]
                team = None if task.team is None else teams[task.team]
                future = pool.submit(task.perform, self.allowance, spill_folder, advance, team)
                running[future] = index

        with ExitStack() as stack:
            for team in teams.values():
                stack.callback(team.close)
            pool = stack.enter_context(ThreadPoolExecutor(self.jobs, "ptree"))
            try:
                fill()
                while running:
                    done = wait(running, return_when=FIRST_COMPLETED).done
                    indices = {future: running.pop(future) for future in done}
                    for number in [tasks[index].team for index in indices.values()]:
                        if number is not None:
                            members[number] -= 1
                            if not members[number]:
                                teams.pop(number).close()
                    if not any(future.exception() for future in done):
                        fill()  # First, so that no thread waits while the results are noted.
                    # What has succeeded is handed on before a failure ends the job.
                    for future in sorted(done, key=lambda each: each.exception() is not None):
                        yield indices[future], future.result()
            finally:
                cancelled.set()
