"""Gives the inputs of a merge one tokenizer, so that a row means the same token in all of them."""

from __future__ import annotations

import posixpath
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ptreecli.arrays.deferred import Array, np
from ptreecli.editing.arithmetic import formulas
from ptreecli.formats.contents import Contents
from ptreecli.formats.folder.config import read_config, sections, with_config
from ptreecli.lazy.gathered import GatheredArray
from ptreecli.lazy.leaf import ArrayLeaf, ElementwiseArray
from ptreecli.lazy.memory import as_leaf
from ptreecli.lazy.views import JoinedArray
from ptreecli.models.parameters import vocabulary_axes
from ptreecli.models.tokenizer import GENERATION_CONFIG, Tokenizer, with_tokenizer
from ptreecli.refusals import refuse
from ptreecli.tree import surgery
from ptreecli.tree.paths import Path

_CHOOSE = "Keep the tokens of one input, by naming it with `config_from`."
_SAVE_ANEW = "Give each input a tokenizer.json: load and save its tokenizer with transformers."


class _Table(NamedTuple):
    """One input's array that has a row for each token."""

    leaf: ArrayLeaf
    tokenizer: Tokenizer
    weight: float


def by_token(
    inputs: Sequence[Contents],
    *,
    has_base: bool = False,
    weights: Sequence[float] | None = None,
    source: Contents | None = None,
    extra: Sequence[str] = (),
) -> list[Contents]:
    """The inputs, with the tokens of `source`, or else with all that any of them has.

    An input that lacks a token gets the base's row, which is no change. Without one, it gets the
    mean of the rows that the others have, by `weights`. The base is the first input. The `extra`
    tokens are added if need be, with rows of zeros if no input has them.
    """
    own = [Tokenizer(each) for each in inputs]
    known = [each for each in own if each]
    _check_components(inputs)
    if not known:
        return list(inputs)
    sizes = {str((read_config(each) or {}).get("vocab_size")) for each in inputs}
    if source is None and not extra and len(sizes) == 1 and all(map(own[0].is_same, own)):
        return list(inputs)
    tuned = [each for each in own[has_base:] if each.template]
    target = Tokenizer(source) if source else _union(known, tuned)
    if not target:
        return list(inputs)
    offered = {token: each for x in known[::-1] for token, each in x.added.items()} if extra else {}
    target = target.with_added(
        [offered.get(x, {"content": x}) for x in extra if x not in target.ids]
    )
    results = list(inputs)
    if len(sizes) > 1 or not all(map(target.is_same, known)):
        axes = {name: axis for each in inputs for name, axis in vocabulary_axes(each).items()}
        shares = weights if weights and not has_base else [1] * len(inputs)
        for name, axis in axes.items():
            places = [_array(each, name) for each in results]
            given = {n: _Table(x[1], own[n], shares[n]) for n, x in enumerate(places) if x}
            made = _matched([*given.values()], target, name, axis, extra, has_base and 0 in given)
            for n, leaf in zip(given, made, strict=True):
                if (place := places[n]) and leaf is not place[1]:
                    tree = surgery.graft_all(results[n].tree, [(place[0], leaf)], replace=True)
                    results[n] = results[n].with_tree(tree)
    for n, tokenizer in enumerate(own):
        if tokenizer in tuned and tokenizer.template != target.template:
            reason = f"the merge has that of {target}"
            results[n] = results[n].leaving_out(["chat_template"], reason)
    return [_speaking_as(each, target, is_first=not n) for n, each in enumerate(results)]


def _array(contents: Contents, name: str) -> tuple[Path, ArrayLeaf] | None:
    return next((each for each in contents.arrays if str(each[0]) == name), None)


def _matched(
    tables: Sequence[_Table],
    target: Tokenizer,
    name: str,
    axis: int,
    extra: Sequence[str],
    has_base: bool,
) -> list[ArrayLeaf]:
    leaves = [each.leaf for each in tables]
    if len({leaf.shape[:axis] + leaf.shape[axis + 1 :] for leaf in leaves}) > 1:
        return leaves  # The merge says how they differ.
    # An input that came without a tokenizer is taken to have that of one of its size.
    alike = {each.leaf.shape: each.tokenizer for each in tables[::-1] if each.tokenizer}
    own = [each.tokenizer or alike.get(each.leaf.shape, target) for each in tables]
    wanted, added = _array(target.contents, name), {target.ids[token] for token in extra}
    least = max([wanted[1].shape[axis] if wanted else 0, *[id + 1 for id in added]])
    rows = _rows(target, own, [leaf.shape[axis] for leaf in leaves], least)
    if lost := {*np.flatnonzero((rows < 0).all(0)).tolist()} - added:
        message = f"no input has a row for its token {min(lost)}"
        refuse("other-tokenizer", message, file=target, path=Path(name), hint=_CHOOSE)
    return _completed(leaves, rows, axis, [each.weight for each in tables], has_base)


def differ(inputs: Sequence[Contents], folder: str = "") -> bool:
    """Whether their tokenizers disagree about any token."""
    known = [*filter(None, [Tokenizer(each, folder) for each in inputs])]
    return not all(known[0].extends(each) and each.extends(known[0]) for each in known[1:])


