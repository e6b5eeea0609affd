"""Classifiers may number the same labels differently, so a merge matches their rows by label."""

from __future__ import annotations

from collections.abc import Sequence

from ptreecli.arrays.deferred import np
from ptreecli.formats.contents import Contents
from ptreecli.formats.folder.config import CONFIG, read_config, with_config
from ptreecli.lazy.gathered import GatheredArray
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.models.architectures import architecture
from ptreecli.refusals import refuse
from ptreecli.tree import surgery
from ptreecli.tree.paths import Path

Rows = dict[str, str]  # The number of each label, as a config spells it.


def by_label(inputs: Sequence[Contents], source: Contents | None = None) -> list[Contents]:
    """In the order of the `source` of the config, or else of the first input with those labels."""
    result, earlier = list[Contents](), [source] if source else []
    for each in inputs:
        for other in [*earlier, *result]:
            ours, theirs = _rows(each), _rows(other)
            if any(theirs.get(label, row) != row for label, row in ours.items()):
                each = _ordered_as(each, other)
        result.append(each)
    return result


def check_overwritten(inputs: Sequence[Contents], settings: Sequence[str]) -> None:
    """The last head wins, and the first config would name its rows."""
    having = [each for each in inputs if _is_named(each) and _has_head(each)]
    first = next((each for each in inputs if CONFIG in each.files), None)
    is_chosen = any(text.startswith("id2label") for text in settings)
    if first and having and not is_chosen and _names(first) != _names(last := having[-1]):
        message = f"its id2label does not name the rows of the head of {last.sources[0]}"
        hint = f"Take that model's labels, with `config_from` {last.sources[0]}."
        refuse("stale-config", message, hint=hint, file=f"{first.sources[0]}/{CONFIG}")


def _is_named(contents: Contents) -> bool:
    """Older releases give any model the labels LABEL_0 and LABEL_1."""
    return any(name != f"label_{row}" for row, name in _names(contents).items())


def _outside(contents: Contents) -> list[tuple[Path, ArrayLeaf]]:
    model = architecture(read_config(contents))
    return [x for x in contents.arrays if not (model and x[0].keys[0] == model.prefix)]


def _has_head(contents: Contents) -> bool:
    """Whether it may have one. That of a detector has one more row."""
    count = len(_names(contents))
    return any(leaf.shape[:1] in ((count,), (count + 1,)) for _, leaf in _outside(contents))


def _names(contents: Contents) -> dict[str, str]:
    names = (read_config(contents) or {}).get("id2label")
    return {n: str(name).lower() for n, name in names.items()} if isinstance(names, dict) else {}


def _rows(contents: Contents) -> Rows:
    """A name that several rows have, such as "N/A", tells nothing."""
    rows: Rows = {}
    for row, name in _names(contents).items():
        rows[name] = "" if name in rows else row
    return {name: row for name, row in rows.items() if row}


def _ordered_as(contents: Contents, other: Contents) -> Contents:
    config, ours, theirs = read_config(contents) or {}, _rows(contents), _rows(other)
    model, numbers = architecture(config), [*map(str, range(len(_names(contents))))]
    if contents.is_part and not _has_head(contents):
        return contents
    head = [(at, x) for at, x in _outside(contents) if model and x.shape[:1] == (len(numbers),)]
    is_shuffled = ours.keys() == theirs.keys() and {*ours.values()} == {*theirs.values(), *numbers}
    if not is_shuffled or len({path.parent for path, _ in head}) != 1:
        message = f"its id2label has labels in other rows than that of {other.sources[0]}"
        hint = "Merge only the part below the head, with `select`."
        refuse("stale-config", message, hint=hint, file=f"{contents.sources[0]}/{CONFIG}")
        return contents
    picks = np.array([int(ours[name]) for name in sorted(ours, key=lambda x: int(theirs[x]))])
    rows = [(path, GatheredArray(leaf, picks)) for path, leaf in head]
    config |= {k: x for k, x in (read_config(other) or {}).items() if k in ("id2label", "label2id")}
    ordered = with_config(contents, config)
    return ordered.with_tree(surgery.graft_all(contents.tree, rows, replace=True))
