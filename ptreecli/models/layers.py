"""A model's stacks of layers, and the config keys that say something about each layer.

The table has a rule for each such key, which turns its value into one trait for each layer. When
layers are picked, each keeps its traits, and the key gets the value that gives them."""

from __future__ import annotations

import copy
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ptreecli.formats.folder.config import CONFIG, Config
from ptreecli.models.architectures import Architecture
from ptreecli.models.keys import Keys
from ptreecli.refusals import refuse

Rule = Mapping[str, Any]
Layers = dict[int, list[str]]  # The names of the arrays in each numbered layer.

PER_LAYER = "per_layer_config"  # Any key may have other values in some layers.
_STACKS = ("layers", "layer", "h", "blocks", "block")
_DEPTHS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers")
# These share their layers or group them in stages, so that a depth counts something else.
_OTHER_DEPTHS = ("num_hidden_groups", "block_sizes", "depths", "hybrid_layer_ids")
_MOST_LAYERS = 10_000


class LayerStack(NamedTuple):
    name: str  # As stored, such as `model.layers`.
    depth: int  # By the config.
    layers: Layers
    facts: Mapping[str, Any]  # Stacks that one key counts share these.

    @property
    def key(self) -> str:
        return str(self.facts["depth"][0]).removeprefix("$")


class Doubt(NamedTuple):
    """Why a config may not fit. A user who sets one of `keys` has settled it."""

    message: str
    keys: tuple[str, ...] = ()
    hint: str | None = None


def numbered(names: Iterable[str], level: int = 0) -> dict[str, Layers]:
    """The names by what stands before their first number, or a later one, and by that number."""
    pattern = re.compile(rf"((?:.*?\.[0-9]+(?=\.)){{{level}}}.*?)\.([0-9]{{1,9}})\.")
    found: dict[str, Layers] = {}
    for match in filter(None, map(pattern.match, names)):
        found.setdefault(match[1], {}).setdefault(int(match[2]), []).append(match.string)
    return found


def stacks(config: Config, names: Iterable[str]) -> list[LayerStack]:
    """The stacks among these stored names that the config counts. That of the text comes first."""
    keys, names = Keys(config), list(names)
    model = keys.architecture
    found = _known(model, keys, names) if model and model.layers else _guessed(keys, names)
    return [each for each in found if type(each.depth) is int and each.depth < _MOST_LAYERS]


def _known(model: Architecture, keys: Keys, names: list[str]) -> Iterator[LayerStack]:
    levels = {len(re.findall(r"\.\d+\.", n)) for each in model.layers for n in each["stacks"]}
    by_loaded = {}
    for level in levels:
        for name, layers in numbered(names, level).items():
            tensors = filter(None, map(model.tensor, itertools.chain(*layers.values())))
            first = [tensor.loaded for tensor in itertools.islice(tensors, 1)]
            for loaded in numbered(first, level) or [name]:
                by_loaded[loaded.removeprefix(f"{model.prefix}.")] = name, layers
    for facts in model.layers:
        # Other names for the key win, as in the loader.
        depths = [*map(keys.stated, reversed(facts["depth"])), keys.get(facts["depth"][0])]
        lists = [keys.stated(path) for path in facts.get("lists", ())]
        for name, layers in filter(None, map(by_loaded.get, facts["stacks"])):
            counts = [*depths, *(len(each) for each in lists if isinstance(each, list | str))]
            depth = next((n for n in counts if n is not None), len(layers))
            yield LayerStack(name, depth, layers, facts)


def _guessed(keys: Keys, names: list[str]) -> Iterator[LayerStack]:
    """Of an unknown model, only the depth is understood: no edit of its layers is."""
    found = {} if keys.config.keys() & _OTHER_DEPTHS else numbered(names)
    for path in [section + key for section in ("text_config.", "") for key in _DEPTHS]:
        if type(depth := keys.stated(path)) is int:
            usual = [name for name in found if name.rpartition(".")[2] in _STACKS]
            fitting = [name for name in found if len(found[name]) >= depth]
            chosen = [name for name in fitting if len(found[name]) == depth] or fitting
            facts = {"depth": [path], "moves": "unknown", "rules": {}}
            for name in chosen or sorted(usual, key=lambda name: len(found[name]))[-1:]:
                yield LayerStack(name, depth, found[name], facts)
            return


