"""Takes entries out of a pickle's dicts, and leaves the instructions for all else as they are."""

from __future__ import annotations

import pickle
import pickletools
import struct
from collections.abc import Container, Iterator
from itertools import pairwise

Keys = tuple[str, ...]

_CHANGING = ("APPEND", "APPENDS", "ADDITEMS", "BUILD")


class _Value:
    """The instructions that make one value. In `code`, a list stands for entries of a dict."""

    def __init__(self, literal: object = None) -> None:
        self.code: list[bytes | _Value | list[tuple[_Value, _Value]]] = []
        self.literal, self.members, self.is_shared = literal, list[_Value](), False


def without_entries(data: bytes, gone: Container[Keys], kept: Container[Keys]) -> bytes:
    """Both hold the paths of leaves, and of all that lies above them, with keys split at dots. An
    entry goes if it leads only to what is `gone`, and its dict is used nowhere else."""
    root = _parsed(data)
    pending: list[tuple[_Value, Keys]] = [(root, ())]
    while pending:
        value, path = pending.pop()
        if value.is_shared or path not in gone:
            continue
        pending += [(each, (*path, str(n))) for n, each in enumerate(value.members)]
        for entries in (each for each in value.code if isinstance(each, list)):
            paths = [(*path, *str(key.literal).split(".")) for key, _ in entries]
            left = [x for x in zip(entries, paths, strict=True) if x[1] in kept or x[1] not in gone]
            entries[:] = [entry for entry, _ in left]
            pending += [(entry[1], at) for entry, at in left]
    return data[: 2 * data.startswith(pickle.PROTO)] + b"".join(_written(root)) + pickle.STOP


def _parsed(data: bytes) -> _Value:
    stack, marks, memo = list[_Value](), list[int](), dict[object, _Value]()
    for (opcode, argument, start), (_, _, stop) in pairwise(pickletools.genops(data)):
        name, code, before = opcode.name, data[start:stop], opcode.stack_before
        if name == "MARK":
            marks.append(len(stack))
        elif name in ("PUT", "BINPUT", "LONG_BINPUT", "MEMOIZE"):
            memo[len(memo) if argument is None else argument] = stack[-1]
            stack[-1].code.append(pickle.LONG_BINPUT)
        elif name in ("GET", "BINGET", "LONG_BINGET"):
            stack.append(memo[argument])
            stack[-1].is_shared = True
        elif name in ("POP", "POP_MARK", "DUP"):
            raise ValueError("it holds itself")
        elif name not in ("PROTO", "FRAME"):
            is_marked = pickletools.markobject in before
            changes = name in _CHANGING or name.startswith("SETITEM")
            first = marks.pop() if is_marked else len(stack) - len(before) + changes
            taken, stack[first:] = stack[first:], [] if changes else [_Value(argument)]
            if name.startswith("SETITEM"):
                stack[-1].code.append(list(zip(taken[::2], taken[1::2], strict=True)))
            else:
                stack[-1].code += [pickle.MARK * is_marked, *taken, code]
                stack[-1].members += taken if name.startswith(("APPEND", "TUPLE")) else []
    return stack[-1]


def _written(root: _Value) -> Iterator[bytes]:
    """A value is made where it is first needed, which may have been in an entry that is gone."""
    places, pending = dict[_Value, bytes](), [(root, iter(root.code))]
    while pending:
        value, code = pending[-1]
        if (part := next(code, None)) is None:
            pending.pop()
        elif isinstance(part, list):
            members = [each for entry in part for each in entry]
            pending.append((value, iter([pickle.MARK, *members, pickle.SETITEMS])))
        elif isinstance(part, _Value) and part in places:
            yield pickle.LONG_BINGET + places[part]
        elif isinstance(part, _Value):
            pending.append((part, iter(part.code)))
        elif part == pickle.LONG_BINPUT:
            yield part + places.setdefault(value, struct.pack("<I", len(places)))
        else:
            yield part
