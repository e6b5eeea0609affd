"""The options that describe a mesh, and how arrays are cut over it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from ptreecli.cli.options import bundle

if TYPE_CHECKING:
    from ptreecli.arrays.windows import Shape
    from ptreecli.tree.paths import Path

sharding_options = bundle()


def tiles_of(options: dict[str, Any]) -> Callable[[Any], Mapping[Path, Shape]] | None:
    return None
