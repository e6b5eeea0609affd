"""The template of a load: what stands for an array, what is shared, and what is left open."""

from __future__ import annotations

import enum
import functools
import operator
import sys
from collections.abc import Hashable
from typing import Any

from ptreecli.arrays.deferred import np
from ptreecli.errors import MismatchError
from ptreecli.frameworks.table import is_abstract, tie_key
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.ops.load.partial import Leeway
from ptreecli.tree.align import Row
from ptreecli.tree.branches import open_node
from ptreecli.tree.cursor import Cursor, Operation, Walk
from ptreecli.tree.nodes import ABSENT, Names, Opaque, Record, unnoted, variant_of
from ptreecli.tree.objects import stored_form
from ptreecli.tree.paths import Key, Path
from ptreecli.tree.stored import record
from ptreecli.tree.values import PYTHON_SCALARS, has_dtype, is_array, is_python_scalar, shape_of


class Rebuilding(Operation):
    """Builds a value again through `node` and `leaf`. What nnx holds twice stays one object if its
    leaves do, whereas JAX would make two, and training would let them drift."""

    def __init__(self) -> None:
        nnx = sys.modules.get("flax.nnx")
        self._shared = tuple([getattr(nnx, name, ()) for name in ("Variable", "Module")])
        self._leaves: list[Any] = []
        self._built: dict[int, tuple[Any, list[Any], Any]] = {}

    def node(self, walk: Walk, c: Cursor, x: Any) -> Any:
        return walk(c, x)

    def leaf(self, path: Path, x: Any) -> Any:
        return x

    def run(self, walk: Walk, x: Any) -> Any:
        return super().run(functools.partial(self._enter, walk), x)

    def descend(self, c: Cursor, key: Key, walk: Walk, x: Any) -> Any:
        return super().descend(c, key, functools.partial(self._enter, walk), x)

    def array(self, c: Cursor, x: Any) -> Any:
        self._leaves.append(new := self.leaf(c.path, x))
        return new

    def _enter(self, walk: Walk, c: Cursor, x: Any) -> Any:
        start, built = len(self._leaves), self.node(walk, c, x)
        if not isinstance(x, self._shared):
            return built
        own = self._leaves[start:]
        _, theirs, first = self._built.setdefault(id(x), (x, own, built))
        return first if all(map(operator.is_, own, theirs)) else built


