"""Observes which config keys decide whether a tensor exists, and how large it is."""

import collections
import contextlib
import math
import re
import sys
from unittest import mock

import transformers

from zoo import tiny
from zoo.tensors import NUMBER

# Texts that change which tensors there are, by values that no flip would find.
OTHER_VALUES = {"feed_forward_proj": {"feed_forward_proj": "gated-gelu", "is_gated_act": True}}
_NO_SWITCH = re.compile(
    "token_(id|index)|head_dim|window|rope|(?<!gated)_act(ivation)?$|activation|eps|max_position"
    "|num_key_value_heads|softcap|^pretraining_tp"
)


class Probe:
    """Builds skeletons for other configs, and notes what they have that the usual one has not."""

    def __init__(self, cls, config):
        self.cls, self.config, self.variants, self._built = cls, config, [], {}
        self.short = config
        with _reads() as self.read:
            self.model = tiny.skeleton(cls, config)
        self.usual = self._shapes(self.model)
        self.known, self.varying, self.reshaped = set(self.usual), set(), set()
        self._note_layers(self.model)

    def __call__(self, config, *, about_layers=True):
        """None if the config is not valid."""
        if config == self.config:
            return self.model
        if (text := repr(config)) not in self._built:
            try:
                model = self._built[text] = tiny.skeleton(self.cls, config)
            except Exception:
                model = self._built[text] = None
            if model is not None:
                shapes = self._shapes(model)
                if shapes.keys() - self.known:
                    self.known |= shapes.keys()
                    self.variants.append(config)
                if about_layers:
                    self._note_layers(model)
                    self.varying |= self.usual.keys() - shapes.keys()
                    self.reshaped |= {
                        n for n in self.usual if shapes.get(n, self.usual[n]) != self.usual[n]
                    }
        return self._built[text]

    def _shapes(self, model):
        """The shapes of each name, with `#` for its numbers and without the prefix."""
        found = collections.defaultdict(set)
        for name, tensor in model.state_dict().items():
            found[NUMBER.sub("#", name.removeprefix(f"{model.base_model_prefix}."))].add(
                tensor.shape
            )
        return dict(found)

    def _note_layers(self, model):
        """A name varies if some layers of its stack lack it."""
        having, layers = collections.defaultdict(set), collections.defaultdict(set)
        for name in model.state_dict():
            name = name.removeprefix(f"{model.base_model_prefix}.")
            if number := NUMBER.search(name):
                having[NUMBER.sub("#", name)].add(number[0])
                layers[name[: number.start()]].add(number[0])
        self.varying |= {n for n in having if having[n] != layers[n.partition("#")[0]]}

    def shorten(self, config):
        """Sizes are tried on this quicker config, if it shows as much."""
        model = self(config, about_layers=False)
        if model is not None and self._shapes(model) == self.usual:
            self.short = config

    def _tried(self, values):
        model = self(tiny.changed(self.short, values), about_layers=False)
        return None if model is None else self._shapes(model)

    def facts(self, inert, *, is_tried):
        """A function that gives the words for a loaded name, and the keys that were not tried."""
        flags, switches = collections.defaultdict(list), []
        axes = collections.defaultdict(dict)  # By name and axis: each key, and if in proportion.
        values = {}
        for above, section in tiny.sections(self.config) if is_tried else ():
            for key, value in section.items():
                path = above + key
                if key not in self.read or inert.search(key) or key == "tie_word_embeddings":
                    continue
                if key in OTHER_VALUES:
                    self._tried({above + k: v for k, v in OTHER_VALUES[key].items()})
                if type(value) is bool:
                    shapes = self._tried({path: not value})
                    for name in self.known if shapes else ():
                        if shapes.get(name) != self.usual.get(name):
                            flags[name].append(path)
                    continue
                if not _NO_SWITCH.search(key) and not isinstance(value, float | dict):
                    switches.append(path)
                is_size = type(value) is int and value > 0 and not tiny.DEPTH.fullmatch(key)
                if is_size and not re.search(
                    "token_(id|index)|window|layer_(?!input)|_layers|_step", key
                ):
                    values[path] = value
                    self._size(path, value, axes)

        def words(name, model, loaded):
            name, said = NUMBER.sub("#", name), []
            if (
                not is_tried
                or name in self.varying
                or (name in self.known and name not in self.usual)
            ):
                said.append("varies")
            said += ["if=" + "".join(f"${path}" for path in flags[name])] if flags.get(name) else []
            shape = min(self.usual.get(name, [()]))
            for axis in range(-len(shape), 0):
                if keys := axes.get((name, axis)):
                    factor, rest = divmod(shape[axis], math.prod(map(values.get, keys)))
                    is_exact = all(keys.values()) and not rest and name not in self.reshaped
                    factor = str(factor).removeprefix("1" * (factor == 1)) if is_exact else "?"
                    said.append(f"{axis}={factor}" + "".join(f"${path}" for path in keys))
            return said

        return words, switches

    def _size(self, path, value, axes):
        for other in (3 * value, 2 * value, value // 2):
            if other and (shapes := self._tried({path: other})):
                break
        else:
            return
        for name in self.usual.keys() & shapes.keys():
            old, new = sorted(self.usual[name]), sorted(shapes[name])
            for axis in range(-min(map(len, old + new)), 0):
                if {each[axis] for each in old} != {each[axis] for each in new}:
                    is_one = len(old) == len(new) == 1
                    axes[name, axis][path] = is_one and new[0][axis] * value == old[0][axis] * other


@contextlib.contextmanager
def _reads():
    """The keys that a model's own code reads of its config."""
    read, getter = set(), transformers.PreTrainedConfig.__getattribute__

    def spy(config, key):
        if "/models/" in sys._getframe(1).f_code.co_filename:
            read.update([key, type(config).attribute_map.get(key)])
        return getter(config, key)

    with mock.patch.object(transformers.PreTrainedConfig, "__getattribute__", spy):
        yield read
