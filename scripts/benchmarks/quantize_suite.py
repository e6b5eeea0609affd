"""Quantising and dequantising, against `cp` and against llm-compressor."""

import json
import os
import subprocess
import sys
from pathlib import Path

from benchmarks import inputs
from benchmarks.harness import PTREE, MiB, remove

SCHEMES = {  # With llm-compressor's names.
    "fp8": "FP8_DYNAMIC",
    "fp8-block": "FP8_BLOCK",
    "int8": "W8A8",
    "int4": "W4A16",
    "mxfp4": "MXFP4A16",
    "nvfp4": "NVFP4A16",
}
LLAMA = """
import json, os, ml_dtypes, numpy as np
from safetensors.numpy import save_file
shapes = {f"self_attn.{name}_proj": (2048, 2048) for name in "qkvo"}
shapes |= {"mlp.gate_proj": (8192, 2048), "mlp.up_proj": (8192, 2048)}
shapes["mlp.down_proj"] = 2048, 8192
values = (np.random.default_rng(0).standard_normal(1 << 25, "f4") / 50).astype(ml_dtypes.bfloat16)
weights = {
    f"model.layers.{n}.{name}.weight": values[n * 999 :][: rows * columns].reshape(rows, columns)
    for n in range(depth) for name, (rows, columns) in shapes.items()
}
os.mkdir(path)
save_file(weights, f"{path}/model.safetensors", {"format": "pt"})
config = {"model_type": "llama", "num_hidden_layers": depth, "dtype": "bfloat16"}
json.dump(config, open(f"{path}/config.json", "w"))
"""
PEER = """
import json, shutil, sys, time
from benchmarks.harness import settle
from llmcompressor import model_free_ptq
seconds, (source, out, report, *schemes) = {}, sys.argv[1:]
for scheme in schemes:
    settle()
    start = time.perf_counter()
    model_free_ptq(source, out, scheme, ignore=["lm_head"], device="cpu")
    seconds[scheme] = time.perf_counter() - start
    shutil.rmtree(out)
json.dump(seconds, open(report, "w"))
"""


def llama(bench, depth):
    """The linear layers alone, 128 MiB in each block."""
    return inputs.made(bench.folder / f"linear-layers-{depth}", f"depth = {depth}\n{LLAMA}")


def run(bench):
    at_disk_speed(bench)
    against_llm_compressor(bench)


def at_disk_speed(bench):
    source, out = llama(bench, 8), bench.folder / "out"
    commands = {"cp": f"cp -r {source} {out} && sync"}
    for scheme in ("fp8", "int8"):
        commands[scheme] = [PTREE, "convert", source, out, "--quantize", scheme]
    for scheme in ("fp8", "int4"):
        path = inputs.converted(source, bench.folder / f"linear-{scheme}", "--quantize", scheme)
        commands[f"from {scheme}"] = [
            PTREE,
            "convert",
            path,
            out,
            "--to=safetensors",
            "--dequantize",
        ]
    costs = bench.race(commands, outputs=[out])
    for name in list(commands)[1:]:
        is_back = name.startswith("from")
        job = f"dequantise {name} to 1 GiB of bf16" if is_back else f"quantise 1 GiB to {name}"
        bench.at_most(job, costs[name], costs["cp"], "`cp` + `sync`", 1.3 if is_back else 1.0)
        bench.within(job, costs[name], 200 * MiB)


def against_llm_compressor(bench):
    """It pins other versions than the tests do, so it is run from an environment of its own."""
    if not (python := os.environ.get("LLM_COMPRESSOR_PYTHON")):
        print("set LLM_COMPRESSOR_PYTHON to a Python that has llmcompressor", file=sys.stderr)
        return
    source, out, report = llama(bench, 2), bench.folder / "out", bench.folder / "peer.json"
    commands = {name: [PTREE, "convert", source, out, "--quantize", name] for name in SCHEMES}
    costs = bench.race(commands, outputs=[out])
    subprocess.run(
        [python, "-c", PEER, source, out, report, *SCHEMES.values()],
        check=True,
        capture_output=True,
    )
    seconds = json.loads(Path(report).read_text())
    remove(report)
    for name, theirs in SCHEMES.items():
        job, times = f"quantise 256 MiB to {name}", seconds[theirs] / costs[name].seconds
        measured = (
            f"{costs[name]}, {times:.1f} × faster than llm-compressor ({seconds[theirs]:.1f} s)"
        )
        bench.row(job, measured, "≥ 5 ×, ≤ 200 MiB", times >= 5 and costs[name].peak <= 200 * MiB)