class Template(Rebuilding):
    """`value` is the user's, with a real leaf in place of each description such as `int`."""

    def __init__(self, walk: Walk, like: Any) -> None:
        super().__init__()
        self.walk, self.nodes, self._described = walk, dict[Path, Any](), set[Path]()
        self._variable = getattr(sys.modules.get("flax.nnx"), "Variable", ())
        built = self.run(walk, like)
        self.value = built if self._described else like

    def node(self, walk: Walk, c: Cursor, x: Any) -> Any:
        while (real := _described_by(x, c.in_module)) is not x:
            self._described.add(c.path)
            x = real
        self.nodes[c.path] = x
        return walk(c, x)

    @property
    def holds_torch_optimiser(self) -> bool:
        return "torch" in sys.modules and any(map(_is_torch_optimiser, self.nodes.values()))

    def has_values(self, path: Path, leaf: Any) -> bool:
        return path not in self._described and not is_abstract(leaf)

    def tie(self, path: Path, leaf: Any) -> Hashable | None:
        """Equal for the leaves that are one place in memory."""
        holder = self.nodes.get(path.parent) if self._variable and path else None
        return id(holder) if isinstance(holder, self._variable) else tie_key(leaf)

    def is_open(self, leeway: Leeway, row: Row) -> bool:
        """Whether a new state cannot be expected to have the form of a saved one here: the best
        loss is still None, the history is empty, and the optimiser has no moments yet."""
        x, (wanted, stored) = self.nodes.get(row.path, ABSENT), row.nodes
        if isinstance(x, enum.Enum):
            return isinstance(unnoted(stored), str)
        if x is None or unnoted(stored) is None:
            is_value = x is None or is_python_scalar(x) or stored_form(wanted) is not None
            return is_value and _is_data(wanted) and _is_data(stored)
        own, found = row.branches
        if not (isinstance(x, list | dict) and own and found and found.children) or row.clashes:
            return False
        if x:
            is_resized = own.kind == "list" and len(x) != len(found.children)
            is_whole = not (leeway.keep_missing or leeway.ignore_extra)
            return is_resized and is_whole and _is_data(wanted, scalars=False) and _is_data(stored)
        in_dict = any(parent and parent.kind == "dict" for parent in row.parents[:1])
        return bool(row.path) and _is_data(stored, arrays=in_dict and not leeway.ignore_extra)

    def filling(self, path: Path, value: Any) -> Any:
        """What is stored at an open place, in the type that the template has there."""
        x = self.nodes[path]
        if isinstance(x, list | dict) and (own := open_node(x)) and (found := open_node(value)):
            # Orbax stores numbers as digits, and PyTorch would take those for no parameter's.
            is_state = path.keys[-1:] == ("state",) and _is_torch_optimiser(self.nodes[path.parent])
            numbers = _parameter_numbers(self.nodes[path.parent]) if is_state else {}
            return own.build({numbers.get(key, key): each for key, each in found.children.items()})
        if not isinstance(x, enum.Enum):
            return value
        try:
            cls: Any = type(x)
            names = [value] if value in cls.__members__ else value.split("|")
            members = [cls(int(name)) if name.isdigit() else cls[name] for name in names]
            return functools.reduce(operator.or_, members)
        except (KeyError, ValueError, TypeError):
            message = f"the checkpoint has {value!r}, which is no member of {type(x).__name__}"
            raise MismatchError(message, path=path, first=x, second=value) from None

    def naming(self, arrays: list[Any]) -> Any:
        """The stored tree of a file in which Equinox has put JAX's leaves, without their names."""
        if (jax := sys.modules.get("jax")) is None:
            return arrays
        leaves, structure = jax.tree.flatten(self.value)
        places = [n for n, x in enumerate(leaves) if has_dtype(x) or isinstance(x, _NUMBERS)]
        if len(places) != len(arrays):
            message = f"the template has {len(places)} leaves, but the file has {len(arrays)}"
            raise MismatchError(message, first=len(places), second=len(arrays))
        for place, array in zip(places, arrays, strict=True):
            leaves[place] = array
        return record(self.walk, structure.unflatten(leaves), lambda _, x, fixed: x)


_NUMBERS = (int, float, complex)


def _is_torch_optimiser(x: Any) -> bool:
    return isinstance(x, dict) and "state" in x and isinstance(x.get("param_groups"), list)


def _parameter_numbers(optimiser: dict[str, Any]) -> dict[Key, Key]:
    groups = (each for each in optimiser["param_groups"] if isinstance(each, dict))
    return {str(n): n for group in groups for n in group.get("params", ())}


def _described_by(x: Any, in_module: bool) -> Any:
    """A value for a type such as `int`, or for Orbax's metadata; else `x` itself."""
    if isinstance(x, type):
        return x() if x in PYTHON_SCALARS and not in_module else x  # There it is a dtype.
    if not type(x).__module__.startswith("orbax."):
        return x
    if (kind := type(x).__name__) == "StringMetadata":
        return ""
    if not hasattr(x, "dtype"):
        holders = ("item_metadata", "metadata", "tree")
        return next((getattr(x, name) for name in holders if hasattr(x, name)), x)
    if (sharding := getattr(x, "sharding", None)) is None:
        zeros = np.broadcast_to(np.zeros((), x.dtype), x.shape)
        return zeros.item() if kind == "ScalarMetadata" else zeros
    sharding = sharding.to_jax_sharding() if hasattr(sharding, "to_jax_sharding") else sharding
    return sys.modules["jax"].ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)


def _is_data(node: Any, *, scalars: bool = True, arrays: bool = False) -> bool:
    """Whether a stored node comes back as it was saved with no template to guide it. It may hold
    0-d arrays if `scalars`, and others if `arrays`."""
    if variant_of(node) and not stored_form(node):
        return False
    node = unnoted(node)
    if is_array(node):
        if not shape_of(node):
            return scalars
        is_placed = isinstance(node, ArrayLeaf) and (node.facts.sharding or node.facts.prng_impl)
        return arrays and not is_placed
    if (branch := open_node(node)) is None:
        return not isinstance(node, Opaque)
    members = branch.children.values()
    # Names within names may have been one key with a dot.
    if type(node) is Record or (type(node) is Names and Names in map(type, members) and arrays):
        return False
    return all(_is_data(each, scalars=scalars, arrays=arrays) for each in members)
