"""`ptreecli.load`."""

from __future__ import annotations

import functools
import os
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ptreecli.engine.executor import Executor
from ptreecli.engine.group import TIMEOUT, Membership
from ptreecli.errors import PtreeError, UsageError, blaming
from ptreecli.formats.checkpoint import Checkpoint
from ptreecli.frameworks.table import is_tensor, job_process
from ptreecli.lazy.leaf import arrays_of
from ptreecli.lazy.memory import as_leaf
from ptreecli.ops.load.destinations import (
    FRAMEWORKS,
    Form,
    OneWindow,
    Placer,
    Receiver,
    destination,
    in_place,
)
from ptreecli.ops.load.partial import STRICT, Leeway
from ptreecli.ops.load.read import differing, read_into, reader_of
from ptreecli.ops.load.restore import Request, restore
from ptreecli.ops.load.template import Template
from ptreecli.ops.open import Selection, Where, narrow, open_all
from ptreecli.refusals import allowing, refuse
from ptreecli.sharding.devices import Device
from ptreecli.tree.auto import auto
from ptreecli.tree.branches import is_empty
from ptreecli.tree.cursor import Walk
from ptreecli.tree.paths import Path
from ptreecli.tree.stored import leaves, map_leaves, plain
from ptreecli.tree.values import is_array


def load(
    path: Where,
    *,
    like: Any = None,
    into: Any = None,
    walk: Walk = auto,
    step: int | str | None = None,
    placement: Placer | None = None,
    devices: Iterable[Device] | None = None,
    subtree: str | None = None,
    missing: str = "error",
    extra: str = "error",
    cast: bool = False,
    framework: str = "numpy",
    flat: bool = False,
    recipe: Where | Sequence[Where] = (),
    process: tuple[int, int] | None = None,
    allow: str | Sequence[str] = (),
) -> Any:
    """Read a checkpoint of any format, or its `subtree`, into dicts, lists and tuples of arrays.

    The arrays are those of `framework`: "numpy", "jax" or "torch". With `flat`, the result is one
    dict with dotted names, like a state dict.

    With `like`, the result has that value's types instead, as `walk` goes through it, and each
    array lies where the template's does. Another variant, length, shape or dtype raises
    `MismatchError` before any array is read. But `missing="keep"` keeps the template's leaves where
    the checkpoint has none, `extra="ignore"` passes over the checkpoint's where the template has
    none, and `cast` converts to the template's dtypes. A `PtreeWarning` names the leaves of each.

    `into` is a template whose tensors and numpy arrays are filled in place, in bounded memory. The
    result holds those same arrays, and the checkpoint's other values.

    `recipe` edits the checkpoint first. Where the processes that saved it had values of their own,
    `process=(rank, count)` gets its own back; by default that is this process in its job.

    `placement` puts every array somewhere else: it is one `Placement`, or a function of the path
    and the lazy array that gives one, or None for numpy. Arrays become `jax.Array`s on JAX devices
    and `Sharded` values on others. Only the shards of `devices` are read; by default, those of
    this process.
    """
    chosen, leeway = None if devices is None else list(devices), Leeway.parse(missing, extra, cast)
    if framework not in FRAMEWORKS:
        raise UsageError(f"load: `framework` is one of {', '.join(FRAMEWORKS)}, not {framework!r}")
    if into is not None and (like is not None or placement is not None):
        raise UsageError("load: `into` is the template, so leave `like` and `placement` out")
    like = like if into is None else into
    if like is None and placement is None:
        if chosen is not None:
            raise UsageError("load: `devices` needs a placement, or a template that has one")
    elif framework != "numpy":
        raise UsageError("load: `like` and `placement` decide the arrays, so leave `framework` out")
    if like is None and leeway != STRICT:
        raise UsageError("load: `missing`, `extra` and `cast` need a template in `like`")
    if like is not None and flat:
        raise UsageError("load: `like` decides the containers, so leave `flat` out")
    reading = _Reading(placement, chosen, FRAMEWORKS[framework], into is not None)
    own = Membership.of(process, TIMEOUT).process or job_process()
    with allowing(allow):
        (checkpoint,) = open_all([path], Selection(step), needs_all=False, loading=True)
        try:
            template = None if like is None else Template(walk, like)
            if own and own.of > 1:
                from ptreecli.ops.load.own import take_own

                is_part = template and leeway.ignore_extra and not recipe
                take_own(checkpoint, own, subtree, template.nodes if template and is_part else None)
            tree = _edited(checkpoint, subtree, recipe)
            if template is not None:
                if checkpoint.format == "equinox" and not (subtree or recipe):
                    tree = template.naming(tree)
                reading = reading._replace(is_optimiser=template.holds_torch_optimiser)
                return restore(template, tree, reading.read, leeway)
            arrays = dict(arrays_of(tree))
            read = reading.read([Request(at, None, leaf) for at, leaf in arrays.items()])
            tree = map_leaves(tree, dict(zip(arrays, read, strict=True)).get)
            return _flattened(tree) if flat else plain(tree, objects=True)
        except PtreeError as error:
            error.file = error.file or str(checkpoint.location)
            raise


