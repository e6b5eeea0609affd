"""Loading a stored tree into a value of the user's own types."""

from __future__ import annotations

import cmath
import enum
import functools
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from ptreecli.arrays.deferred import np
from ptreecli.arrays.dtypes import BY_NAME, ElementType
from ptreecli.arrays.scalars import integer_range
from ptreecli.arrays.shaped import Shaped
from ptreecli.errors import MismatchError, UsageError, blaming
from ptreecli.lazy.leaf import ArrayLeaf, cast
from ptreecli.ops.load.partial import STRICT, Leeway, report
from ptreecli.ops.load.template import Rebuilding, Template
from ptreecli.tree.branches import lookup, open_node
from ptreecli.tree.cursor import Cursor, Walk
from ptreecli.tree.fitting import KEY_TYPES, Fit, check_arrays, mismatch, unlike
from ptreecli.tree.nodes import Json, Noted, Opaque, describe, unnoted
from ptreecli.tree.paths import Path
from ptreecli.tree.stored import leaves, map_leaves, plain, record
from ptreecli.tree.values import (
    PYTHON_SCALARS,
    dtype_name,
    has_dtype,
    is_array,
    is_prng_key,
    is_python_scalar,
    number_kind,
    shape_of,
    sort_of,
)

_WIDER_KINDS = {"int": ("float", "complex"), "float": ("complex",)}


class Request(NamedTuple):
    """An array to read. Its template may be a scalar, whose value is then taken out of the 0-d
    array, a typed JAX key, whose words are then wrapped, or None."""

    path: Path
    template: Any
    stored: Any
    tie: Hashable | None = None  # Equal for those that are one place in the template.


def restore(
    like: Template,
    tree: Any,
    load: Callable[[list[Request]], Sequence[Any]],
    leeway: Leeway = STRICT,
) -> Any:
    """The template's value, with the leaves of `tree`.

    Everything is checked before `load` runs. It runs once, and returns a value for each request.
    """
    fit = Fit(
        record(like.walk, like.value, _template_leaf),
        tree,
        strict=not (leeway.keep_missing or leeway.ignore_extra),
        is_open=functools.partial(like.is_open, leeway),
    )
    fit.extra = [(path, x) for path, x in fit.extra if not _is_static(like.value, path, x)]
    # Most formats store only one of several tied weights.
    ties = {path: like.tie(path, unnoted(x)) for path, x, *_ in [*fit.pairs, *fit.missing]}
    partners = {ties[path] or path: path for path, _, _ in fit.pairs}
    tied = {path: partners.get(ties[path]) for path, _ in fit.missing}
    fit.missing = [(path, template) for path, template in fit.missing if tied[path] is None]
    _check_missing(like, fit, leeway)

    values = {path: unnoted(template) for path, template in fit.missing}
    requests: list[Request] = []
    converted: list[Path] = []
    for path, template, stored in fit.pairs:
        if leeway.cast and (lazy := _cast(path, unnoted(template), stored)) is not None:
            converted.append(path)
            stored = lazy
        if is_array(stored):
            _check_stored_array(path, unnoted(template), stored)
        else:
            stored = values[path] = _from_value(path, template, stored)
        if is_array(stored):  # Also a scalar that has become an array, and has yet to be placed.
            requests.append(Request(path, unnoted(template), stored, ties[path]))
    if fit.extra and not leeway.ignore_extra:
        path, stored = fit.extra[0]
        message = f"the template has nothing, but the checkpoint has {describe(stored)}"
        raise MismatchError(message, path=path, second=stored, hint=_hint(fit))
    for root, node in fit.taken.items():
        like.filling(root, plain(node))  # Raises now what it would raise later.
        arrays = leaves(node, is_array)
        requests += [Request(Path(*root.keys, *at.keys), None, x) for at, x in arrays]

    templates = {path: template for path, template, _ in fit.pairs}
    for (path, *_), loaded in zip(requests, load(requests), strict=True):
        values[path] = _from_array(path, templates[path], loaded) if path in templates else loaded
    values |= {path: values[partner] for path, partner in tied.items() if partner is not None}
    report("kept the template's values for {}", [path for path, _ in fit.missing])
    report("ignored {} of the checkpoint", [path for path, _ in fit.extra])
    report("cast {} to the template's dtypes", converted)
    return _Restore(like, values, fit.taken).run(like.walk, like.value)


class _Restore(Rebuilding):
    def __init__(self, like: Template, values: dict[Path, Any], taken: dict[Path, Any]) -> None:
        super().__init__()
        self._like, self._values, self._taken = like, values, taken

    def node(self, walk: Walk, c: Cursor, x: Any) -> Any:
        if c.path not in self._taken:
            return walk(c, x)
        read = map_leaves(
            self._taken[c.path], lambda at, x: self._values.get(Path(*c.path.keys, *at.keys), x)
        )
        return self._like.filling(c.path, plain(read, objects=True))

    def leaf(self, path: Path, x: Any) -> Any:
        if path not in self._values:
            raise MismatchError("the walk changed between runs", path=path)
        return self._values[path]


def _check_missing(like: Template, fit: Fit, leeway: Leeway) -> None:
    for path, template in fit.missing:
        if not leeway.keep_missing:
            hint = _hint(fit)
        elif not fit.pairs:
            hint = f"No leaf matches at all, so look at `subtree`. {_hint(fit) or ''}".strip()
        elif not like.has_values(path, unnoted(template)):
            hint = "Nor has the template any elements to keep. Put a real array there."
        else:
            continue
        message = f"the template has {describe(template)}, but the checkpoint has nothing"
        raise MismatchError(message, path=path, first=template, hint=hint)


