"""What a transformers config says about its weights, held against their names and shapes."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator

from ptreecli.formats.folder.config import QUANTIZATION_KEY, Config, sections
from ptreecli.lazy.leaf import ArrayLeaf, Named
from ptreecli.models.architectures import NUMBER, TIE, Architecture, Size, Tensor, architecture
from ptreecli.models.keys import Keys
from ptreecli.models.layers import PER_LAYER, LayerStack, stacks
from ptreecli.units import plural

HEAD = "lm_head.weight"
_EMBEDDING = re.compile(
    r"(.*\.)?(embed_tokens|word_embeddings|wte|shared|tok_embeddings|embed_in|token_embedding)"
    r"\.(weight|embedding)"
)
_LATER_EXPERT = re.compile(r"experts\.(?:expert_)?[1-9]")
# A detector's backbone may be timm's.
_SPELLED_OTHERWISE = re.compile(r"parametrizations|num_batches_tracked|^backbone\.model\.")


def embeddings(arrays: Named) -> dict[str, ArrayLeaf]:
    """The tables of token embeddings, by the names that most models give them."""
    return {n: leaf for n, leaf in arrays.items() if leaf.ndim == 2 and _EMBEDDING.fullmatch(n)}


def known_tensors(model: Architecture, names: Iterable[str]) -> list[Tensor]:
    """Of a layer's experts only the first: a model may have tens of thousands."""
    return [t for name in names if not _LATER_EXPERT.search(name) for t in model.read(name)]


def is_foreign(config: Config, arrays: Named) -> bool:
    """Whether the loader reads none of these names."""
    model = architecture(config)
    return bool(model and arrays and not any(map(model.read, arrays)))


def is_usual(keys: Keys) -> bool:
    """Whether it is like the observed config in all that was not tried, so that the table has all
    of its tensors."""
    if any(part.get(PER_LAYER) for part in sections(keys.config)):
        return False
    paths = keys.architecture.switches if keys.architecture else ()
    pairs = ((keys.get(path), keys.defaults[path]) for path in paths if path in keys.defaults)
    return all(a == b if isinstance(b, str) else bool(a) == bool(b) for a, b in pairs)


def has_usual_flags(keys: Keys, tensor: Tensor) -> bool:
    return all(bool(keys.get(path)) == bool(keys.defaults.get(path)) for path in tensor.switches)


def stored_sizes(tensor: Tensor, leaf: ArrayLeaf) -> Iterator[tuple[int, Size]]:
    """The axes of the stored array, counted from the end, that config keys decide."""
    for size in () if tensor.is_opaque else tensor.sizes:
        axis = -3 - size.axis if tensor.transposed and size.axis > -3 else size.axis
        share = tensor.part or tensor.holds
        if -axis <= leaf.ndim:
            yield axis, size._replace(factor=None) if share and share.axis == size.axis else size


def expected(keys: Keys, size: Size) -> int | None:
    """None unless the config states it, since a loader may work out one key from others."""
    values = [keys.stated(path) for path in size.keys]
    is_known = size.factor and all(type(value) is int for value in values)
    return math.prod([size.factor or 0, *values]) if is_known else None


def contradictions(config: Config, arrays: Named) -> Iterator[str]:
    """Only where there is no doubt about what the config speaks of."""
    if "model_type" not in config or not arrays:
        return
    keys, found = Keys(config), stacks(config, arrays)
    if is_foreign(config, arrays):
        yield f"the loader of {config['model_type']} reads none of the names, such as {min(arrays)}"
        return
    for stack in found:
        if (count := sum(n < stack.depth for n in stack.layers)) < stack.depth:
            key = keys.spelled(stack.key)
            yield f"{key} is {stack.depth}, but {stack.name} has only {count} of those layers"
    yield from _wrong_values(config)
    tensors = known_tensors(keys.architecture, arrays) if keys.architecture else []
    tables = {t.stored: arrays[t.stored] for t in tensors if t.role == "tokens" and t.sizes}
    if not tables:
        yield from _wrong_vocabulary(config, embeddings(arrays))
    if keys.architecture:
        yield from _summed_up(_wrong_shapes(keys, tensors, arrays))
        missing = _missing(keys, keys.architecture, tensors, arrays, found)
        yield from _summed_up(f"{name} is missing" for name in missing)


