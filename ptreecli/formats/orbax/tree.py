"""Reads one Orbax tree: its structure, and the store that holds its arrays."""

from __future__ import annotations

import functools
import posixpath
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from ptreecli.arrays.dtypes import BY_TAG
from ptreecli.arrays.facts import Facts
from ptreecli.errors import FETCH_AGAIN, DamageError, damaged, missing
from ptreecli.findings import Finding
from ptreecli.formats.checkpoint import DAMAGED, Checkpoint
from ptreecli.formats.common.documents import malformed, parsing, read_object
from ptreecli.formats.common.probe import Probe
from ptreecli.formats.orbax import files
from ptreecli.formats.orbax.notes import read_key_types, read_shardings
from ptreecli.formats.orbax.shardings import sharding_text
from ptreecli.formats.zarr.array import ChunkedArray
from ptreecli.formats.zarr.files import folders_of, owner_of, stray_chunks
from ptreecli.formats.zarr.layout import V2_METADATA, V3_METADATA, read_layout
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.limits import MAX_LEAVES, MAX_MANIFEST_BYTES, check_limit
from ptreecli.storage import ocdbt
from ptreecli.storage.parallel import ask_each
from ptreecli.tree.branches import is_empty
from ptreecli.tree.nodes import Opaque
from ptreecli.tree.paths import MAX_DEPTH, Key, Path, listing
from ptreecli.tree.stored import from_names, leaves, plain

_ARRAY_TYPES = ("np.ndarray", "jax.Array", "scalar")
_EMPTY: dict[str, Callable[[], Any]] = {
    "None": lambda: None,
    "NamedTuple": lambda: None,
    "Dict": dict,
    "List": list,
    "Tuple": tuple,
}
_PLACEHOLDERS = {"PLACEHOLDER": "np.ndarray", "AGGREGATED": "np.ndarray", "T5X": "t5x"}
_ARRAY_FILES = (V2_METADATA, V3_METADATA)


class _Stored(NamedTuple):
    """A leaf whose value lies in the store or the strings file."""

    name: str
    type: str
    is_fixed: bool = False


class _IntegerKey(int):
    """A dict's, as opposed to a position in a list."""


class _TupleKey(int):
    """A position in a tuple."""


def _is_side_file(key: str) -> bool:
    own = key in files.OWN_FILES or key.startswith(f"{files.ARRAY_METADATA}/process_")
    return own or ocdbt.is_database_file(key)


def looks_like_tree_file(key: str) -> bool:
    """Whether a file would be part of an Orbax tree, whatever arrays that has."""
    return _is_side_file(key) or owner_of(key, folders_of(key)) is not None


