"""Runs ptree's jobs on tiny models. transformers and PEFT judge them, and the table has no say."""

import argparse
import collections
import copy
import json
import random
import sys
import tempfile
import warnings
from pathlib import Path

import peft
import torch
from click.testing import CliRunner
from safetensors import safe_open

import ptreecli as pt
from ptreecli.cli.main import main as command
from ptreecli.errors import PtreeError, PtreeWarning
from zoo import tensors, tiny

TASKS = {*tiny.MAIN_TASKS} - {"speech_seq_2_seq", "multimodal_lm"}
TYPES = sorted({name for task in TASKS for name in tiny.TASKS[task]})


class NoJob(Exception):
    """The job makes no sense for this model, or its judge cannot do it."""


class Wrong(Exception):
    pass


def merge(*arguments):
    result = CliRunner().invoke(command, ["merge", *map(str, arguments)], catch_exceptions=False)
    if "error: interrupted" in result.stderr:
        raise KeyboardInterrupt
    if "bug in ptree" in result.stderr or (not result.exit_code and "warning" in result.stderr):
        raise Wrong(result.stderr)
    if result.exit_code:
        raise PtreeError(" ".join(result.stderr.split()))


class Trial:
    """One model, of other sizes than the table was made with."""

    def __init__(self, model_type, seed, folder):
        chance = random.Random(f"{model_type} {seed}")
        self.sizes = tiny.Sizes(
            heads=2, inner=56, vocabulary=173, experts=6, depth=chance.choice([4, 5])
        )
        self.cls, self.folder, self.base = tiny.classes(model_type)[0], folder, folder / "base"
        configs = [*tiny.candidates(model_type, self.sizes)]
        # As on the Hub, half of them lack the lists that newer releases spell out.
        self.left_out = tiny.derived(configs[0]) if chance.random() < 0.5 else []
        configs = [
            tiny.changed(each, dict.fromkeys(self.left_out, ...)) for each in configs
        ] + configs[: 3 * bool(self.left_out)]
        self.config, self.model = tiny.runnable(self.cls, configs)
        self.given = tiny.inputs(self.model)
        self.logits = tiny.logits(self.model, self.given)
        self.save(self.model, self.base)
        loaded = self.judge(self.base, self.logits)
        saved = self.model.state_dict().items()
        self.reset = {
            name for name, x in saved if not torch.equal(x, loaded[name])
        }  # By the loader.

    def save(self, model, folder):
        model.save_pretrained(folder)
        config = json.loads((folder / "config.json").read_text())
        kept = {at + key for at, section in tiny.sections(self.config) for key in section}
        if config["model_type"] == self.config["model_type"]:
            config = tiny.changed(config, dict.fromkeys({*self.left_out} - kept, ...))
        (folder / "config.json").write_text(json.dumps(config))

    def load(self, folder, **options):
        try:
            model, report = self.cls.from_pretrained(folder, output_loading_info=True, **options)
        except Exception as error:
            raise Wrong(f"does not load: {error!r}") from None
        if faults := {kind: sorted(keys)[:2] for kind, keys in report.items() if keys}:
            raise Wrong(faults)
        if hasattr(model, "set_default_language"):
            model.set_default_language(model.config.languages[0])
        return model

    def judge(self, folder, logits, state=None):
        model = self.load(folder)
        try:
            found = tiny.logits(model, self.given)
        except Exception as error:
            raise Wrong(f"does not run: {error!r}") from None
        if not tiny.are_close(found[..., : logits.shape[-1]], logits):
            raise Wrong("other logits")
        # The logits do not show a tower that the input does not pass through.
        loaded = model.state_dict()
        for name, tensor in self._kept(state) if state else ():
            if not torch.allclose(loaded[name], tensor, atol=1e-5):
                raise Wrong(f"{name} differs")
        return loaded

    def _kept(self, state):
        return [(k, x) for k, x in state.items() if x.is_floating_point() and k not in self.reset]

    def convert(self, out, **options):
        pt.convert(self.base, out, format="safetensors", **options)

    def validate(self, out):
        if findings := pt.validate(self.base, quick=True).findings:
            raise Wrong(findings[0]["message"])

    def lora(self, out):
        settings = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        try:
            tuned = peft.get_peft_model(copy.deepcopy(self.model), settings).eval()
            tuned.save_pretrained(self.folder / "adapter", save_embedding_layers=False)
            logits = tiny.logits(tuned, self.given)
            merged = tuned.merge_and_unload()
        except Exception as error:
            raise NoJob(repr(error)) from None
        if not tiny.are_close(tiny.logits(merged, self.given), logits):
            raise NoJob("PEFT's own merge has other logits")
        merge(self.base, "--lora", self.folder / "adapter", "-o", out)
        # PEFT's merge also changes what a layer is tied to, which the adapter did not.
        tied = {*tensors.ties(self.model).values(), *tensors.ties(self.model)}
        self.judge(out, logits, {k: x for k, x in merged.state_dict().items() if k not in tied})

    def cast(self, out):
        self.convert(out, cast="bf16")
        wanted = self.load(self.base, dtype=torch.bfloat16).state_dict()
        for name, tensor in self.load(out).state_dict().items():
            if tensor.dtype != wanted[name].dtype or not torch.equal(tensor, wanted[name]):
                raise Wrong(f"{name} differs")

    def _stacks(self):
        """The lists of layers, in the order in which the input passes through them."""
        lists = (torch.nn.ModuleList, torch.nn.Sequential)
        for depth in (self.sizes.depth, 2 + self.sizes.depth % 2):
            found, order = {}, []
            for name, each in self.model.named_modules():
                is_stack = isinstance(each, lists) and len(each) == depth
                is_stack = is_stack and all(
                    [*layer.children()] and [*layer.parameters()] for layer in each
                )
                is_staged = "depths" in self.config and name.endswith(
                    ("stages", "encoder.layers", "encoder.block")
                )
                if (
                    is_stack
                    and not is_staged
                    and not name.startswith(tuple(f"{n}." for n in found))
                ):
                    found[name] = each[0].register_forward_hook(
                        lambda *_, n=name, o=order: o.append(n)
                    )
            tiny.logits(self.model, self.given)
            for handle in found.values():
                handle.remove()
            if order:
                return order
        raise NoJob("no stack of layers")

    def _drop(self, out, end):
        """From the encoder or the decoder, or else from each stack: one key may count several."""
        names = [*dict.fromkeys(self._stacks())]
        is_apart = self.model.config.is_encoder_decoder or len(names) > 2
        stacks = {
            name: self.model.get_submodule(name) for name in ([names[end]] if is_apart else names)
        }
        try:
            with tiny.bypassing([stack[end] for stack in stacks.values()]):
                logits = tiny.logits(self.model, self.given)
        except Exception as error:
            raise NoJob(f"the model does not run without that layer: {error!r}") from None
        lasts = {self._stored(name): len(stack) - 1 for name, stack in stacks.items()}
        drop = [f"{at}{last if end else 0}" for at, last in lasts.items()]
        rename = [f"{at}{{1..{last}}}={at}{{0..{last - 1}}}" for at, last in lasts.items()]
        self.convert(out, drop=drop, rename=[] if end else rename)
        self.judge(out, logits)

    def _stored(self, name):
        """How the names of this stack's layers begin in the file."""
        with safe_open(self.base / "model.safetensors", "pt") as file:
            names, level = {*file.keys()}, len(tensors.NUMBER.findall(name))
        links = tensors.links(self.model)
        self.model._weight_conversions = None
        for stored, loaded, _ in links:
            numbers = [*tensors.NUMBER.finditer(stored)][level:]
            if (
                loaded.startswith(f"{name}.1.")
                and stored in names
                and numbers
                and numbers[0][0] == "1"
            ):
                return stored[: numbers[0].start()]
        raise NoJob("its layers are stored under other numbers")

    def drop_last(self, out):
        self._drop(out, -1)

    def drop_first(self, out):
        self._drop(out, 0)

    def grow(self, out):
        size, pads = self.sizes.vocabulary, []
        with safe_open(self.base / "model.safetensors", "pt") as file:
            for name in [*file.keys()]:
                shape = file.get_slice(name).get_shape()
                if any(n - size in (0, 1, 8) for n in shape):
                    grown = [n + 5 * (n - size in (0, 1, 8)) for n in shape]
                    pads.append(f"{name}={','.join(map(str, grown))}")
        if not pads:
            raise NoJob("no vocabulary")
        self.convert(out, pad=pads)
        self.judge(out, self.logits)

    def average(self, out):
        other, ours = tiny.built(self.cls, self.config, seed=1), self.model.state_dict()
        for name, tensor in other.state_dict().items():
            if not tensor.is_floating_point():
                tensor.copy_(ours[name])
        self.save(other, self.folder / "other")
        mean = {
            k: (x + ours[k]) / 2 if x.is_floating_point() else x
            for k, x in other.state_dict().items()
        }
        other.load_state_dict(mean)
        merge(self.base, self.folder / "other", "--average", "-o", out)
        self.judge(out, tiny.logits(other, self.given), mean)

    def fp8(self, out):
        """Rounding moves the logits of such wild weights far, so the weights are compared."""
        from transformers import CompressedTensorsConfig

        self.convert(out, quantize="fp8")
        model = self.load(out, quantization_config=CompressedTensorsConfig(dequantize=True))
        found = model.state_dict()
        for name, tensor in self._kept(self.model.state_dict()):
            if (found[name].float() - tensor).norm() > 0.05 * tensor.norm():
                raise Wrong(f"{name} differs")