def picked(config: Config, stack: LayerStack, origins: Sequence[int]) -> Config:
    """The config of a model whose layer `n` of this stack is the old layer `origins[n]`."""
    config = copy.deepcopy(config)
    for doubt in restate(config, stack, origins):
        refuse("stale-config", doubt.message, hint=doubt.hint, file=CONFIG)
    return config


def restate(config: Config, stack: LayerStack, origins: Sequence[int]) -> list[Doubt]:
    """Edits `config` as far as it can be made true."""
    old, new, origins = Keys(copy.deepcopy(config)), Keys(config), list(origins)
    if origins == [*range(stack.depth)]:
        return []
    first, *aliases = stack.facts["depth"]
    for path in [first, *(each for each in aliases if old.stated(each) is not None)]:
        new.set(path, len(origins))
    overrides = f"${stack.key.rpartition('.')[0]}.{PER_LAYER}".replace("$.", "$")
    rules = {overrides: {"kind": "keyed"}, **_unlisted(old, stack), **stack.facts["rules"]}
    doubts = list(_moves(old, stack, origins))
    for path in sorted(rules, key=lambda path: "from" in rules[path]):
        if not _follow(rules, path, old, new, stack.depth, origins):
            key = old.spelled(path)
            message = (
                f"{key} depends on the layers, and no value is known to fit the new {stack.name}"
            )
            doubts.append(Doubt(message, (key,), f"State it, as in `config` {key}=VALUE."))
    return doubts


def _moves(keys: Keys, stack: LayerStack, origins: list[int]) -> Iterator[Doubt]:
    moves, name = stack.facts["moves"], keys.config.get("model_type")
    is_cut = origins == [*range(len(origins))]
    keeps_first = origins[:1] == [0] and 0 not in origins[1:]
    if moves == "unknown":
        key = keys.spelled(stack.key)
        hint = f"If no other key does, add `config` {key}={len(origins)}. Else set those too."
        yield Doubt(f"ptree does not know which keys of {name} depend on its layers", (key,), hint)
    elif not {"any": True, "rest": keeps_first, "end": is_cut, "none": False}[moves]:
        why, hint = {
            "rest": ("the first layer is unlike the others", "Keep it, and keep it first."),
            "end": ("a layer's place decides what it computes", "Drop only the last layers."),
            "none": ("what a layer computes depends on the others", "Keep all of them."),
        }[moves]
        yield Doubt(f"in {stack.name} of {name}, {why}", hint=hint)


def _unlisted(keys: Keys, stack: LayerStack) -> dict[str, Rule]:
    """Lists with an item for each layer, where the default is one value or the key is not read."""
    above = stack.key.rpartition(".")[0]
    groups = keys.architecture.layers if keys.architecture else ()
    rivals = [each for each in groups if each["depth"][0][1:].rpartition(".")[0] == above]
    if rivals[1:] and not any(key.endswith("num_hidden_layers") for key in stack.facts["depth"]):
        return {}  # They are the other stack's.
    section = (keys.stated(above) if above else None) or keys.config
    section = section if isinstance(section, dict) else {}
    paths = {f"{above}.{key}".lstrip("."): key for key in section}
    return {
        f"${path}": {"kind": "each"}
        for path, key in paths.items()
        if isinstance(section[key], list) and len(section[key]) == stack.depth
        if not isinstance(keys.defaults.get(path), list) and not re.search("token|architec", key)
        if stack.depth > 3 or re.search("layer|window|limits", key)
    }


