"""Hot loops in C, which run without the GIL. `kernels.h` says how to write one.

Each stands in for Python code, such as a function marked `@kernel`. That is the reference: it
serves other dtypes and layouts, and installs that had no compiler. The two give the same bits for
arrays, but for the sign and payload of a NaN; sums may differ by their order.
"""

from __future__ import annotations

import functools
import importlib
import os
import zlib
from collections.abc import Callable
from typing import Any, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., int])


def _load() -> Any:
    try:
        module = importlib.import_module(f"{__name__}._compiled")
    except ImportError:
        return None
    # Only a checkout has the sources. They may have changed since they were built.
    folder, checksum = os.path.dirname(__file__), 0
    for name in sorted(name for name in os.listdir(folder) if name.endswith((".c", ".h"))):
        with open(os.path.join(folder, name), "rb") as source:
            checksum = zlib.crc32(source.read(), checksum)
    return module if checksum in (0, module.sources) else None


_compiled = _load()
CHOICES = ("numpy", "baseline", "avx2")[: _compiled.best + 2 if _compiled else 1]
"""What this install can compute with on this machine, the fastest last."""
in_use = CHOICES[-1]


def use(choice: str) -> None:
    global in_use
    if number := CHOICES.index(choice):
        _compiled.use(number - 1)
    in_use = choice


def run(name: str, *arguments: Any) -> int | None:
    """What a C function returns. None means that the caller must do the work."""
    result = NotImplemented if in_use == "numpy" else getattr(_compiled, name)(*arguments)
    return None if result is NotImplemented else result


def kernel(reference: _Function) -> _Function:
    """Calls the C function of the same name where it can. Arguments go by position."""
    name = reference.__name__.lstrip("_")

    @functools.wraps(reference)
    def call(*arguments: Any) -> int:
        result = run(name, *arguments)
        return reference(*arguments) if result is None else result

    return cast(_Function, call)


if os.environ.get("PTREE_KERNELS") in CHOICES:
    use(os.environ["PTREE_KERNELS"])
