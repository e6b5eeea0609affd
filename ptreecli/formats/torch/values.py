"""From what a pickle says to a stored tree. Whatever is not known here becomes `Opaque`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from ptreecli.arrays.dtypes import BY_NAME
from ptreecli.errors import FormatError
from ptreecli.findings import LeftOut
from ptreecli.formats.checkpoint import DAMAGED, Checkpoint
from ptreecli.formats.common.documents import parsing
from ptreecli.formats.pickles.objects import ArrayFinder, Call, Name
from ptreecli.formats.torch.containers import Meter, attributes_of, is_dict, members_of, module_of
from ptreecli.formats.torch.dtensors import LocalShard, local_shard
from ptreecli.formats.torch.nesting import Nesting
from ptreecli.formats.torch.numpy_arrays import InlineData
from ptreecli.formats.torch.quantized import quantized
from ptreecli.formats.torch.tensors import Tensors, dtype_name, integers, view_of
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.limits import check_limit, checked_shape
from ptreecli.tree.nodes import Names, Opaque
from ptreecli.tree.paths import MAX_DEPTH, ROOT, Key, Path
from ptreecli.tree.stored import from_names, map_leaves

_PARAMETER = "torch._utils._rebuild_parameter"
_WRAPPER = "torch._utils._rebuild_wrapper_subclass"
_SUBCLASSES = ("torch._tensor._rebuild_from_type", "torch._tensor._rebuild_from_type_v2")
_FROM_DEVICES = tuple(
    f"torch._utils._rebuild_{name}"
    for name in ("device_tensor_from_cpu_tensor", "device_tensor_from_numpy", "xla_tensor")
)
_DESCRIPTIONS = {
    "torch._utils._rebuild_sparse_tensor": "a sparse tensor",
    "torch._utils._rebuild_qtensor": "a quantised tensor",
    "torch._utils._rebuild_nested_tensor": "a nested tensor",
    "torch._utils._rebuild_meta_tensor_no_storage": "a meta tensor without data",
}
_WIDEST_INT = 4096


class _Accompanied(NamedTuple):
    """A tensor with arrays of its own. They go beside it: `weight` gets `weight_scale`."""

    tensor: Any
    parts: Mapping[str, Any]


class Translator:
    """Turns the values of one pickle into a stored tree."""

    def __init__(self, checkpoint: Checkpoint, tensors: Tensors, meter: Meter) -> None:
        self.file, self.nesting = tensors.file, Nesting()
        self.shards: dict[Path, tuple[Opaque, LocalShard]] = {}
        """For each DTensor, what stands for it in the tree, and this rank's part of it."""
        self._checkpoint, self._tensors, self._meter = checkpoint, tensors, meter
        self._inline, self._arrays = InlineData(tensors.file), 0
        self._open: set[int] = set()
        self._any_arrays, self._unread_arrays = ArrayFinder(), ArrayFinder()

    def tree(self, value: Any) -> Any:
        with parsing(self.file, "pickle"):
            node = self._node(value, ROOT, 0)
        if isinstance(node, _Accompanied):
            return Names(values=node.tensor, **node.parts)
        return node

    def named(self, value: Any) -> dict[str, Any]:
        """The members of a state dict, by their whole names."""
        with parsing(self.file, "pickle"):
            members = members_of(value, self._meter)
            if members is None and isinstance(value, Call):
                members = self._state_dict(value, ROOT)
            if members is None or not all(isinstance(key, str) for key in members):
                raise FormatError("this file does not hold a state dict", hint="Name the file.")
            return {str(key): node for key, node in self._children(members, ROOT, 0).items()}

    def _node(self, value: Any, path: Path, path_length: int) -> Any:
        text_length = len(value) if isinstance(value, str | bytes) else 0
        self._meter.charge(1, path_length + text_length)
        if isinstance(value, int) and value.bit_length() > _WIDEST_INT:
            return Opaque(f"an int of {value.bit_length()} bits", holds_arrays=False)
        if isinstance(value, Name):
            return Opaque(f"the name {value.name}", holds_arrays=False)
        if not isinstance(value, Call | list | tuple):
            return value
        if id(value) in self._open:
            return self._unread("a container that holds itself", value)
        check_limit("the depth of the tree", max(len(self._open), len(path)), MAX_DEPTH, self.file)
        self._open.add(id(value))
        try:
            if isinstance(value, Call):
                return self._object(value, path, path_length)
            children = self._children(dict(enumerate(value)), path, path_length)
            if len(children) == len(value):
                return type(value)(children.values())
            return Names({str(key): child for key, child in children.items()})
        finally:
            self._open.remove(id(value))

    def _children(self, members: Mapping[Any, Any], path: Path, length: int) -> dict[Key, Any]:
        children = {}
        for key, value in members.items():
            keys = key.split(".", MAX_DEPTH // 2) if isinstance(key, str) else [key]
            node = self._node(value, Path.of((*path.keys, *keys)), length + len(str(key)))
            if not isinstance(node, _Accompanied):
                children[key] = node
                continue
            beside = {f"{key}_{name}": part for name, part in node.parts.items()}
            if any(name in members or name in children for name in beside):
                children[key] = Opaque(f"a tensor whose parts need the names {', '.join(beside)}")
            else:
                children |= {key: node.tensor, **beside}
        return children

    def _object(self, call: Call, path: Path, length: int) -> Any:
        if is_dict(call):
            if (members := members_of(call, self._meter)) is None:
                return self._unread("a dict whose keys are not all strings or integers", call)
            if call.state is not None or call.arguments:
                self._unread_arrays.ignore([call, *members.values()])
                if any(map(self._unread_arrays.found_in, [call.state, call.arguments, call.rest])):
                    return Opaque(f"a {call.name} with arrays besides its items")
            self.nesting.note_versions(path, call, self._meter)
            return self._dict(members, path, length)
        match call:
            case Call(name, (inner, *_)) if name in (_PARAMETER, "torch.Size"):
                return self._node(inner, path, length)
            case Call(name, (inner, _, _, state)) if name == f"{_PARAMETER}_with_state":
                return self._with_attributes(self._node(inner, path, length), state, path, length)
            case Call(name, (Name(rebuild), Name(kind), tuple(given), state)) if (
                name in _SUBCLASSES
            ):
                if rebuild == _WRAPPER:
                    return self._wrapper(kind, integers(given[2]), state, path, length)
                inner = Call(rebuild, given[:16])
                return self._with_attributes(self._node(inner, path, length), state, path, length)
            case Call(name, (inner, dtype, *_)) if name in _FROM_DEVICES:
                node, element = self._node(inner, path, length), BY_NAME.get(dtype_name(dtype))
                if isinstance(node, ArrayLeaf) and element:
                    return node.astype(element)
            case Call("builtins.complex", (float(real), float(imaginary))):
                return complex(real, imaginary)
        if (data := self._inline.bytes_of(call)) is not None:
            return self._node(data, path, length)
        if call.state is not None and (state_dict := self._state_dict(call, path)) is not None:
            return self._dict(state_dict, path, length)
        leaf = self._array(call, path)
        self._arrays += not isinstance(leaf, Opaque)
        return leaf

    def _dict(self, members: Mapping[Key, Any], path: Path, length: int) -> Any:
        arrays_before = self._arrays
        children = self._children(members, path, length)
        self.nesting.note_dict(path, children)
        return grouped(children, split=self._arrays > arrays_before)

    def _state_dict(self, call: Call, path: Path) -> dict[Key, Any] | None:
        """What `state_dict()` gives, if `call` is a module. A tensor that it leaves out is named as
        left out. An object that holds tensors may hold the weights, so it stays, unread."""
        if (module := module_of(call, self._meter)) is None:
            return None
        members: dict[Key, Any] = {**module.state_dict}  # type: ignore[dict-item]
        self._unread_arrays.ignore([*module.modules, *members.values()])
        for name, value in module.others.items():
            if not self._unread_arrays.found_in(value):
                continue
            if isinstance(value, Call) and not is_dict(value) and not _makes_array(value):
                members.setdefault(name, value)
            else:
                where = ".".join(map(str, [*path.keys, name]))
                self._checkpoint.leave_out(LeftOut(where, "not in the module's state dict"))
        return members

    def _with_attributes(self, node: Any, state: Any, path: Path, length: int) -> Any:
        """A tensor's attributes are kept where they hold arrays."""
        if node is DAMAGED or not self._any_arrays.found_in(state):
            return node
        attributes = attributes_of(state, self._meter)
        if attributes is None or not isinstance(node, ArrayLeaf):
            return Opaque("a tensor with arrays in a state of its own")
        holding = {key: each for key, each in attributes.items() if self._any_arrays.found_in(each)}
        parts = self._children(holding, path, length)
        return _Accompanied(node, {str(key): part for key, part in parts.items()})

    def _wrapper(self, kind: str, shape: Any, state: Any, path: Path, length: int) -> Any:
        """A subclass of tensor with no data but that of the tensors among its attributes."""
        shape, attributes = checked_shape(shape, self.file), attributes_of(state, self._meter)
        if attributes and kind.endswith(".DTensor"):
            local = self._node(attributes["_local_tensor"], path, length)
            unread = Opaque(f"one rank's part of a DTensor of shape {list(shape)}")
            if shard := local_shard(local, shape, attributes["_spec"], self._meter):
                self.shards[path] = unread, shard
            return DAMAGED if local is DAMAGED else unread
        if not attributes or not self._any_arrays.found_in(state):
            return Opaque(f"a tensor of the class {kind}")
        coding = f"{kind.rpartition('.')[2]}{list(shape)}"
        return map_leaves(
            grouped(self._children(attributes, path, length), split=False),
            lambda _, x: (
                x.annotated(fixed=True, encoding=coding) if isinstance(x, ArrayLeaf) else x
            ),
        )

    def _array(self, call: Call, path: Path) -> ArrayLeaf | Opaque | _Accompanied:
        with self._checkpoint.noting_faults(path):
            if view := view_of(call, self.file):
                return self._tensors.leaf(view)
            if found := quantized(call, self._tensors):
                return _Accompanied(*found)
            if isinstance(array := self._inline.array(call), ArrayLeaf):
                return array
            description = array or _DESCRIPTIONS.get(call.name, f"an object made by {call.name}")
            return self._unread(description, call)
        return DAMAGED

    def _unread(self, description: str, value: Any) -> Opaque:
        return Opaque(description, holds_arrays=self._any_arrays.found_in(value))


def _makes_array(call: Call) -> bool:
    return call.name.startswith(("torch._utils._rebuild", "torch._tensor._rebuild", "numpy."))


def grouped(children: Mapping[Any, Any], *, split: bool = True) -> Any:
    """With string keys, `Names`: in a state dict, `a.0` may have been a list or a module."""
    if not children or not all(isinstance(key, str) for key in children):
        return dict(children)
    return from_names(children) if split else Names(children)


def with_ties(tree: Any) -> Any:
    """Where one array occurs again, it gets the path of its first place as the note `tie`."""
    first: dict[int, Path] = {}

    def noted(path: Path, leaf: Any) -> Any:
        if not isinstance(leaf, ArrayLeaf) or not leaf.size:
            return leaf
        original = first.setdefault(id(leaf), path)
        return leaf if original == path else leaf.annotated(tie=original.quoted())

    return map_leaves(tree, noted)
