"""What every reader returns."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

from ptreecli.errors import DamageError, PtreeError
from ptreecli.findings import Finding, LeftOut
from ptreecli.formats.contents import Contents
from ptreecli.storage.store import Location
from ptreecli.tree.branches import lookup, open_node
from ptreecli.tree.jax_nodes import register_with_jax
from ptreecli.tree.nodes import ABSENT, Opaque, unnoted
from ptreecli.tree.paths import Path, PathLike, quote
from ptreecli.tree.stored import leaves

DAMAGED = Opaque("damaged")
"""Stands in a tree for a leaf that could not be opened. `faults` has the reason."""


class Checkpoint:
    """An open checkpoint: `tree` holds lazy arrays, and `checkpoint["a.b"]` is the part at a path.

    Only `tree`, `format`, `metadata`, `attachments`, `step` and `leaves` are public.
    """

    def __init__(self, format: str, location: Location) -> None:
        register_with_jax()
        self.format, self.location = format, location
        self.opened_as = location
        """The run, if this is one of its steps."""
        self.steps: list[int] = []
        self.inner_steps: dict[int, Location] = {}
        """The steps that lie in the folder of a final model."""
        self.contents = Contents({})
        self.details: list[str] = []
        """Words on the variant of the format."""
        self.stored_bytes: int | None = None
        self.step: int | None = None
        self.other_items: list[str] = []
        """Parts that are not in the tree: an optimiser's file, or an Orbax item that is no tree."""
        self.faults: list[PtreeError] = []
        """Damage that keeps it from being used. Readers go on past it, so that all is reported."""
        self.item_faults: list[PtreeError] = []
        """Damage that took whole items, each now `DAMAGED`. A job can do without those."""
        self.findings: list[Finding] = []
        """What is amiss, although all that the tree holds is right."""
        self.audit: Callable[[], Iterable[Finding]] = tuple
        """Checks of metadata that would make opening slow."""
        self.owns: Callable[[str], bool] = lambda key: False
        """Whether a file below `location`, by relative key, is part of the checkpoint."""
        self.home_of: Callable[[str], str | None] = lambda key: None
        """The home of such a file, if it is a companion."""

    def update(self, **fields: Any) -> None:
        """For readers: set these fields of its contents."""
        self.contents = self.contents.replace(**fields)

    def leave_out(self, *lost: LeftOut) -> None:
        """For readers: these lie with it, and are neither read nor companions."""
        self.update(left_out=[*self.contents.left_out, *lost])

    @property
    def tree(self) -> Any:
        return self.contents.tree

    @tree.setter
    def tree(self, tree: Any) -> None:
        self.update(tree=tree)

    @property
    def metadata(self) -> Mapping[str, Any]:
        """Orbax's custom metadata, safetensors' `__metadata__`, or a zarr group's attributes."""
        return self.contents.metadata

    @property
    def attachments(self) -> dict[str, Any]:
        """The JSON items of an Orbax step, by name."""
        return {name: each.value for name, each in self.contents.attachments.items()}

    def leaves(self) -> list[tuple[Path, Any]]:
        """Every array, scalar, None and empty container, with its path."""
        return list(self.contents.leaves)

    def insist_on(self, part: Any) -> None:
        """Raise if this part of the tree takes in an item that is lost."""
        if self.item_faults and any(leaf is DAMAGED for _, leaf in leaves(part)):
            raise self.item_faults[0]

    def add_audit(self, audit: Callable[[], Iterable[Finding]]) -> None:
        earlier = self.audit
        self.audit = lambda: itertools.chain(earlier(), audit())

    @contextmanager
    def noting_faults(self, path: Path | None = None) -> Iterator[None]:
        """For readers: damage met inside is recorded, and reading goes on after the block."""
        try:
            yield
        except DamageError as error:
            error.path = error.path or path
            self.faults.append(error)

    def _path(self, path: PathLike) -> Path:
        parsed = Path.parse(path)
        is_item = self.contents.within(parsed.quoted()) != parsed.quoted()
        return Path.of(parsed.keys[1:]) if is_item else parsed

    def __getitem__(self, path: PathLike) -> Any:
        from ptreecli.tree.surgery import subtree

        at = self._path(path)
        self.insist_on(lookup(self.tree, Path(*at.keys[:1]))[1])
        return unnoted(subtree(self.tree, at))

    def __contains__(self, path: PathLike) -> bool:
        return lookup(self.tree, self._path(path))[1] is not ABSENT

    def __iter__(self) -> Iterator[str]:
        """The paths of the top level, as `checkpoint[path]` takes them."""
        top = open_node(self.tree)
        return map(quote, top.children if top else ())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """There is nothing to close: a file is open only while it is read."""

    def __repr__(self) -> str:
        return f"<{self.format} checkpoint at {self.location}>"