def _summed_up(messages: Iterable[str]) -> Iterator[str]:
    if found := [*dict.fromkeys(messages)]:
        yield found[0] + (f", and {len(found) - 1:,} more like it" if found[1:] else "")


def _wrong_values(config: Config) -> Iterator[str]:
    for part in sections(config):
        kinds, count = part.get("layer_types"), part.get("num_hidden_layers")
        if isinstance(kinds, list) and type(count) is int and len(kinds) != count:
            yield f"num_hidden_layers is {count}, but layer_types lists {len(kinds)}"
        padding, size = part.get("pad_token_id"), part.get("vocab_size")
        if type(padding) is type(size) is int and padding >= size:
            yield f"pad_token_id is {padding}, but vocab_size is {size}"


def _wrong_vocabulary(config: Config, tables: Named) -> Iterator[str]:
    sizes = [part["vocab_size"] for part in sections(config) if type(part.get("vocab_size")) is int]
    if sizes and tables and not any(table.shape[0] in sizes for table in tables.values()):
        name, table = next(iter(tables.items()))
        yield f"vocab_size is {sizes[-1]}, but {name} has {plural(table.shape[0], 'row')}"


def _is_quantized(config: Config) -> bool:
    return any(part.keys() & {QUANTIZATION_KEY, "quantization"} for part in sections(config))


def _wrong_shapes(keys: Keys, tensors: list[Tensor], arrays: Named) -> Iterator[str]:
    is_plain = is_usual(keys) and not _is_quantized(keys.config)
    for tensor in tensors:
        leaf = arrays[tensor.stored]
        is_certain = is_plain and has_usual_flags(keys, tensor)
        for axis, size in stored_sizes(tensor, leaf) if leaf.element.kind == "float" else ():
            is_vocabulary = tensor.vocabulary_axis == axis + leaf.ndim == 0 and leaf.shape[-1] > 1
            # Another factor may stand for a key that could not be tried, such as a list.
            is_judged = size.factor == 1 and (is_certain or is_vocabulary)
            wanted = expected(keys, size) if is_judged else None
            if wanted not in (None, leaf.shape[axis]):
                said = " and ".join(f"{keys.spelled(p)} is {keys.stated(p)}" for p in size.keys)
                has = plural(leaf.shape[0], "row") if is_vocabulary else f"shape {[*leaf.shape]}"
                yield f"{said}, but {tensor.stored} has {has}"


def _missing(
    keys: Keys, model: Architecture, tensors: list[Tensor], arrays: Named, found: list[LayerStack]
) -> Iterator[str]:
    """The names of what the loader would make up."""

    def masked(name: str) -> str:
        return NUMBER.sub("#", name.removeprefix(f"{model.prefix}."))

    layers: dict[str, set[str]] = {}
    ties = model.is_tied(keys.config) or any(part.get(TIE) for part in sections(keys.config))
    for tensor in tensors:
        for name in filter(None, [tensor.loaded, ties and tensor.tied_to]):
            layers.setdefault(masked(str(name)), set()).update(NUMBER.findall(tensor.loaded)[:1])
    # An array of an unknown name may stand for its module's weight: `qweight`, `gamma`, `kernel`.
    others = arrays.keys() - {tensor.stored for tensor in tensors}
    odd = {masked(n).rpartition(".")[0] for n in others if not _LATER_EXPERT.search(n)}
    is_named = keys.config.get("architectures") == [model.name]
    is_certain = is_usual(keys) and is_named and not _is_quantized(keys.config)
    for tensor in model.tensors():
        name = masked(tensor.loaded)
        is_main = tensor.role == "tokens" or (tensor.role == "head" and is_named)
        is_tied = tensor.tied_to and (tensor.role != "head" or ties)
        is_spare = is_tied or tensor.varies or (tensor.is_optional and not tensor.tied_to)
        if is_spare or not (is_certain or is_main) or not has_usual_flags(keys, tensor):
            continue
        if masked(tensor.stored).rpartition(".")[0] in odd or _SPELLED_OTHERWISE.search(name):
            continue
        if name not in layers:
            yield tensor.stored.replace("#", "*")
        for stack in found if name in layers and name.count("#") == 1 else ():
            if name.partition(".#")[0] in stack.facts.get("stacks", ()):
                lacking = [
                    n for n in stack.layers if n < stack.depth and str(n) not in layers[name]
                ]
                yield from (tensor.stored.replace("#", str(n)) for n in lacking)
