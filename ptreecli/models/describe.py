"""One line on what a model is."""

from __future__ import annotations

from ptreecli.formats.folder.config import Config
from ptreecli.models.keys import Keys
from ptreecli.units import plural

_FACTS = {
    "layer": ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "decoder_layers"),
    "width": ("hidden_size", "d_model", "n_embd", "dim"),
    "expert": ("num_local_experts", "num_experts", "n_routed_experts"),
    "token": ("vocab_size",),
}


def described(config: Config) -> str | None:
    if not isinstance(model_type := config.get("model_type"), str):
        return None
    keys, named = Keys(config), config.get("architectures")
    model, facts = keys.architecture, []
    for word, names in _FACTS.items():
        values = (keys.get(above + name) for above in ("text_config.", "") for name in names)
        if count := next((value for value in values if type(value) is int), 0):
            facts.append(f"width {count:,}" if word == "width" else plural(count, word))
    if model is None:
        facts.append("unknown to ptree")
    elif model.is_tied(config) and any(t.role == "head" and t.tied_to for t in model.tensors()):
        facts.append("tied head")
    name = f"{named[0]} ({model_type})" if isinstance(named, list) and named else model_type
    return ", ".join([name, *facts])
