"""Makes ptreecli/models/architectures.jsonl. See `scripts/architectures --help`."""

import argparse
import collections
import json
import re
import sys
import time
from pathlib import Path

import torch
import transformers

from zoo import tensors, tiny

TABLE = Path(__file__).parents[2] / "ptreecli/models/architectures.jsonl"
SIZES = tiny.Sizes(depth=8)


def _with_tie(config, is_tied):
    inner = {
        k: _with_tie(v, is_tied)
        for k, v in config.items()
        if isinstance(v, dict) and "model_type" in v
    }
    return config | inner | {"tie_word_embeddings": is_tied}


def observe_class(cls, config):
    try:
        model = tiny.skeleton(cls, _with_tie(config, True), torch.bfloat16)
    except Exception:
        model = tiny.skeleton(cls, config, torch.bfloat16)
    words, entries = tensors.words(model, SIZES), collections.defaultdict(list)
    for name, source in tensors.ties(model).items():
        if name in words:
            words[name].append(f"tie={source}")
    for stored, loaded, layout in tensors.links(model):
        entries[stored].append((loaded, words[loaded] + layout))
    return model.base_model_prefix, tensors.templates(entries)


def _prefixed(entries, prefix):
    return {
        f"{prefix}.{name}": re.sub(r"\b(as|tie)=", rf"\1={prefix}.", entry)
        for name, entry in entries.items()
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


def _packed(observed):
    """Each class as its difference from the earlier one that it is most like."""
    packed = {}
    for name, (prefix, entries) in sorted(observed.items(), key=lambda each: len(each[1][1])):
        options = [{"tensors": _nested(entries)}]
        for other in packed:
            for under in ("", prefix):
                base = _prefixed(observed[other][1], under) if under else observed[other][1]
                own = {k: v for k, v in entries.items() if base.get(k) != v}
                own |= dict.fromkeys(sorted(base.keys() - entries.keys()))
                options.append({"like": [other, under], "tensors": _nested(own)})
        packed[name] = {"prefix": prefix} | min(options, key=lambda each: len(json.dumps(each)))
    return {name: packed[name] for name in observed}


def _stacks(cls, config):
    """The lists of layers, each with the key that counts them."""
    model, found = tiny.skeleton(cls, config), {}
    lengths = {n: len(m) for n, m in model.named_modules() if isinstance(m, torch.nn.ModuleList)}
    sections = {"": config} | {f"{k}.": v for k, v in config.items() if isinstance(v, dict)}
    for path, section in sections.items():
        for key in filter(tiny.DEPTH.fullmatch, section):
            for name, length in lengths.items():
                if length == section[key] and not tensors.NUMBER.search(name):
                    found.setdefault(name, {"depth": path + key})
    return found


def observe(model_type):
    classes, error = tiny.classes(model_type), LookupError("no model class")
    for config in tiny.candidates(model_type, SIZES) if classes else ():
        observed = {}
        for cls in classes:
            try:
                observed[cls.__name__] = observe_class(cls, config)
            except Exception as raised:
                error = raised
                if cls is classes[0]:
                    break
        if observed:
            break
    else:
        raise error
    tasks = tiny.classes_by_task(model_type)
    return {
        "tasks": {task: name for task, name in tasks.items() if name in observed},
        "tied": bool(tiny.default_config(model_type).get("tie_word_embeddings")),
        "classes": _packed(observed),
    }


def main():
    parser = argparse.ArgumentParser(description="Observe transformers, and write the table.")
    parser.add_argument("types", nargs="*", help="only these model types; the others stay")
    parser.add_argument("--keep", type=Path, help="a folder for results, to go on from later")
    options = parser.parse_args()
    rows = dict(map(json.loads, TABLE.read_text().splitlines())) if TABLE.exists() else {}
    known = tiny.configuration_auto.CONFIG_MAPPING_NAMES
    first = sorted(known, key=lambda each: each not in tiny.TASKS["causal_lm"])
    try:
        for model_type in options.types or first:
            kept = options.keep and options.keep / f"{model_type}.json"
            if kept and kept.exists() and not options.types:
                row = json.loads(kept.read_text())
            else:
                start = time.process_time()
                try:
                    with tiny.bounded(15):
                        row = observe(model_type)
                except Exception as error:
                    row = None
                    print(f"{model_type}: left out: {error!r:.150}", file=sys.stderr)
                print(f"{model_type} {time.process_time() - start:.1f} s", flush=True)
                if kept:
                    kept.write_text(json.dumps(row))
            rows[model_type] = row
    finally:
        rows[""] = {"transformers": transformers.__version__}
        lines = [json.dumps(row, separators=(",", ":")) for row in sorted(rows.items()) if row[1]]
        TABLE.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