def _check_components(inputs: Sequence[Contents]) -> None:
    folders = {posixpath.dirname(key) for key in inputs[0].files}
    for folder in sorted(each for each in folders if each and differ(inputs, each)):
        message = "differs between the inputs, so the rows of unrelated tokens would be mixed"
        hint = "Merge the other components one by one, with `subtree`."
        refuse("other-tokenizer", message, file=Tokenizer(inputs[0], folder), hint=hint)


def _union(known: Sequence[Tokenizer], tuned: Sequence[Tokenizer]) -> Tokenizer | None:
    """One of them, with the tokens that the others have added. Its chat template is the one that
    is commonest among those of the `tuned` inputs."""
    templates = [each.template for each in tuned or known if each.template]
    template = max(templates, key=templates.count, default=None)
    speakers = [each for each in known if each.template == template]
    able = [
        each for each in speakers if all(each.is_same(x) or each.has_pieces_of(x) for x in known)
    ]
    lacking = {
        each: {t: x for other in known for t, x in other.added.items() if t not in each.ids}
        for each in able
    }
    # With its pieces unknown, a tokenizer cannot say which id is the next.
    able = [x for x in able if x.pieces or all(map(x.extends, known))]
    if not able:
        other = next((each for each in known if not speakers[0].has_pieces_of(each)), known[-1])
        message = f"its tokenizer cannot be joined with that of {other}"
        hint = _CHOOSE if all(each.pieces for each in known) else _SAVE_ANEW
        refuse("other-tokenizer", message, file=speakers[0], hint=hint)
        return None
    leader = min(able, key=lambda each: bool(lacking[each]))
    return leader.with_added([*lacking[leader].values()] if leader.pieces else [])


def _rows(target: Tokenizer, own: Sequence[Tokenizer], counts: Sequence[int], least: int) -> Array:
    """For each input and each row of the result, the input's row or -1. Spare rows, and those of
    pieces that cannot be read, stay where they are."""
    unread = [each for each in (target, *own) if not each.pieces]
    shared = next((each.pieces for each in (target, *own) if each.pieces), {}) if unread else {}
    if unread and not all(target.is_same(x) or target.has_pieces_of(x) for x in own):
        message = "its tokens cannot be matched with those of the other inputs"
        refuse("other-tokenizer", message, file=unread[0], hint=_SAVE_ANEW)
    wanted = shared | target.ids
    places = np.array([*wanted.values()], np.int64)
    rows = np.full((len(own), max(least, int(places.max(initial=0)) + 1, *counts)), -1)
    for row, tokenizer, count in zip(rows, own, counts, strict=True):
        ids: Mapping[str, int] = shared | tokenizer.ids
        row[:count] = np.arange(count)
        row[[id for id in ids.values() if id < count]] = -1
        row[places] = [ids.get(token, -1) for token in wanted]
        row[row >= count] = -1
    is_had = (rows[:, places] >= 0).any(0)
    return rows[:, : max(least, int(places[is_had].max(initial=0)) + 1)]


def _completed(
    leaves: Sequence[ArrayLeaf], rows: Array, axis: int, weights: Sequence[float], has_base: bool
) -> list[ArrayLeaf]:
    """Rows that the same inputs have get their fillers from one formula."""
    has, places = rows >= 0, np.zeros(rows.shape[1], np.int64)
    fillers: list[tuple[formulas.Mean, list[ArrayLeaf]]] = []
    lacked = np.flatnonzero(~has.all(0))
    kinds, kind_of_row = np.unique(has[:, lacked].T, axis=0, return_inverse=True)
    for number, kind in enumerate(kinds):
        group = lacked[kind_of_row.reshape(-1) == number]
        givers = [0] if has_base and kind[0] else np.flatnonzero(kind).tolist()
        shares = {n: weights[n] for n in givers if weights[n] > 0} or dict.fromkeys(givers, 1)
        parts: list[ArrayLeaf] = [GatheredArray(leaves[n], rows[n, group], axis) for n in shares]
        if not parts:
            shape = (*leaves[0].shape[:axis], len(group), *leaves[0].shape[axis + 1 :])
            parts, shares = [as_leaf(np.zeros(shape, np.float32))], {0: 1}
        places[group] = np.arange(len(group)) + sum(each[1][0].shape[axis] for each in fillers)
        fillers.append((formulas.Mean([*shares.values()], "float64"), parts))
    results = []
    for leaf, row in zip(leaves, rows, strict=True):
        if np.array_equal(row, np.arange(count := leaf.shape[axis])):
            results.append(leaf)
            continue
        means = [ElementwiseArray(mean, parts, parts[0], leaf.element) for mean, parts in fillers]
        picks = np.where(row >= 0, row, count + places)
        gathered = GatheredArray(JoinedArray([leaf, *means], axis), picks, axis)
        results.append(gathered.annotated(tie=leaf.facts.tie))
    return results


def _speaking_as(contents: Contents, target: Tokenizer, *, is_first: bool) -> Contents:
    """With the tokenizer, and the ids of special tokens that go with it."""
    contents, theirs = with_tokenizer(contents, target), target.contents
    config, model = read_config(contents), read_config(theirs)
    for section, other in zip(sections(config or {}), sections(model or {}), strict=False):
        section.update(
            {k: v for k, v in other.items() if k.endswith(("_token_id", "_token_index"))}
        )
    if is_first and model:
        files = {key: file for key, file in theirs.files.items() if key == GENERATION_CONFIG}
        contents = contents.with_files(files, [GENERATION_CONFIG])
    return with_config(contents, config) if config else contents
