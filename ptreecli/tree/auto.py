"""`auto`: the walk of a value that has no written one, derived from its type."""

from __future__ import annotations

import dataclasses
import enum
import functools
import inspect
import re
import sys
import types
import typing
from contextlib import suppress
from typing import Annotated, Any

from ptreecli.errors import UsageError, blaming
from ptreecli.tree.branches import Branch, is_jax_node, open_node
from ptreecli.tree.cursor import Case, Cursor, Int, Length, Present, Walk, leaf, option
from ptreecli.tree.nodes import Json, Noted, Opaque
from ptreecli.tree.objects import form_of
from ptreecli.tree.paths import Key
from ptreecli.tree.values import is_array, is_fixed, sort_of

_OPTIONAL_TEXT = re.compile(r"^(typing\.)?Optional\[|^None\s*\||\|\s*None$")


def auto(c: Cursor, x: Any) -> Any:
    """Walk `x` by what it is.

    A value with a `__walk__(self, c)` method walks itself. Float arrays of 16 bits or more are
    weights; other arrays and scalars are fixed. Dataclasses, named tuples, mappings, lists,
    tuples and nodes registered with JAX are containers. An enum is a case, and so is an
    object such as a set, a path or a random generator, over its plain values. On a field,
    `Annotated[T, walk]` chooses the walk, and `T | None` makes it an option. Functions and
    dtypes in a JAX node, such as an Equinox module's activation, count as None. Of an nnx module,
    only the parts that have state are walked, so that its tree is that of `nnx.state`.
    """
    operation = c.operation
    if _walks_itself(type(x)):  # type: ignore[arg-type]
        return x.__walk__(c)
    sort = sort_of(x)
    if sort == "array":
        return operation.fixed(c, x) if is_fixed(x) else leaf(c, x)
    if x is None or (c.in_module and _is_code(x)):
        operation.report(c, Present(False))
        operation.empty(c, None)
        return x
    if isinstance(x, enum.Enum):
        name = x.name or str(x.value)  # a flag with no bit set has no name
        operation.report(c, Case(name))
        operation.empty(c, name)
        return x
    if sort or isinstance(x, Json | Opaque):
        return operation.fixed(c, x)
    if isinstance(x, Noted):
        for fact in x.reports:
            operation.report(c, fact)
        if x.has_value:
            return Noted(x.reports, auto(c, x.value))
        operation.empty(c, x.plain)
        return x
    with blaming(c.path):
        branch = open_node(x)
    return _walk_object(c, x) if branch is None else _walk_container(c, x, branch)


@functools.lru_cache(maxsize=1024)
def _walks_itself(cls: type) -> bool:
    return hasattr(cls, "__walk__")


def _is_code(x: Any) -> bool:
    if is_jax_node(x):
        return False
    if isinstance(x, functools.partial):
        return _is_code(x.func) and not _holds_arrays([x.args, x.keywords])
    if type(x).__name__ == "SharedNode":  # Where `eqx.nn.Shared` has taken a weight out.
        return True
    dtype = getattr(sys.modules.get("numpy"), "dtype", ())
    return isinstance(x, (type, dtype)) or (callable(x) and inspect.isroutine(inspect.unwrap(x)))


def _is_stateless(x: Any) -> bool:
    """Whether JAX finds nothing in it but code."""
    if not is_jax_node(x):
        return _is_code(x)
    return all(map(_is_stateless, sys.modules["jax.tree_util"].flatten_one_level(x)[0]))


def _holds_arrays(value: Any) -> bool:
    pending, seen = [value], {}
    while pending and not is_array(pending[-1]):
        if id(x := pending.pop()) not in seen:
            seen[id(x)] = x
            with suppress(UsageError):  # A dict whose keys are not those of a tree.
                pending += branch.children.values() if (branch := open_node(x)) else ()
    return bool(pending)