class TreeReader:
    """`prefix` is where the tree will lie in the checkpoint, for messages."""

    def __init__(self, checkpoint: Checkpoint, probe: Probe, prefix: Path) -> None:
        self._checkpoint, self._probe, self._prefix = checkpoint, probe, prefix
        self._folder = probe.location
        self._metadata: dict[str, Any] = {}
        self._has_names_only = not probe.holds(files.TREE_METADATA, files.MSGPACK) and (
            files.is_merged_database(probe.files, probe.folders)
        )
        self._is_typed = probe.holds(files.TREE_METADATA) or not (
            probe.holds(files.MSGPACK) or self._has_names_only
        )
        if self._is_typed:
            self._metadata = read_object(self._folder / files.TREE_METADATA, MAX_MANIFEST_BYTES)
        self._array_file = V3_METADATA if self._metadata.get("use_zarr3") else V2_METADATA
        declared = self._metadata.get("use_ocdbt")
        self._is_database = probe.holds(ocdbt.MANIFEST) if declared is None else declared
        self._arrays: set[str] = set()

    @property
    def custom_metadata(self) -> Any:
        return self._metadata.get("custom_metadata")

    def read(self) -> Any:
        if self._has_names_only:
            entries = self._named_entries()
        else:
            entries = self._typed_entries() if self._is_typed else self._msgpack_entries()
        stored = [(path, leaf) for path, leaf in entries if isinstance(leaf, _Stored)]
        self._refuse_collisions(stored)
        if not self._prefix and isinstance(nesting := self._metadata.get(files.NESTING), dict):
            self._checkpoint.contents = self._checkpoint.contents.with_layout("torch", nesting)
        self._arrays = {
            files.array_folder(leaf.name) for _, leaf in stored if leaf.type != "string"
        }
        self._store, faults = self._folder, len(self._checkpoint.faults)
        self._key_types, described = read_key_types(self._checkpoint, self._probe)
        self._shardings = read_shardings(self._checkpoint, self._probe)
        notes_are_sound = len(self._checkpoint.faults) == faults
        if self._is_database and (self._arrays or self._probe.holds(ocdbt.MANIFEST)):
            self._store = ocdbt.mount(self._folder)
        present = self._list_store()
        values = iter(ask_each(self._store, self._resolve, stored))
        entries = [(p, next(values) if isinstance(leaf, _Stored) else leaf) for p, leaf in entries]
        if notes_are_sound:
            self._warn_of_lost_key_types(entries, described)
        self._checkpoint.add_audit(lambda: self._audit(entries, stored, present))
        with parsing(self._folder / files.TREE_METADATA):
            if self._has_names_only:
                return from_names({str(path): leaf for path, leaf in entries})
            return _nest(entries, 0)

    def owns(self, key: str) -> bool:
        return _is_side_file(key) or owner_of(key, self._arrays) is not None

    def _typed_entries(self) -> list[tuple[Path, Any]]:
        file, entries = self._folder / files.TREE_METADATA, []
        with parsing(file):
            described = self._metadata["tree_metadata"].values()
            check_limit("the number of leaves", len(described), MAX_LEAVES, file)
            for entry in described:
                check_limit(
                    "the depth of the tree", len(entry["key_metadata"]), MAX_DEPTH - 1, file
                )
                path = Path.of(tuple(map(_key, entry["key_metadata"])))
                entries.append((path, self._typed_leaf(path, entry["value_metadata"])))
        return entries

    def _named_entries(self) -> list[tuple[Path, Any]]:
        """Without the file that has the structure, the names in the database are all there is."""
        keys = [posixpath.split(key) for key in ocdbt.mount(self._folder).files()]
        stored = [_Stored(at, "np.ndarray") for at, name in keys if name in _ARRAY_FILES]
        if not stored:
            raise missing(self._folder / files.TREE_METADATA)
        if any(name == V3_METADATA for _, name in keys):
            self._array_file, self._metadata = V3_METADATA, {files.FILL_FLAG: True}
        if self._probe.holds(files.STRINGS):
            stored += [_Stored(name, "string") for name in self._strings]
        message = (
            "the file is missing, so the arrays are read by their names: lists are groups, "
            "scalars are arrays, and None and empty containers are lost"
        )
        finding = Finding.of(missing(self._folder / files.TREE_METADATA))
        self._checkpoint.findings.append(finding._replace(message=message))
        return [(Path(*each.name.split(".", MAX_DEPTH // 2)), each) for each in stored]

    def _typed_leaf(self, path: Path, value: dict[str, Any]) -> Any:
        kind = value["value_type"]
        if kind in _EMPTY:
            return _EMPTY[kind]()
        if value["skip_deserialize"]:
            return self._inline_values[tuple(map(str, path.keys))]
        if kind in _ARRAY_TYPES or kind == "string":
            return _Stored(str(path), kind, bool(value.get(files.FIXED_FLAG)))
        return Opaque(f"an Orbax leaf of type {kind}")

    @functools.cached_property
    def _inline_values(self) -> dict[tuple[str, ...], Any]:
        return {tuple(map(str, path.keys)): leaf for path, leaf in self._msgpack_entries()}

    def _msgpack_entries(self) -> list[tuple[Path, Any]]:
        from ptreecli.formats.flax import read_tree

        entries = leaves(read_tree(self._folder / files.MSGPACK, "T5X://{}".format))
        for place, (path, leaf) in enumerate(entries):
            scheme, mark, name = leaf.partition("://") if isinstance(leaf, str) else ("", "", "")
            kind = _PLACEHOLDERS.get(scheme) if mark else None
            entries[place] = path, _Stored(name, kind) if kind else plain(leaf)
        return entries

    def _refuse_collisions(self, stored: list[tuple[Path, _Stored]]) -> None:
        first_user: dict[tuple[bool, str], Path] = {}
        for path, leaf in stored:
            is_string = leaf.type == "string"
            name = leaf.name if is_string else files.array_folder(leaf.name)
            other = first_user.setdefault((is_string, name), path)
            if other is not path:
                fault = DamageError(
                    f"this leaf and {self._full(other).quoted()} collide: Orbax stored both under "
                    f"the name {name!r}, so one of their values is lost",
                    code="name-collision",
                    file=self._folder,
                    path=self._full(path),
                    hint="Rename one of the keys, and save the checkpoint again.",
                )
                self._checkpoint.faults.append(fault)

    def _list_store(self) -> Collection[str]:
        """The keys in the store. Adds up their bytes, and finds arrays that the tree lacks."""
        checkpoint, present = self._checkpoint, self._store.files()
        size = sum(stamp.size for stamp in present.values())
        checkpoint.stored_bytes = (checkpoint.stored_bytes or 0) + size
        version = "zarr3" if self._array_file == V3_METADATA else "zarr2"
        words = ["ocdbt" if self._is_database else "plain", version] if self._arrays else []
        checkpoint.details += [word for word in words if word not in checkpoint.details]
        for key in present:
            folder, name = posixpath.split(key)
            if name in _ARRAY_FILES and folder not in self._arrays:
                checkpoint.findings.append(self._orphan(f"the array {folder!r}"))
        return present

    def _orphan(self, what: str) -> Finding:
        message = f"{what} has no tree entry, so it is not read"
        hint = f"{files.TREE_METADATA} may have lost an entry. {FETCH_AGAIN}"
        return Finding("error", "orphan-array", message, str(self._folder), hint=hint)

    def _audit(
        self,
        entries: list[tuple[Path, Any]],
        stored: list[tuple[Path, _Stored]],
        present: Collection[str],
    ) -> Iterator[Finding]:
        """Find the chunks, strings and inline values that nothing in the tree refers to."""
        names = {path: files.array_folder(leaf.name) for path, leaf in stored}
        arrays = {
            names[path]: (self._full(path), leaf)
            for path, leaf in entries
            if isinstance(leaf, ChunkedArray)
        }
        yield from stray_chunks(present, arrays, self._arrays)
        if self._probe.holds(files.STRINGS):
            used = {tuple(files.string_keys(s.name)) for _, s in stored if s.type == "string"}
            with parsing(self._folder / files.STRINGS):
                texts = [path for path, text in leaves(self._strings) if isinstance(text, str)]
            for path in texts:
                if path.keys not in used:
                    yield self._orphan(f"the string {'/'.join(map(str, path.keys))!r}")
        if self._is_typed and self._probe.holds(files.MSGPACK):
            listed = {tuple(map(str, path.keys)) for path, _ in entries}
            for keys, leaf in self._inline_values.items():
                if keys not in listed and not (isinstance(leaf, _Stored) or is_empty(leaf)):
                    yield self._orphan(f"the value {'.'.join(keys)!r}")

    def _resolve(self, entry: tuple[Path, _Stored]) -> Any:
        path, leaf = entry
        try:
            return self._string(leaf.name) if leaf.type == "string" else self._array(path, leaf)
        except DamageError as error:
            error.path = self._full(path)
            self._checkpoint.faults.append(error)
            return DAMAGED

    def _array(self, path: Path, leaf: _Stored) -> Any:
        folder = self._store / files.array_folder(leaf.name)
        layout = read_layout(folder / self._array_file)
        if leaf.type == "t5x" and layout.element.tag == "u16":  # From before zarr had bfloat16.
            layout = layout._replace(element=BY_TAG["bf16"])
        # Before the flag existed, a zarr 2 array with no fill value was still written in full.
        unfilled = self._array_file == V2_METADATA and layout.fill is None
        array = ChunkedArray(
            folder, layout, complete=unfilled or bool(self._metadata.get(files.FILL_FLAG))
        )
        if leaf.type != "scalar":
            record, key_type = self._shardings.get(leaf.name), self._key_types.get(leaf.name)
            if record or key_type:
                sharding = record and sharding_text(record, array.ndim)
                array.facts = Facts(key_type, sharding, orbax_sharding=record)
            return array.annotated(fixed=True) if leaf.is_fixed else array
        if array.shape:
            raise malformed(folder, "a scalar is stored as an array")
        value = array.read().item()
        self._checkpoint.findings += [
            finding._replace(path=self._full(path)) for finding in array.faults(thorough=True)
        ]
        return value

    @functools.cached_property
    def _strings(self) -> dict[str, Any]:
        return read_object(self._folder / files.STRINGS)

    def _string(self, name: str) -> str:
        value: Any = self._strings
        for key in files.string_keys(name):
            value = value.get(key) if isinstance(value, dict) else None
        if not isinstance(value, str):
            raise damaged("missing-array", "this string is missing", self._folder / files.STRINGS)
        return value

    def _warn_of_lost_key_types(self, entries: list[tuple[Path, Any]], described: set[str]) -> None:
        if not self._is_typed:
            return
        # Orbax copies `write_shape` from the very files that hold the key types.
        typed = zip(entries, self._metadata["tree_metadata"].values(), strict=True)
        doubtful = [
            self._full(path)
            for (path, leaf), entry in typed
            if "write_shape" in entry["value_metadata"]
            and _may_be_key(leaf)
            and str(path) not in described
        ]
        if doubtful:
            message = (
                f"the records of {listing(doubtful, 3)} are missing, so a PRNG key among them "
                "reads as a plain uint32 array"
            )
            file = str(self._folder / files.ARRAY_METADATA)
            finding = Finding("warning", "lost-key-types", message, file, hint=FETCH_AGAIN)
            self._checkpoint.findings.append(finding)

    def _full(self, path: Path) -> Path:
        return Path.of(self._prefix.keys + path.keys)


def _may_be_key(leaf: Any) -> bool:
    if not isinstance(leaf, ArrayLeaf):
        return False
    return leaf.element.name == "uint32" and leaf.shape[-1:] in ((2,), (4,))


def _key(segment: dict[str, Any]) -> Key:
    if segment["key_type"] not in (files.POSITION, files.KEY):
        raise ValueError(f"the key type {segment['key_type']!r}")
    if not isinstance(segment["key"], str | int):
        raise ValueError(f"the key {segment['key']!r}")
    if segment.get(files.INTEGER_FLAG):
        return _IntegerKey(segment["key"])
    if segment.get(files.TUPLE_FLAG):
        return _TupleKey(segment["key"])
    return int(segment["key"]) if segment["key_type"] == files.POSITION else str(segment["key"])


def _nest(entries: list[tuple[Path, Any]], depth: int) -> Any:
    """The node that holds these leaves, whose paths agree up to `depth`."""
    here = [leaf for path, leaf in entries if len(path.keys) == depth]
    if len(here) == len(entries) == 1:
        return here[0]
    # A partial save may fill a container that an earlier one left empty.
    if not all(leaf is None or isinstance(leaf, dict | list | tuple) for leaf in here):
        raise ValueError(f"{entries[0][0].quoted()} is given twice")
    groups: dict[Key, list[tuple[Path, Any]]] = {}
    for entry in entries:
        if len(entry[0].keys) > depth:
            groups.setdefault(entry[0].keys[depth], []).append(entry)
    children = {key: _nest(group, depth + 1) for key, group in groups.items()}
    if all(isinstance(key, str | _IntegerKey) for key in children):
        return {key if isinstance(key, str) else int(key): x for key, x in children.items()}
    places = {key for key in children if isinstance(key, int)}
    if places != set(range(len(places))):
        where = Path.of(entries[0][0].keys[:depth]).quoted()
        raise ValueError(f"the list {where} lacks some of its members")
    # An `nnx.List` has a named member beside its numbered ones.
    kind = tuple if all(isinstance(key, _TupleKey) for key in children) else list
    return children if len(places) < len(children) else kind(children[n] for n in sorted(places))
