"""A summary that fits a pull request's comment. Names stand in code spans, where they are text."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ptreecli.cli.render.terminal import printable
from ptreecli.tree.layers import fold
from ptreecli.tree.paths import Path
from ptreecli.units import format_size, plural

_SHOWN, _FOLDED, _LONGEST = 10, 40, 100  # So it stays under GitHub's 65,536 characters.
_MOST_METRICS = 4

Document = Mapping[str, Any]


def summary(command: str, title: str, document: Document) -> str:
    blocks = {"inspect": _inspect, "diff": _diff, "log": _log}[command](document)
    return "\n\n".join([f"### ptree {command} {_code(title)}", *filter(None, blocks)]) + "\n"


def _inspect(document: Document) -> Iterator[str]:
    arrays = [leaf for leaf in document["leaves"] if leaf["kind"] == "array"]
    elements = sum(math.prod(leaf["shape"]) for leaf in arrays)
    size = format_size(sum(leaf["bytes"] for leaf in arrays))
    yield f"{document['format']}, {plural(len(arrays), 'array')}, {elements:,} elements, {size}"
    if bad := sum(bool(s["nan"] or s["inf"]) for leaf in arrays if (s := leaf.get("stats"))):
        yield f"**NaNs or infinities in {plural(bad, 'array')}.**"
    rows = []
    for each in fold((Path(*x["path"]), f"{x['dtype']}{x['shape']}", x) for x in arrays):
        first, total = each.members[0], sum(leaf["bytes"] for leaf in each.members)
        stats = [leaf["stats"] for leaf in each.members if "stats" in leaf]
        row = [_code(each.label), _code(f"{first['dtype']}{first['shape']}"), format_size(total)]
        for pick, name in ((min, "min"), (max, "max")) if stats else ():
            row.append(_number(pick((s[name] for s in stats if s[name] is not None), default=None)))
        count = sum(s["nan"] + s["inf"] for s in stats)
        rows.append((-count, -total, row + [f"{count:,}"] * bool(stats)))
    titles = ("Arrays", "Type", "Size", "Min", "Max", "Not finite")
    yield _table(titles, [row for *_, row in sorted(rows)])


def _diff(document: Document) -> Iterator[str]:
    changes, files = document["changes"], document["files"]
    counts = Counter(each["change"] for each in changes) + Counter(x["kind"] for x in files)
    kinds = ", ".join(f"{count:,} {kind}" for kind, count in counts.items())
    yield "**Equal.**" if document["equal"] else f"**{plural(counts.total(), 'change')}**: {kinds}"
    rows = [[_code(x[n]) for n in ("file", "name", "first", "second")] for x in files]
    yield _table(("File", "Key, token or line", "First", "Second"), rows)
    ranked = []
    for each in fold((Path(*x["path"]), (x.get("first"), x.get("second")), x) for x in changes):
        worst = max(each.members, key=lambda x: (x.get("non_finite", 0), x.get("rel_l2", 0)))
        sides = [_code(worst[side]) for side in ("first", "second") if side in worst]
        change = worst["change"] + f" {' → '.join(sides)}" * (worst["change"] != "values")
        change += f", **{worst['non_finite']:,} not finite**" if worst.get("non_finite") else ""
        figures = [_number(worst.get("rel_l2")), _number(worst.get("cosine"), 6)]
        rank = "rel_l2" in worst, -worst.get("non_finite", 0), -worst.get("rel_l2", 0)
        ranked.append((rank, [_code(each.label), change, *figures, _number(worst.get("max_abs"))]))
    titles = ("Leaves", "Change", "Worst rel L2", "Its cosine", "Its max abs")
    yield _table(titles, [row for _, row in sorted(ranked)])


def _log(document: Document) -> Iterator[str]:
    steps = document["steps"]
    yield f"{plural(len(steps), 'step')}, {format_size(sum(each['bytes'] for each in steps))}"
    if first := document["first_non_finite"]:
        where = ", ".join(_code(Path(*keys).quoted()) for keys in first["paths"][:3])
        yield f"**Step {first['step']} is the first that is not finite**, in {where}."
    if damaged := [str(each["step"]) for each in steps if each["damage"]]:
        yield f"**Damaged:** {', '.join(damaged[:_FOLDED])}"
    names = [*dict.fromkeys(name for each in steps for name in each["metrics"])][:_MOST_METRICS]
    rows = [
        [
            str(each["step"]),
            *map(_number, [*map(each["metrics"].get, names), each["norm"], each["drift"]]),
        ]
        for each in reversed(steps)
    ]
    yield _table(("Step", *map(_code, names), "Norm", "Drift"), rows)


def _table(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    def lines(part: Sequence[Sequence[str]]) -> str:
        head = [titles[: len(rows[0])], ["---"] * len(rows[0])]
        return "\n".join(
            "| " + " | ".join(x.replace("|", r"\|") for x in row) + " |" for row in [*head, *part]
        )

    if len(rows) <= _SHOWN:
        return lines(rows) if rows else ""
    rest, cut = rows[_SHOWN:][:_FOLDED], len(rows) - _SHOWN - _FOLDED
    more = f"\n\nAnd {cut:,} more, which `--report html` shows." if cut > 0 else ""
    label = plural(len(rows) - _SHOWN, "more row")
    folded = f"<details><summary>{label}</summary>\n\n{lines(rest)}{more}\n\n</details>"
    return f"{lines(rows[:_SHOWN])}\n\n{folded}"


def _code(value: object) -> str:
    if value is None:
        return ""
    text = printable(value)
    text = text if len(text) <= _LONGEST else f"{text[: _LONGEST - 1]}…"
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text or not text.strip() else f"{fence}{text}{fence}"


def _number(value: Any, digits: int = 4) -> str:
    return "" if value is None else f"{value:.{digits}g}"
