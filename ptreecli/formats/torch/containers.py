"""The members of pickled dictionaries, objects and modules, within a limit on the work."""

from __future__ import annotations

from typing import Any, NamedTuple

from ptreecli.errors import FormatError
from ptreecli.formats.pickles.objects import DICT, Call
from ptreecli.limits import MAX_LEAVES
from ptreecli.tree.paths import Key

_DICTS = (DICT, "collections.OrderedDict", "collections.defaultdict", "collections.Counter")
_MODULE_PARTS = ("_parameters", "_buffers", "_modules")
_MOST_KEYS = 8 * MAX_LEAVES
_BYTES_PER_NODE = 256  # So much text counts as one more node.


class Meter:
    """A pickle's shared parts are spelled out wherever they occur, so a small file can describe a
    vast tree. One meter counts the nodes of all the pickles in a checkpoint."""

    def __init__(self) -> None:
        self._nodes = self._keys = 0

    def charge(self, nodes: int, text_length: int = 0) -> None:
        self._nodes += nodes + text_length // _BYTES_PER_NODE
        if self._nodes > MAX_LEAVES:
            raise FormatError(f"the tree is past ptree's limit of {MAX_LEAVES:,} nodes")

    def charge_keys(self, count: int) -> None:
        """For looking through a dictionary, whose members need not become nodes."""
        self._keys += count
        if self._keys > _MOST_KEYS:
            raise FormatError(f"the dictionaries are past ptree's limit of {_MOST_KEYS:,} keys")


def is_dict(value: Any) -> bool:
    """Whatever has items counts, since a pickle does not say what a class derives from."""
    return isinstance(value, Call) and (value.name in _DICTS or bool(value.items))


def members_of(value: Any, meter: Meter) -> dict[Key, Any] | None:
    """None unless `value` is a dictionary whose keys are all strings or integers."""
    if not is_dict(value):
        return None
    pairs = value.pairs()
    match value.arguments if value.name in _DICTS else ():
        case (Call("builtins.dict") as initial,):
            pairs = initial.pairs() + pairs
        case (list(initial),):  # Python 2's ordered dictionaries.
            pairs = [(key, member) for key, member in initial] + pairs
    is_plain = all(type(k) is str or (type(k) is int and abs(k) < 1 << 63) for k, _ in pairs)
    members = dict(pairs) if is_plain else None
    meter.charge(len(pairs) - len(members or ()))
    meter.charge_keys(len(pairs))
    return members


def attributes_of(state: Any, meter: Meter) -> dict[Key, Any] | None:
    """An object's attributes, from its `__dict__` and its slots. None for a custom state."""
    parts = state if isinstance(state, tuple) and len(state) == 2 else [state]
    attributes: dict[Key, Any] = {}
    for part in parts:
        if (members := {} if part is None else members_of(part, meter)) is None:
            return None
        attributes |= members
    return attributes


class Module(NamedTuple):
    """A `torch.nn.Module` and all below it, by dotted names."""

    state_dict: dict[str, Any]
    others: dict[str, Any]  # The attributes and buffers that `state_dict()` leaves out.
    modules: list[Call]


def module_of(call: Call, meter: Meter) -> Module | None:
    """None unless it has the attributes of a module. A child without them is kept whole."""
    found = Module({}, {}, [])
    pending: list[tuple[str, Any]] = [("", call)]
    while pending:
        name, value = pending.pop()
        state = attributes_of(value.state, meter) if isinstance(value, Call) else None
        parts = [members_of((state or {}).pop(part, None), meter) for part in _MODULE_PARTS]
        parameters, buffers, children = parts
        if state is None or parameters is None or buffers is None or children is None:
            if value is call:
                return None
            found.state_dict[name] = value
            continue
        meter.charge(1 + len(children), len(name) * (len(state) + len(buffers) + len(parameters)))
        found.modules.append(value)
        prefix = name and f"{name}."
        for key in _strings_in(state.get("_non_persistent_buffers_set"), meter):
            state[key] = buffers.pop(key, None)
        tensors = parameters | buffers
        found.state_dict.update({f"{prefix}{k}": v for k, v in tensors.items() if v is not None})
        found.others.update({f"{prefix}{k}": v for k, v in state.items() if _has_parts(v)})
        pending += [(f"{prefix}{k}", v) for k, v in reversed(children.items()) if v is not None]
    return found


def _has_parts(value: Any) -> bool:
    if isinstance(value, Call):
        return bool(value.arguments or value.items or value.rest or value.state)
    return isinstance(value, list | tuple)


def _strings_in(collection: Any, meter: Meter) -> list[str]:
    match collection:
        case Call("builtins.set", (list(members),)) | Call("builtins.set", rest=members):
            meter.charge(len(members))
            return [member for member in members if isinstance(member, str)]
    return []
