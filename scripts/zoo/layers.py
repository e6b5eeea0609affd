"""Observes which config keys count a model's layers, and which say something about each of them."""

import copy
import inspect
import itertools
import re

import torch

from ptreecli.models.keys import Keys
from ptreecli.models.layers import LayerStack, restate, traits_of
from zoo import tiny

DEEP = 11
ABOUT_LAYERS = re.compile(
    "layer|dense|every|interval|period|pattern|_freq$|_step$|ind(exes|ices)|idx|_types$|limit_list"
)
NOT_ABOUT_LAYERS = re.compile(
    "norm|eps|drop|token|time_step|layer_?scale|_size|_dim|mtp|nextn|freeze|_period$(?<=m.._period)"
)
OLDER_KEYS = (
    "sliding_window_pattern", "full_attention_interval", "global_attn_every_n_layers",
    "first_k_dense_replace", "num_dense_layers", "index_topk_freq", "moe_layer_freq",
    "dense_mlp_idx", "num_hash_layers", "index_skip_topk_offset",
)  # fmt: skip
# What only a forward pass with images reads, so that no skeleton shows it.
UNSEEN = {
    "vision_feature_layer": {"kind": "tap"},
    "feature_layer": {"kind": "tap"},
    "out_indices": {"kind": "tap"},
    "out_features": {"kind": "tap"},
    "stage_names": {"kind": "tap"},
    "deepstack_visual_indexes": {"kind": "tap", "shift": 1},
    "intermediate_layers_indices": {"kind": "tap", "shift": 1},
    "fullatt_block_indexes": {"kind": "members"},
    "attention_types": {"kind": "runs"},
}
# Older spellings of lists, which only configs on the Hub have.
OLDER_LISTS = (
    "hybrid_override_pattern", "compress_ratios", "attn_type_list", "layers_block_type",
    "index_topk_pattern", "hybrid_layer_pattern", "sliding_window_pattern",
)  # fmt: skip
_SCALARS = [
    {"kind": "first"}, {"kind": "first", "shift": 1}, {"kind": "last"},
    {"kind": "every"}, {"kind": "every", "shift": 1}, {"kind": "every-from-end"},
]  # fmt: skip
_OWN_NUMBER = re.compile(
    r"(layer|block)_?(idx|id|num|number|index)$|drop|^_|^training$|^(idx|index)$"
)
_PLAIN = (bool, int, float, str, tuple, type(None))


def features(layer):
    """All that makes a layer what it is, but for its values."""
    found = {name: tuple(each.shape) for name, each in layer.state_dict().items()}
    for name, module in layer.named_modules():
        if not re.search("Drop|Identity", type(module).__name__):
            found[f"{name}:"] = type(module).__name__
            for key, value in vars(module).items():
                if type(value) in _PLAIN and not _OWN_NUMBER.search(key):
                    found[f"{name}:{key}"] = repr(value)
    return found


def _lengths(model):
    kinds = torch.nn.ModuleList | torch.nn.Sequential
    return {name: len(each) for name, each in model.named_modules() if isinstance(each, kinds)}


def with_depth(config, path, depth):
    """Lists as long as the stack are made as long as the new one."""
    above, old = path.rpartition(".")[0], Keys(config).stated(path)
    section = Keys(config).stated(above) if above else config
    values = {path: depth}
    for key, value in section.items() if isinstance(section, dict) else ():
        if key == "attention_types":
            value = [[(value[0][0] * depth)[:depth], 1]]
        elif isinstance(value, list) and len(value) == old:
            value = [*range(depth)] if value == [*range(old)] else (value * depth)[:depth]
        elif key == "moe_layer_end_index":
            value = -1
        values.setdefault(f"{above}.{key}".lstrip("."), value)
    return tiny.changed(config, values)


