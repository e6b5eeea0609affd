"""Loops that are written once, and run either compiled by numba or by the interpreter."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cached_property
from typing import Any, Generic, ParamSpec, TypeVar

import numpy as np

Array = np.ndarray[Any, np.dtype[Any]]
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# About the iterations that the interpreter gets through while numba is imported, and while an
# imported numba fetches one compiled loop from its cache.
IMPORT_COST = 1_000_000
LOAD_COST = 50_000


class Kernel(Generic[Arguments, Result]):
    """Decorates a loop over arrays. It is interpreted until its work so far repays compiling."""

    def __init__(self, loop: Callable[Arguments, Result]) -> None:
        self._loop = loop
        self._work = 0

    def sized(self, iterations: int) -> Callable[Arguments, Result]:
        """The loop, in the form that suits a job of this size."""
        self._work += iterations
        start_up = LOAD_COST if "numba" in sys.modules else IMPORT_COST
        return (self._work >= start_up and self._compiled) or self._interpreted

    def _interpreted(self, *arguments: Any, **_: Any) -> Result:
        # A memoryview gives plain ints and floats, which are much faster than numpy's scalars.
        loop: Callable[..., Result] = self._loop
        return loop(*(a.data if isinstance(a, np.ndarray) else a for a in arguments))

    @cached_property
    def _compiled(self) -> Any:
        try:
            from numba import njit
        except ImportError:
            return None
        compiler: Any = njit
        try:
            compiled = compiler(self._loop, cache=True, nogil=True)
        except RuntimeError:  # there is no folder that numba may write to
            compiled = compiler(self._loop, nogil=True)
        return None if compiled is self._loop else compiled  # NUMBA_DISABLE_JIT
