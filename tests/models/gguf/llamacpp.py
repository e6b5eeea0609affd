"""Runs the programs of llama.cpp, which judge what ptree writes."""

import json
import os
import re
import shutil
import subprocess

import gguf
import numpy as np
import pytest


def run(program, *arguments):
    if not shutil.which(program):
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up(f"the GGUF tests need llama.cpp's `{program}` on the PATH")
    done = subprocess.run(
        [program, *map(str, arguments)],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
        env=os.environ | {"MKL_NUM_THREADS": "1"},
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done


def logits(file, text, context=256):
    """The ids of `text`, and the logits after the last of them."""
    exactly = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", 1, "-c", context, "--no-warmup"]
    saving = ["--save-logits", "--logits-output-dir", file.parent]
    run("llama-debug", "-m", file, "-p", text, *exactly, *saving)
    stem = f"{file.parent}/llamacpp-{file.stem}"
    return np.fromfile(f"{stem}-tokens.bin", "i4"), np.fromfile(f"{stem}.bin", "f4")


def tokenize(file, text):
    (source := file.with_suffix(".txt")).write_bytes(text.encode())
    return json.loads(
        run("llama-tokenize", "-m", file, "-f", source, "--ids", "--no-escape").stdout
    )


def end_tokens(file):
    log = run("llama-tokenize", "-m", file, "-p", "a").stderr
    return set(re.findall(r"- \d+ \('(.*)'\)", log))


def quantized(file, mix):
    run("llama-quantize", file, target := file.with_name(f"theirs-{mix}.gguf"), mix, 2)
    return target


def tensors(file):
    return {each.name: each for each in gguf.GGUFReader(file).tensors}


def weight_error(file, exact):
    """Over all tensors, as the `gguf` package decodes them."""
    found, sums = tensors(file), np.zeros(2)
    for name, each in tensors(exact).items():
        wanted, values = (gguf.dequantize(x.data, x.tensor_type) for x in (each, found[name]))
        sums += [np.square(x).sum(dtype="f8") for x in (values - wanted, wanted)]
    return (sums[0] / sums[1]) ** 0.5
