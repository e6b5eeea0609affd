"""What a leaf costs: a mixture of experts with 94,000 tiny arrays, against the last release."""

import io
import json
import struct
import subprocess
import sys
import tarfile
from pathlib import Path

from benchmarks.harness import PTREE

RELEASE = "f231ef6"
LAYERS, EXPERTS = 61, 256


def experts(path, seed, layers=LAYERS):
    """As DeepSeek-V3 names them: each expert has three matrices, here with a bias each."""
    import numpy as np

    names = [
        f"model.layers.{layer}.mlp.experts.{expert}.{matrix}_proj.{kind}"
        for layer in range(layers)
        for expert in range(EXPERTS)
        for matrix in ("down", "gate", "up")
        for kind in ("weight", "bias")
    ]
    entries = {
        name: {"dtype": "F32", "shape": [4, 4], "data_offsets": [64 * place, 64 * place + 64]}
        for place, name in enumerate(names)
    }
    header = json.dumps(entries).encode()
    data = np.random.default_rng(seed).standard_normal(16 * len(names), np.float32)
    path.write_bytes(struct.pack("<Q", len(header)) + header + data.tobytes())
    return path


def released(bench):
    """Its command, from this repository's history."""
    folder = bench.folder / "release"
    archive = ["git", "-C", Path(__file__).parents[2], "archive", RELEASE, "ptreecli"]
    with tarfile.open(fileobj=io.BytesIO(subprocess.check_output(archive))) as files:
        files.extractall(folder, filter="data")
    return ["env", f"PYTHONPATH={folder}", sys.executable, "-Pm", "ptreecli"]


def jobs(a, b, out):
    return {
        "merge": ["merge", a, b, "--overwrite", "-o", out],
        "--rename": ["convert", a, out, "--rename", "model.layers.{i}=blocks.{i}"],
        "diff": ["diff", a, b],
        "--stats": ["inspect", a, "--stats"],
        "--average": ["merge", a, b, "--average", "-o", out],
    }


def run(bench):
    a, b = (experts(bench.folder / f"experts-{seed}.safetensors", seed) for seed in (0, 1))
    out, old = bench.folder / "out.safetensors", released(bench)
    for job, arguments in jobs(a, b, out).items():
        commands = {"now": [PTREE, *arguments], "then": [*old, *arguments]}
        now, then = bench.race(commands, outputs=[out], status=int(job == "diff")).values()
        measured = (
            f"{now.cpu:.1f} s of CPU, {now.cpu / then.cpu:.2f} × the release ({then.cpu:.1f} s)"
        )
        bench.row(f"94,000 leaves: `{job}`", measured, "no slower", now.cpu <= then.cpu)
