"""Inspect, check, merge and convert model checkpoints.

The names here are the public interface, with `ptreecli.cache` and `ptreecli.errors`. Each is
imported when it is first used, so that the command starts quickly.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ptreecli import edits as edits, walks as walks
    from ptreecli.arrays.const import Const as Const
    from ptreecli.errors import PtreeError as PtreeError
    from ptreecli.formats.checkpoint import Checkpoint as Checkpoint
    from ptreecli.formats.zarr.small_types import register_zarr_dtypes as register_zarr_dtypes
    from ptreecli.lazy.leaf import ArrayLeaf as ArrayLeaf
    from ptreecli.ops.api import convert as convert, diff as diff, validate as validate
    from ptreecli.ops.load.load import load as load
    from ptreecli.ops.open import open_checkpoint
    from ptreecli.ops.save.save import save as save
    from ptreecli.ops.training import Run as Run
    from ptreecli.sharding.devices import Devices as Devices, Mesh as Mesh
    from ptreecli.sharding.placement import Placement as Placement
    from ptreecli.sharding.sharded import Sharded as Sharded
    from ptreecli.sharding.shards import Shard as Shard
    from ptreecli.tree.merge import merge as merge
    from ptreecli.tree.paths import Path as Path

    open = open_checkpoint

__version__ = "0.3.0"

_HOMES = {
    "open": "ops.open:open_checkpoint",
    "load": "ops.load.load:load",
    "save": "ops.save.save:save",
    "Run": "ops.training:Run",
    "convert": "ops.api:convert",
    "diff": "ops.api:diff",
    "validate": "ops.api:validate",
    "merge": "tree.merge:merge",
    "walks": "walks",
    "edits": "edits",
    "Checkpoint": "formats.checkpoint:Checkpoint",
    "ArrayLeaf": "lazy.leaf:ArrayLeaf",
    "Path": "tree.paths:Path",
    "Const": "arrays.const:Const",
    "Devices": "sharding.devices:Devices",
    "Mesh": "sharding.devices:Mesh",
    "Placement": "sharding.placement:Placement",
    "Shard": "sharding.shards:Shard",
    "Sharded": "sharding.sharded:Sharded",
    "PtreeError": "errors:PtreeError",
    "register_zarr_dtypes": "formats.zarr.small_types:register_zarr_dtypes",
    "cache": "cache",
    "errors": "errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home, _, attribute = _HOMES[name].partition(":")
    module = importlib.import_module(f"{__name__}.{home}")
    return getattr(module, attribute) if attribute else module


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
