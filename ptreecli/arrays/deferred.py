"""numpy, imported on first use: listing a checkpoint takes less time than importing it."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any, TypeAlias

__all__ = ["Array", "np"]

Array: TypeAlias = "np.ndarray[Any, np.dtype[Any]]"


class _DeferredNumpy:
    def __getattr__(self, name: str) -> Any:
        value = getattr(importlib.import_module("numpy"), name)
        setattr(self, name, value)
        return value


if TYPE_CHECKING:
    import numpy as np
else:
    np = _DeferredNumpy()