def _other_state(x: Any) -> dict[Key, Any]:
    """The attributes of a dataclass that hold arrays, and are no fields. They may be state."""
    return {
        name: value
        for name, value in getattr(x, "__dict__", {}).items()
        if not (name in x.__dataclass_fields__ or hasattr(type(x), name) or value is x)
        if _holds_arrays(value)
    }


def _walk_object(c: Cursor, x: Any) -> Any:
    if (form := form_of(x)) is None:
        hint = "Give it a __walk__ method, or pass a walk that covers it."
        raise UsageError(
            f"cannot walk a value of type {type(x).__qualname__}",
            path=c.path,
            hint="Pass its state_dict()." if hasattr(x, "state_dict") else hint,
        )
    c.operation.report(c, Case(form.tag))
    walked = auto(c, values := form.take(x))
    with blaming(c.path):
        return x if walked is values else form.made(walked, type(x))


def _walk_container(c: Cursor, x: Any, branch: Branch) -> Any:
    operation, kind, children = c.operation, branch.kind, branch.children
    operation.container(c, kind)
    if kind == "dict":
        operation.report(c, Int(len(children)))
    elif kind == "list":
        operation.report(c, Length(len(children)))
    keys = branch.walk_order()
    if kind == "record" and isinstance(x, getattr(sys.modules.get("flax.nnx"), "Pytree", ())):
        keys = [key for key in keys if not _is_stateless(children[key])]
    cls: type = type(x)
    others: dict[Key, Any] = {}
    walks = _field_walks(cls) if kind == "record" else {}
    if kind == "record" and not isinstance(x, dict | tuple) and is_jax_node(x):
        c = c._replace(in_module=True)
    elif dataclasses.is_dataclass(cls):
        others = _other_state(x)
    if not (keys or others):
        operation.empty(c, x)
    results = dict(children)
    for key in keys:
        if kind == "dict":
            operation.report(c, Case(str(key)))
        results[key] = operation.descend(c, key, walks.get(key, auto), children[key])
    built = branch.build(results)
    for name, value in others.items():
        vars(built)[name] = operation.descend(c, name, auto, value)
    return built


@functools.lru_cache(maxsize=1024)
def _field_walks(cls: type) -> dict[Key, Walk]:
    """The walks that the annotations of a dataclass or a named tuple ask for."""
    if not hasattr(cls, "__dataclass_fields__") and not hasattr(cls, "_fields"):
        return {}
    return {
        name: _annotated_walk(owner, name, annotation)
        for owner in reversed(cls.__mro__)
        for name, annotation in getattr(owner, "__annotations__", {}).items()
    }


def _annotated_walk(owner: type, name: str, annotation: Any) -> Walk:
    # One field at a time, so that a name imported only for type checkers spoils no other field.
    holder = types.SimpleNamespace(__annotations__={name: annotation})
    scope = getattr(sys.modules.get(owner.__module__), "__dict__", {})
    try:
        hints = typing.get_type_hints(holder, dict(vars(owner)), scope, include_extras=True)
    except (NameError, AttributeError, TypeError, SyntaxError) as error:
        text = str(getattr(annotation, "__forward_arg__", annotation))
        if "Annotated[" in text:
            raise UsageError(
                f"cannot read the annotation of {owner.__qualname__}.{name}: {error}",
                hint="Define the names that it uses at the top level of its module.",
            ) from None
        return option(auto) if _OPTIONAL_TEXT.search(text) else auto
    return _walk_of(hints[name])


def _walk_of(hint: Any) -> Walk:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        walks: list[Walk] = [a for a in arguments[1:] if callable(a) and not isinstance(a, type)]
        return walks[-1] if walks else _walk_of(arguments[0])
    if origin in (typing.Union, types.UnionType) and type(None) in arguments:
        others = [argument for argument in arguments if argument is not type(None)]
        return option(_walk_of(others[0]) if len(others) == 1 else auto)
    return auto
