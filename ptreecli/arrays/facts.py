"""What a checkpoint says about an array besides its elements, and what of it outlives an edit."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple

Kept = Literal["bits", "values", "shape", "last axis"]
"""What an edit may leave as it is. A cast keeps the values, but not their bits."""

_NEEDS: dict[str, set[Kept]] = {
    "prng_impl": {"bits", "last axis"},  # A key's words lie along the last axis.
    "torch_dtype": {"bits"},
    "encoding": {"values"},
    "sharding": {"shape"},
    "orbax_sharding": {"shape"},
    "attributes": set(),
    "fill_value": set(),
    "text": {"bits", "last axis"},
}
_NOTES = ("prng_impl", "sharding", "tie", "torch_dtype", "encoding", "text")


class Facts(NamedTuple):
    prng_impl: str | None = None  # It holds the words of typed JAX keys, of this generator.
    sharding: str | None = None  # As in `-,model on data=2,model=4`.
    tie: str | None = None  # The path of an array that is the same one.
    torch_dtype: str | None = None  # It holds the bits of this dtype, such as complex32.
    encoding: str | None = None  # Its numbers only stand for the values, as in `Q4_K[4096, 1024]`.
    orbax_sharding: str | None = None  # Orbax's own JSON, which also orders the devices.
    attributes: str | None = None  # Those of zarr, as JSON.
    dimension_names: tuple[str | None, ...] | None = None
    fill_value: float | str | None = None  # As zarr spells it, unless it is zero.
    text: str | None = None  # Its rows are the code points of strings of this numpy kind.

    def after(self, kept: Collection[Kept], axes: Sequence[int | None] | None) -> Facts:
        """The facts of an array that is made from this one. `axes` has the axis that each of the
        new ones comes from, or is None if they stay. Ties are a tree's matter: see `lazy.ties`."""
        if self == NO_FACTS:
            return self
        facts = {name: getattr(self, name) for name, needs in _NEEDS.items() if needs <= {*kept}}
        names = self.dimension_names
        if names and axes is not None:
            names = tuple([None if axis is None else names[axis] for axis in axes])
        return Facts(**facts, dimension_names=names)

    def shared_with(self, others: Sequence[Facts]) -> Facts:
        """Those that hold for all."""
        columns: Any = zip(self, *others, strict=True)
        return Facts(*[own if {*rest} <= {own} else None for own, *rest in columns])

    def over(self, other: Facts) -> Facts:
        """These, and those of `other` where they say nothing."""
        pairs: Any = zip(self, other, strict=True)
        return Facts(*[own or theirs for own, theirs in pairs])

    @property
    def notes(self) -> dict[str, str]:
        """Those that manifests store and `inspect` shows, by these same names."""
        if self is NO_FACTS:
            return {}
        return {name: note for name in _NOTES if (note := getattr(self, name))}

    @staticmethod
    def of_notes(notes: Mapping[str, Any]) -> Facts:
        known: Any = {name: str(notes[name]) for name in _NOTES if notes.get(name)}
        return Facts(**known) if known else NO_FACTS


NO_FACTS = Facts()
