"""Runs a pickle's instructions on inert values, within a budget of memory and time."""

from __future__ import annotations

import io
import pickletools
from collections.abc import Callable
from typing import IO, Any, NamedTuple

from ptreecli.errors import FormatError
from ptreecli.formats.pickles.objects import DICT, REFERENCE, SET, Call, Name
from ptreecli.limits import MAX_MANIFEST_BYTES
from ptreecli.storage.spans import SpanFile
from ptreecli.storage.store import Span
from ptreecli.units import GiB, MiB, format_size

MAX_PICKLE_BYTES = MAX_MANIFEST_BYTES
# The objects of any pickle may take the least budget. A tensor takes about 1.6 KiB.
_LEAST_BUDGET, _MOST_BUDGET = 400 * MiB, 3 * GiB
_BUDGET_PER_BYTE = 40  # What Python pickles costs less than this for each of its bytes.
_MOST_ARGUMENTS = 16  # No call that ptree knows has more.
_WIDEST_GAP = 1 << 20  # Python fills the memo in order.
_UNSET = object()


class PickleFile(io.BufferedReader):
    """A span as a file, which takes no length in a pickle on trust."""

    def __init__(self, span: Span) -> None:
        super().__init__(SpanFile(span), 1 << 16)
        self._length = span.length

    def read(self, size: int | None = -1, /) -> bytes:
        return io.BufferedReader.read(self, size if (size or 0) < self._length else self._length)


class Pickled(NamedTuple):
    value: Any
    references: list[Call]  # To what is stored outside the pickle.


def unpickle(file: IO[bytes], stored_bytes: int = 0) -> Pickled:
    """Read up to the end of one pickle. Call this within `parsing`."""
    return Machine(file, stored_bytes).load()


class Machine:
    """`stored_bytes` is the size on disk of the file that holds the pickle. The budget grows with
    the bytes that have been read, but not past that, so that a zip bomb earns nothing."""

    def __init__(self, file: IO[bytes], stored_bytes: int) -> None:
        self.file, self._stored_bytes = file, stored_bytes
        self.stack: list[Any] = []
        self.push = self.stack.append
        self.marks: list[int] = []  # The height of the stack at each open mark.
        self.memo: list[Any] = []
        self.references: list[Call] = []
        self._budget = self._left = _LEAST_BUDGET

    def load(self) -> Pickled:
        self.run(self.file)
        if len(self.stack) != 1 or self.marks:
            raise ValueError("it does not end with one value")
        return Pickled(self.stack[0], self.references)

    def run(self, file: IO[bytes]) -> None:
        while (code := file.readline(1)) != b".":  # As `read(1)`, without `PickleFile`'s check.
            if code not in _INSTRUCTIONS:
                reason = f"has the instruction {code!r}, which PyTorch does not write"
                raise ValueError(f"it {reason if code else 'ends too early'}")
            read_argument, action, cost = _INSTRUCTIONS[code]
            self._left -= cost
            if self._left < 0:
                self._grow_budget()
            action(self, read_argument and read_argument(file))

    def _grow_budget(self) -> None:
        earned = _BUDGET_PER_BYTE * min(self.file.tell(), self._stored_bytes)
        more = max(min(earned, _MOST_BUDGET) - self._budget, 0)
        self._budget += more
        self._left += more
        if self._left < 0:
            limit = format_size(self._budget)
            raise FormatError(f"the pickle's objects are past ptree's limit of {limit}")

    def take(self, count: int) -> list[Any]:
        if not 0 <= count <= len(self.stack):
            raise ValueError("an instruction lacks its values")
        start = len(self.stack) - count
        values = self.stack[start:]
        del self.stack[start:]
        return values

    def marked(self) -> list[Any]:
        return self.take(len(self.stack) - self.marks.pop())

    def drop(self) -> None:
        (self.marks if self.marks[-1:] == [len(self.stack)] else self.stack).pop()

    def remember(self, place: int) -> None:
        if not 0 <= place <= len(self.memo) + _WIDEST_GAP:
            raise ValueError("it stores a value at no valid place")
        if (gap := place + 1 - len(self.memo)) > 0:
            self._left -= 16 * (gap - 1)
            self.memo += [_UNSET] * gap
        self.memo[place] = self.stack[-1]

    def recall(self, place: int) -> None:
        if place < 0 or self.memo[place] is _UNSET:
            raise ValueError("it asks for a value that it never stored")
        self.stack.append(self.memo[place])

    def call(self, callee: Any, arguments: Any, *keywords: Any) -> None:
        if not isinstance(arguments, tuple):
            raise ValueError("a call's arguments are not a tuple")
        match callee:
            case Name(name) | Call("persistent reference", ("module", Name(name), *_)):
                call = Call(name, arguments[:_MOST_ARGUMENTS])
            case _:
                call, keywords = Call("computed object"), (callee, *keywords)
        if keywords or len(arguments) > _MOST_ARGUMENTS:
            call.rest = [arguments, *keywords]
        self.stack.append(call)

    def instantiate(self, values: list[Any]) -> None:
        self.call(values[0], tuple(values[1:]))

    def refer(self, identifier: Any) -> None:
        parts = identifier if isinstance(identifier, tuple) else (identifier,)
        self.references.append(Call(REFERENCE, parts[:_MOST_ARGUMENTS]))
        self.stack.append(self.references[-1])

    def extend(self, values: list[Any]) -> None:
        target = self.stack[-1]
        if isinstance(target, Call):
            target.rest = target.rest or []
            target = target.rest
        target.extend(values)

    def set_items(self, items: list[Any]) -> None:
        if len(items) % 2:
            raise ValueError("a key has no value")
        if (target := self.stack[-1]).items:
            target.items += items
        else:
            target.items = items

    def new(self, name: str, values: list[Any]) -> None:
        self.stack.append(Call(name))
        (self.set_items if name == DICT else self.extend)(values)

    def set_state(self, state: Any) -> None:
        self.stack[-1].state = state


