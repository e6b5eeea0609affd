"""What each scheme costs SmolLM2: python scripts/perplexity.py [SCHEME...]

The text is the start of Python's own `help` topics, in four windows of 512 tokens. transformers
runs the weights in float32, as `--dequantize` gives them, so activations are not quantised.
"""

import sys
import tempfile
from pydoc_data.topics import topics

import torch
import transformers
from huggingface_hub import snapshot_download

import ptreecli as pt

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCHEMES = [
    "none",
    "int8",
    "fp8",
    "int4",
    "nvfp4",
    "mxfp4",
]  # Blocks of 128 divide none of its layers.

source = snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])
text = " ".join(" ".join(topics[name] for name in sorted(topics)).split()[:4000])
tokens = transformers.AutoTokenizer.from_pretrained(source)(text, return_tensors="pt").input_ids
for scheme in sys.argv[1:] or SCHEMES:
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        cost, folder = None, source
        if scheme != "none":
            cost = pt.convert(source, f"{scratch}/q", quantize=scheme).quantization
            folder = f"{scratch}/plain"
            pt.convert(f"{scratch}/q", folder, format="safetensors", dequantize=True)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        losses = [model(each, labels=each).loss for each in tokens[:, :2048].split(512, 1)]
    print(scheme, f"perplexity {torch.stack(losses).mean().exp():.2f}", cost, flush=True)
