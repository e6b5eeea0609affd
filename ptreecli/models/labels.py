"""Classifiers may number the same labels differently, so a merge matches their rows by label.
A head that goes without its config takes the labels along in its metadata."""

from __future__ import annotations

import json
from collections.abc import Sequence

from ptreecli.arrays.deferred import np
from ptreecli.formats.common.documents import parsing
from ptreecli.formats.contents import Contents
from ptreecli.formats.folder.config import CONFIG, config_if_sound, read_config, with_config
from ptreecli.lazy.gathered import GatheredArray
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.models.architectures import architecture
from ptreecli.refusals import refuse
from ptreecli.tree import surgery
from ptreecli.tree.paths import Path

Rows = dict[str, str]  # The number of each label, as a config spells it.
_LABELS = "ptree.id2label"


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
    having = [each for each in inputs if _is_named(each) and _head(each)]
    first = next((each for each in inputs if CONFIG in each.files), None)
    is_chosen = any(text.startswith("id2label") for text in settings)
    if first and having and not is_chosen and _names(first) != _names(last := having[-1]):
        message = f"its id2label does not name the rows of the head of {last.sources[0]}"
        where = last.sources[0] if CONFIG in last.files else "and the folder that the head is from"
        hint = f"Take that model's labels, with `config_from` {where}."
        refuse("stale-config", message, hint=hint, file=f"{first.sources[0]}/{CONFIG}")


def keeping_labels(contents: Contents, given: Contents, *, has_config: bool) -> Contents:
    """`given` still has the config. `has_config` says whether the output has room for one."""
    if has_config and CONFIG in contents.files:
        return _without_labels(contents)
    labels, whole = (config_if_sound(given) or {}).get("id2label"), given.unedited
    if not (labels and _is_named(_without_labels(given))):
        return contents
    head = {source for _, leaf in _head(whole) for source in leaf.sources()}
    if all(head.isdisjoint(leaf.sources()) for _, leaf in contents.arrays):
        return contents
    return contents.replace(metadata={**contents.metadata, _LABELS: json.dumps(labels)})


def _without_labels(contents: Contents) -> Contents:
    return contents.replace(metadata={k: x for k, x in contents.metadata.items() if k != _LABELS})


def _is_named(contents: Contents) -> bool:
    """Older releases give any model the labels LABEL_0 and LABEL_1."""
    return any(name != f"label_{row}" for row, name in _names(contents).items())


def _outside(contents: Contents) -> list[tuple[Path, ArrayLeaf]]:
    model = architecture(read_config(contents))
    return [x for x in contents.arrays if not (model and x[0].keys[0] == model.prefix)]


def _head(contents: Contents) -> list[tuple[Path, ArrayLeaf]]:
    """The arrays that may be of one. That of a detector has one more row."""
    count = len(_names(contents))
    return [x for x in _outside(contents) if x[1].shape[:1] in ((count,), (count + 1,))]


def _names(contents: Contents) -> dict[str, str]:
    with parsing(_LABELS, "metadata"):
        noted = json.loads(contents.metadata.get(_LABELS, "null"))
    names = noted or (read_config(contents) or {}).get("id2label")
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
    if contents.is_part and not _head(contents):
        return contents
    head = [(at, x) for at, x in _outside(contents) if model and x.shape[:1] == (len(numbers),)]
    is_shuffled = ours.keys() == theirs.keys() and {*ours.values()} == {*theirs.values(), *numbers}
    is_bare = _LABELS in {*contents.metadata, *other.metadata}
    if is_bare or not is_shuffled or len({path.parent for path, _ in head}) != 1:
        message = f"its id2label has labels in other rows than that of {other.sources[0]}"
        hint = "Merge only the part below the head, with `select`."
        hint += " Or first give each input its own config, with `config_from`." * is_bare
        refuse("stale-config", message, hint=hint, file=f"{contents.sources[0]}/{CONFIG}")
        return contents
    picks = np.array([int(ours[name]) for name in sorted(ours, key=lambda x: int(theirs[x]))])
    rows = [(path, GatheredArray(leaf, picks)) for path, leaf in head]
    config |= {k: x for k, x in (read_config(other) or {}).items() if k in ("id2label", "label2id")}
    ordered = with_config(contents, config)
    return ordered.with_tree(surgery.graft_all(contents.tree, rows, replace=True))