def _old_text(characters: str) -> str:
    """Python 2 had one type for text and for bytes. This reading suits both."""
    return characters.encode("latin-1").decode(errors="surrogateescape")


# By cost: about the bytes that an instruction may leave in use, and never so few that millions of
# cheap ones take long.
_ACTIONS: dict[int, dict[str, Callable[[Machine, Any], object]]] = {
    32: {
        "PROTO FRAME READONLY_BUFFER": lambda m, _: None,
        "NONE BININT1": lambda m, value: m.push(value),
        "NEWTRUE": lambda m, _: m.push(True),
        "NEWFALSE": lambda m, _: m.push(False),
        "EMPTY_TUPLE": lambda m, _: m.push(()),
        "PUT BINPUT LONG_BINPUT": Machine.remember,
        "MEMOIZE": lambda m, _: m.memo.append(m.stack[-1]),
        "GET BINGET LONG_BINGET": lambda m, place: m.recall(place),
        "POP": lambda m, _: m.drop(),
        "POP_MARK": lambda m, _: m.marked(),
        "DUP": lambda m, _: m.push(m.stack[-1]),
        "BUILD": lambda m, _: m.set_state(m.stack.pop()),
    },
    40: {
        "INT BININT BININT2 LONG LONG1 LONG4 FLOAT BINFLOAT": lambda m, value: m.push(value),
        "MARK": lambda m, _: m.marks.append(len(m.stack)),
        "APPEND": lambda m, _: m.extend(m.take(1)),
        "APPENDS ADDITEMS": lambda m, _: m.extend(m.marked()),
        "SETITEM": lambda m, _: m.set_items(m.take(2)),
        "SETITEMS": lambda m, _: m.set_items(m.marked()),
    },
    72: {
        "UNICODE SHORT_BINUNICODE BINUNICODE BINUNICODE8": lambda m, value: m.push(value),
        "SHORT_BINBYTES BINBYTES BINBYTES8": lambda m, value: m.push(value),
        "STRING BINSTRING SHORT_BINSTRING": lambda m, text: m.push(_old_text(text)),
        "BYTEARRAY8": lambda m, data: m.push(bytes(data)),
        "TUPLE": lambda m, _: m.push(tuple(m.marked())),
        "TUPLE1": lambda m, _: m.push((m.stack.pop(),)),
        "TUPLE2": lambda m, _: m.push(tuple(m.take(2))),
        "TUPLE3": lambda m, _: m.push(tuple(m.take(3))),
        "EMPTY_LIST": lambda m, _: m.push([]),
        "LIST": lambda m, _: m.push(m.marked()),
    },
    88: {
        "EMPTY_DICT": lambda m, _: m.push(Call(DICT)),
        "EMPTY_SET": lambda m, _: m.push(Call(SET)),
        "REDUCE NEWOBJ": lambda m, _: m.call(*m.take(2)),
        "BINPERSID": lambda m, _: m.refer(m.stack.pop()),
    },
    256: {
        "DICT": lambda m, _: m.new(DICT, m.marked()),
        "FROZENSET": lambda m, _: m.new(SET, m.marked()),
        "NEWOBJ_EX": lambda m, _: m.call(*m.take(3)),
        "OBJ": lambda m, _: m.instantiate(m.marked()),
        "PERSID": Machine.refer,
    },
    1024: {
        "GLOBAL": lambda m, name: m.push(Name(*name.split(" ", 1))),
        "STACK_GLOBAL": lambda m, _: m.push(Name(*m.take(2))),
        "INST": lambda m, name: m.call(Name(*name.split(" ", 1)), tuple(m.marked())),
    },
}
_INSTRUCTIONS = {
    opcode.code.encode("latin-1"): (opcode.arg and opcode.arg.reader, action, cost)
    for cost, actions in _ACTIONS.items()
    for names, action in actions.items()
    for opcode in pickletools.opcodes
    if opcode.name in names.split()
}
