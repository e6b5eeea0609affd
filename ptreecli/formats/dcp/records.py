"""Unpickles `.metadata`, which has three small records for each chunk, and may have millions.

One instruction at a time, that takes minutes. So a record in the usual encoding is matched whole,
and a field with the same bytes as an earlier one is not parsed again.
"""

from __future__ import annotations

import io
import re
from typing import Any

from ptreecli.formats.pickles.machine import Machine
from ptreecli.formats.pickles.objects import DICT, Call, Name

_GET = rb"(?:h.|j....)"
_INT = rb"(?:K.|M..|J....|\x8a\x05.....)"
_SIZE = rb"%b(?:%b{1,3}[\x85-\x87]\x94|\(%b{4,64}t\x94|\))\x85\x94R\x94" % (_GET, _INT, _INT)
_FIELD = rb"(%b(?:%b|\x8c.[ -~]*\x94|%b|%b|N))" % (_GET, _INT, _SIZE, _GET)
# After its class: a new object, a new dict, two to four fields, and the dict becomes its state.
_BODY = rb"\)\x81\x94\}\x94\(%b%b%b?%b?ub" % ((_FIELD,) * 4)
_FIRST = re.compile(b"()" + _BODY, re.DOTALL)
_NEXT = re.compile(b"(%b)%b" % (_GET, _BODY), re.DOTALL)
_MOST_PARSED = 200_000


class RecordMachine(Machine):
    """Records cost nothing of the budget: each takes only a few times its bytes in the file."""

    def __init__(self, data: bytes) -> None:
        super().__init__(io.BytesIO(data), len(data))
        self._data, self._in_field = data, False
        self._parsed: dict[bytes, tuple[list[Any], list[Any]]] = {}

    def recall(self, place: int) -> None:
        super().recall(place)
        if self._in_field or not isinstance(kind := self.stack[-1], Name):
            return
        data, stack, memo, parsed = self._data, self.stack, self.memo, self._parsed
        match = _FIRST.match(data, self.file.tell())
        if match:
            stack.pop()
        while match:
            getter, *fields = match.groups()
            if getter:
                kind = (parsed.get(getter) or self._run_field(getter, 1))[0][0]
            items: list[Any] = []
            record = Call(kind.name)
            record.state = Call(DICT, (), items)
            memo += record, record.state
            for field in fields:
                if field is None:
                    break
                if known := parsed.get(field):
                    memo += known[1]
                items += (known or self._run_field(field, 2))[0]
            stack.append(record)
            self.file.seek(end := match.end())
            match = _NEXT.match(data, end)

    def _run_field(self, instructions: bytes, count: int) -> tuple[list[Any], list[Any]]:
        """The `count` values that they give, and what they added to the memo."""
        height, remembered = len(self.stack), len(self.memo)
        self._in_field = True
        self.run(io.BytesIO(instructions + b"."))
        self._in_field = False
        if len(self.stack) != height + count:
            raise ValueError("a field is malformed")
        if len(self._parsed) > _MOST_PARSED:
            self._parsed.clear()
        outcome = self._parsed[instructions] = self.take(count), self.memo[remembered:]
        return outcome