JOBS = ("validate", "lora", "cast", "drop_last", "drop_first", "grow", "average", "fp8")


def outcome(trial, job):
    try:
        with warnings.catch_warnings(), tiny.bounded(20):
            warnings.simplefilter("error", PtreeWarning)
            getattr(trial, job)(trial.folder / job)
    except (NoJob, TimeoutError) as error:
        return "none", str(error)[:300]
    except PtreeError as error:
        return "refused", error.summary.replace(str(trial.folder), "")
    except Exception as error:
        return "wrong", f"{error!r:.300}"
    return "right", ""


def swept(model_type, jobs, seed):
    """Each job's outcome and its reason. None if the model cannot be shrunk, saved or loaded."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            with tiny.bounded(20):
                trial = Trial(model_type, seed, Path(folder))
        except Exception as error:
            print(f"left out {model_type}: {error!r:.150}", flush=True)
            return None
        return {job: outcome(trial, job) for job in jobs}


def report(results, jobs):
    results = {name: each for name, each in results.items() if each}
    for name, each in results.items():
        for job, (end, why) in each.items():
            if job in jobs and end in ("wrong", "refused"):
                print(f"{end:8}{job:11}{name}: {why}")
    print(f"\n{len(results)} architectures\n{'':12}right refused wrong")
    counts = {job: collections.Counter(each[job][0] for each in results.values()) for job in jobs}
    for job, count in counts.items():
        share = count["right"] / max(1, count.total() - count["none"])
        print(f"{job:12}{count['right']:5}{count['refused']:8}{count['wrong']:6}{share:8.1%}")
    return sum(count["wrong"] for count in counts.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="only these model types")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--sample", type=int, help="only so many types, chosen by the seed")
    parser.add_argument("--seed", type=int, default=0, help="also chooses depths and configs")
    parser.add_argument("--keep", type=Path, help="a folder for results, to go on from later")
    options, results = parser.parse_args(), {}
    types = options.types or TYPES
    for name in random.Random(options.seed).sample(types, options.sample or len(types)):
        kept = options.keep and options.keep / f"{name}.json"
        found = json.loads(kept.read_text()) if kept and kept.exists() else {}
        if found is not None and (jobs := [job for job in options.jobs if job not in found]):
            more = swept(name, jobs, options.seed)
            found = more and found | more
            if kept:
                kept.write_text(json.dumps(found))
        results[name] = found
    return 1 if report(results, options.jobs) else 0


if __name__ == "__main__":
    sys.exit(main())
