"""What a pickle is read as: scalars, lists, tuples, `Name` and `Call`.

Such a value may share parts and hold cycles, so it must never be hashed, compared or printed as a
whole.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

DICT, SET, REFERENCE = "builtins.dict", "builtins.set", "persistent reference"

_LONGEST_NAME = 200
_ARRAY_MAKERS = (
    "multiarray._reconstruct",
    "numeric._frombuffer",
    "._rebuild_meta_tensor_no_storage",
)
_PICKLED_TENSOR = "torch._utils\n_rebuild_"


class Name:
    """A class or a function, by its dotted name."""

    __slots__ = __match_args__ = ("name",)

    def __init__(self, module: Any, attribute: Any) -> None:
        if not (isinstance(module, str) and isinstance(attribute, str)):
            raise ValueError("a name is not text")
        module = "builtins" if module == "__builtin__" else module[:_LONGEST_NAME]
        self.name = f"{module}.{attribute[:_LONGEST_NAME]}"


class Call:
    """The object that calling `name` would give, and what would be put into it afterwards.

    Dictionaries are calls too, so that no key is hashed: `items` has keys and values in turn.
    `rest` is whatever else it was given, such as keywords or the members of a set.
    """

    __slots__ = ("arguments", "items", "name", "rest", "state")
    __match_args__ = ("name", "arguments")

    def __init__(self, name: str, arguments: tuple[Any, ...] = (), items: Sequence[Any] = ()):
        self.name, self.arguments, self.items = name, arguments, items
        self.rest: Sequence[Any] = ()
        self.state: Any = None

    def pairs(self) -> list[tuple[Any, Any]]:
        return list(zip(self.items[::2], self.items[1::2], strict=True))


class ArrayFinder:
    """Tells whether a tensor or a numpy array can be reached from a value. However many values it
    is asked about, it looks at each part once."""

    def __init__(self) -> None:
        self._finds: dict[int, bool] = {}
        self._asked: list[Any] = []  # While they live, no other value has their addresses.

    def ignore(self, values: Iterable[Any]) -> None:
        """These are read elsewhere, so a way to them or through them does not count."""
        self._finds.update((id(value), False) for value in values)

    def found_in(self, value: Any) -> bool:
        finds = self._finds
        if id(value) in finds:
            return finds[id(value)]
        self._asked.append(value)
        holders: dict[int, list[int]] = {id(value): []}
        pending, found = [value], []
        while pending:
            holder = pending.pop()
            is_array = _is_array(holder)
            if is_array:
                found.append(id(holder))
            for part in () if is_array else _parts(holder):
                if finds.get(id(part)):
                    found.append(id(holder))
                elif id(part) not in finds and isinstance(part, _MAY_HOLD):
                    if id(part) not in holders:
                        pending.append(part)
                    holders.setdefault(id(part), []).append(id(holder))
        finds.update(dict.fromkeys(holders, False))
        while found:
            if not finds[holder := found.pop()]:
                finds[holder] = True
                found += holders[holder]
        return finds[id(value)]


_MAY_HOLD = (Call, Name, list, tuple, bytes, str)


def _is_array(value: Any) -> bool:
    match value:
        case Call(state=(_, (), Call("numpy.dtype", ("O8" | "O4", *_)), _, _)):
            return False  # numpy wraps whatever it is asked to save in such an array.
        case Call("persistent reference", (kind, *_)):
            return not (isinstance(kind, str) and kind == "module")
        case Call(name) | Name(name):
            return name.endswith(_ARRAY_MAKERS)
        case bytes():  # Such as a whole `torch.save` file, which older protocols keep as text.
            return _PICKLED_TENSOR.encode() in value
        case str():
            return _PICKLED_TENSOR in value
    return False


def _parts(value: Any) -> Sequence[Any]:
    if isinstance(value, Call):
        return value.arguments, value.items, value.rest, value.state
    return value if isinstance(value, list | tuple) else ()
