"""The names of weight files, and which of them a folder's own loader takes."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

SAFETENSORS, TORCH, FLAX = ".safetensors", ".bin", ".msgpack"
MODEL, DIFFUSERS, ADAPTER = "model", "diffusion_pytorch_model", "adapter_model"
DEEPSPEED = "mp_rank_00_model_states"

_PYTORCH = "pytorch_model"
_FORMS = {
    **dict.fromkeys(("flax_model", DEEPSPEED, "pytorch_model_fsdp"), MODEL),
    **dict.fromkeys(("diffusion_flax_model", DIFFUSERS), DIFFUSERS),
}
_LOADED = (
    *[(stem, SAFETENSORS) for stem in (MODEL, DIFFUSERS)],
    *[(stem, TORCH) for stem in (_PYTORCH, DIFFUSERS)],
    *[(ADAPTER, suffix) for suffix in (SAFETENSORS, TORCH)],
    (_PYTORCH, SAFETENSORS),
    (DEEPSPEED, ".pt"),
    ("flax_model", FLAX),
    ("diffusion_flax_model", FLAX),
)
"""What loaders look for, in the order in which they do."""

_SHARD = re.compile(r"-([0-9]{5,6})-of-(0*[0-9]{1,4})(?=\.)")
# A variant stands before the suffix or, in the name of an index, before or after `index`.
_NAME = re.compile(
    r"([^.].*?)(\.safetensors|\.bin|\.msgpack|\.pth?)(?:(\.[^.]+)?(\.index)(\.[^.]+)?\.json)?"
)


class Weights(NamedTuple):
    """The files in a folder that go by one name, such as `model.fp16.safetensors`."""

    stem: str
    variant: str  # With its dot, or empty.
    suffix: str
    single: str | None = None
    index_file: str | None = None
    shards: tuple[str, ...] = ()

    @property
    def entry(self) -> str:
        """The file that a loader opens first. Only diffusers prefers an index to a single file."""
        first = (
            (self.index_file, self.single)
            if self.stem == DIFFUSERS
            else (self.single, self.index_file)
        )
        return next(filter(None, [*first, *self.shards]))

    @property
    def files(self) -> list[str]:
        return [*filter(None, [self.single, self.index_file, *self.shards])]

    @property
    def name(self) -> str:
        """What it is called in any format: `model.fp16` for `pytorch_model.fp16.bin`."""
        return _FORMS.get(self.stem, self.stem.replace(_PYTORCH, MODEL)) + self.variant

    @property
    def is_standard(self) -> bool:
        return (self.stem, self.suffix) in _LOADED

    @property
    def is_model(self) -> bool:
        """Whether it can stand for its folder, which `optimizer.bin` cannot."""
        is_torch = self.suffix == TORCH and self.stem.startswith((_PYTORCH, DIFFUSERS, ADAPTER))
        return self.is_surely_model or self.suffix == SAFETENSORS or is_torch

    @property
    def is_surely_model(self) -> bool:
        """Whether it stands for its folder even beside the steps of a run."""
        usual = ("model.safetensors", "pytorch_model.bin")
        return self.is_standard or bool(self.index_file) or (self.single or "").endswith(usual)


def weights_among(names: Iterable[str]) -> list[Weights]:
    found: dict[tuple[str, str, str], Weights] = {}
    for name in sorted(names):
        whole = _SHARD.sub("", name, 1)
        if not (match := _NAME.fullmatch(whole)):
            continue
        # Some writers number their shards as in `model.safetensors-00001-of-00002.safetensors`.
        (stem, variant), suffix = split_variant(match[1].removesuffix(match[2])), match[2]
        variant = variant or match[3] or match[5] or ""
        weights = found.get((stem, variant, suffix)) or Weights(stem, variant, suffix)
        if match[4]:
            weights = weights._replace(index_file=name)
        elif whole != name:
            weights = weights._replace(shards=(*weights.shards, name))
        else:
            weights = weights._replace(single=name)
        found[stem, variant, suffix] = weights
    return list(found.values())


def preferred(found: Iterable[Weights]) -> list[Weights]:
    """The weights that a loader would take. Several come back if nothing decides between them."""

    def rank(weights: Weights) -> tuple[int, ...]:
        if weights.is_standard:
            order = _LOADED.index((weights.stem, weights.suffix))
            return weights.suffix == FLAX, bool(weights.variant), order, len(weights.variant)
        order = len(_LOADED) + (weights.suffix != SAFETENSORS)
        return False, True, order, not weights.index_file, not weights.shards

    models = [weights for weights in found if weights.is_model]
    best = min(map(rank, models), default=None)
    return [weights for weights in models if rank(weights) == best]


def shard_families(shards: Iterable[str]) -> list[list[str]]:
    """All the names that the series of these shards should have, present or not."""
    numbers: dict[tuple[str, int, str, str], set[int]] = {}
    for name in shards:
        before, number, total, after = _SHARD.split(name, 1)
        numbers.setdefault((before, len(number), total, after), set()).add(int(number))
    # Shards count from 1, but some writers start at 0, and end at the total or one below it.
    return [
        [
            f"{before}-{number:0{width}}-of-{total}{after}"
            for number in sorted({*seen, *range(1, int(total) + (0 not in seen))})
        ]
        for (before, width, total, after), seen in numbers.items()
    ]


def split_variant(name: str) -> tuple[str, str]:
    """`model` and `.fp16`. Only the usual stems have variants: `sd-v1.5` is all stem."""
    stem, dot, variant = name.partition(".")
    return (stem, dot + variant) if stem in dict(_LOADED) else (name, "")


def replace_each_other(name: str, other: str) -> bool:
    """Whether weights of these names take each other's place in a folder. A variant lies beside
    its model, and so does an adapter."""
    (stem, variant), (other_stem, other_variant) = split_variant(name), split_variant(other)
    return (stem == ADAPTER, variant) == (other_stem == ADAPTER, other_variant)


def file_names(name: str, suffix: str, count: int) -> tuple[list[str], str | None]:
    """The names of `count` files for the weights called `name`, and that of their index."""
    stem, variant = split_variant(name)
    if suffix == TORCH and (stem, suffix) not in _LOADED:
        # `open_clip_model` has such a form too. Other names mean nothing to a loader of PyTorch's.
        stem = stem.removesuffix(MODEL) + _PYTORCH if stem.endswith(MODEL) else _PYTORCH
    if count == 1:
        return [f"{stem}{variant}{suffix}"], None
    shards = [f"{stem}{variant}-{n:05}-of-{count:05}{suffix}" for n in range(1, count + 1)]
    return shards, f"{stem}{suffix}.index{variant}.json"


def suffix_of_index(name: str) -> str | None:
    return next((weights.suffix for weights in weights_among([name]) if weights.index_file), None)