def groups(probe, config):
    """Each key that counts layers, with the stacks that grow with it."""
    before = _lengths(probe(config))
    for above, section in tiny.sections(config):
        for key, value in section.items():
            paths = []
            if type(value) is int and re.search("layer|block|depth", key) and 0 < value < 50:
                paths = [above + key]
            elif isinstance(value, list) and re.search("depths?$|blocks?(_sizes|_repeats)?$", key):
                paths = [f"{above}{key}.{n}" for n, each in enumerate(value) if type(each) is int]
            elif key == "layers_block_type" and "num_hidden_layers" not in section:
                yield {
                    "stacks": [n for n in before if before[n] == len(value)][:1],
                    "depth": [f"${above}num_hidden_layers"],
                    "lists": [f"${above}{key}"],
                }
            for path in paths:
                old = Keys(config).stated(path)
                model = old in before.values() and probe(with_depth(config, path, old + 1))
                after = _lengths(model) if model else {}
                if names := [n for n in before if (before[n], after.get(n)) == (old, old + 1)]:
                    known = tiny.configuration_auto.CONFIG_MAPPING
                    kind = section.get("model_type")
                    aliases = known[kind].attribute_map if kind in known else {}
                    others = [above + alias for alias, real in aliases.items() if real == key]
                    yield {"stacks": names, "depth": [f"${each}" for each in (path, *others)]}


