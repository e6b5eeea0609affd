"""How PyTorch's files are recognised, where their being a zip archive does not tell."""

from __future__ import annotations

import re

from ptreecli.formats.common.probe import Probe

TORCH_MAGIC = 0x1950A86A20F9469CFC6C
RANK_FILE = re.compile(r"([^.].*rank[_-]?|rank[_-]?)([0-9]{1,6})(\.pt|\.pth|\.bin|\.ckpt)")
NUMBERED_FILE = re.compile(r"([^.].*_)([0-9]{1,6})(\.pt)")  # As torch_checkpointing names them.
ZERO_MODEL = "mp_rank_00_model_states.pt"
ZERO_OPTIMISER = re.compile(r"(?:bf16_)?zero_pp_rank_([0-9]{1,6})_?mp_rank_00_optim_states\.pt")
_ZERO_PART = re.compile(rf"(zero_pp_rank_[0-9]+_)?{ZERO_MODEL}")
EXPORTED_FILE = re.compile(r"shard-([0-9]{5})-model-([0-9]{5})-of-([0-9]{5})\.safetensors")


def is_legacy_torch(probe: Probe) -> bool:
    """It starts with a pickled number, which the oldest protocols write as text."""
    binary = TORCH_MAGIC.to_bytes(10, "little") in (probe.head or b"")[:24]
    return (binary and probe.starts_with(b"\x80")) or probe.starts_with(b"L%d" % TORCH_MAGIC)


def holds_rank_files(probe: Probe) -> bool:
    return any(map(RANK_FILE.fullmatch, probe.files))


def may_hold_numbered_ranks(probe: Probe) -> bool:
    return any(map(NUMBERED_FILE.fullmatch, probe.files_named("_0.pt", "_1.pt")))


def may_be_zero(probe: Probe) -> bool:
    """Not if the model is also split in another way, or has been joined beside its parts."""
    parts = probe.files_named("model_states.pt")
    if probe.files_named(".safetensors", ".bin") or not all(map(_ZERO_PART.fullmatch, parts)):
        return False
    return any(map(ZERO_OPTIMISER.fullmatch, probe.files)) or parts not in ([], [ZERO_MODEL])


def is_exported(probe: Probe) -> bool:
    """Whether it is each rank's safetensors from a DCP export, and not yet consolidated."""
    names = probe.files if probe.head is None else [probe.location.name]
    is_model = probe.holds("model.safetensors", "model.safetensors.index.json")
    return not is_model and any(map(EXPORTED_FILE.fullmatch, names))


def is_unzipped_torch(probe: Probe) -> bool:
    """Some browsers and file managers unpack whatever is a zip archive."""
    return probe.holds("data.pkl") and probe.holds("version", "byteorder")
