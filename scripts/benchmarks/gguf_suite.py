"""Writing GGUF: speed against `cp` and `llama-quantize`, and quality against the latter's files."""

import os
import re
import shutil
import subprocess
from pathlib import Path
from pydoc_data.topics import topics

import gguf
import numpy as np

from benchmarks import inputs
from benchmarks.edits_suite import hub_model
from benchmarks.harness import PTREE, MiB, remove, run_once

TOOLS = Path(__file__).parents[2] / ".venv-tools/bin"
THREADS = str(min(os.cpu_count(), 4))

LLAMA = """
import json, os, shutil, ml_dtypes, numpy as np
from safetensors.numpy import save_file
depth, random = {depth}, np.random.default_rng(0)
pool = np.tile((0.02 * random.standard_normal(1 << 24, "f")).astype(ml_dtypes.bfloat16), 6)
layer = dict(q_proj=(2048, 2048), k_proj=(512, 2048), v_proj=(512, 2048), o_proj=(2048, 2048))
layer = {{"self_attn." + name: shape for name, shape in layer.items()}}
layer |= dict.fromkeys(["mlp.gate_proj", "mlp.up_proj"], (8192, 2048))
layer["mlp.down_proj"] = 2048, 8192
layer |= dict(input_layernorm=(2048,), post_attention_layernorm=(2048,))
shapes = {{f"layers.{{n}}.{{name}}": shape for n in range(depth) for name, shape in layer.items()}}
shapes |= dict(embed_tokens=(49152, 2048), norm=(2048,))
shutil.copytree({base!r}, path + ".part", dirs_exist_ok=True)
weights = {{f"model.{{name}}.weight": pool[: np.prod(s)].reshape(s) for name, s in shapes.items()}}
save_file(weights, path + ".part/model.safetensors")
config = json.load(open(path + ".part/config.json"))
config |= dict(hidden_size=2048, intermediate_size=8192, num_hidden_layers=depth)
config |= dict(num_attention_heads=32, num_key_value_heads=8)
json.dump(config, open(path + ".part/config.json", "w"))
os.rename(path + ".part", path)
"""


def llama(bench, depth):
    """Layers of Llama 3.2 1B's shape, with random weights and SmolLM2's tokenizer."""
    code = LLAMA.format(depth=depth, base=str(hub_model(bench)))
    return inputs.made(bench.folder / f"llama-{depth}", code)


def tool(name):
    found = shutil.which(name) or shutil.which(name, path=TOOLS)
    if not found:
        raise SystemExit(f"the gguf suite needs llama.cpp's {name}, which .ci/run installs")
    return found


def run(bench):
    copying(bench)
    quantising(bench)
    quality(bench)


def copying(bench):
    source, out = llama(bench, 16), bench.folder / "out.gguf"
    convert = [PTREE, "convert", source, out]
    commands = {"bfloat16": convert, "q8_0": [*convert, "--quantize", "q8_0"]}
    costs = bench.race({"cp": f"cp -r {source} {out} && sync"} | commands, outputs=[out])
    for name in commands:
        job = f"2 GiB of bfloat16 to GGUF, {name}"
        bench.at_most(job, costs[name], costs["cp"], "`cp` + `sync`", 1.3)
        bench.within(job, costs[name], 200 * MiB)


def quantising(bench):
    source, out = llama(bench, 1), bench.folder / "out.gguf"
    plain = inputs.converted(source, bench.folder / "llama-1.gguf")
    commands = {
        "ours": [PTREE, "convert", source, out, "--quantize", "q4_k_m", "--jobs", THREADS],
        "peer": [tool("llama-quantize"), plain, out, "q4_k_m", THREADS],
    }
    costs, job = bench.race(commands, outputs=[out]), "0.3 GiB of bfloat16 to GGUF, q4_k_m"
    bench.faster(job, costs["ours"], costs["peer"], "`llama-quantize`", 1)
    bench.within(job, costs["ours"], 200 * MiB)


def quality(bench):
    source, out, text = hub_model(bench), bench.folder / "out.gguf", bench.folder / "text"
    plain = inputs.converted(source, bench.folder / "smollm2.gguf")
    text.write_text(" ".join(topics["execmodel"].split() + topics["objects"].split()))
    for mix in "q4_k_m", "q5_k_m", "q6_k":
        figures = []
        for command in (
            [PTREE, "convert", source, out, "--quantize", mix],
            [tool("llama-quantize"), plain, out, mix, THREADS],
        ):
            run_once(command)
            figures.append((weight_error(out, plain), perplexity(out, text)))
            remove(out)
        for what, ours, theirs in zip(["weight error", "perplexity"], *figures, strict=True):
            measured = f"{ours:.4g}, {ours / theirs:.3f} × `llama-quantize`'s ({theirs:.4g})"
            bench.row(f"SmolLM2-135M in {mix}: {what}", measured, "≤ 1.02 ×", ours <= 1.02 * theirs)


def weight_error(file, plain):
    """In percent, over the tensors of K types. The others have `llama-quantize`'s own bytes."""
    exact, sums = {each.name: each for each in gguf.GGUFReader(plain).tensors}, np.zeros(2)
    for each in [x for x in gguf.GGUFReader(file).tensors if x.tensor_type.name.endswith("K")]:
        found, wanted = (gguf.dequantize(x.data, x.tensor_type) for x in (each, exact[each.name]))
        sums += [np.square(x).sum(dtype="f8") for x in (found - wanted, wanted)]
    return 100 * (sums[0] / sums[1]) ** 0.5


def perplexity(file, text):
    options = ["-c", "512", "-b", "512", "--chunks", "4", "-t", THREADS, "--no-warmup"]
    command = [tool("llama-perplexity"), "-m", file, "-f", text, *options]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return float(re.search(r"PPL = ([\d.]+)", done.stdout + done.stderr)[1])
