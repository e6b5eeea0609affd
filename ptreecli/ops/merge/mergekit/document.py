"""A YAML file as text, lists and mappings that know their lines. No object is made of it."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import NamedTuple

import yaml

from ptreecli.errors import UsageError, reporting
from ptreecli.limits import check_limit
from ptreecli.refusals import refuse

_MOST_BYTES = 1 << 20
_MOST_VALUES = 100_000  # With each alias written out.
_TAG = "tag:yaml.org,2002:"


class Value(NamedTuple):
    node: yaml.Node
    file: str
    key: str  # The nearest above it.
    line: int

    @property
    def where(self) -> str:
        return f"{self.file}, line {self.line}"

    def error(self, message: str, hint: str | None = None) -> UsageError:
        return UsageError(f"{self.key} {message}", file=self.where, hint=hint)

    def refuse(self, message: str, hint: str) -> None:
        refuse("ignored-key", f"{self.key!r} {message}", file=self.where, hint=hint)

    @property
    def is_mapping(self) -> bool:
        return isinstance(self.node, yaml.MappingNode)

    def text(self) -> str:
        if not isinstance(self.node, yaml.ScalarNode) or not self.node.value:
            raise self.error("needs one value")
        return str(self.node.value)

    def number(self) -> float:
        text = self.text()
        try:
            if math.isfinite(number := float(text)):
                return number
        except ValueError:
            pass
        raise self.error(f"needs a number, and {text!r} is none")

    def whole(self) -> int:
        if (number := self.number()) < 0 or number % 1:
            raise self.error(f"needs whole numbers from 0 on, and not {self.text()}")
        return int(number)

    def flag(self) -> bool:
        """mergekit's model cards write these as 1.0 and 0.0."""
        word = yaml.SafeLoader.bool_values.get(self.text().lower())
        return bool(self.number() if word is None else word)

    def items(self) -> list[Value]:
        """Anything else is a list of one."""
        nodes = self.node.value if isinstance(self.node, yaml.SequenceNode) else [self.node]
        if not nodes:
            raise self.error("is empty")
        return [self._replace(node=node, line=node.start_mark.line + 1) for node in nodes]

    def members(
        self, known: Collection[str] | None, *needed: str, strays: Collection[str] = ()
    ) -> dict[str, Value]:
        """Those that are not null. With no `known` keys, any is. Hints leave out `strays`."""
        if not isinstance(self.node, yaml.MappingNode):
            raise self.error(
                "needs keys with values", f"It takes {', '.join(known)}." if known else None
            )
        yaml.SafeLoader("").flatten_mapping(self.node)
        found = {}
        for key, node in self.node.value:
            name = self._replace(node=key).text()
            found[name] = Value(node, self.file, name, key.start_mark.line + 1)
            if known is not None and name not in (*known, *strays):
                hint = f"Remove it. Here it knows {', '.join(known)}."
                found.pop(name).refuse("is a key that ptree does not know", hint)
        found = {name: each for name, each in found.items() if each.node.tag != f"{_TAG}null"}
        for name in needed:
            if name not in found:
                raise self.error(f"has no {name}")
        return found


def read_document(file: str) -> Value:
    with reporting("read", file), open(file, "rb") as stream:
        data = stream.read(_MOST_BYTES + 1)
    check_limit("the size of the file", len(data), _MOST_BYTES, file)
    try:
        root = yaml.compose(data, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        where = f"{file}, line {error.problem_mark.line + 1}" if error.problem_mark else file
        reason = ", ".join(filter(None, [error.context, error.problem]))
        raise UsageError(f"is not valid YAML ({reason})", file=where) from None
    except yaml.YAMLError:
        raise UsageError("is not UTF-8 text", file=file, hint="Save it as UTF-8.") from None
    except RecursionError:
        raise UsageError("is nested too deeply", file=file) from None
    if root is None:
        raise UsageError("is empty", file=file)
    nodes, repeated = [root], []
    for node in nodes:  # It grows.
        check_limit(
            "the number of values, with aliases written out,", len(nodes), _MOST_VALUES, file
        )
        here = Value(node, file, "the tag", node.start_mark.line + 1)
        if node.tag not in {*yaml.SafeLoader.yaml_constructors, f"{_TAG}merge"}:
            raise here.error(f"{node.tag} is not plain YAML")
        if isinstance(node, yaml.SequenceNode):
            nodes += node.value
        elif isinstance(node, yaml.MappingNode):
            nodes += [each for pair in node.value for each in pair]
            last = {
                str(key.value): key for key, _ in node.value if isinstance(key, yaml.ScalarNode)
            }
            repeated += [
                x for x, _ in node.value if isinstance(x.value, str) and last[x.value] is not x
            ]
    for key in repeated:
        again = Value(key, file, key.value, key.start_mark.line + 1)
        again.refuse("is given again further down, which overrides this", "Keep one of them.")
    return Value(root, file, "the file", 1)
