"""Merging by arithmetic, against `cp`, PEFT and mergekit.

mergekit pins its own versions of things, so it runs from its own environment: set MERGEKIT to its
`mergekit-yaml`.
"""

import json
import os

from benchmarks import inputs
from benchmarks.checkpoints_suite import python
from benchmarks.harness import PTREE, MiB

LAYERS = 8  # With the embedding and the head, 1 GiB.

MODEL = """
import torch, transformers
config = transformers.LlamaConfig(
    vocab_size=4000 * {layers}, hidden_size=2048, intermediate_size=5504, num_hidden_layers={layers}
)
with torch.device("meta"):
    model = transformers.LlamaForCausalLM(config).bfloat16()
base, tuning = torch.Generator().manual_seed(0), torch.Generator().manual_seed({seed})
for weight in model.to_empty(device="cpu").parameters():
    values = torch.empty(weight.shape).normal_(0, 0.02, generator=base)
    if {seed}:
        values += torch.empty(weight.shape).normal_(0, 0.002, generator=tuning)
    weight.data.copy_(values)
model.save_pretrained(path)
"""
ADAPTER = """
import peft, transformers
config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", init_lora_weights=False)
model = transformers.AutoModelForCausalLM.from_pretrained({base!r})
peft.get_peft_model(model, config).save_pretrained(path)
"""
PEFT = """
import os, sys, peft, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
peft.PeftModel.from_pretrained(model, sys.argv[2]).merge_and_unload().save_pretrained(sys.argv[3])
os.sync()
"""


def model(bench, seed, layers):
    code = MODEL.format(seed=seed, layers=layers)
    return inputs.made(bench.folder / f"llama-{layers}-{seed}", code)


def adapter(bench, layers=LAYERS):
    code = ADAPTER.format(base=str(model(bench, 0, layers)))
    return inputs.made(bench.folder / f"adapter-{layers}", code)


def run(bench):
    folding(bench)
    summing(bench)
    ties(bench)
    gradient_slerp(bench)


def folding(bench, layers=LAYERS):
    base, out = model(bench, 0, layers), bench.folder / "out"
    lora = adapter(bench, layers)
    commands = {
        "cp": f"cp -r {base} {out} && sync",
        "ours": [PTREE, "merge", base, "--lora", lora, "-o", out],
        "peer": python(PEFT, base, lora, out),
    }
    costs, job = bench.race(commands, outputs=[out]), "fold a rank-16 adapter"
    bench.at_most(job, costs["ours"], costs["cp"], "`cp` + `sync`", 1.3)
    bench.faster(job, costs["ours"], costs["peer"], "PEFT", 4)
    bench.within(job, costs["ours"], 200 * MiB)


def summing(bench, layers=LAYERS):
    (base, a, b), out = (model(bench, seed, layers) for seed in range(3)), bench.folder / "out"
    merge = [PTREE, "merge", a, b, "-o", out]
    weights = ("--weights", "0.6,0.5")
    jobs = {
        "`--cast f16`": [PTREE, "convert", a, out, "--cast", "f16"],
        "`--average` of two": [*merge, "--average"],
        "`--average` of two, weighted": [*merge, "--average", *weights],
        "`slerp` of two": [*merge, "--method", "slerp"],
        "`task` of two": [*merge, "--method", "task", "--base", base, *weights],
        "`dare` of two": [*merge, "--method", "dare", "--base", base, *weights],
    }
    costs = bench.race({"cp": f"cp -r {a} {out} && sync"} | jobs, outputs=[out])
    for job in jobs:
        bench.at_most(job, costs[job], costs["cp"], "`cp` + `sync`", 1.3)
        bench.within(job, costs[job], 200 * MiB)


def ties(bench, layers=LAYERS):
    base, a, b = (model(bench, seed, layers) for seed in range(3))
    recipe, job = bench.folder / "ties.yaml", "`ties` of two at density 0.5"
    settings = {"merge_method": "ties", "base_model": str(base), "dtype": "bfloat16"}
    models = [{"model": str(each), "parameters": {"weight": 1, "density": 0.5}} for each in (a, b)]
    recipe.write_text(json.dumps(settings | {"models": models}))
    options = ["--method", "ties", "--base", base, "--density", "0.5"]
    against_mergekit(bench, job, [a, b, *options], recipe, 25)


def gradient_slerp(bench, layers=LAYERS):
    (a, b), recipe = (str(model(bench, n, layers)) for n in (1, 2)), bench.folder / "slerp.yaml"
    t = [{"filter": "mlp", "value": [0.9, 0.3, 0.1]}, {"value": [0.2, 0.5, 0.8]}]
    settings = {"merge_method": "slerp", "base_model": a, "dtype": "bfloat16"}
    recipe.write_text(json.dumps(settings | {"models": [{"model": b}], "parameters": {"t": t}}))
    against_mergekit(bench, "a gradient SLERP, by `--mergekit`", ["--mergekit", recipe], recipe, 10)


def against_mergekit(bench, job, arguments, recipe, ratio):
    out = bench.folder / "out"
    commands = {"ours": [PTREE, "merge", *arguments, "-o", out]}
    if mergekit := os.environ.get("MERGEKIT"):
        flags = "--no-write-model-card --no-copy-tokenizer"
        commands["peer"] = f"{mergekit} {recipe} {out} {flags} && sync"
    costs = bench.race(commands, outputs=[out], runs=1)
    if mergekit:
        bench.faster(job, costs["ours"], costs["peer"], "mergekit", ratio)
    else:
        bench.row(job, f"{costs['ours'].seconds:.2f} s; MERGEKIT is not set", f"≥ {ratio} ×", False)
    bench.within(job, costs["ours"], 200 * MiB)
