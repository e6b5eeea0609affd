"""Keeps a config true of edited weights, and says where it cannot."""

from __future__ import annotations

import copy
import functools
import itertools
import re
from collections.abc import Iterable, Iterator

from ptreecli.formats.folder.config import DTYPE_KEYS, QUANTIZATION_KEY, Config, sections
from ptreecli.lazy.leaf import ArrayLeaf, Named
from ptreecli.lazy.ties import are_equal
from ptreecli.models.architectures import NUMBER, TIE, architecture, is_in_layer
from ptreecli.models.consistency import HEAD, embeddings, known_tensors, stored_sizes
from ptreecli.models.keys import Keys, flattened
from ptreecli.models.layers import Doubt, Layers, LayerStack, numbered, restate, stacks
from ptreecli.models.renumbering import picks

_MODEL_DTYPES = ("float16", "bfloat16", "float32", "float64")
_VOCABULARY = re.compile(r"((text_config|encoder|decoder)\.)*vocab_size")
_START = re.compile(r"init_(\w+_)?weights")
_SENSITIVE = re.compile(r"\.(e_score_correction_bias|expert_bias|A_log)$")


def kept_wide(config: Config, names: Iterable[str], dtype: str) -> set[str]:
    """The names that a model of this dtype holds in float32, since rounding changes what it does.
    Of an unknown model, the ones that are so in all that have them."""
    if not (model := architecture(config)):
        is_half = "model_type" in config and dtype in _MODEL_DTYPES[:2]
        return {name for name in names if is_half and _SENSITIVE.search(name)}
    wide = [tensor for tensor in model.tensors() if dtype in tensor.stays_float32]
    ends = tuple({name.rpartition("#")[2][-12:] for t in wide for name in (t.stored, t.loaded)})
    tensors = (model.tensor(name) for name in names if name.endswith(ends))
    return {tensor.stored for tensor in tensors if tensor and dtype in tensor.stays_float32}


def _dtypes(config: Config, arrays: Named) -> set[str]:
    """The matrices' dtypes. Models keep norms and scales in float32 whatever their dtype."""
    floats = {
        name: leaf
        for name, leaf in arrays.items()
        if leaf.element.kind == "float" and not leaf.fixed and "scale" not in name
    }
    floats = {name: leaf for name, leaf in floats.items() if leaf.ndim > 1} or floats
    found = {leaf.element.name for leaf in floats.values()}
    if len(found) == 2 and "float32" in found:
        wide = {name for name, leaf in floats.items() if leaf.element.name == "float32"}
        found -= {"float32"} if wide == kept_wide(config, wide, min(found)) else set()
    return found & {*_MODEL_DTYPES} if QUANTIZATION_KEY in config else found


def follow_dtype(config: Config, arrays: Named) -> None:
    """Of mixed dtypes the config keeps its own, to which loaders cast them."""
    dtypes = _dtypes(config, arrays)
    for section in sections(config) if len(dtypes) == 1 and dtypes <= {*_MODEL_DTYPES} else ():
        section.update({k: min(dtypes) for k in DTYPE_KEYS if section.get(k) in _MODEL_DTYPES})