def _cast(path: Path, template: Any, stored: Any) -> ArrayLeaf | None:
    """`stored` in the template's dtype, if that is another."""
    element = BY_NAME.get(dtype_name(template)) if has_dtype(template) else None
    if not (element and isinstance(stored, ArrayLeaf)) or element == stored.element:
        return None
    with blaming(path):
        return cast(stored, element, path.quoted())


def _is_static(like: Any, path: Path, stored: Any) -> bool:
    """Whether the template has this very value where JAX sees no leaf. ptree 0.1 stored those."""
    *above, _ = lookup(like, path)[0].keys or [""]
    parent = open_node(lookup(like, Path(*above))[1])
    value = lookup(dict(parent.static if parent else {}), Path(*path.keys[len(above) :]))[1]
    if isinstance(value, enum.Enum):
        value = value.name
    return (
        is_python_scalar(value) and is_python_scalar(unnoted(stored)) and value == unnoted(stored)
    )


def _template_leaf(path: Path, x: Any, fixed: bool) -> Any:
    if sort_of(x) is None:
        raise UsageError(f"a template's leaf is an array or a scalar, not {describe(x)}", path=path)
    with blaming(path):
        shape_of(x)  # Refuses a tensor that is not dense.
    return x


def _hint(fit: Fit) -> str | None:
    several = len(fit.missing) + len(fit.extra) > 1
    return " ".join(f"Only {words}." for words in fit.one_sided(5)) if several else None


def _check_stored_array(path: Path, template: Any, stored: Any) -> None:
    if sort_of(template) != "const":
        check_arrays(path, template, stored)
        return
    dtype = template.dtype
    shape = () if dtype.lanes == 1 else (dtype.lanes,)
    if shape_of(stored) != shape:
        raise mismatch(path, shape, shape_of(stored), (describe(template), describe(stored)))
    weak = dtype.tag == "weakint"
    if number_kind(stored) != "int" if weak else dtype_name(stored) != dtype.element.name:
        raise mismatch(path, str(dtype) if weak else dtype.element.name, dtype_name(stored))


def _from_array(path: Path, template: Any, loaded: Any) -> Any:
    if is_array(template):
        key_type = KEY_TYPES.get(dtype_name(template))
        if key_type is None or is_prng_key(loaded) or isinstance(loaded, Shaped):
            return loaded
        return sys.modules["jax"].random.wrap_key_data(loaded, impl=key_type[0])
    array = np.asarray(loaded)
    if sort_of(template) == "numpy":
        return array[()]
    if sort_of(template) == "const":
        lanes = {type(template)(template.dtype, lane) for lane in array.ravel().tolist()}
        if len(lanes) > 1:
            raise mismatch(path, template, array, (describe(template), "lanes that differ"))
        return lanes.pop() if lanes else template
    return _from_value(path, template, array.item())


def _from_value(path: Path, template: Any, stored: Any) -> Any:
    """A leaf that is not a stored array, in the template's type."""
    if isinstance(template, Noted):
        if not is_python_scalar(stored) or stored != template.plain:
            raise unlike(path, template, stored)
        return template
    if type(template) is type(stored) and isinstance(stored, Json | Opaque):
        return stored
    if sort_of(template) == sort_of(stored) == "const" and template.dtype == stored.dtype:
        return stored
    if sort_of(stored) == "numpy":
        _check_stored_array(path, template, stored)
        return _from_array(path, template, np.asarray(stored))
    value = _converted(template, stored) if is_python_scalar(stored) else None
    if value is None:
        raise unlike(path, template, stored)
    return value


def _converted(template: Any, scalar: Any) -> Any:
    """A Python scalar in the template's type, or None if it does not fit."""
    if is_python_scalar(template):
        wanted, found = [
            next(t for t in PYTHON_SCALARS if isinstance(x, t)) for x in (template, scalar)
        ]
        if wanted is found:
            return scalar if type(template) is wanted else type(template)(scalar)
        wide = {float: "float64", complex: "complex128"}.get(wanted)
        return type(template)(scalar) if wide and _fits(BY_NAME[wide], scalar) else None
    if sort_of(template) == "const":
        fits = _fits(template.dtype.element, scalar)
        return type(template)(template.dtype, scalar) if fits else None
    element = BY_NAME.get(dtype_name(template)) if has_dtype(template) else None
    if element is None or shape_of(template) or not _fits(element, scalar):
        return None
    array = np.asarray(scalar).astype(element.numpy)
    return array if is_array(template) else array[()]


def _fits(element: ElementType, scalar: Any) -> bool:
    """A float may be rounded, but nothing may overflow, and an integer must stay exact."""
    kind, wanted = number_kind(scalar), element.kind.removeprefix("u")
    if kind is None or (kind != wanted and wanted not in _WIDER_KINDS.get(kind, ())):
        return False
    if wanted in ("bool", "int"):
        return wanted == "bool" or int(scalar) in integer_range(element)
    if kind == "int" and abs(scalar) >= 2**63:
        return False
    with np.errstate(all="ignore"):
        narrowed = np.asarray(scalar).astype(element.numpy).item()
    if kind == "int":
        return bool(narrowed == scalar)
    return all(test(narrowed) == test(scalar) for test in (cmath.isfinite, cmath.isnan))
