"""Makes ptreecli/models/architectures.jsonl. See `scripts/architectures --help`."""

import argparse
import collections
import contextlib
import heapq
import json
import re
import tempfile
import time
from pathlib import Path

import torch
import transformers

from ptreecli.models.architectures import TIE, under
from zoo import layers, sizes, tensors, tiny

TABLE = Path(__file__).parents[2] / "ptreecli/models/architectures.jsonl"
SIZES = tiny.Sizes(depth=7)
INERT = re.compile(
    r"drop|initializer_|init_std|^_|^output_(attentions|hidden_states)$|^use_cache$|^return_dict$"
    r"|^(transformers_version|architectures|dtype|id2label|label2id|problem_type|model_type)$"
    r"|^chunk_size_feed_forward$"
)


def _with_tie(config, is_tied):
    return tiny.changed(
        config, {at + TIE: is_tied for at, each in tiny.sections(config) if "model_type" in each}
    )


def _entries(cls, configs, facts):
    """Of all these configs. The first has the last word."""
    entries, parts = {}, {}
    for config in reversed(configs[:5]):
        try:
            try:
                model = tiny.skeleton(cls, _with_tie(config, True), torch.bfloat16)
            except Exception:
                model = tiny.skeleton(cls, config, torch.bfloat16)
            found = collections.defaultdict(list)
            words = tensors.words(model, SIZES)
            for name, source in tensors.ties(model).items():
                words.get(name, []).append(f"tie={source}")
            for stored, loaded, layout in tensors.links(model):
                more = facts(loaded.removeprefix(f"{model.base_model_prefix}."), model, loaded)
                found[stored].append((loaded, words[loaded] + more + layout))
        except Exception:
            if config is configs[0]:
                raise
            continue
        entries |= found
    for name, module in model.named_modules():
        if isinstance(module, transformers.PreTrainedModel) and module.base_model is module:
            for key in model.config.sub_configs:
                if getattr(model.config, key, None) is module.config:
                    parts.setdefault(key, name)
    own = {"prefix": model.base_model_prefix} | ({"parts": parts} if parts else {})
    return own, tensors.templates(entries)


def _unties(cls, config, model):
    """Whether a model that is not tied computes the same from the same values."""
    if not (model and config.get("is_encoder_decoder")):
        is_loose = not tensors.ties(tiny.skeleton(cls, _with_tie(config, False)))
        return is_loose and not config.get("is_encoder_decoder")
    tied, loose = (tiny.built(cls, _with_tie(config, each)) for each in (True, False))
    loose.load_state_dict(tied.state_dict())
    given = tiny.inputs(model)
    is_same = tiny.are_close(tiny.logits(loose, given), tiny.logits(tied, given))
    return is_same and not tensors.ties(loose)


def _defaults(config, above=""):
    known = tiny.configuration_auto.CONFIG_MAPPING
    for key, value in config.items():
        if tiny.is_section(key, value):
            if value.get("model_type") not in known:
                yield from _defaults(value, f"{above}{key}.")
        elif not INERT.search(key) and len(json.dumps(value)) < 200:
            yield above + key, value


def _is_main(model_type):
    """Of other types, such as codecs, only the tensors are observed."""
    is_part = re.search("text(_model)?$|clip_vision|siglip_vision|^detr$", model_type)
    return bool(is_part) or any(model_type in tiny.TASKS[task] for task in tiny.MAIN_TASKS)


