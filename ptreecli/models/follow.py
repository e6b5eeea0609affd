"""Keeps a config true of edited weights where that is certain, and says where it is not."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator

from ptreecli.formats.folder.config import DTYPE_KEYS, QUANTIZATION_KEY, Config, sections
from ptreecli.lazy.leaf import ArrayLeaf
from ptreecli.lazy.ties import are_equal
from ptreecli.models.consistency import (
    HEAD,
    Named,
    Stack,
    embeddings,
    is_in_layer,
    stacks_of,
    stated_depths,
)

_MODEL_DTYPES = ("float16", "bfloat16", "float32", "float64")
_TIE = "tie_word_embeddings"


def _are_plain(arrays: Named) -> bool:
    """Whether all matrices are wide floats, and no weight has a scale."""
    return not any(
        "weight_scale" in name
        or (leaf.ndim > 1 and (leaf.element.kind != "float" or leaf.element.bits <= 8))
        for name, leaf in arrays.items()
    )


def _dtypes(config: Config, arrays: Named) -> set[str]:
    """The matrices' dtypes. Models keep norms and scales in float32 whatever their dtype."""
    floats = [
        leaf
        for name, leaf in arrays.items()
        if leaf.element.kind == "float" and not leaf.fixed and "scale" not in name
    ]
    names = {leaf.element.name for leaf in [f for f in floats if f.ndim > 1] or floats}
    return names & {*_MODEL_DTYPES} if QUANTIZATION_KEY in config else names


def follow_dtype(config: Config, arrays: Named) -> None:
    """Of mixed dtypes the config keeps its own, to which loaders cast them."""
    dtypes = _dtypes(config, arrays)
    for section in sections(config) if len(dtypes) == 1 and dtypes <= {*_MODEL_DTYPES} else ():
        section.update({k: min(dtypes) for k in DTYPE_KEYS if section.get(k) in _MODEL_DTYPES})


