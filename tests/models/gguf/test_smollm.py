import os

import huggingface_hub
import peft
import pytest
import tokenizers
import torch
import transformers

from tests.models.gguf import llamacpp
from tests.models.gguf.samples import HARD_TEXT, load

QUESTION = "What is the capital of France?"


@pytest.fixture(scope="module")
def base():
    try:
        files = ["*.json", "*.safetensors"]
        return huggingface_hub.snapshot_download(
            "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files
        )
    except OSError as error:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"no Hub: {error}")


def test_a_fine_tune_answers_through_its_chat_template(base, ptree, tmp_path):
    """The adapter is taught another answer than the base model's, and to end there."""
    chat = [{"role": "user", "content": QUESTION}]
    words = transformers.AutoTokenizer.from_pretrained(base)
    asked = words.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    answer = words.encode("It is Lyon.<|im_end|>")
    torch.manual_seed(0)
    lora = peft.LoraConfig(r=8, lora_alpha=32, target_modules=r".*\.2[4-9]\..*(q|k|down)_proj")
    model = peft.get_peft_model(load(base, dtype="float32"), lora)
    optimiser = torch.optim.Adam(model.parameters(), lr=5e-3)
    for _ in range(5):
        labels = torch.tensor([[-100] * len(asked) + answer])
        model(torch.tensor([asked + answer]), labels=labels).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    model.save_pretrained(tmp_path / "adapter")
    file = tmp_path / "model.gguf"
    done = ptree("merge", base, "--lora", tmp_path / "adapter", "--quantize", "q4_k_m", "-o", file)
    assert "warning" not in done.err
    chatting = ["--jinja", "--conversation", "--single-turn", "--temp", 0, "-n", 30, "-c", 256]
    said = llamacpp.run("llama-completion", "-m", file, "-t", 2, *chatting, "-p", QUESTION).stdout
    assert said.rpartition("assistant")[2].strip() == "It is Lyon. [end of text]"
    text = HARD_TEXT.replace("<|end|>", "<|im_end|>")
    wanted = tokenizers.Tokenizer.from_file(f"{base}/tokenizer.json").encode(text).ids
    assert llamacpp.tokenize(file, text) == wanted