def observe(model_type):
    classes = tiny.classes(model_type)
    if not classes:
        raise LookupError("no model class")
    cls, model = classes[0], None
    is_main = _is_main(model_type)
    config = tiny.first_built(cls, tiny.candidates(model_type, SIZES))
    with contextlib.suppress(Exception):
        config, model = tiny.runnable(cls, tiny.candidates(model_type, SIZES) if is_main else ())
    probe = sizes.Probe(cls, config)
    groups = []
    for group in layers.groups(probe, config) if is_main else ():
        if group["stacks"] and all(group["stacks"] != other["stacks"] for other in groups):
            group["rules"] = layers.Rules(probe, config, group).find()
            groups.append(group | {"moves": layers.moves(cls, config, group, model)})
    for group in groups:
        if "lists" not in group:
            probe.shorten(layers.with_depth(probe.short, group["depth"][0][1:], 2))
    facts, switches = probe.facts(INERT, is_tried=is_main)
    observed = {}
    for each in classes:
        with contextlib.suppress(*[Exception] * (each is not cls)):
            observed[each.__name__] = _entries(each, [config, *probe.variants], facts)
    prefix, default = observed[cls.__name__][0]["prefix"], tiny.default_config(model_type)
    for group in groups:
        group["stacks"] = [name.removeprefix(f"{prefix}.") for name in group["stacks"]]
    unties = False
    with contextlib.suppress(Exception):
        unties = _unties(cls, config, model)
    made_up = tiny.derived(default)
    default |= {TIE: True} if getattr(tiny.config_class(model_type)(), TIE, False) else {}
    return {
        "tasks": {k: v for k, v in tiny.classes_by_task(model_type).items() if v in observed},
        "unties": unties,
        "parts": {
            k: v["model_type"]
            for k, v in default.items()
            if tiny.is_section(k, v)
            and v.get("model_type") in tiny.configuration_auto.CONFIG_MAPPING
        },
        "defaults": dict(_defaults(tiny.changed(default, dict.fromkeys(made_up)))),
        "switches": switches,
        "layers": sorted(
            groups,
            key=lambda each: (
                not re.search("text|language|decoder", each["depth"][0] + each["stacks"][0])
            ),
        ),
        "classes": observed,
    }


def _nested(flat):
    """Names that begin alike share their beginning."""
    groups = collections.defaultdict(dict)
    for name, entry in flat.items():
        first, _, rest = name.partition(".")
        groups[first][rest] = entry
    tree = {}
    for first, group in groups.items():
        inner = group if "" in group else _nested(group)
        if len(inner) > 1 and "" not in inner:
            tree[first] = inner
        else:
            tree |= {f"{first}.{rest}".rstrip("."): entry for rest, entry in inner.items()}
    return tree


def _packed(rows):
    """Each class as its difference from the earlier one that it is most like."""
    bases = []  # The smallest class of each type.
    for model_type, row in rows.items():
        classes, earlier = dict(row["classes"]), []
        for name, (own, entries) in sorted(classes.items(), key=lambda each: len(each[1][1])):
            options, prefix, pairs = (
                [{"tensors": _nested(entries)}],
                own["prefix"],
                {*entries.items()},
            )
            nearest = heapq.nsmallest(1, bases, key=lambda each: len(each[2].items() ^ pairs))
            for *other, base in earlier or nearest:
                moved = {f"{prefix}.{k}": under(prefix, entry) for k, entry in base.items()}
                for above, theirs in (("", base), (prefix, moved)):
                    rest = {k: v for k, v in entries.items() if theirs.get(k) != v}
                    rest |= dict.fromkeys(sorted(theirs.keys() - entries.keys()))
                    options.append({"like": [*other, above], "tensors": _nested(rest)})
            classes[name] = own | min(options, key=lambda each: len(json.dumps(each)))
            earlier.append((model_type, name, entries))
        bases += earlier[:1]
        yield model_type, row | {"classes": classes}


def main():
    parser = argparse.ArgumentParser(description="Observe transformers, and write the table.")
    parser.add_argument("types", nargs="*", help="observe these again, though `--keep` has them")
    parser.add_argument("--keep", type=Path, help="a folder for results, to go on from later")
    options, rows = parser.parse_args(), {}
    first = sorted(
        tiny.configuration_auto.CONFIG_MAPPING_NAMES,
        key=lambda each: (each != "llama", not _is_main(each)),
    )
    with tempfile.TemporaryDirectory() as scratch:
        for model_type in options.types or first:
            kept = Path(options.keep or scratch, f"{model_type}.json")
            if options.types or not kept.exists():
                kept.write_text(json.dumps(_observed(model_type)))
        for model_type in first:
            kept = Path(options.keep or scratch, f"{model_type}.json")
            if kept.exists() and (row := json.loads(kept.read_text())):
                rows[model_type] = row
    lines = [("", {"transformers": transformers.__version__}), *sorted(_packed(rows))]
    TABLE.write_text("".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines))


def _observed(model_type):
    start = time.process_time()
    try:
        with tiny.bounded(120):
            row = observe(model_type)
    except Exception as error:
        print(f"{model_type}: left out: {error!r:.150}", flush=True)
        return None
    moves = " ".join(each["moves"] for each in row["layers"])
    print(f"{model_type}: {time.process_time() - start:.1f} s {moves}", flush=True)
    return row


if __name__ == "__main__":
    main()