class ConfigFollower:
    """Edits `config`, which was written for the arrays `before` (None if those are unknown)."""

    def __init__(self, config: Config, before: Named | None, after: Named) -> None:
        self._config, self._before, self._after = config, before, after
        self._explained: set[str] = set()
        self._unsettled: list[tuple[str, object, str]] = []  # A key, its value, and the doubt.

    def follow(self) -> None:
        self._follow_quantization()
        config, before = self._config, self._before
        if before is None or _dtypes(config, before) != _dtypes(config, self._after):
            follow_dtype(config, self._after)
        if "model_type" in self._config:
            self._follow_vocabulary()
            self._follow_tie()
            for section in sections(self._config):
                self._follow_depth(section)

    def doubts(self, final: Config, *, was_edited: bool) -> Iterator[str]:
        """What `follow` could not settle, and the names and shapes that the config knows nothing
        of. Somebody who edited it has presumably seen to its sizes and layers."""
        yield from (doubt for key, value, doubt in self._unsettled if final.get(key) == value)
        if self._before is None:
            return
        before, after = self._before, self._after
        kinds = {
            "gone": [name for name in before if name not in after],
            "new": [name for name in after if name not in before],
            "of another shape": [
                name
                for name, leaf in after.items()
                if not was_edited and leaf.shape != before.get(name, leaf).shape
            ],
        }
        for kind, names in kinds.items():
            names = [name for name in names if name not in self._explained]
            names = [name for name in names if not (was_edited and is_in_layer(name))]
            if names:
                others = f" and {len(names) - 1:,} more are" if names[1:] else " is"
                yield f"{names[0]}{others} {kind}"

    def _follow_quantization(self) -> None:
        """A config that was written for quantised weights may now lie beside plain ones."""
        before, after = self._before, self._after
        parts = [section for section in sections(self._config) if QUANTIZATION_KEY in section]
        if not parts or (before is not None and _are_plain(before) == _are_plain(after)):
            return
        self._explained.update(n for n in after.keys() ^ (before or {}).keys() if "scale" in n)
        for section in parts if _are_plain(after) else ():
            del section[QUANTIZATION_KEY]

    def _follow_vocabulary(self) -> None:
        before, after = self._before or {}, self._after
        for name, table in embeddings(before).items():
            old, new = table.shape[0], after.get(name, table).shape[:1]
            # The head and its bias must have been resized too.
            tall = [n for n, leaf in before.items() if leaf.shape[:1] == (old,) and n in after]
            tall = [n for n in tall if not is_in_layer(n)]
            if not new or any(after[n].shape != new + before[n].shape[1:] for n in tall):
                continue
            wide = [n for n in after.keys() & before.keys() if before[n].shape == (1, old)]
            wide = [n for n in wide if n.endswith("logits_bias")]  # BART's and Marian's.
            if any(after[n].shape != (1, *new) for n in wide):
                continue
            for section in sections(self._config):
                if section.get("vocab_size") == old:
                    section["vocab_size"] = new[0]
                    self._explained.update(tall, wide)

    def _follow_depth(self, section: Config) -> None:
        """Restate the depth if all stacks that had it now share another, with no gaps."""
        now = stacks_of(self._after)
        for key, old, stacks in stated_depths(section, self._before or {}):
            pairs = [
                (stack, now.get(name, {})) for name, stack in stacks.items() if len(stack) == old
            ]
            new = len(pairs[0][1]) if pairs else 0
            if not new or any(stack.keys() != set(range(new)) for _, stack in pairs):
                continue
            origins = self._origins(*pairs[0])
            lists = {  # Such as `layer_types`.
                name: value
                for name, value in section.items()
                if "layer" in name and isinstance(value, list) and len(value) == old
            }
            if lists and (len(origins) != new or max(origins) >= old):
                continue
            section.update({name: [value[n] for n in origins] for name, value in lists.items()})
            section[key] = new
            for stack in itertools.chain(*pairs):
                self._explained.update(*[names for n, names in stack.items() if n >= min(old, new)])

    def _origins(self, was: Stack, now: Stack) -> list[int]:
        """The number that each layer had before, as far as its stored arrays tell."""
        before = self._before or {}
        numbers = {
            s: n for n, names in was.items() for name in names for s in before[name].sources()
        }

        @functools.cache  # All the layers may be cut from one array.
        def layers_of(leaf: ArrayLeaf) -> list[int]:
            return [numbers[leaf]] if leaf in numbers else among(leaf.inputs)

        def among(leaves: Iterable[ArrayLeaf]) -> list[int]:
            """Their layers, but two at most, since only a single one tells anything."""
            return [*{number for leaf in leaves for number in layers_of(leaf)}][:2]

        found = (among(self._after[name] for name in now[n]) for n in sorted(now))
        return [each[0] for each in found if len(each) == 1]

    def _follow_tie(self) -> None:
        before, after, config = self._before or {}, self._after, self._config
        table, *others = embeddings(after).values() or [None]
        if table is None:
            return
        if HEAD not in after:
            old_tables = embeddings(before).values()
            if HEAD in before and any(are_equal(before[HEAD], each) for each in old_tables):
                self._set_tie(True, needed=config.get(_TIE) is False)
            return
        if not config.get(_TIE, HEAD not in before):
            return
        if are_equal(after[HEAD], table):
            self._explained.add(HEAD)
        elif others or config.get("is_encoder_decoder"):
            # There the key also ties the encoder to the decoder, or scales the logits.
            self._doubt(_TIE, f"{HEAD} differs from the embedding, to which {_TIE} ties it")
        else:
            self._set_tie(False, needed=True)

    def _doubt(self, key: str, doubt: str) -> None:
        self._unsettled.append((key, self._config.get(key), doubt))

    def _set_tie(self, is_tied: bool, *, needed: bool) -> None:
        self._explained.add(HEAD)
        for section in sections(self._config) if needed else ():
            if _TIE in section or section is self._config:
                section[_TIE] = is_tied
