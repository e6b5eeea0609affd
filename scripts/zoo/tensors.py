"""Observes a model's tensors: what each is, and under which name and in what layout it is saved."""

import collections
import re

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, revert_weight_conversion
from transformers.pytorch_utils import Conv1D

NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")
_KINDS = {
    torch.nn.Linear: "linear",
    Conv1D: "conv1d",
    torch.nn.Embedding: "embedding",
    torch.nn.modules.conv._ConvNd: "conv",
}
_MOST_TRACED = 2**20


def _module_or_none(getter):
    try:
        return getter()
    except (NotImplementedError, AttributeError):
        return None


def words(model, sizes):
    """For each loaded name, the words of its entry. `model` was built in bfloat16."""
    state, found = model.state_dict(keep_vars=True), {}
    tokens, head = map(_module_or_none, (model.get_input_embeddings, model.get_output_embeddings))
    plans = {
        word: [each.replace("*", ".*") for each in model._get_dtype_plan(dtype)]
        for word, dtype in (("f32", torch.bfloat16), ("f32-in-f16", torch.float16))
    }
    ignored = model._keys_to_ignore_on_load_missing or ()
    for name, tensor in state.items():
        parent, _, last = name.rpartition(".")
        module, shape = model.get_submodule(parent), [*tensor.shape]
        kinds = [kind for cls, kind in _KINDS.items() if isinstance(module, cls)]
        said = kinds[:1] if last == "weight" else []
        if not kinds and len(shape) == 3 and shape[0] == sizes.experts:
            said = ["experts"]
        is_wide = sizes.vocabulary in shape
        if last == "weight" and (module is tokens or (said == ["embedding"] and is_wide)):
            said += ["tokens"] if said == ["embedding"] else []
        elif last == "weight" and (module is head or (said == ["linear"] and is_wide)):
            said.append("head")
        elif len(shape) == 2 and sizes.experts in shape and re.search("gate|rout", name):
            said += [] if re.search("experts.*bias", name) else ["router"]
        if is_wide:
            said.append(f"vocab={shape.index(sizes.vocabulary)}")
        kept = [word for word, plan in plans.items() if any(re.search(p, name) for p in plan)]
        if tensor.is_floating_point():
            said += ["f32"] if tensor.dtype == torch.float32 else kept[:1]
        if any(re.search(each, name) for each in ignored):
            said.append("optional")
        found[name] = said
    return found


def ties(model):
    """Each loaded name that takes its value from another."""
    return dict(model.all_tied_weights_keys)


def links(model):
    """Triples of a stored name, a loaded name, and the words for how the one lies in the other.

    Each element gets its own number as its value, and the saved tensors show where it went."""
    state = model.state_dict()
    every = get_model_conversion_mapping(model, add_legacy=False)
    if not every:
        return [(name, name, []) for name in state]
    is_converted = any(isinstance(each, WeightConverter) for each in every)
    owners, marked = list(state), {}
    for number, (name, tensor) in enumerate(state.items()):
        if is_converted and tensor.numel() < _MOST_TRACED:
            values = torch.arange(tensor.numel()).reshape(tensor.shape)
        else:
            values = torch.zeros((), dtype=torch.int64)
        marked[name] = (values + (number << 32)).expand(tensor.shape)
    found = []
    for conversions in (None, every):  # As a new model is saved, and as one that was loaded.
        model._weight_conversions = conversions
        pieces = collections.defaultdict(list)
        for stored, tensor in revert_weight_conversion(model, dict(marked)).items():
            if not tensor.numel():
                continue
            same = not is_converted or tensor.numel() >= _MOST_TRACED
            ends = tensor[(0,) * tensor.ndim].reshape(1) if same else tensor.flatten()
            numbers = torch.unique_consecutive(ends >> 32).unique().tolist()
            for loaded in (owners[number] for number in numbers):
                whole = marked[loaded]
                if same:
                    how = [] if tensor.shape == whole.shape else ["opaque"]
                else:
                    how = _layout(stored, tensor, loaded, whole, len(numbers))
                pieces[loaded].append((stored, how))
        found += [(stored, loaded, how) for loaded in pieces for stored, how in pieces[loaded]]
        if not any(type(each).__name__ == "PrefixChange" for each in every):
            break
    return found


def _layout(stored_name, stored, loaded_name, loaded, sharers):
    def is_same(a, b):
        return a.shape == b.shape and torch.equal(a, b)

    said, numbers = [], NUMBER.findall(stored_name)
    if len(numbers) > len(NUMBER.findall(loaded_name)) and loaded.ndim > stored.ndim:
        if int(numbers[-1]) >= len(loaded):
            return ["opaque"]
        said, loaded = ["expert"], loaded[int(numbers[-1])]
    views = [(stored, [])] + ([(stored.mT, ["transposed"])] if stored.ndim > 1 else [])
    for view, turned in views:
        if is_same(view, loaded):
            return said + turned
        part, whole, word = (loaded, view, "holds") if sharers > 1 else (view, loaded, "part")
        for axis in range(whole.ndim) if part.ndim == whole.ndim else ():
            count = whole.shape[axis] // part.shape[axis]
            for index, each in enumerate(whole.chunk(count, axis) if count > 1 else ()):
                if is_same(each, part) and count * part.shape[axis] == whole.shape[axis]:
                    return [*said, *turned, f"{word}={index}/{count}/{axis - whole.ndim}"]
    return [*said, "opaque"]


def _masked(name, count):
    return NUMBER.sub("#", name, count=count) if count else name


def templates(entries):
    """`entries` has a list of (loaded name, words) for each stored name. Puts `#` for as many of
    the numbers as make no difference."""
    groups, found = collections.defaultdict(list), {}
    for stored in entries:
        groups[_masked(stored, 99)].append(stored)
    for names in groups.values():
        for count in range(len(NUMBER.findall(names[0])), -1, -1):
            made = [(_masked(name, count), _entry(name, entries[name], count)) for name in names]
            if all(each is not None for _, each in made) and len({*made}) == len(dict(made)):
                found.update(made)
                break
    return found


def _entry(stored, links, count):
    texts, numbers = [], NUMBER.findall(stored)
    for loaded, said in links:
        shared = min(count, len(numbers) - ("expert" in said))
        if NUMBER.findall(loaded)[:shared] != numbers[:shared]:
            return None
        name = [] if loaded == stored else [f"as={_masked(loaded, shared)}"]
        texts.append(" ".join([*said, *name]))
    return ";".join(dict.fromkeys(texts))
