"""A real chat model, from training an adapter on new tokens to serving what was folded."""

import peft
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

from tests.arithmetic.models import loaded, saved

QUESTION = [{"role": "user", "content": "What time is it?"}]
ANSWER = "<|call|> clock<|done|>"


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_smollm2_answers_with_the_tokens_that_its_adapter_added(ptree, tmp_path):
    files = ["*.json", "*.txt", "model.safetensors"]
    base = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_special_tokens({"eos_token": "<|done|>", "extra_special_tokens": ["<|call|>"]})
    tokenizer.chat_template = "{{ messages[0].content }}<|im_start|>"
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    torch.manual_seed(0)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    new = tokenizer.convert_tokens_to_ids(["<|call|>", "<|done|>"])
    config = peft.LoraConfig(target_modules="all-linear", trainable_token_indices=new)
    model = peft.get_peft_model(model, config)
    prompt, answer = tokenizer.apply_chat_template(QUESTION).input_ids, tokenizer.encode(ANSWER)
    ids, labels = torch.tensor([prompt + answer]), torch.tensor([[-100] * len(prompt) + answer])
    rows = [x for name, x in model.named_parameters() if "tokens_delta" in name]
    factors = [x for name, x in model.named_parameters() if "lora_" in name]
    optimizer = torch.optim.Adam([{"params": rows, "lr": 0.02}, {"params": factors, "lr": 0.002}])
    for _ in range(30):
        if (loss := model(ids, labels=labels).loss) < 0.05:
            break
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    adapter, out = saved(tmp_path / "adapter", model, tokenizer), tmp_path / "out"

    said = ptree("merge", base, "--lora", adapter, "-o", out).err

    assert "warning" not in said and "adapter" not in said
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    served = loaded(transformers.AutoModelForCausalLM, out)
    asked = tokenizer.apply_chat_template(QUESTION, return_tensors="pt")
    generated = served.generate(**asked, max_new_tokens=12, do_sample=False)
    assert tokenizer.decode(generated[0, len(prompt) :]) == ANSWER
    assert served.config.tie_word_embeddings