def _edited(checkpoint: Checkpoint, subtree: str | None, recipe: Where | Sequence[Where]) -> Any:
    if subtree:
        narrow([checkpoint], Selection(subtree=subtree))
    checkpoint.insist_on(checkpoint.tree)
    if not recipe:
        return checkpoint.tree
    from ptreecli.ops.convert.editing import Edits, apply_edits

    files = [recipe] if isinstance(recipe, str | os.PathLike) else recipe
    return apply_edits(checkpoint.contents, Edits(recipe=files)).contents.tree


class _Reading(NamedTuple):
    placement: Placer | None
    devices: list[Device] | None
    form: Form
    fills: bool  # The templates themselves are filled.
    is_optimiser: bool = False  # The template holds PyTorch's, which has no tensor while it is new.

    def read(self, requests: Sequence[Request]) -> list[Any]:
        # What a template leaves open is of the same framework as the rest of it.
        is_torch = self.is_optimiser or any(is_tensor(each.template) for each in requests)
        form = "torch" if is_torch else self.form
        plan = dict(map(functools.partial(self._destination, form), requests))
        executor = reader_of([(path, each.leaf) for path, each in plan.items()])
        originals = self._originals(requests, plan, executor)
        wanted = {path: each for path, each in plan.items() if originals[path] == path}
        targets = {path: each.targets() for path, each in wanted.items()}
        try:
            read_into([(path, each.leaf) for path, each in wanted.items()], targets, executor)
        except PtreeError as error:
            if self.fills:
                error.message += ", and the state in `into` is now partly overwritten"
                error.args = (error.message,)
            raise
        values = {path: each.value(targets.pop(path)) for path, each in wanted.items()}
        return [
            template if self.fills and is_tensor(template) else values[originals[path]]
            for path, template, *_ in requests
        ]

    def _destination(self, form: Form, request: Request) -> tuple[Path, Receiver | OneWindow]:
        path, template, stored, _ = request
        with blaming(path):
            leaf = as_leaf(stored)
            found = in_place(path, leaf, template) if self.fills else None
            return path, found or destination(
                path, leaf, template, self.placement, self.devices, form
            )

    def _originals(
        self, requests: Sequence[Request], plan: Mapping[Path, Any], executor: Executor
    ) -> dict[Path, Path]:
        """For each array, the first one that it is tied to and really equals, or else itself."""
        first: dict[Hashable, Path] = {}
        originals = {}
        for path, template, _, tie in requests:
            if self.form == "torch":  # With no template, the checkpoint's notes tell.
                tie = plan[path].leaf.facts.tie or path.quoted()
            elif self.placement is not None and is_tensor(template):
                tie = None
            elif self.fills and is_array(template) and isinstance(plan[path], OneWindow):
                tie = tie or id(template)
            originals[path] = first.setdefault(tie or path, path)
        others = {path: plan[at].leaf for path, at in originals.items() if at != path}
        tied = [(path, plan[path].leaf, plan[path].windows()) for path in others]
        for path in sorted(differing(tied, others, executor) if tied else (), key=str):
            if self.form != "torch":
                message = (
                    f"is tied to {originals[path].quoted()} in the template, but not stored so"
                )
                hint = "Untie them in the template, or `drop` the one that should not count."
                refuse("tied-apart", message, path=path, hint=hint)
            if not (self.fills and isinstance(plan[path], OneWindow)):
                originals[path] = path
        return originals


def _flattened(tree: Any) -> dict[str, Any]:
    named = {}
    for path, leaf in leaves(tree):
        if str(path) in named:
            raise UsageError("load: with `flat`, two leaves would have this name", path=path)
        if not is_empty(leaf):
            named[str(path)] = plain(leaf)
    return named