class Rules:
    """Finds the rule of each key by trying values, and seeing which layers change."""

    def __init__(self, probe, config, group):
        self.probe, self.names, self.rules = probe, group["stacks"], {}
        path = group["depth"][0][1:]
        self.above = path[: path.rfind(".") + 1]
        self.path, self.root = path, config
        deep = config if "lists" in group else with_depth(config, path, DEEP)
        self.deep = deep if probe(deep) else config
        self.depth = _lengths(probe(self.deep))[self.names[0]]
        self.section = Keys(self.deep).stated(self.above[:-1]) if self.above else self.deep
        self.made_up = [
            p for p in tiny.derived(self.deep) if p.rpartition(".")[0] == self.above[:-1]
        ]
        self.made_up = [p for p in self.made_up if self._lists({}, [p]).get(p) is not None]
        self.bare = tiny.changed(self.deep, dict.fromkeys(self.made_up, ...))

    def find(self):
        if not isinstance(self.section, dict):
            return {}
        for key, value in self.section.items():
            path = self.above + key
            if isinstance(value, list | None) and path != self.path and key not in UNSEEN:
                self._list(path, value)
        for path in self.made_up:
            self._made_up(path)
        for path, other in itertools.permutations([p[1:] for p in self.rules], 2):
            value = Keys(self.deep).stated(other)
            if path in self.made_up and self.rules[f"${other}"]["kind"] in ("each", "members"):
                value = (
                    [1, 4]
                    if self.rules[f"${other}"]["kind"] == "members"
                    else value and value[:1] * len(value)
                )
                if self._lists({other: value}).get(path) not in (None, self._lists({})[path]):
                    self.rules[f"${path}"]["or"] = f"${other}"
        plain = self._features({})
        for key, value in self.section.items():
            path = self.above + key
            is_depth = path == self.path or tiny.DEPTH.fullmatch(key)
            if f"${path}" in self.rules or is_depth or key in UNSEEN:
                continue
            if type(value) is bool and re.search("layer|depth|scale|alternat|stagger|slid", key):
                self._flag(path, value, plain)
            elif type(value) is int and self._is_about_layers(key):
                self._scalar(path, value, plain)
        is_vision = re.search("vision|backbone", self.above)
        held = {key.lstrip("_") for key in [*self.section, *vars(self._config({}))]}
        for key, rule in UNSEEN.items():
            if key in held:
                self.rules[f"${self.above}{key}"] = rule
            if is_vision and key in self.root:
                self.rules[f"${key}"] = rule
        for key in self._mentioned(OLDER_LISTS):
            self._older_list(self.above + key)
        return self.rules

    def _mentioned(self, keys):
        """Those that are worth trying."""
        source = inspect.getsource(inspect.getmodule(self._config({}))) if self.made_up else ""
        return [key for key in keys if key in source]

    def _is_about_layers(self, key):
        return ABOUT_LAYERS.search(key) and not NOT_ABOUT_LAYERS.search(key)

    def _config(self, values, without=()):
        section = tiny.changed(self.deep, dict.fromkeys(without, ...) | values)
        section = Keys(section).stated(self.above[:-1]) if self.above else section
        kind = section.get("model_type")
        is_known = kind in tiny.configuration_auto.CONFIG_MAPPING
        return tiny.config_class(kind).from_dict(copy.deepcopy(section)) if is_known else self

    def _lists(self, values, paths=None):
        """What the config class makes up."""
        paths = self.made_up if paths is None else paths
        try:
            config = self._config(values, {*paths, *tiny.derived(self.deep)})
        except Exception:
            return {}
        return {path: getattr(config, path[len(self.above) :], None) for path in paths}

    def _features(self, values):
        """Each feature, with its value in each layer."""
        if not (model := self.probe(tiny.changed(self.deep, values))):
            return None
        layers = [features(layer) for layer in model.get_submodule(self.names[0])]
        names = {name for layer in layers for name in layer}
        return {name: [layer.get(name) for layer in layers] for name in names}

    def _traits(self, rule, path, value, depth=None, others=()):
        keys = Keys(tiny.changed(self.deep, {path: value, **dict(others)}))
        return traits_of({path: rule}, path, keys, depth or self.depth)

    def _fit(self, hypotheses, path, seen, others=()):
        """The rule whose traits decide all that changes. `seen` has the features for each value."""
        names = {name for each in seen.values() for name in each}
        changing = [n for n in names if len({repr(each.get(n)) for each in seen.values()}) > 1]
        for rule in hypotheses if changing else ():
            kinds = set()
            for value, found in seen.items():
                for n, trait in enumerate(self._traits(rule, path, value, others=others)):
                    kinds.add(
                        ((n, trait), repr([found[k][n] if k in found else None for k in changing]))
                    )
            if len(kinds) == len(dict(kinds)):
                return rule
        return None if changing else False

    def _list(self, path, value):
        key = path[len(self.above) :]
        is_numbers = value is not None and all(type(each) is int for each in value)
        is_members = value is None or (is_numbers and value == sorted({*value}))
        is_long = value is not None and len(value) == self.depth
        if is_members and (is_long or self._is_about_layers(key)):
            tried = {
                each: self._features(
                    {path: list(each), **dict.fromkeys({*self.made_up} - {path}, ...)}
                )
                for each in ((1, 4), (2, 3, 7), (2, 4, 5))
            }
            hypotheses = [{"kind": "members"}, {"kind": "members", "shift": 1}]
            rule = self._fit(hypotheses, path, tried) if all(tried.values()) else None
            if rule:
                self.rules[f"${path}"] = rule
                return
            if (
                not is_long
                and (value or rule is None)
                and not re.search("types$|_list$|pattern", key)
            ):
                self.rules[f"${path}"] = {"kind": "fixed", "at": None}
                return
        if is_long or (self._is_about_layers(key) and re.search("types?$", key)):
            self.rules[f"${path}"] = {"kind": "each"}

    def _older_list(self, path):
        """Spelled out by letters or by numbers. The config class takes either as it comes."""
        if f"${path}" not in self.rules and type(Keys(self.deep).stated(path)) is not int:
            key = path[len(self.above) :]
            made = [
                list("M*-"),
                [0, 4, 128],
                ["mamba", "attention"],
                [0, 1],
                list("FS"),
                list("LG"),
            ]
            for kinds in made:
                for order in (kinds, kinds[::-1]):
                    value = (order * self.depth)[: self.depth]
                    value = "".join(value) if "pattern" in key and type(value[0]) is str else value
                    found = self._lists({path: value})
                    if found and found != self._lists({}):
                        self.rules[f"${path}"] = {"kind": "each"}
                        for each, traits in found.items():
                            if traits != self._lists({})[each] and f"${each}" in self.rules:
                                self.rules[f"${each}"] = self.rules[f"${each}"] | {"or": f"${path}"}
                        return

    def _made_up(self, path):
        """How the config class makes up this list: from another key, or in a fixed pattern."""
        rule = self.rules.get(f"${path}")
        if rule is None or rule["kind"] not in ("each", "members"):
            return

        def traits(values, depth=self.depth):
            depths = {} if depth == self.depth else {self.path: depth}
            value = self._lists(values | depths, [path]).get(path)
            if value is None or (rule["kind"] == "each" and len(value) != depth):
                return None
            return self._traits(rule, path, value, depth)

        usual = traits({})
        if usual is None:
            return
        if rule["kind"] == "each" and len({*map(repr, usual)}) > 1:
            other = next(each for each in usual if each != usual[-1])
            try:
                kept = getattr(self._config({path: [*usual[:-1], other]}), path[len(self.above) :])
            except Exception:
                kept = usual
            rule = rule | ({"last": usual[-1]} if kept[-1] != other else {})
        scalars = {
            self.above + k: v for k, v in self.section.items() if type(v) in (bool, int, type(None))
        }
        scalars = dict.fromkeys(self.above + key for key in self._mentioned(OLDER_KEYS)) | scalars
        del_keys = [
            p
            for p in scalars
            if re.search("token|_size$(?<!group_size)|_dim$|heads$", p) or p == self.path
        ]
        scalars = {p: v for p, v in scalars.items() if p not in del_keys}
        gates = {p: True for p, v in scalars.items() if v is False and "use_sliding" in p}
        gates |= {
            p: 4 for p, v in scalars.items() if gates and p.endswith("sliding_window") and v is None
        }
        gates = gates if gates and len({*map(repr, usual)}) == 1 else {}
        base, source = traits(gates), None
        for each, value in scalars.items():
            is_flag = type(value) is bool or each.endswith("sliding_window")
            if is_flag or each in gates:
                continue
            seen = {n: traits(gates | {each: n}) for n in (2, 3, 5)}
            if not all(seen.values()) or all(found == base for found in seen.values()):
                continue
            found = source is None and self._source(each, seen, base, rule)
            if found:
                source, rule = each, rule | {"from": [f"${each}", *found[1:]]}
                if "when" in self.rules.get(f"${each}", {}):
                    raise NotImplementedError(f"{each} gives one list on condition, and {path}")
                self.rules[f"${each}"] = found[0]
            else:
                fixed = {"kind": "fixed", "at": value, "unless": f"${path}"}
                fixed |= {"when": [f"${gate}" for gate in gates]} if gates else {}
                self.rules.setdefault(f"${each}", fixed)
        when = []
        for each, value in (scalars | gates).items():
            if type(value) is bool or each.endswith("sliding_window"):
                other = (not value) if type(value) is bool else (None if value else 4)
                found = traits(gates | {each: other})
                if found is None or found == base:
                    continue
                if source and value and len({*map(repr, found)}) == 1:
                    when.append(f"${each}")
                elif each not in gates or not source:
                    at = scalars[each]
                    flag = {"kind": "fixed", "at": at, "unless": f"${path}", "end": True}
                    self.rules.setdefault(f"${each}", flag)
        if any(f"${source}" in each.get("from", ()) for each in self.rules.values()):
            rule["from"] += when  # Another list comes from that key too, whatever these say.
        elif source and when:
            self.rules[f"${source}"] |= {"when": when}
        if not source:
            rule = rule | _pattern(traits({}, 4 * DEEP), usual, "last" in rule)
        self.rules[f"${path}"] = rule

    def _source(self, path, seen, usual, rule):
        end = -1 if "last" in rule else None
        for hypothesis in _SCALARS:
            masks = {n: self._traits(hypothesis, path, n) for n in seen}
            pairs = {(m, x) for n in seen for m, x in zip(masks[n][:end], seen[n], strict=False)}
            if len(pairs) == len(kinds := dict(pairs)) == 2:
                for default in range(self.depth + 1):
                    if [kinds[m] for m in self._traits(hypothesis, path, default)][:end] == usual[
                        :end
                    ]:
                        is_stated = path[len(self.above) :] in self.section
                        return (
                            hypothesis | ({} if is_stated else {"default": default}),
                            kinds[True],
                            kinds[False],
                        )
        return None

    def _scalar(self, path, value, plain):
        period = path.replace("offset", "period")
        if (
            path.endswith("period")
            and path.replace("period", "offset")[len(self.above) :] in self.section
        ):
            return
        others, hypotheses = {}, _SCALARS
        if period != path and period[len(self.above) :] in self.section:
            others, hypotheses = {period: 6}, [{"kind": "offset", "period": f"${period}"}]
        seen = {n: self._features({path: n, **others}) for n in (2, 3, 5)}
        seen = {n: found for n, found in seen.items() if found}
        if any(len(each) != self.depth for found in seen.values() for each in found.values()):
            rule = None
        else:
            rule = self._fit(hypotheses, path, seen, others) if len(seen) > 1 else None
        if rule is not False:
            self.rules[f"${path}"] = dict(
                rule or {"kind": "fixed", "at": Keys(self.root).stated(path)}
            )

    def _flag(self, path, value, plain):
        """A flag that makes layers differ by their place."""
        if any(f"${path}" in rule.get("when", ()) for rule in self.rules.values()):
            return
        flipped = self._features({path: not value}) or {}
        kinds = [len({*map(repr, zip(*found.values(), strict=True))}) for found in (plain, flipped)]
        if kinds[1] > kinds[0] or "layer_idx" in path:
            self.rules[f"${path}"] = {"kind": "fixed", "at": value, "end": True}