class ConfigFollower:
    """Edits `config`, which was written for the arrays `before` (empty if those are unknown)."""

    def __init__(self, config: Config, before: Named, after: Named) -> None:
        self._config, self._before, self._after = config, before, after
        self._keys = Keys(config)
        self.doubts: list[Doubt] = []
        self.origins: dict[str, list[int]] = {}
        """By the key that counts them: the old numbers of layers that were picked."""
        self.expected = dict(before)
        """The old arrays that the config still speaks of, under the names that it gives them."""

    def follow(self) -> None:
        config, before, after = self._config, self._before, self._after
        if not before or _dtypes(config, before) != _dtypes(config, after):
            follow_dtype(config, after)
        if "peft_type" in config:  # Or PEFT makes up a random change for a module that has none.
            config |= {k: True for k, x in config.items() if x is False and _START.fullmatch(k)}
        if "model_type" in config:
            self._follow_layers()
            self._follow_vocabulary()
            self._follow_ties()

    def follow_renumbered(self, before: Named) -> None:
        """Where the names are not the loader's, a stack is known only by its depth."""
        found = picks(before, self._after)
        if all(origins == [*range(count)] for count, origins in found):
            return
        groups = self._keys.architecture.layers if self._keys.architecture else ()
        names = [f"{name}.0.weight" for facts in groups for name in facts["stacks"]]
        known = {stack.key: stack for stack in stacks(self._config, names or before)}
        for key, stack in known.items():
            same = [origins for count, origins in found if count == stack.depth]
            if all(origins == [*range(stack.depth)] for origins in same):
                continue
            rivals = sum(each.depth == stack.depth for each in known.values())
            if same.count(same[0]) == len(same) >= rivals:
                self.doubts += restate(self._config, stack, same[0])
                self.origins[key] = same[0]
            else:
                message = f"layers have moved, and their names do not tell if {key} counts them"
                hint = "Move them while they have the loader's names."
                self.doubts.append(Doubt(message, (self._keys.spelled(key),), hint))

    def _follow_vocabulary(self) -> None:
        """Only if the embedding, the head and their biases have all grown or shrunk alike."""
        before, after, model = self.expected, self._after, self._keys.architecture
        names = before.keys() & after.keys()
        if all(before[name].shape == after[name].shape for name in names):
            return
        tensors = (
            [t for t in known_tensors(model, names) if t.vocabulary_axis is not None]
            if model
            else []
        )
        axes = {tensor.stored: tensor.vocabulary_axis or 0 for tensor in tensors}
        if not axes:
            rows = {table.shape[:1] for table in embeddings(before).values()}
            axes = {n: 0 for n in names if before[n].shape[:1] in rows and not is_in_layer(n)}
        sizes = {
            n: (before[n].shape[at], after[n].shape[at])
            for n, at in axes.items()
            if at < min(before[n].ndim, after[n].ndim)
        }
        olds = {old for old, new in sizes.values() if old != new}
        growths = {new - old for old, new in sizes.values() if old in olds}
        if len(growths) != 1:
            return
        paths = {*filter(_VOCABULARY.fullmatch, flattened(self._config))}
        paths.add("text_config.vocab_size" if "text_config" in self._config else "vocab_size")
        for tensor in (t for t in tensors if sizes.get(t.stored, (0,))[0] in olds):
            paths.update(*[size.keys for _, size in stored_sizes(tensor, after[tensor.stored])])
        values = {path: self._keys.get(path) for path in paths if "vocab" in path}
        for path, old in values.items():
            if type(old) is int and old in olds:
                self._keys.set(path, old + min(growths))

    def _follow_layers(self) -> None:
        found = stacks(self._config, self._before)
        levels = {stack.name: len(NUMBER.findall(stack.name)) for stack in found}
        now = {level: numbered(self._after, level) for level in {*levels.values()}}
        picked = {s.name: self._origins(s, now[levels[s.name]].get(s.name, {})) for s in found}
        depths = {stack.key: stack.depth for stack in found}
        for key in depths:
            group = [stack for stack in found if stack.key == key]
            origins = picked[group[0].name]
            if not origins or any(picked[stack.name] != origins for stack in group):
                self.doubts += _gap(group[0], now[levels[group[0].name]].get(group[0].name, {}))
            elif origins != [*range(group[0].depth)]:
                self._restate(group, origins)
        if any(self._keys.stated(key) not in (None, depth) for key, depth in depths.items()):
            for key in [key for key in depths if self._keys.stated(key) is None]:
                self._keys.set(key, depths[key])  # Its default may be the depth of another stack.

    def _restate(self, group: list[LayerStack], origins: list[int]) -> None:
        stack, count = group[0], len(origins)
        if -1 in origins:  # Then it must make no difference which layers they are.
            origins = [n % stack.depth for n in range(count)]
            first, last = copy.deepcopy(self._config), copy.deepcopy(self._config)
            is_free = not restate(last, stack, [(n + 1) % stack.depth for n in origins])
            if not restate(first, stack, origins) and not (is_free and first == last):
                key = self._keys.spelled(stack.key)
                message = f"the layers of {stack.name} differ in kind, and these are not its own"
                hint = f"Pick them in the same job, or set `config` {key}={count} and the lists."
                self.doubts.append(Doubt(message, (key,), hint))
        self.doubts += restate(self._config, stack, origins)
        self.origins[stack.key] = origins
        for each in group:
            for name in (name for names in each.layers.values() for name in names):
                del self.expected[name]
            for new, old in enumerate(origins):
                for name in each.layers.get(old, ()):
                    rest = name.removeprefix(f"{each.name}.{old}.")
                    self.expected[f"{each.name}.{new}.{rest}"] = self._before[name]

    def _origins(self, stack: LayerStack, now: Layers) -> list[int]:
        """The number that each layer had before, or -1. Empty if the layers have a gap."""
        before, after = self._before, self._after
        if any(n not in stack.layers for n in range(stack.depth)):
            return []
        numbers = {
            source: n
            for n, names in stack.layers.items()
            for name in names[:16]
            for source in before[name].sources()
        }

        @functools.cache  # All the layers may be cut from one array.
        def layers_of(leaf: ArrayLeaf) -> list[int]:
            return [numbers[leaf]] if leaf in numbers else among(leaf.inputs)

        def among(leaves: Iterable[ArrayLeaf]) -> list[int]:
            """Their layers, but two at most, since only a single one tells anything."""
            return [*{number for leaf in leaves for number in layers_of(leaf)}][:2]

        def by_values(n: int) -> Iterator[int]:
            name = max(now[n], key=lambda name: after[name].size)
            for old in sorted(stack.layers, key=lambda old: old != n):
                leaf = before.get(name.replace(f"{stack.name}.{n}.", f"{stack.name}.{old}.", 1))
                if leaf is not None and are_equal(leaf, after[name]):
                    yield old

        origins = {}
        for n in sorted(now):
            found = among(after[name] for name in now[n][:64])
            if len(found) != 1:
                found = [n if now.keys() == stack.layers.keys() else next(by_values(n), -1)]
            if found[0] < stack.depth:  # Later ones predict more tokens, and the loader skips them.
                origins[n] = found[0]
        return [*origins.values()] if [*origins] == [*range(len(origins))] else []

    def _tied_pairs(self) -> Iterator[tuple[str, str]]:
        """Stored names, of which the first takes the value of the second if the config ties."""
        names, model = {**self._before, **self._after}, self._keys.architecture
        if model is None:
            yield from ((HEAD, table) for table in [*embeddings(names)][:1])
            return
        tensors = known_tensors(model, (name for name in names if not is_in_layer(name)))
        stored = {tensor.loaded: tensor.stored for tensor in tensors}
        yield from ((t.stored, stored[t.tied_to]) for t in tensors if t.tied_to in stored)

    def _follow_ties(self) -> None:
        before, after, config = self._before, self._after, self._config
        model = self._keys.architecture
        is_tied = model.is_tied(config) if model else config.get(TIE, HEAD not in before)
        # In some models the key also scales the logits, or ties an encoder to a decoder.
        is_free = model.row["unties"] if model else not config.get("is_encoder_decoder")

        def were_one(*pair: str) -> bool:
            is_stored = all(name in before for name in pair)
            return are_equal(before[pair[0]], before[pair[1]]) if is_stored else is_tied

        for name, source in self._tied_pairs():
            lost = [each for each in (name, source) if each in before and each not in after]
            if len(lost) == 1 and (is_tied or is_free) and were_one(name, source):
                if is_tied or lost == [name]:
                    self.expected.pop(lost[0], None)
                    self._set_tie(True, needed=not is_tied)
            elif is_tied and name in after and source in after:
                is_same = all(after[each] is before.get(each) for each in (name, source))
                if is_same or are_equal(after[name], after[source]):
                    continue
                if is_free:
                    self._set_tie(False, needed=True)
                elif before and were_one(name, source):
                    message = f"{name} differs from {source}, and {TIE} cannot untie only these"
                    hint = "Edit both alike, or go on: transformers 5 loads them apart, unlike 4."
                    self.doubts.append(Doubt(message, (TIE,), hint))

    def _set_tie(self, is_tied: bool, *, needed: bool) -> None:
        for section in sections(self._config) if needed else ():
            if TIE in section or section is self._config:
                section[TIE] = is_tied


def _gap(stack: LayerStack, now: Layers) -> Iterator[Doubt]:
    kept = sorted(n for n in now if n < stack.depth)
    if kept and kept != [*range(len(kept))] and stack.layers.keys() >= {*range(stack.depth)}:
        runs = [[*run] for _, run in itertools.groupby(kept, key=lambda n: n - kept.index(n))]
        old = ",".join(f"{run[0]}..{run[-1]}" if run[1:] else str(run[0]) for run in runs)
        rename = f"{stack.name}.{{{old}}}={stack.name}.{{0..{len(kept) - 1}}}"
        message = (
            f"{stack.key} is {stack.depth}, but {stack.name} has only {len(kept)} of those layers"
        )
        yield Doubt(message, hint=f"Close the gap with `rename` '{rename}'.")
