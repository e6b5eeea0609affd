"""Finds the edits of names and shapes that no change of the config accounts for."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from ptreecli.formats.common.documents import parsing
from ptreecli.formats.folder.config import ADAPTER_CONFIG, Config
from ptreecli.lazy.leaf import Named
from ptreecli.models.adapter import PREFIX, is_targeted
from ptreecli.models.architectures import Tensor, is_in_layer
from ptreecli.models.consistency import expected, is_usual, known_tensors, stored_sizes
from ptreecli.models.keys import Keys, flattened
from ptreecli.models.layers import stacks
from ptreecli.units import some

NEVER_READ = re.compile(
    r"(rotary_emb\.inv_freq|position_ids|masked_bias|num_batches_tracked|\.att\w*n\.bias"
    r"|\.EncDecAttention\.relative_attention_bias\.weight)$"
)


def unexplained(old: Config, new: Config, before: Named, after: Named) -> Iterator[str]:
    """`old` was true of `before`. Is `new` then true of `after`?"""
    changes = _Changes(Keys(old), Keys(new), before, after)
    yield from changes.behind()
    is_adapter = "peft_type" in new  # Its config has the rank, and few names.
    added = changes.untargeted() if is_adapter else changes.added()
    kinds = {
        "of another shape than the config gives": changes.reshaped(),
        "gone, so the loader would make it up": changes.halved() if is_adapter else changes.gone(),
        "new, and the loader would not read it": added,
    }
    for kind, found in kinds.items():
        if names := [*dict.fromkeys(found)]:
            yield f"{names[0]} is {kind}" + (f" ({len(names) - 1:,} more too)" if names[1:] else "")


def _overlaps(tensor: Tensor, others: list[Tensor]) -> bool:
    """Whether another name of its parameter holds the same part of that."""
    whole, place = (None, None), (tensor.expert, tensor.part)
    return any(whole in (place, at := (t.expert, t.part)) or at == place for t in others)


class _Changes:
    def __init__(self, old: Keys, new: Keys, before: Named, after: Named) -> None:
        self._old, self._new, self._before, self._after = old, new, before, after
        self._model = new.architecture
        paths = flattened(old.config).keys() | flattened(new.config).keys()
        pairs = {path: (old.get(path), new.get(path)) for path in paths}
        self._changed = {path: pair for path, pair in pairs.items() if pair[0] != pair[1]}
        if old.config.get("id2label") != new.config.get("id2label"):
            labels: list[Any] = [each.config.get("id2label") or "01" for each in (old, new)]
            self._changed["id2label"] = len(labels[0]), len(labels[1])

    def _read(self, name: str) -> list[Tensor]:
        return self._model.read(name) if self._model else []

    def _is_changed(self, paths: tuple[str, ...]) -> bool:
        return any(self._new.spelled(path) in self._changed for path in paths)

    def behind(self) -> Iterator[str]:
        """A head or its bias is easily forgotten where the embedding is resized."""
        sizes = {
            name: (self._before[name].shape[axis:][:1], leaf.shape[axis:][:1])
            for name, leaf in self._after.items()
            if name in self._before and not is_in_layer(name)
            for axis in {each.vocabulary_axis for each in self._read(name)}
            if axis is not None
        }
        for (old, new), name in {x: n for n, x in sizes.items() if all(x) and x[0] != x[1]}.items():
            if kept := some([each for each, pair in sizes.items() if pair == (old, old)], 3):
                yield f"the vocabulary is {new[0]:,} in {name}, but still {old[0]:,} in {kept}"

    def reshaped(self) -> Iterator[str]:
        before, after = self._before, self._after
        for name in after:
            if name in before and before[name].shape != after[name].shape:
                old, new = before[name].shape, after[name].shape
                axes = range(-len(new), 0) if len(old) == len(new) else ()
                if not axes or not all(self._fits(name, at, old[at], new[at]) for at in axes):
                    yield name
        has_sizes = any(type(value) is int for _, value in self._changed.values())
        names = [name for name in after if name in before] if has_sizes else ()
        for tensor in known_tensors(self._model, names) if self._model else ():
            for axis, size in stored_sizes(tensor, leaf := before[tensor.stored]):
                is_kept = after[tensor.stored].shape[axis:][:1] == (length := leaf.shape[axis],)
                if is_kept and expected(self._old, size) == length:
                    yield from [tensor.stored] * (expected(self._new, size) not in (None, length))
                elif is_kept and self._is_changed(tuple(k for k in size.keys if "vocab" in k)):
                    yield tensor.stored

    def _fits(self, name: str, axis: int, old: int, new: int) -> bool:
        if old == new:
            return True
        for tensor in self._read(name):
            for at, size in stored_sizes(tensor, self._after[name]):
                if at == axis and size.factor and expected(self._old, size) in (None, old):
                    return expected(self._new, size) == new
                if at == axis:
                    return self._is_changed(size.keys)
        numbers = [(a, b) for a, b in self._changed.values() if type(a) is type(b) is int]
        return any(a * new == b * old or b - a == new - old for a, b in numbers)

    def gone(self) -> Iterator[str]:
        before, after = self._before, self._after
        names = [name for name in before if name not in after and not NEVER_READ.search(name)]
        if not names:
            return
        renamed = self._model.loaded(after.keys() - before.keys()) if self._model else {}
        unread = self._unread()
        for name in names:
            tensors = self._read(name)
            if tensors:
                is_spare = all(self._is_spare(t, renamed.get(t.loaded, [])) for t in tensors)
            else:
                is_bias = name.endswith(".bias") and any("bias" in key for key in self._changed)
                is_spare = is_bias or self._is_outside(name)
            if not is_spare and not name.startswith(unread):
                yield name

    def halved(self) -> Iterator[str]:
        """An adapter can do without a whole LoRA, but not without one of its factors, or without a
        module that its config says it has trained."""
        had, has = (
            Counter(name.partition(".lora_")[0] for name in names if ".lora_" in name)
            for names in (self._before, self._after)
        )
        saved = [f"{module}." for module in self._new.get("modules_to_save") or ()]
        lost = [each for each in saved if not any(each in name for name in self._after)]
        for name in sorted(self._before.keys() - self._after.keys()):
            module = name.partition(".lora_")[0]
            if 0 < has[module] < had[module] or any(each in name for each in lost):
                yield name

    def untargeted(self) -> Iterator[str]:
        """PEFT passes over the factors of a module that its config does not adapt."""
        config, is_lora = self._new.config, self._new.get("peft_type") == "LORA"
        with parsing(ADAPTER_CONFIG, "config"):
            for name in [n for n in self._after if is_lora and n not in self._before]:
                module, _, part = name.removeprefix(PREFIX).partition(".lora_")
                is_spare = part.startswith("magnitude") and not config.get("use_dora")
                if part and (is_spare or not is_targeted(module, config)):
                    yield name

    def _unread(self) -> tuple[str, ...]:
        """The beginnings of the names of layers beyond the depth."""
        found = stacks(self._new.config, self._before)
        return tuple(f"{s.name}.{n}." for s in found for n in s.layers if n >= s.depth)

    def _is_outside(self, name: str) -> bool:
        """Whether it is in a part that the class does not have, such as another head."""
        model, old = self._model, self._old.architecture
        if not model or not (is_usual(self._new) or (old and old.name != model.name)):
            return False
        first = name.removeprefix(f"{model.prefix}.").partition(".")[0]
        return not any(first in stored.split(".")[:2] for stored in model.entries)

    def _is_spare(self, tensor: Tensor, others: list[Tensor]) -> bool:
        """`others` are new names for the same parameter."""
        if _overlaps(tensor, others):
            return True
        counts = [expected(self._new, size) for size in tensor.sizes if size.axis == -3]
        if tensor.expert is not None and any(n and tensor.expert >= n for n in counts):
            return True
        return self._is_changed(tensor.switches) or (tensor.is_optional and not tensor.tied_to)

    def added(self) -> Iterator[str]:
        """Names that the class does not know at all are for some other reader."""
        names = [name for name in self._after if name not in self._before]
        if self._model and names:
            had = self._model.loaded(self._before.keys() - self._after.keys())
            kept = self._model.loaded(self._before.keys() & self._after.keys())
            for tensor in known_tensors(self._model, names):
                yield from [tensor.stored] * _overlaps(tensor, kept.get(tensor.loaded, []))
                flags = [bool(self._new.get(path)) for path in tensor.switches]
                if flags and not any(flags) and tensor.varies and tensor.loaded not in had:
                    yield from [tensor.stored] * (not self._is_changed(tensor.switches))