def _pattern(deep, usual, has_last):
    """A beginning, and then a cycle, if that is what the list is at any depth."""
    if deep and has_last:
        deep, usual = deep[:-1], usual[:-1]
    for start in range(DEEP) if deep and deep[: len(usual)] == usual else ():
        for period in range(1, DEEP):
            cycle = deep[start : start + period]
            if (cycle * len(deep))[: len(deep) - start] == deep[start:]:
                return {"start": deep[:start], "cycle": cycle}
    return {"is_made_up": True}


def renumbered(state, names, origins):
    """The state of a model whose stacks `names` have these layers."""
    kept = {}
    for key, tensor in state.items():
        name = next((name for name in names if key.startswith(f"{name}.")), None)
        number, _, rest = key[len(name) + 1 :].partition(".") if name else ("", "", "")
        for n in [n for n, origin in enumerate(origins) if str(origin) == number]:
            kept[f"{name}.{n}.{rest}"] = tensor
        if name is None:
            kept[key] = tensor
    return kept


def moves(cls, config, group, model):
    """Which edits of the stack leave each layer computing what it did. `model` runs, or is None.

    Returns that, and the position of the stack in the forward pass (or None)."""
    whole = model or tiny.skeleton(cls, config)
    depth = len(whole.get_submodule(group["stacks"][0]))
    stack = LayerStack("", depth, {}, group | {"moves": "any"})
    given, is_run = model and tiny.inputs(model), False

    def is_right(dropped):
        nonlocal is_run
        origins, edited = [n for n in range(depth) if n != dropped], copy.deepcopy(config)
        if not origins or restate(edited, stack, origins):
            return None  # It is refused anyway.
        try:
            other = tiny.built(cls, edited) if model else tiny.skeleton(cls, edited)
            state = renumbered(whole.state_dict(), group["stacks"], origins)
            other.load_state_dict(state)
            same = True
            for name in group["stacks"]:
                old, new = whole.get_submodule(name), other.get_submodule(name)
                same = same and (
                    is_run or [features(old[n]) for n in origins] == [*map(features, new)]
                )
            if model:
                with tiny.bypassing(
                    [whole.get_submodule(n)[dropped] for n in group["stacks"]]
                ) as calls:
                    wanted = tiny.logits(whole, given)
                if calls:
                    is_run = True
                    return tiny.are_close(tiny.logits(other, given), wanted)
            return same
        except Exception:
            return False

    if is_right(depth - 1) is False:
        return "none"
    if not is_run:
        return "end"
    first = is_right(0)
    second = first or is_right(1)
    return (
        "end" if second is False or first is second is None else "rest" if first is False else "any"
    )