def _follow(
    rules: Mapping[str, Rule], path: str, old: Keys, new: Keys, depth: int, origins: list[int]
) -> bool:
    """Whether the key is true of the picked layers, now that it has been set where needed."""
    rule, value, count = rules[path], old.get(path), len(origins)
    kind, shift = rule["kind"], rule.get("shift", 0)
    if not all(map(old.get, rule.get("when", ()))):
        return True
    if kind == "fixed":
        is_spared = rule.get("end") and origins == [*range(count)]
        is_listed = "unless" in rule and old.stated(rule["unless"]) is not None
        return bool(is_spared or is_listed or (value or None) == (rule["at"] or None))
    if kind == "tap":
        return value is None or _follow_taps(path, new, depth, origins, shift)
    other = "or" in rule and old.stated(rule["or"])
    if other and isinstance(other, list | str) and not old.stated(path):
        return True  # The loader makes it from that other list.
    try:
        traits = traits_of(rules, path, old, depth)
    except (TypeError, ValueError, LookupError, ArithmeticError):  # Its loader would fail too.
        return False
    if traits is None:
        return not rule.get("is_made_up")
    wanted = [traits[n] for n in origins]
    if wanted[-1] != rule.get("last", wanted[-1]):  # The loader makes the last layer so.
        return False
    if old.stated(path) is None and traits_of(rules, path, new, count) == wanted:
        return True
    if kind == "each":
        if isinstance(value, str):
            new.set(path, "".join(wanted))
        elif isinstance(value, list | None):
            new.set(path, wanted + (value or [])[depth:])  # The rest are for layers that predict.
    elif kind == "members":
        new.set(path, [n + shift for n in range(count) if wanted[n]])
    elif kind == "keyed":
        new.set(path, {str(n): each for n, each in enumerate(wanted) if each is not None})
    elif kind == "runs":
        new.set(path, [[wanted, 1]])
    else:
        is_listed = any(path in each.get("from", ()) for each in rules.values())
        is_free = not is_listed or (old.stated(path) is not None and "every" not in kind)
        for each in [value, *(range(count + 2) if is_free else ())]:
            if _mask(rule, each, count, old) == wanted:
                if each != value:
                    new.set(path, each)
                return True
        return is_listed
    return True


def traits_of(rules: Mapping[str, Rule], path: str, keys: Keys, depth: int) -> list[Any] | None:
    """What this key says about each layer. None if it says nothing."""
    rule = rules[path]
    value = keys.stated(path) if "from" in rule or "cycle" in rule else keys.get(path)
    value = value or None if rule["kind"] == "each" else value
    if not all(map(keys.get, rule.get("when", ()))):
        return None
    if value is None and "from" in rule:
        source, on, off, *switches = rule["from"]
        mask, is_on = traits_of(rules, source, keys, depth), all(map(keys.get, switches))
        traits = mask and [on if each and is_on else off for each in mask]
    elif value is None and "cycle" in rule:
        traits = (rule["start"] + rule["cycle"] * depth)[:depth]
    elif (value := rule.get("default") if value is None else value) is None:
        return None
    elif rule["kind"] == "keyed":
        by_number = {int(number): each for number, each in value.items()}
        return [by_number.get(n) for n in range(depth)]
    elif rule["kind"] == "runs":
        return [each for run, times in value for each in run * min(times, depth)]
    elif rule["kind"] == "each":
        kinds = value if isinstance(value, list | str) else ()
        traits = [*itertools.islice(itertools.cycle(kinds), depth)] or None
    else:
        return _mask(rule, value, depth, keys)
    return traits and [*traits[:-1], rule.get("last", traits[-1])]


def _mask(rule: Rule, value: Any, depth: int, keys: Keys) -> list[bool]:
    value, shift = rule.get("default") if value is None else value, rule.get("shift", 0)
    test = {
        "members": lambda n: n + shift in value,
        "first": lambda n: n < value + shift,
        "last": lambda n: n >= depth - value,
        "every": lambda n: value > 0 and (n + shift) % value == 0,
        "every-from-end": lambda n: value > 0 and (depth - 1 - n) % value == 0,
        "offset": lambda n: n % keys.get(rule["period"]) == value,
    }[rule["kind"]]
    return [bool(test(n)) for n in range(depth)]  # type: ignore[no-untyped-call]


def _follow_taps(path: str, keys: Keys, depth: int, origins: list[int], shift: int) -> bool:
    """A tap reads the hidden states after so many layers: by a number, one from the end, or a name
    such as `stage12`."""

    def moved(tap: Any) -> Any:
        if isinstance(tap, str):
            return re.sub(r"\d+$", lambda number: str(moved(int(number[0]))), tap)
        passed = depth + 1 + tap if tap < 0 else tap + shift
        if passed > depth:
            return tap
        count = sum(origin < passed for origin in origins)
        return count - len(origins) - 1 if tap < 0 else count - shift if count >= shift else None

    value = keys.get(path)
    taps = value if isinstance(value, list) else [value]
    if origins != sorted(origins) or not all(isinstance(tap, int | str) for tap in taps):
        return False
    taps = [moved(tap) for tap in taps]
    if path.endswith("stage_names"):
        taps = [*taps[:1], *(f"stage{n + 1}" for n in range(len(origins)))]
    if (wanted := taps if isinstance(value, list) else taps[0]) != value:
        keys.set(path, wanted)
    return None not in taps and len({*taps}) == len(taps)
